"""The colours that a style may name."""

COLOURS = {  # dark, light
    "background": ("#14171e", "#fcfcfa"),
    "panel": ("#1f242f", "#ecedef"),
    "cursor": ("#2b3650", "#d8e3f8"),
    "text": ("#d5d9e2", "#23272f"),
    "muted": ("#8b93a5", "#646c7a"),
    "faint": ("#4a5263", "#b0b6c0"),
    "accent": ("#7fb0ff", "#1c5fd0"),
    "agent": ("#c4a2ff", "#7240c8"),
    "model": ("#7fb0ff", "#1c5fd0"),
    "tool": ("#5fd0bd", "#06776a"),
    "ok": ("#8fcf82", "#2a7a2e"),
    "warning": ("#e8bb6a", "#94600a"),
    "error": ("#ff7f88", "#c42433"),
}
ALIASES = {
    **dict.fromkeys(("message", "log", "wrapper", "missing", "cancelled", "info", "same"), "muted"),
    **dict.fromkeys(("backoff", "wait", "recovered", "unfinished", "changed"), "warning"),
    "span": "text",
    "retrieval": "tool",
    "running": "accent",
    "added": "ok",
    "removed": "error",
}


def colour(name: str, dark: bool) -> str:
    on_dark, on_light = COLOURS[ALIASES.get(name, name)]
    return on_dark if dark else on_light
