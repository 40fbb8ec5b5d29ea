"""One trace on the screen."""

import gc
import json
import os
import time
import weakref

import pytest

from tests.viewer.driving import viewing
from tests.viewer.recording import EPOCH, Recording, greeting, request, set_attributes, trip


@pytest.fixture
async def viewer(save):
    async with viewing(save(trip()), size=(200, 60)) as viewer:
        await viewer.shows("◆ scout", "Costliest")
        yield viewer


async def test_kinds_and_trouble_are_told_apart_without_colour(viewer):
    await viewer.shows("◆ planner", "● large #1 ✗ rate_limit", "● mini #1 ↪ fallback", "■ weather ∥ ✗", "» user")
    assert viewer.selected.split()[2:6] == ["1.00s", "440", "660", "$0.0066"]


async def test_folding(viewer):
    await viewer.press("m", "j", "j", "j", "space")
    await viewer.shows("ask_scout +9", without=["◆ scout", "» user"])
    await viewer.press("right", "right")
    await viewer.selects("◆ scout")
    await viewer.press("left", "left")
    await viewer.selects("■ ask_scout")
    await viewer.press("+")
    await viewer.shows("■ search")
    await viewer.press("j", "-")
    await viewer.selects("ask_scout +9")


async def test_zoom_and_critical_path(viewer):
    await viewer.press("m", "c")
    await viewer.shows("* critical path")
    assert "*" in viewer.lines[viewer.row_of("■ search")]
    assert "*" not in viewer.lines[viewer.row_of("■ weather")]
    await viewer.press("j", "j", "j", "j", "z")
    await viewer.shows("zoomed", without=["■ weather"])
    assert "570ms" in viewer.lines[1]
    await viewer.press("escape")
    await viewer.shows("■ weather")
    assert "◆ scout" in viewer.selected


async def test_findings_jump_to_their_spans_even_when_folded_away(viewer):
    await viewer.press("space")
    for span in ("■ weather", "● large", "■ search", "330"):
        await viewer.press("f")
        await viewer.selects(span)
    await viewer.press("F")
    await viewer.selects("■ search")
    await viewer.pilot.click(offset=(5, viewer.row_of("Retries")))
    await viewer.selects("● large")
    for span in ("■ weather", "● large", "■ weather"):
        await viewer.press("e")
        await viewer.selects(span)


async def test_the_pages_of_a_model_call(viewer):
    await viewer.shows("Be brief.", "Go in May.", "its own  400 in")
    await viewer.press("m", "G")
    await viewer.shows("NEW IN THIS TURN  after 3 earlier items", "error weather", "RESPONSE", without=["Plan a trip."])
    await viewer.press("2")
    await viewer.shows("Be brief.", "Finds.", "Plan a trip.", "Hotel Água.", without=["Go in May.", "only a preview"])
    await viewer.press("y")
    await viewer.shows("Copied")
    assert 'call weather\n{\n  "city": "Lisbon"\n}\n' in viewer.app.clipboard
    await viewer.pilot.click(offset=(viewer.lines[1].index("Attributes"), 1))
    await viewer.shows("spanwise.attempt.reason", "service.name  shop")


async def test_search_keeps_ancestors(viewer):
    await viewer.press("/", *"EUROS")
    await viewer.shows("1 found", "◆ planner", "■ ask_scout", "◆ scout", "■ search", without=["■ weather", "● mini"])
    await viewer.selects("» result")
    await viewer.press("enter", "g", "n")
    await viewer.selects("» result")
    await viewer.press("escape")
    await viewer.shows("■ weather")
    assert "120 euros" in viewer.selected
    await viewer.press("/", *"zz", "enter", "n", "z", "space", "y", "j")
    await viewer.shows("0 found")
    await viewer.press("e")
    await viewer.selects("■ weather")


async def test_without_content_it_says_how_to_capture_it(save):
    async with viewing(save(trip(capture=False))) as viewer:
        await viewer.shows("capture_content=True")


async def test_a_long_message_can_be_read_to_its_end_on_a_small_screen(save):
    async with viewing(save(greeting(question="word 漢字 " * 20_000 + "FINIS")), size=(80, 24)) as viewer:
        await viewer.shows("◆ greeter", "CONVERSATION", "m shows messages", without=["» user"])
        await viewer.press("enter", "G")
        await viewer.shows("FINIS", "Hi.", without=["● mini"])
        await viewer.press("g", "escape")
        await viewer.shows("● mini", "CONVERSATION")


async def test_new_spans_leave_selection_folds_and_scroll_alone(tmp_path):
    recording = Recording()
    root = recording.span("root", None, 0, 999)
    for number in range(60):
        recording.span("inner", recording.span(f"step {number}.", root, 500 + number, 600), 500 + number, 600)
    async with viewing(recording.write(tmp_path / "spans.jsonl"), size=(80, 24)) as viewer:
        await viewer.shows("step 0.")
        await viewer.press("G", "k", "k", "k", "space")
        await viewer.selects("step 58. +1")
        before = [line[:30] for line in viewer.lines[2:10]]
        recording.spans = []
        for number in range(100):
            recording.span("early", root, number, 2000)
        recording.write(tmp_path / "spans.jsonl")
        await viewer.shows("2.00s")
        await viewer.pilot.pause()
        assert [line[:30] for line in viewer.lines[2:10]] == before
        assert "step 58. +1" in viewer.selected


async def test_a_running_span_grows_and_then_finishes(tmp_path):
    now = int(time.time()) + 60  # in the future, so that a slow test cannot make it stale
    recording = Recording(at=(now - 2) * 1000 - EPOCH // 10**6)
    recording.agent("top", 0, None, "Go.").tool(("a", "slow", {"n": 1}), 0, None)
    unfinished = recording.write(tmp_path / "a.unfinished.jsonl")
    os.utime(unfinished, (now, now))
    async with viewing(tmp_path) as viewer:
        await viewer.shows("■ slow ▶ running", "2.00s")
        os.utime(unfinished, (now + 40, now + 40))
        await viewer.shows("waiting on slow in top for 42.0s")
        unfinished.unlink()
        finished = [{**span, "endTimeUnixNano": recording.time(50_000)} for span in recording.spans]
        (tmp_path / "a.otlp.jsonl").write_text(json.dumps(request(finished)))
        await viewer.shows("✓ ok", "50.0s", without=["running", "waiting"])


async def test_search_scrolls_the_detail_to_its_match(save):
    async with viewing(save(greeting(question="word " * 20_000 + "a needle here" + " word" * 2000))) as viewer:
        await viewer.shows("CONVERSATION")
        await viewer.press("/", *"needle")
        await viewer.shows("1 found", "needle here")
        await viewer.press("enter", "tab", "g")
        await viewer.shows("MESSAGE", without=["needle here"])


async def test_a_match_that_the_page_does_not_show_leaves_it_at_its_top(save):
    recording = greeting(question="word " * 2000)
    set_attributes(recording.spans[0], {"tenant": "acorn"})
    async with viewing(save(recording)) as viewer:
        await viewer.shows("CONVERSATION")
        await viewer.press("/", *"acorn")
        await viewer.shows("1 found", "CONVERSATION")


async def test_a_small_screen_says_how_many_findings_there_are(save):
    async with viewing(save(trip()), size=(80, 24)) as viewer:
        await viewer.shows("4 findings", "Retries", without=["Slowest"])
        await viewer.press("F")
        await viewer.shows("Costliest")


async def test_no_color_leaves_the_terminals_own_colours_and_reverses_the_selection(save, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with viewing(save(trip()), size=(120, 80)) as viewer:
        await viewer.shows("Costliest")
        strips = viewer.app.screen._compositor.render_strips()
        styles = [segment.style for strip in strips for segment in strip if segment.style]
        assert all(colour.is_default for style in styles for colour in (style.color, style.bgcolor) if colour)
        reversed_rows = [strip.text for strip in strips if any(s.style.reverse and s.text.strip() for s in strip)]
        assert reversed_rows == [viewer.selected]
        await viewer.press("/", "x")
        assert any(segment.style.reverse for segment in viewer.app.screen._compositor.render_strips()[-2])


async def test_the_light_theme_leaves_no_cell_unpainted(viewer):
    await viewer.press("T")
    strips = viewer.app.screen._compositor.render_strips()
    assert all(min(segment.style.bgcolor.triplet) > 150 for strip in strips for segment in strip if segment.text)


async def test_garbage_is_collected_while_the_viewer_runs_and_after(save):
    async with viewing(save(trip())) as viewer:
        await viewer.shows("Costliest")
        cycles = [Recording() for _ in range(30_000)]
        for each in cycles:
            each.spans.append(each)
        watched = weakref.ref(each)
        del cycles, each
        await viewer.until(lambda: watched() is None)
    assert gc.isenabled()
