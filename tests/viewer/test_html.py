"""The HTML export, in a real browser."""

import pytest

from tests.support.checks import program
from tests.viewer.browser import chromium
from tests.viewer.driving import run
from tests.viewer.recording import Recording, greeting, trip
from tests.viewer.test_untrusted_text import hostile

pytestmark = pytest.mark.integration
MARKUP = "</script><!--<script><img src=picture.png onerror=window.ran=1><script>window.ran=1</script>\u202e&lt;"
SELECTED = '#rows [aria-selected="true"]'


@pytest.fixture(scope="module")
def browser():
    with chromium(program("chromium")) as tab:
        yield tab


@pytest.fixture
def opened(browser, save, tmp_path):
    page = tmp_path / "export.html"

    def opened(*recordings):
        page.write_text(run("export", *map(save, recordings), "--format", "html").stdout)
        browser.open(page)
        return browser

    yield opened
    assert [each["request"]["url"] for each in browser.heard("Network.requestWillBeSent")] == [page.as_uri()]
    assert not browser.heard("Runtime.exceptionThrown") and not browser.heard("Log.entryAdded")


def test_the_tree_waterfall_findings_and_conversation(opened):
    tab = opened(trip())
    assert "planner  ! recovered  1.00s · 660 tokens · $0.0066" in tab.text("h1")
    assert "ANSWER" in tab.text("#page") and "Go in May." in tab.text("#page")
    tab.click("#findings button", "Slowest")
    assert "■ search" in tab.text(SELECTED) and "120 euros" in tab.text("#page")
    lane, bar = (tab.evaluate(f"document.querySelector('{SELECTED} .{part}').offsetWidth") for part in ("lane", "bar"))
    assert bar / lane == pytest.approx(0.4, abs=0.01)
    tab.click("#show-conversation")
    assert "Agent scout" in tab.text("#page")


def test_keys_folding_search_and_choosing_a_trace(opened):
    tab = opened(trip(), greeting(at=9))
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "ArrowLeft"):
        tab.press(key)
    assert "ask_scout" in tab.text(SELECTED) and "◆ scout" not in tab.text("#rows")
    tab.click("#search")
    tab.send("Input.insertText", text="EUROS")
    assert "■ search" in tab.text("#rows") and "■ weather" not in tab.text("#rows")
    tab.evaluate("traces.selectedIndex = 1; traces.dispatchEvent(new Event('change'))")
    assert "◆ greeter" in tab.text(SELECTED)
    tab.click("#messages")
    assert "» user Hello there." in tab.text("#rows")


def test_hostile_text_stays_text_on_every_page(opened):
    tab = opened(hostile(MARKUP), hostile(MARKUP))
    spelled = MARKUP.replace("\u202e", "\\u202e")
    tab.click("#messages")
    for number in range(tab.evaluate("rows.children.length")):
        tab.click(f'#rows [data-number="{number}"] .lane')
        assert spelled in tab.text("#page")
        assert tab.evaluate("[window.ran, document.querySelectorAll('img, main script').length]") == [None, 0]
    tab.click("#show-conversation")
    assert all(spelled in tab.text(part) for part in ("h1", "#page", "#findings"))


def test_a_large_trace_draws_only_what_is_in_view_and_reaches_its_end(opened):
    recording = Recording()
    agent = recording.agent("top", 0, 9000, "Go.")
    for number in range(2500):
        agent.tool((f"c{number}", f"step_{number}", {}), number, number + 1)
    tab = opened(recording)
    assert tab.evaluate("document.querySelectorAll('*').length") < 3000
    tab.press("End")
    assert "step_2499" in tab.text(SELECTED)
