"""The list of traces, and following files."""

import json
import os
import threading

import pytest

from agent_trace.sources import files
from tests.viewer.driving import replay, viewing
from tests.viewer.recording import conversation, greeting, request, set_attributes, trip

NAMES = ("planner", "greeter", "breaker")


@pytest.fixture
def three(tmp_path):
    chatty = greeting(at=2000, tokens=(9000, 1))
    set_attributes(chatty.spans[0], {"gen_ai.conversation.id": "Chat-7"})
    for recording in (trip(), chatty, greeting(at=1000, name="breaker", end=5000, error="auth")):
        recording.write(tmp_path / "spans.jsonl")
    return tmp_path


async def lists(viewer, *names):
    await viewer.until(lambda: tuple(name for line in viewer.lines[2:6] for name in NAMES if name in line) == names)


@pytest.mark.parametrize("size", [(80, 24), (200, 60)])
async def test_rows_and_sorting(size, three):
    async with viewing(three, size=size) as viewer:
        await lists(viewer, "greeter", "breaker", "planner")
        assert viewer.lines[4].split()[-7:] == ["planner", "Plan", "a", "trip.", "1.00s", "660", "$0.0066"]
        assert [line[1] for line in viewer.lines[2:5]] == ["✓", "✗", "!"]
        await viewer.press("s")
        await lists(viewer, "breaker", "planner", "greeter")
        await viewer.press("s", "S")
        await lists(viewer, "breaker", "planner", "greeter")
        await viewer.shows("tokens↑")
        await viewer.pilot.click(offset=(viewer.lines[1].index("name"), 1))
        await lists(viewer, "breaker", "greeter", "planner")


async def test_filters(three):
    async with viewing(three) as viewer:
        await viewer.shows("3 traces")
        for query, names in {
            "água": ["planner"],
            "agent:scout": ["planner"],
            "status:error": ["breaker"],
            "model:large": ["planner"],
            "conversation:chat-7": ["greeter"],
            "tool:weather": ["planner"],
            '"hello there" >2s': ["breaker"],
            "duration:<500ms": ["greeter"],
            "error:timeout": ["planner"],
            "tool:scout nothing": [],
        }.items():
            await viewer.press("/")
            viewer.app.focused.value = query
            await lists(viewer, *names)
            await viewer.press("escape")
            await lists(viewer, "greeter", "breaker", "planner")
        await viewer.press("/", ">", "2")
        await viewer.shows("write a duration as")
        await viewer.press("s", "q", "backspace", "enter")
        await lists(viewer, "breaker")
        await viewer.press("escape", "!")
        await lists(viewer, "breaker", "planner")
        await viewer.shows("2 of 3 traces")


async def test_the_cause_is_one_key_from_the_list_and_the_mouse_opens_too(three):
    async with viewing(three) as viewer:
        await viewer.shows("3 traces", "breaker")
        await viewer.press("j", "e")
        await viewer.selects("● mini #1 ✗ auth")
        await viewer.shows("Root cause", "in app.py")
        await viewer.press("escape")
        await viewer.selects("breaker")
        await viewer.pilot.double_click(offset=(30, viewer.row_of("planner")))
        await viewer.shows("◆ scout")


async def test_opening_at_a_chosen_trace(three):
    async with viewing(three, trace="last") as viewer:
        await viewer.shows("◆ greeter")
    async with viewing(three, trace="xyz") as viewer:
        await viewer.shows("no trace id starts", "3 traces")


async def test_totals_help_and_theme(three):
    async with viewing(three, size=(80, 24)) as viewer:
        await viewer.shows("3 traces", "planner")
        await viewer.press("t")
        await viewer.shows("9,600 in", "p50", "p95", "◆ scout", "● large", "■ weather")
        await viewer.press("escape", "?")
        await viewer.shows("the root cause", "in parallel")
        await viewer.press("T", "?")
        await viewer.shows("3 traces")
        assert not viewer.app.current_theme.dark


async def test_diff_side_by_side(save):
    async with viewing(save(trip(at=5)), save(trip(city="Porto"))) as viewer:
        await viewer.shows("2 traces", "planner")
        await viewer.press("d")
        await viewer.shows("choose the other trace")
        await viewer.press("j", "d")
        await viewer.shows("First divergence: model mini in planner, call 2: answer changed", "tokens 660 → 660")
        await viewer.press("n")
        await viewer.shows('-   "city": "Lisbon"', '+   "city": "Porto"')
        assert viewer.selected.count("■ weather") == 2


async def test_one_key_saves_a_replay_fixture_and_never_overwrites(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recording = trip()
    path, name = save(recording), f"replay-{recording.trace_id[:8]}"
    (tmp_path / f"{name}.json").write_text("mine")
    async with viewing(path) as viewer:
        await viewer.shows("◆ scout")
        await viewer.press("r")
        await viewer.shows(f"Saved {name}-2.json")
    assert json.loads((tmp_path / f"{name}-2.json").read_text()) == replay(path)
    assert (tmp_path / f"{name}.json").read_text() == "mine"


async def test_a_directory_is_followed_through_growth_rotation_truncation_and_deletion(tmp_path):
    log = tmp_path / "spans.jsonl"
    async with viewing(tmp_path) as viewer:
        await viewer.shows("Waiting for traces", "spanwise demo")
        lines = greeting(name="first").lines().splitlines(True)
        log.write_text(lines[2] + lines[0][:50])
        await viewer.shows("first", "skipped 1 record")
        with log.open("a") as file:
            file.write(lines[0][50:] + lines[1] + lines[3])
        await viewer.shows("first", "Hello there.", without=["skipped"])
        log.rename(tmp_path / "spans.jsonl.1")
        greeting(at=1, name="second").write(log)
        await viewer.shows("second")
        log.write_text(greeting(at=2, name="rewritten").lines())
        await viewer.shows("rewritten", "3 traces")
        assert "first" in viewer.selected
        log.unlink()
        await viewer.shows("first", " 1 trace ", without=["second", "rewritten"])
        await viewer.press("enter")
        await viewer.shows("Hello there.", "Hi.")


async def test_rows_and_progress_show_while_loading(three):
    class SlowSource:
        name, finish = "slow", threading.Event()

        def poll(self, wait):
            yield 0.5
            self.finish.wait(60)

    async with viewing(three, sources=[SlowSource()]) as viewer:
        await viewer.shows("planner", "75%")
        SlowSource.finish.set()
        await viewer.shows("planner", without=["%"])


async def test_a_refused_file_does_not_keep_the_others_out(tmp_path):
    greeting().write(tmp_path / "good.jsonl")
    os.utime(tmp_path / "good.jsonl", (1, 1))
    (tmp_path / "bad.jsonl.gz").write_bytes(b"\x1f\x8b" + b"junk" * 9)
    async with viewing(tmp_path, size=(200, 60)) as viewer:
        await viewer.shows("greeter", "bad.jsonl.gz")


async def test_a_large_file_overwritten_in_place_says_so(save, monkeypatch):
    monkeypatch.setattr(files, "_IN_PLACE_BYTES", 0)
    path = save(json.dumps(request(greeting().spans + greeting(at=1, name="other").spans)))
    async with viewing(path) as viewer:
        await viewer.shows("greeter", "other")
        path.write_text("")
        await viewer.press("enter")
        await viewer.shows("is damaged", "overwritten (")


async def test_a_narrow_diff_still_says_what_it_could_not_compare(save):
    async with viewing(save(trip(capture=False)), save(greeting(at=5000)), size=(80, 24)) as viewer:
        await viewer.shows("planner", "greeter")
        await viewer.press("d", "j", "d")
        await viewer.shows("First divergence", "names and outcomes only for 1 step")


async def test_a_failed_trace_shows_its_error_and_scores_sort(three):
    greeting(at=3000, name="liked").score("helpful", 1).write(three / "more.jsonl")
    greeting(at=-9, name="disliked").score("helpful", 0).write(three / "more.jsonl")
    async with viewing(three, size=(80, 24)) as viewer:
        await viewer.shows("✗ auth: it broke", "helpful=1")
        await viewer.pilot.click(offset=(viewer.lines[1].index("scores"), 1))
        await viewer.selects("helpful=0")


async def test_a_filter_from_the_command_line_and_one_that_is_not_understood(three):
    async with viewing(three, size=(80, 24), where="-status:error") as viewer:
        await lists(viewer, "greeter", "planner")
        await viewer.press("/", *" cots>1")
        await viewer.shows("'cots>1' is not a filter term", "-term to", without=["No trace matches"])


async def test_a_row_of_the_totals_leads_to_its_slowest_call(save):
    recordings = [greeting(at=ms, end=ms, question=f"For {ms}.") for ms in (100, 900, 300)]
    async with viewing(save("".join(each.lines() for each in recordings)), size=(80, 24)) as viewer:
        await viewer.shows("3 traces", "greeter")
        await viewer.press("t")
        await viewer.selects("◆ greeter")
        await viewer.press("j")
        await viewer.selects("● mini")
        await viewer.press("enter")
        await viewer.shows("3 calls, slowest first")
        assert [line.strip("▌ ").split()[0] for line in viewer.lines[2:5]] == ["900ms", "300ms", "100ms"]
        await viewer.press("enter")
        await viewer.selects("● mini #1")
        await viewer.shows("For 900.")


async def test_conversations_are_grouped_joined_and_stepped_through(tmp_path):
    runs = conversation(["First?", "Second?", "Third?"])
    for recording in (*runs[:2], greeting(at=-5000)):
        recording.write(tmp_path / "spans.jsonl")
    async with viewing(tmp_path) as viewer:
        await viewer.shows("3 traces", "Second?")
        await viewer.press("c")
        await viewer.shows("3 traces in 2 conversations", without=["Second?"])
        await viewer.selects("2 First?")
        assert "220" in viewer.selected
        await viewer.press("enter")
        await viewer.shows("Conversation chat-1", "Run 2 of 2")
        runs[2].write(tmp_path / "spans.jsonl")
        await viewer.shows("Run 3 of 3", "▎ Third?")
        assert [viewer.text.count(f"▎ {said}") for said in ("Be brief.", "First?", "Answer 1.")] == [1, 1, 1]
        await viewer.press("]")
        await viewer.shows("Run 2 of 3", without=["Run 1 of 3"])
        await viewer.press("enter")
        await viewer.shows("◆ host", "run 2 of 3")
        await viewer.press("]")
        await viewer.shows("run 3 of 3", "Answer 3.")
        await viewer.press("]")
        await viewer.shows("No later run")


async def test_a_conversations_totals_say_when_they_leave_a_call_out(save):
    first, second = conversation(["Hello.", "Again."])
    unreported = dict.fromkeys(("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens", "spanwise.cost"))
    set_attributes(second.named("chat mini")[0], unreported)
    async with viewing(save(first.lines() + second.lines())) as viewer:
        await viewer.shows("Again.")
        await viewer.press("c")
        await viewer.shows("1 conversation", "110+", "$0.0011+")
        await viewer.press("enter")
        await viewer.shows("110+ tokens · $0.0011+")
