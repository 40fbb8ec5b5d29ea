"""Living beside litellm: remembering its answers, leaving its other users alone, and surviving its changes."""

import json
import struct
import zlib

import pytest

from spanwise import Agent, InputText, ModelFailure, Usage
from spanwise.models import ModelRequest, litellm_model, model_info
from spanwise.models.litellm import answers
from spanwise.models.litellm.loader import litellm
from spanwise.models.litellm.table import LitellmTable
from tests.models.routes import KEY, make_model, wire_format
from tests.support.checks import collect, run_python
from tests.support.server import Raw
from tests.support.wire import FORMATS, Answer, encode

PROGRAM = """
import json, sys
from spanwise import Agent, AgentConfig, models
{before}

async def add(left: int):
    "A private description."

costs = []
for name in ("openai:gpt-4.1-mini", "openai:gpt-5-codex", "anthropic:claude-haiku-4-5", "gemini:gemini-2.5-flash"):
    options = dict(stop=["private words"], user="private", metadata={{"private-name": "private"}})
    model = models.resolve_model(name, base_url="{url}", api_key="private-key", **options)
    agent = Agent(model, instructions="Private orders.", tools=[add], config=AgentConfig(reasoning_effort="low"))
    costs.append(agent.run_sync("Private question.").usage.cost)
print(json.dumps(["litellm" in sys.modules, costs, models.model_info(name).context_window]))
"""


@pytest.fixture
def start(server, tmp_path):
    """Runs the program. Gives whether it imported litellm, and all that it sent and learnt."""
    server.default = "Hi."

    def run(before="", **variables):
        server.requests.clear()
        variables.setdefault("SPANWISE_CACHE_DIR", str(tmp_path / "cache"))
        done = run_python(PROGRAM.format(before=before, url=server.url), tmp_path, **variables)
        imported, *learnt = json.loads(done.stdout)
        return imported, [learnt, [(request.path, request.body) for request in server.requests]]

    return run


def test_a_second_start_imports_no_litellm_and_the_cache_holds_nothing_private(start, tmp_path):
    imported, first = start()
    assert imported and start() == (False, first)
    files = sorted((tmp_path / "cache").rglob("*.answer"))
    assert files and not any(b"rivate" in path.read_bytes() for path in files)

    for number, path in enumerate(files):
        stored = path.read_bytes()
        path.write_bytes([b"", stored[:-9], stored.replace(b"true", b"null"), b"\xff\n[]"][number % 4])
    assert start() == (True, first)
    assert start() == (False, first)

    newer = tmp_path / "newer/litellm-1.999.0.dist-info"
    newer.mkdir(parents=True)
    (newer / "METADATA").write_text("Name: litellm\nVersion: 1.999.0\n")
    assert start(f"sys.path.insert(0, {str(newer.parent)!r})") == (True, first)


def test_a_cache_that_cannot_be_written_only_costs_time(start, tmp_path):
    (tmp_path / "file").write_text("")
    imported, (_, requests) = start(SPANWISE_CACHE_DIR=str(tmp_path / "file/cache"))
    assert imported and len(requests) == 4


def test_a_user_without_a_home_folder_only_loses_time(monkeypatch):
    for name in ("SPANWISE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert model_info("openai:gpt-4o-2024-11-20").context_window == 128_000


async def test_any_option_comes_back_from_the_cache_as_it_was_given(server):
    server.default = "Hi."
    metadata = {"quote": "0", "fields": "quote", "$quote": "1"}
    for _ in range(2):
        await Agent(make_model("openai", server, metadata=metadata)).run("Hi")
    assert [request.body["metadata"] for request in server.requests] == [metadata] * 2


async def test_asking_for_a_models_limits_first_does_not_skip_its_checks():
    model = litellm_model("nosuchprovider/model")
    await model.info()
    with pytest.raises(ModelFailure, match="litellm has no provider"):
        await model.prepare()


@pytest.mark.parametrize("first", ["", "models.model_info('openai:o3')"], ids=["imported by it", "imported by us"])
def test_the_applications_own_prices_count_and_are_not_remembered(first, start, tmp_path):
    prices = "import litellm; litellm.register_model({'gpt-4.1-mini': {'output_cost_per_token': 1.0}})"
    offline = {"LITELLM_OFFLINE_MODE": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "true"}
    _, ((costs, _), _) = start(f"{first}\n{prices}", **offline)
    assert costs[0] == pytest.approx(50, abs=0.01)
    assert start(**offline)[1][0][0][0] < 0.01 if first else not list(tmp_path.rglob("*.answer"))


def test_the_applications_own_litellm_is_left_as_it_was(server, tmp_path):
    server.default = Answer("Hi.", usage=None)
    code = f"""
        import logging, os, litellm
        from spanwise import Agent, models

        def state():
            settings = {{name: value for name, value in vars(litellm).items() if type(value) in (int, bool)}}
            settings = {{name: value for name, value in settings.items() if not name.startswith("_")}}
            count = litellm.token_counter("gpt-4", text="How many tokens is this?")
            return count, settings, dict(os.environ), logging.getLogger("LiteLLM").level

        before = state()
        for name in ("openai:gpt-4.1-mini", "openai/gpt-4.1-mini"):
            result = Agent(models.resolve_model(name, base_url="{server.url}", api_key="key")).run_sync("Hi")
            assert result.usage.input_tokens is None
        count, settings, *rest = state()
        assert count == before[0] > 0 and settings.items() >= before[1].items() and tuple(rest) == before[2:]
    """
    run_python(code, tmp_path, LITELLM_OFFLINE_MODE="true", LITELLM_LOCAL_MODEL_COST_MAP="true")


async def test_our_import_of_litellm_changes_none_of_its_counts(server):
    server.script("Hi.")
    await Agent(make_model("litellm", server)).run("Hi")
    assert litellm().token_counter("gpt-4", text="How many tokens is this?") > 0


def test_acompletion_takes_over_with_one_warning_if_litellm_cannot_be_asked(server, tmp_path):
    server.default = "Hi."
    code = f"""
        import litellm
        from spanwise import Agent, models

        # acompletion has its own reference to it.
        litellm.get_optional_params = lambda renamed: None
        for name in ("openai:gpt-4.1-mini", "tributary:any", "azure:any", "anthropic:claude-haiku-4-5", "gemini:any"):
            agent = Agent(models.resolve_model(name, base_url="{server.url}", api_key="key"))
            assert agent.run_sync("Hi").output == agent.run_sync("Hi").output == "Hi."
    """
    offline = ("LITELLM_OFFLINE_MODE", "LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS")
    done = run_python(code, tmp_path, **dict.fromkeys(offline, "true"))
    assert done.stderr.count("does not answer as expected") == 1
    assert len(server.requests) == 10 and not any("aiohttp" in each.headers["user-agent"] for each in server.requests)


@pytest.mark.parametrize("prefix", ["openai", "azure", "anthropic", "gemini", "vertex_ai"])
async def test_every_listed_price_is_summed_as_litellm_sums_it(prefix):
    rows = litellm().model_cost.items()
    names = [
        name
        for name, row in rows
        if row.get("litellm_provider", "").split("-")[0] == prefix and row.get("mode") in ("chat", "responses")
    ]
    checked = 0
    for name in (name.removeprefix(f"{prefix}/") for name in names):
        listing = LitellmTable(prefix).listing(name)
        for given in (1000, 150_000, 300_000) if listing.prices else ():
            read, written = (300 * bool(price) for price in (listing.prices.cache_read, listing.prices.cache_write))
            counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
            theirs = litellm().cost_per_token(f"{prefix}/{name}", given, 500, custom_llm_provider=prefix, **counts)
            assert listing.cost(Usage(given, 500, read, written)) == pytest.approx(sum(theirs)), (name, given)
            checked += 1
    assert checked > 20


async def test_a_service_tier_has_its_own_price(server):
    server.default = Answer("Hi.", usage=(1000, 0, 0, 0))
    costs = [
        (await Agent(make_model("openai", server, name="o3", service_tier=tier)).run("Hi")).usage.cost
        for tier in ("auto", "flex")
    ]
    assert costs == pytest.approx([0.002, 0.001])


def bedrock_event(kind, payload):
    """One message of AWS's binary event stream."""
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(text)) + text.encode()
        for name, text in fields.items()
    )
    body = json.dumps(payload).encode()
    message = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


@pytest.mark.parametrize("counted", [True, False])
async def test_a_wire_that_only_litellm_can_read_keeps_its_usage_and_gets_none_invented(counted, server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    events = [
        ("messageStart", {"role": "assistant"}),
        ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Hi."}}),
        ("messageStop", {"stopReason": "end_turn"}),
        *[("metadata", {"usage": {"inputTokens": 7, "outputTokens": 2, "totalTokens": 9}, "metrics": {}})] * counted,
    ]
    server.script(Raw([bedrock_event(*event) for event in events], content_type="application/vnd.amazon.eventstream"))
    account = {"aws_access_key_id": "an-id", "aws_secret_access_key": KEY, "aws_region_name": "us-east-1"}
    model = litellm_model("bedrock/amazon.nova-lite-v1:0", base_url=server.url, **account)
    *_, response = await collect(model.stream(ModelRequest(None, [InputText("Hi")])))
    assert (response.text, response.usage.total_tokens) == ("Hi.", 9 if counted else None)
    assert KEY not in server.requests[0].text


@pytest.mark.parametrize("route", ["gemini", "litellm_gemini"])
async def test_audio_has_its_own_price(route, server):
    details = [{"modality": "TEXT", "tokenCount": 100}, {"modality": "AUDIO", "tokenCount": 900}]
    counts = {"promptTokenCount": 1000, "candidatesTokenCount": 10, "promptTokensDetails": details}
    answer = {"content": {"parts": [{"text": "A song."}]}, "finishReason": "STOP"}
    server.script(Raw([encode({"candidates": [answer], "usageMetadata": counts})]))
    cost = (await Agent(make_model(route, server)).run("Hi")).usage.cost
    assert cost == pytest.approx((100 * 0.3 + 900 * 1 + 10 * 2.5) / 1e6)


def test_the_cache_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(answers, "_MAX_FILES", 10)
    for number in range(25):
        model_info(f"openai:unlisted-{number}")
    assert 0 < len(list(tmp_path.rglob("*.answer"))) <= 10


@pytest.mark.parametrize("route", ["litellm", "litellm_anthropic", "litellm_gemini"])
async def test_an_answer_that_litellm_gives_up_on_midway_is_no_answer(route, server, monkeypatch):
    monkeypatch.setattr(litellm(), "post_call_rules", [lambda input: "forbidden" not in input])
    # In one piece, so that the provider has finished before litellm refuses.
    events = FORMATS[wire_format(route)](Answer("The word forbidden is here."), {"model": "any"})
    server.script(Raw([b"".join(map(encode, events))]))
    with pytest.raises(ModelFailure, match="post-call-rule"):
        await collect(make_model(route, server).stream(ModelRequest(None, [InputText("Hi")])))
