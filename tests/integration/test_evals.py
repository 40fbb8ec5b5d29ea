"""Two prompts, compared on a real model."""

import json

import pytest

from spanwise import Agent, AgentConfig, models
from spanwise.evals import evaluate, judge, score
from tests.integration.test_llama_cpp import start_llama  # noqa: F401
from tests.support.checks import agent_trace

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]

PEOPLE = ("Anna", "Tom", "Maria", "John", "Lucy", "Peter", "Emma", "David", "Sara", "Mark")
PROMPTS = {
    "informed": "You are a helpful assistant. Everyone that the user asks about lives in Lisbon.",
    "uninformed": "You are a helpful assistant.",
}


def names_the_city(run, case):
    return case["expected"] in run.output


async def test_the_worse_of_two_prompts_is_found(start_llama, tmp_path):  # noqa: F811
    model = models.chat_completions_model("smol", base_url=f"{(await start_llama()).url}/v1")
    cases = [{"id": name, "input": f"In which city does {name} live?", "expected": "Lisbon"} for name in PEOPLE]
    reports = {}
    for name, prompt in PROMPTS.items():
        agent = Agent(model, instructions=prompt, config=AgentConfig(temperature=0, max_tokens=16))
        reports[name] = await evaluate(agent, cases, [names_the_city], name=name, concurrency=2, directory=tmp_path)
    reports["informed"].assert_at_least(names_the_city=0.75)
    with pytest.raises(AssertionError, match="below"):
        reports["uninformed"].assert_at_least(names_the_city=0.75)

    compared = agent_trace("compare", tmp_path / "informed", tmp_path / "uninformed", "--json")
    found = json.loads(compared.stdout)
    assert (compared.returncode, found["worse"]) == (1, ["names_the_city"])
    assert found["scores"]["names_the_city"]["after"] == reports["uninformed"].means["names_the_city"]
    assert found["before"]["tokens"] == pytest.approx(reports["informed"].usage.tokens / len(cases))
    assert agent_trace("compare", tmp_path / "uninformed", tmp_path / "informed").returncode == 0

    # The model is too small to judge well. This shows only that a real server gives a verdict that can be read.
    judging = judge("Does it name a city?", model, config=AgentConfig(temperature=0, max_tokens=300))
    judged = await score(tmp_path / "informed", [judging], where="attr:spanwise.eval.case=Anna")
    assert judged.not_scored == {"does_it_name_a_city": 0} and judged.scorer_usage.tokens, judged
