"""`compare`, and how often it is wrong."""

import json
import random
import shlex
from itertools import permutations
from statistics import fmean

import pytest
from click.testing import CliRunner

from agent_trace.analysis.intervals import difference_interval
from agent_trace.cli import main
from tests.viewer.driving import listed, run, viewing
from tests.viewer.recording import Recording, conversation, greeting, trip


def scored(case, scores, *, runs=0, version="v", digest="d", error=None, end=100, tokens=(100, 10)):
    recording = Recording()
    fields = {"case": str(case), "case_digest": digest, "version": version, "runs": runs, "scorers": list(scores)}
    root = recording.span(
        "case",
        None,
        0,
        end,
        {"spanwise.type": "custom"} | {f"spanwise.eval.{key}": value for key, value in fields.items()},
    )
    agent = recording.agent("shop", 0, end, f"Case {case}", root, error)
    agent.chat(0, end, f"It scores {scores}.", tokens=tokens, error=error)
    for name, value in scores.items():
        if value != "absent":
            recording.score(name, value, error="KeyError" if value is None else None)
    return recording.lines()


def evaluation(values, repeats=1, **options):
    return "".join(
        scored(case, {"good": value}, **options) for case, value in enumerate(values) for _ in range(repeats)
    )


@pytest.fixture
def compare(save):
    def compare(before, after, status=0):
        return json.loads(run("compare", save(before), save(after), "--json", status=status).stdout)

    return compare


def test_means_costs_and_flips_each_with_its_diff(save):
    before = evaluation([1] * 9 + [0])
    after = evaluation([0] * 8 + [1, 1], end=150, tokens=(200, 20))
    printed = run("compare", save(before), save(after), status=1).stdout
    rows = {line.split()[0]: line.split()[1:] for line in printed.splitlines()[:10] if line}
    assert rows["good"] == ["0.900", "0.200", "-0.700", "-1.000", "to", "-0.088", "10", "worse"]
    assert (rows["time"], rows["cost"]) == (["100ms", "150ms", "+50%"], ["$0.0011", "$0.0022", "+100%"])
    assert "good fell in 8 cases" in printed and "and 3 more" in printed and "good rose in 1 case" in printed
    command = shlex.split(printed.partition("1 → 0")[2].splitlines()[0])
    assert "answer changed" in run(*command[1:], status=1).stdout


def test_the_interval_is_bonett_and_prices_with_students_t(compare):
    # 7 cases rise and 1 falls, of 21. (8 - 2) / 23 ± 2.086 * sqrt((10 / 23 - (6 / 23) ** 2) / 23)
    found = compare(evaluation([0] * 7 + [1] * 14), evaluation([1] * 20 + [0]))["scores"]["good"]
    assert found["interval"] == pytest.approx([-0.0025, 0.5243], abs=1e-4) and found["verdict"] == "within noise"


@pytest.mark.parametrize(("cases", "bound"), [(2, 12.706), (3, 4.303), (6, 2.571), (31, 2.042), (5000, 1.962)])
def test_students_t_is_as_in_the_tables(cases, bound):
    _, high = difference_interval([([5], [5])] * cases, 0.95)
    assert high / (2**0.5 / (cases + 2)) == pytest.approx(bound, abs=1e-3)


@pytest.mark.parametrize(("cases", "repeats", "status"), [(1, 50, 0), (3, 20, 0), (5, 1, 0), (5, 20, 0), (6, 1, 1)])
def test_repeats_are_not_more_cases(cases, repeats, status, compare):
    found = compare(evaluation([1] * cases, repeats), evaluation([0] * cases, repeats), status)["scores"]["good"]
    assert (found["cases"], found["difference"], found["interval"] is None) == (cases, -1, cases == 1)


def test_a_better_version_passes(compare):
    assert compare(evaluation([0] * 9), evaluation([1] * 9))["scores"]["good"]["verdict"] == "better"


@pytest.mark.parametrize("recorded", ["absent", 1])
def test_a_failed_run_is_a_failure_whatever_its_score(recorded, compare):
    found = compare(evaluation([1] * 9), evaluation([recorded] * 9, error="server"), status=1)
    assert (found["scores"]["good"]["after"], found["after"]["failed"], found["missing"]) == (0, 1, [])


@pytest.mark.parametrize(
    ("after", "missing"),
    [
        (evaluation([1, 1, None]), "good is not scored in 1 run of B"),
        (evaluation([1, 1, "absent"]), "good is not scored in 1 run of B"),
        (evaluation([None] * 3), "no case has good in both sets"),
        (evaluation([1, 1], runs=3), "B was stopped with 1 run to go"),
        (evaluation([1, 1, "NaN"]), "good is not scored in 1 run of B"),
        (evaluation([1, 1]), "B lacks 1 case of A, or has changed it"),
    ],
    ids=range(6),
)
def test_missing_scores_are_no_pass(after, missing, compare):
    assert missing in compare(evaluation([1] * 3), after, status=2)["missing"]


def test_a_renamed_scorer_is_no_pass_but_a_new_scorer_or_case_is_only_noted(compare):
    before = scored(0, {"good": 1, "polite": 1})
    found = compare(before, scored(0, {"good": 1, "courteous": 0}), status=2)
    assert found["missing"] == ["only A has polite. Add it to B with `spanwise score`."]
    found = compare(before, "".join(scored(case, {"good": 1, "polite": 1, "new": 0}) for case in (0, 1)))
    assert found["notes"] == ["only B has new", "left out 1 case that only B has"]


def test_another_programs_score_that_is_nan_in_every_run_is_no_pass(compare):
    before, after = (greeting().score("good", 1).score("close", value).lines() for value in (1, "NaN"))
    assert "close is not scored in 1 run of B" in compare(before, after, status=2)["missing"]


def test_a_flipped_case_that_nobody_named_is_shown_by_its_input(save):
    before, after = (save(scored("0123456789ab", {"good": value})) for value in (1, 0))
    assert "  Case 0123456789ab  1 → 0" in run("compare", before, after).stdout


def test_only_the_same_cases_are_paired_and_versions_are_not_mixed(compare, save):
    found = compare(evaluation([1] * 3), evaluation([1, 1]) + scored(2, {"good": 0}, digest="edited"), status=2)
    assert found["cases"] == 2 and found["missing"] == ["B lacks 1 case of A, or has changed it"]
    for other, message in (
        (evaluation([1]) + evaluation([0], version="w"), "several evaluations"),
        (evaluation([1], digest="edited"), "share no case"),
        (scored(0, {"other": 1}), "share no score"),
    ):
        assert message in run("compare", save(evaluation([1])), save(other), status=2).stderr


def test_other_traces_are_paired_by_what_the_user_said(save):
    def chats(*values):
        turns = [*conversation(["Tea?", "Yes."]), *conversation(["Milk\x1b[2J?", "Yes."])]
        return save("".join(turn.score("thumb", value).lines() for turn, value in zip(turns, values, strict=True)))

    arguments = ("compare", chats(1, 1, 1, 1), chats(1, 1, -1, 1))
    found = json.loads(run(*arguments, "--json").stdout)["scores"]["thumb"]
    assert (found["cases"], found["after"]) == (4, 0.5) and r"Milk\x1b[2J?" in run(*arguments).stdout


KINDS = {
    "pass or fail": lambda rng, ease: float(rng.random() < ease),
    "nearly always a pass": lambda rng, ease: float(rng.random() < 0.9),
    "one to five": lambda rng, ease: 1.0 + sum(rng.random() < ease for _ in range(4)),
    "continuous": lambda rng, ease: rng.gauss(ease, 0.1),
    "skewed": lambda rng, ease: rng.lognormvariate(ease, 1),
}


def share_worse(kind, cases, repeats, trials, *, drop=0.0, spread=0.0, seed=0):
    """Cases differ in ease. In the second set each is `drop` harder, give or take `spread`."""
    rng, draw, alarms = random.Random(seed), KINDS[kind], 0
    for _ in range(trials):
        eases = [(ease := rng.uniform(0.3, 0.7), ease - drop + rng.uniform(-spread, spread)) for _ in range(cases)]
        pairs = [
            [[draw(rng, ease) for _ in range(count)] for ease, count in zip(both, repeats, strict=True)]
            for both in eases
        ]
        alarms += difference_interval(pairs, 0.95)[1] < 0
    return alarms / trials


@pytest.mark.parametrize("kind", KINDS)
def test_equal_versions_raise_a_false_alarm_no_more_often_than_claimed(kind):
    # 1 in 40, and three standard errors of 1,000 trials.
    for cases in (3, 10, 30):
        for repeats in ((1, 1), (3, 3), (1, 5)):
            assert share_worse(kind, cases, repeats, 1000) <= 0.04, (cases, repeats)


def test_the_claim_is_not_met_by_never_raising_one():
    assert 0.015 <= share_worse("pass or fail", 100, (1, 1), 3000) <= 0.035
    assert share_worse("pass or fail", 50, (3, 3), 200, drop=0.25) > 0.9


def test_versions_that_differ_by_case_but_not_on_average_are_equal_however_many_repeats():
    assert share_worse("pass or fail", 10, (40, 40), 300, spread=0.3) <= 0.04


def test_several_scores_share_the_chance_of_a_false_alarm(tmp_path):
    """Through the command. Were each of ten scores judged alone, about a sixth of these would exit 1."""
    rng, paths = random.Random(0), [tmp_path / f"{number}.jsonl" for number in range(13)]
    for path in paths:
        path.write_text("".join(scored(case, {f"s{n}": rng.randint(0, 1) for n in range(10)}) for case in range(25)))
    results = [CliRunner().invoke(main, ["compare", str(a), str(b)]).exit_code for a, b in permutations(paths, 2)]
    assert set(results) <= {0, 1} and fmean(results) <= 0.04


async def test_sorting_by_one_score(save):
    given = {"low": (0, 5), "high": (1, 2), "middle": (0.5, 1)}
    recordings = [
        greeting(at, question=name).score("good", a).score("stars", b)
        for at, (name, (a, b)) in enumerate(given.items())
    ]
    path = save(greeting(question="none", end=900).lines() + "".join(each.lines() for each in recordings))

    def order(figure):
        return [each["input"] for each in listed(path, "--sort", figure)]

    assert order("score:Stars") == ["middle", "high", "low", "none"]
    assert order("score") == ["low", "middle", "high", "none"] and order("duration")[0] == "none"
    for figure, message in (("score:star", "They have: good, stars"), ("speed", "cannot sort")):
        assert message in run("list", path, "--sort", figure, status=2).stderr
    async with viewing(path, where="-score:stars>9") as viewer:
        await viewer.shows("middle", "none")
        for keys, expected in (("s" * 7, order("score:stars")), ("S", ["low", "high", "middle", "none"])):
            await viewer.press(*keys)
            await viewer.until(lambda expected=expected: sorted(expected, key=viewer.row_of) == expected)


def test_a_trace_with_no_content_is_no_case(save):
    refused = run("export", save(trip(capture=False)), "--format", "dataset", status=2)
    assert "no input was recorded" in refused.stderr and "capture_content=True" in refused.stderr and not refused.stdout
