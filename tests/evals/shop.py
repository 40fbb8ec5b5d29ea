"""An agent and scorers for these tests."""

from pathlib import Path

from spanwise import Agent, Usage
from spanwise.models import Prices
from spanwise.testing import Reply, ScriptedModel


def model_of(answer, **reply):
    """Answers with `answer(the last message's text)`, for 110 tokens and $0.001. `asked` has those texts."""
    asked = []

    def respond(request):
        asked.append(request.messages[-1].content)
        said = answer(asked[-1])
        return Reply(said, usage=Usage(100, 10), **reply) if isinstance(said, str) else said

    model = ScriptedModel(respond, prices=Prices(10, 0))
    model.asked = asked
    return model


def echo(**options):
    return Agent(model_of(lambda text: text), **options)


def cases(*inputs):
    return [{"id": text, "input": text} for text in inputs]


def names_a_price(run):
    return "$" in run.output


def all_text(folder):
    return "".join(path.read_text() for path in Path(folder).rglob("*") if path.is_file())
