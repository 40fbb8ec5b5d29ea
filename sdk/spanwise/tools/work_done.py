"""Lists the calls of a sub-agent that gave no answer. Its rows are about to go, and its parent would repeat them."""

from collections.abc import Iterator, Mapping, Sequence

from spanwise.items import Item, ToolResultText, ToolUse

_MAX_LISTED_CALLS = 30
_MAX_QUOTED_CHARACTERS = 200
_NOT_BEGUN = ("proposed", "waiting")

# Each agent's rows, by the id of the call that it runs under.
RowsByCall = Mapping[str | None, Sequence[Item]]


def work_done(rows_by_call: RowsByCall, call_id: str, *, may_quote: bool = True) -> str:
    """Text to add to this call's result, which is empty unless a sub-agent under it has begun a call.

    Without `may_quote` it has no arguments and no results, only each call's name and how far it came.
    """
    made = list(_calls_under(rows_by_call, call_id, may_quote))
    if all(call.call_status in _NOT_BEGUN for call, _ in made):
        return ""
    lines = [line for _, line in made[-_MAX_LISTED_CALLS:]]
    return "\n".join([f" Its calls so far ({len(made)}) are not undone. The latest:", *lines])


def _calls_under(rows_by_call: RowsByCall, call_id: str, may_quote: bool) -> Iterator[tuple[ToolUse, str]]:
    """Each call with its line, at any depth."""
    rows = rows_by_call.get(call_id, ())
    results = {row.tool_use_id: row for row in rows if isinstance(row, ToolResultText)}
    for call in rows:
        if isinstance(call, ToolUse) and not call.is_answer:
            yield call, _line(call, results.get(call.tool_use_id), may_quote)
            if call.call_status != "done":
                # Not quoted, since the agent in between may have a hook that redacts what comes from there.
                yield from _calls_under(rows_by_call, call.tool_use_id, may_quote=False)


def _line(call: ToolUse, result: ToolResultText | None, may_quote: bool) -> str:
    if call.call_status in _NOT_BEGUN:
        outcome = "did not run"
    elif result is None:
        outcome = "finished" if call.call_status == "done" else "outcome unknown"
    elif may_quote:
        outcome = ("error: " if result.is_error else "") + result.content[:_MAX_QUOTED_CHARACTERS]
    else:
        outcome = "error" if result.is_error else "finished"
    arguments = (call.edited_arguments or call.content)[:_MAX_QUOTED_CHARACTERS]
    return f"- {call.name} {arguments}: {outcome}" if may_quote else f"- {call.name}: {outcome}"
