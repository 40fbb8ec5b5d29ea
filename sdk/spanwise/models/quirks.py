"""What some models refuse although their wire format allows it.

A model's name tells some of this in advance. A name can be anything, and new models appear, so the rest is learnt from
the words of a refusal, in time for the next attempt.
"""

import re
from enum import StrEnum, auto

from spanwise.errors import ModelFailure


class Quirk(StrEnum):
    NO_TEMPERATURE = auto()
    NO_FORCED_CALL = auto()
    NO_OUTPUT_SCHEMA = auto()
    NO_SCHEMA_REFERENCES = auto()
    # It takes max_completion_tokens instead.
    NO_MAX_TOKENS = auto()
    # Call ids are nine letters or digits, and the assistant speaks between a tool and the user.
    STRICT_TURNS = auto()
    # Every message with a tool call has reasoning_content.
    NEEDS_REASONING_TEXT = auto()
    # Nothing comes between the calls of one turn.
    CALLS_LAST = auto()
    # Signed reasoning is valid only after the very instructions, tools and messages that it first followed.
    BINDS_REASONING = auto()


_CLAUDE_AFTER_4_6 = r"claude-(?!instant|v?[23]|([a-z]+-)?4(?![-.][7-9]\b))"
_CLAUDE_AFTER_4 = r"claude-(?!instant|v?[23]|([a-z]+-)?4)"
_CLAUDE_AFTER_5_0 = r"claude-(?!instant|v?[23]|([a-z]+-)?(4|5(?![-.][1-9]\b)))"
_REFUSED = r"(not support|unsupported|not allowed|not permitted|deprecated|incompatible|unavailable)"

# Matched against "provider/name".
_BY_NAME = {
    Quirk.NO_TEMPERATURE: _CLAUDE_AFTER_4_6,
    Quirk.NO_FORCED_CALL: rf"{_CLAUDE_AFTER_4}|deepseek-(reasoner|v[4-9])",
    Quirk.NO_OUTPUT_SCHEMA: r"^[^/]*/deepseek-(chat|reasoner|v[4-9])",
    Quirk.NO_SCHEMA_REFERENCES: r"gemini",
    Quirk.STRICT_TURNS: r"(mis|mix|codes|devs|magis|minis|pix|vox)tral",
    Quirk.NEEDS_REASONING_TEXT: r"^[^/]*/deepseek-(reasoner|v[4-9])",
    Quirk.CALLS_LAST: r"/deepseek-",
    Quirk.BINDS_REASONING: _CLAUDE_AFTER_5_0,
}
_BY_REFUSAL = {
    Quirk.NO_TEMPERATURE: rf"temperature\W.{{0,20}}{_REFUSED}|{_REFUSED}.{{0,20}}temperature",
    Quirk.NO_FORCED_CALL: rf"tool_choice.{{0,60}}{_REFUSED}|({_REFUSED}|endpoints found).{{0,40}}tool_choice",
    Quirk.NO_OUTPUT_SCHEMA: rf"(response_format|json_schema).{{0,40}}{_REFUSED}|output_config\.format|compiled grammar",
    Quirk.NO_SCHEMA_REFERENCES: r"\$ref|\$defs",
    Quirk.NO_MAX_TOKENS: r"max_tokens\W.*max_completion_tokens\W+instead",
    Quirk.STRICT_TURNS: r"call id.{0,100}length (of )?9|role .user. after role .tool.",
    Quirk.NEEDS_REASONING_TEXT: r"missing\W+reasoning_content|reasoning_content.{0,40}(missing|must be passed back)",
    Quirk.CALLS_LAST: r"No tool output found for tool call",
    Quirk.BINDS_REASONING: r"bound to a different conversation",
}


def known_quirks(provider: str, name: str) -> frozenset[Quirk]:
    label = f"{provider}/{name}".lower()
    return frozenset(quirk for quirk, pattern in _BY_NAME.items() if re.search(pattern, label))


def quirks_shown_by(failure: ModelFailure) -> frozenset[Quirk]:
    if failure.status not in (400, 404, 422):
        return frozenset()
    return frozenset(quirk for quirk, words in _BY_REFUSAL.items() if re.search(words, failure.message, re.IGNORECASE))
