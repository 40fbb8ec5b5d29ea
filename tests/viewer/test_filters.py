import time

import pytest

from tests.viewer.driving import listed, run, stats
from tests.viewer.recording import EPOCH, greeting, set_attributes, trip


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("filters") / "spans.jsonl"
    recent = greeting(at=int(time.time() - 600) * 1000 - EPOCH // 10**6, tokens=(9000, 1))
    set_attributes(recent.spans[0], {"Tenant": "Acme Ltd", "seats": 3, "trial": True, "tags": ["beta", "eu"]})
    trip().score("helpful", 0.5).score("Tone", label="Curt").write(path)
    greeting(at=1000, name="breaker", end=5000, error="auth").score("helpful", error="Timeout").write(path)
    with path.open("a") as file:
        file.write(recent.score("helpful", 1).lines().replace('"shop"', '"kiosk"'))
    return path


@pytest.mark.parametrize(
    ("where", "agents"),
    [
        ("", "planner breaker greeter"),
        ("since:1h", "greeter"),
        ("since:5m", ""),
        ("cost>0.01", "greeter"),
        ("cost<$0.01", "planner"),
        ("tokens>5,000", "greeter"),
        ("tokens>=9.001k", "greeter"),
        ("duration<=1s", "planner greeter"),
        ("<1s", "greeter"),
        ("service:KIOSK", "greeter"),
        ("attr:service.name=shop", "planner breaker"),
        ('attr:tenant="acme ltd"', "greeter"),
        ("attr:tenant=acme", ""),
        ("attr:tenant", "greeter"),
        ("attr:seats=3.0 attr:trial=true attr:tags=eu", "greeter"),
        ("score:helpful<1", "planner"),
        ("score:helpful>=0.5", "planner greeter"),
        ("score:helpful", "planner breaker greeter"),
        ("score:tone=curt", "planner"),
        ("-score:tone", "breaker greeter"),
        ("-status:error -água", "greeter"),
        ('-"hello there"', "planner"),
        ("-tool:weather", "breaker greeter"),
        ('"error:"', ""),
        ('"OR" trip', "planner"),
        ('plan "12:30"', ""),
    ],
)
def test_terms(where, agents, path):
    assert [each["agent"] for each in listed(path, "--where", where)] == agents.split()


@pytest.mark.parametrize(
    "where",
    [
        *("status:failed", "status:r", "agnet:x", "costs>1", "-agnet:x", "tenant=acme"),
        *("cost>cheap", "cost>0,010", "tokens:5", "since:yesterday", ">2", "attr:", "attr:n>1", "score:helpful<low"),
        *("!tool:weather", "--status:error", "(status:error", "user-id=7", "status:ok OR status:error", "NOT hotel"),
        "'two words'",
    ],
)
@pytest.mark.parametrize("command", ["list", "view"])
def test_a_term_that_is_not_understood_is_an_error(command, where, path):
    refusal = run(command, path, "--where", where, status=2)
    assert refusal.stdout == "" and ("The terms are words" in refusal.stderr or "Error: write " in refusal.stderr)


def test_every_command_takes_the_filter(path):
    assert stats(path, "--where", "status:recovered")["input_tokens"] == 600
    assert stats(path, "--where", "agent:e", "--where", "-agent:planner")["traces"] == 2
    assert "breaker" in run("tree", path, "--where", "-since:1h", "--trace", "last").stdout
    assert run("export", path, "--where", "error:auth", "--format", "markdown").stdout.count("# Trace of") == 1


def test_when_nothing_matches(path):
    nothing = run("stats", path, "--where", "nowhere", "--json")
    assert '"traces": 0' in nothing.stdout and "No trace matches" in nothing.stderr
    assert "no trace matches" in run("export", path, "--where", "nowhere", "--format", "html", status=2).stderr
