import json

import pytest
from markdown_it import MarkdownIt

from tests.viewer.driving import run, viewing
from tests.viewer.recording import Recording, set_attributes

HOSTILE = "[/][b \x1b]8;;x\x07\x9b2J\u202e"
SPELLED = r"[/][b \x1b]8;;x\x07\x9b2J\u202e"
MARKUP = "`` <img src=x> [link](x)\n```\n# [/test] heading\n<script>"


def hostile(text, answer="ok"):
    recording, call = Recording(), (text, text, {text: text})
    agent = recording.agent(text, 0, 30, text, instructions=text, error=text)
    agent.chat(0, 10, text + answer, [call], model=text)
    agent.tool(call, 10, 20, text, error=text)
    set_attributes(agent.span, {"gen_ai.conversation.id": text, "spanwise.handoff.missing": text})
    documents = json.dumps([{"id": text, "content": text, "metadata": text}])
    retrieval = {"gen_ai.operation.name": "retrieval", "gen_ai.retrieval.documents": documents}
    recording.span(text, agent.span, 20, 21, retrieval)
    sent_back = {"spanwise.type": "custom", "spanwise.answer.check": text, "spanwise.answer.problem": json.dumps(text)}
    recording.span("answer sent back", agent.span, 21, 21, sent_back)
    recording.log(agent.span, 1, "", text)
    return recording.score(text, label=text, explanation=text, error=text)


def is_inert(output):
    return not set(output) & set("\x1b\x07\x9b\u202e")


@pytest.mark.parametrize(
    "command",
    [
        *(command + option for command in ("tree", "stats", "list", "show") for option in ("", " --json")),
        "show --conversation",
        *(f"export --format {layout}" for layout in ("markdown", "html", "replay", "otlp")),
    ],
)
def test_no_report_passes_on_a_control_character(command, save):
    output = run(*command.split(), save(hostile(HOSTILE))).stdout
    assert "[/][b " in output
    assert is_inert(output)


def test_nor_does_a_diff_or_an_error(save):
    assert is_inert(run("diff", save(hostile(HOSTILE)), save(hostile(HOSTILE, "no")), status=1).stdout)
    recording = hostile(HOSTILE)
    del recording.spans[0]["endTimeUnixNano"]
    assert SPELLED in run("export", save(recording), "--format", "replay", status=2).stderr


def test_json_keeps_the_text_exactly(save):
    assert json.loads(run("export", save(hostile(HOSTILE)), "--format", "replay").stdout)["runs"][0]["agent"] == HOSTILE


def test_markdown_renders_none_of_it(save):
    html = MarkdownIt().render(run("export", save(hostile(MARKUP)), "--format", "markdown").stdout)
    assert "&lt;script&gt;" in html
    assert not [tag for tag in ("<img", "<a ", "<script", "<h1>[") if tag in html]


async def test_every_view_shows_it_as_text(save):
    first, second = hostile(HOSTILE), hostile(HOSTILE, "no")
    for recording in (first, second):
        del recording.spans[0]["endTimeUnixNano"]
    async with viewing(save(first), save(second), size=(200, 60)) as viewer:
        await viewer.shows("2 traces", SPELLED)
        for keys, sign in [
            (["t"], "p95"),
            (["enter"], "slowest first"),
            (["escape", "escape", "C"], "2 runs"),
            (["escape", "d", "j", "d"], "First divergence"),
            (["escape", "enter"], "SCORES"),
            (["2"], "INSTRUCTIONS"),
            (["3"], "RESOURCE"),
            (["y"], "Copied"),
            (["r"], "is unfinished"),
        ]:
            await viewer.press(*keys)
            await viewer.shows(sign, SPELLED)
            assert is_inert(viewer.text + viewer.app.clipboard)
