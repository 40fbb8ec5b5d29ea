"""Describes an exception for a span: from the user's first frame on, and quoted only if content is captured."""

import os
import traceback
from collections.abc import Sequence

from spanwise.errors import ModelFailure
from spanwise.items import encodable
from spanwise.tracing import content

_MAX_CHARACTERS = 16_000
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The demo's tools stand for a user's.
_COMMANDS_FOLDER = os.path.join(_OUR_FOLDER, "commands", "")


def describe_exception(error: BaseException, capture: bool) -> dict[str, str]:
    """The attributes of an `exception` event."""
    quoted = capture and content.guarded(lambda redact: _quote(error, redact))
    return {"exception.type": type(error).__name__, **(quoted or {"exception.stacktrace": _frames_only(error)})}


def _quote(error: BaseException, redact: content.Redact | None) -> dict[str, str]:
    message = error.message if isinstance(error, ModelFailure) else str(error)
    described = traceback.TracebackException.from_exception(error, compact=True)
    link: traceback.TracebackException | None = described
    while link is not None:
        del link.stack[: _count_our_leading_frames([frame.filename for frame in link.stack])]
        link = link.__cause__ or link.__context__
    stack = "".join(described.format())
    return {
        "exception.message": content.redact_text(encodable(message), redact)[:_MAX_CHARACTERS],
        "exception.stacktrace": content.redact_text(encodable(stack), redact)[-_MAX_CHARACTERS:],
    }


def _frames_only(error: BaseException) -> str:
    """Types and frames only: messages and source lines can both quote content."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    lines = []
    for cause in reversed(chain):
        frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(cause.__traceback__)]
        del frames[: _count_our_leading_frames([code.co_filename for code, _ in frames])]
        lines.append("Traceback (most recent call last):")
        lines += [f'  File "{code.co_filename}", line {line}, in {code.co_name}' for code, line in frames]
        lines.append(type(cause).__name__)
    return encodable("\n".join(lines))[-_MAX_CHARACTERS:]


def _count_our_leading_frames(paths: Sequence[str]) -> int:
    """Zero if every frame is ours, since the fault is then in them."""
    for position, path in enumerate(paths):
        if not path.startswith(_OUR_FOLDER) or path.startswith(_COMMANDS_FOLDER):
            return position
    return 0
