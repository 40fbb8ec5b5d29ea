"""spanwise's own attributes. docs/trace-format.md describes them."""

from msgspec import Struct
from msgspec.structs import replace

from agent_trace.dialects.dialect import FRAMEWORK, Dialect, is_true, to_count
from agent_trace.dialects.items import Item, from_message
from agent_trace.spans import Attributes, Event, Facts, Kind, SpanData
from agent_trace.text import as_text, parsed, parsed_any

MESSAGE_CONTENT = "spanwise.message.content"
SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"
TOOL_DEFINITIONS = "gen_ai.tool.definitions"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
TOOL_RETRY_EVENT = "spanwise.tool.retry"
_WAITS = {"backoff": Kind.BACKOFF, "wait for slot": Kind.WAIT}


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    return replace(
        facts,
        kind=_WAITS.get(facts.name, facts.kind) if facts.kind is Kind.OTHER else facts.kind,
        from_spanwise=True,
        unread="",
        names_active_agent=bool(facts.agent) and facts.kind in (Kind.MODEL, Kind.TOOL),
        turn=to_count(attributes.get("spanwise.turn")) or 0,
        cancelled=is_true(attributes.get("spanwise.cancelled")),
        message_index=to_count(attributes.get("spanwise.message.index")),
        from_history=attributes.get("spanwise.message.origin") == "history",
        discarded=is_true(attributes.get("spanwise.message.discarded")),
        skipped_models="spanwise.attempt.skipped" in attributes,
        stored_result=is_true(attributes.get("spanwise.stored_result")),
    )


DIALECT = Dialect(
    # An application's own `attributes=` may hold any other dialect's keys.
    rank=FRAMEWORK - 1,
    recognises=lambda name, keys: "spanwise.type" in keys,
    kinds={
        "spanwise.type": {
            "agent": Kind.AGENT,
            "model": Kind.MODEL,
            "tool": Kind.TOOL,
            "message": Kind.MESSAGE,
            "log": Kind.LOG,
            "custom": Kind.OTHER,
        }
    },
    labels={Kind.MESSAGE: ("spanwise.message.type",)},
    facts={
        "model": ("spanwise.slot.model",),
        "reason": ("spanwise.attempt.reason",),
        "decision": ("spanwise.approval.decision",),
        "missing_agent": ("spanwise.handoff.missing",),
        "failed_check": ("spanwise.answer.check",),
    },
    usage={"cost": ("spanwise.cost",)},
    identify=_identify,
    identify_by=r"spanwise\.(turn|cancelled|stored_result|attempt\.skipped|message\.(index|origin|discarded))",
)


class Listing(Struct):
    """A request: the first `shared` messages of the request of span `base_id`, then those in `ranges`."""

    base_id: str
    shared: int
    ranges: list[range]


def message(span: SpanData) -> Item | None:
    """The item that a message span records, if content was captured."""
    recorded = parsed(span.attributes.get(MESSAGE_CONTENT))
    items = from_message(recorded, "user") if isinstance(recorded, dict) else []
    if items and span.attributes.get("spanwise.message.type") == "context_summary":
        return Item("context_summary", items[0].content)
    if items and (citations := span.attributes.get("spanwise.message.citations")):
        return replace(items[0], citations=as_text(citations))
    return items[0] if items else None


def cited_pages(item: Item) -> list[str]:
    """The title and address of each page that an item cites, once."""
    listed = parsed(item.citations)
    sources = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    return list(dict.fromkeys(f"{each.get('title') or ''} {each.get('url')}".strip() for each in sources))


def was_given(span: SpanData) -> bool:
    """Whether a message is the caller's, and not one that the run or its middleware made."""
    return span.attributes.get("spanwise.message.origin") in ("input", "history")


def request_listing(span: SpanData) -> Listing | None:
    listed = span.attributes.get("spanwise.request.messages")
    if listed is None:
        return None
    bounds = (part.partition("-") for part in str(listed).split(",") if part)
    try:
        return Listing(
            as_text(span.attributes.get("spanwise.request.base_span")),
            max(int(str(span.attributes.get("spanwise.request.base_messages", 0))), 0),
            [range(int(low), int(high or low) + 1) for low, _, high in bounds],
        )
    except ValueError:
        return None


def holder_id(span: SpanData, attribute: str) -> str:
    """The id of the span that holds this one's instructions or tool definitions, when they were not repeated."""
    pointer = "instructions_span" if attribute == SYSTEM_INSTRUCTIONS else "tools_span"
    return as_text(span.attributes.get(f"spanwise.request.{pointer}"))


def was_cut(span: SpanData, attribute: str) -> bool:
    names = parsed(span.attributes.get("spanwise.truncated"))
    return isinstance(names, list | str) and attribute in names


def is_structured(span: SpanData) -> bool:
    return span.attributes.get("gen_ai.output.type") == "json"


def ends_run(span: SpanData) -> bool:
    return is_true(span.attributes.get("spanwise.tool.ends_run"))


def is_paused(span: SpanData) -> bool:
    return is_true(span.attributes.get("spanwise.tool.paused"))


def is_unknown_tool(span: SpanData) -> bool:
    """Whether the call named a tool that did not exist, or was disabled."""
    return span.attributes.get("error.type") == "unknown_tool"


def decision(span: SpanData) -> str:
    """What became of a call that waited, in words."""
    words = {"approve": "was approved", "deny": "was denied", "supply": "was given its result"}
    decided, by = (as_text(span.attributes.get(f"spanwise.approval.{name}")) for name in ("decision", "by"))
    edited = is_true(span.attributes.get("spanwise.approval.edited"))
    return words.get(decided, decided) + (f" by {by}" if by else "") + (", with other arguments" if edited else "")


def edited_arguments(span: SpanData) -> str:
    return as_text(span.attributes.get("spanwise.approval.arguments"))


def skipped_models(span: SpanData) -> list[str]:
    skipped = parsed(span.attributes.get("spanwise.attempt.skipped"))
    return list(map(as_text, skipped)) if isinstance(skipped, list) else []


def last_retry_time(span: SpanData) -> int:
    return max((event.time for event in span.events if event.name == TOOL_RETRY_EVENT), default=span.start)


def progress(span: SpanData) -> list[Event]:
    return [event for event in span.events if event.name == "spanwise.tool.progress"]


def progress_text(event: Event) -> str:
    return as_text(event.attributes.get("spanwise.progress.text"))


def answered_by(span: SpanData) -> str:
    return as_text(span.attributes.get("spanwise.answered_by"))


def set_aside_items(span: SpanData) -> int:
    return to_count(span.attributes.get("spanwise.set_aside")) or 0


def left_out_items(span: SpanData) -> int:
    return to_count(span.attributes.get("spanwise.left_out")) or 0


def answer_problem(span: SpanData) -> str:
    """Why an answer was sent back, if content was captured."""
    return as_text(parsed_any(span.attributes.get("spanwise.answer.problem")))


def failed_check(facts: Facts) -> str:
    words = {"schema": "it did not fit the output's schema", "validate": "the agent's validate function refused it"}
    return words.get(facts.failed_check, f"it failed the check {facts.failed_check}")
