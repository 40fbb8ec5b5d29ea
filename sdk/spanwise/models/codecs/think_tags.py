"""Some servers leave a model's reasoning at the start of its text, between <think> and </think>."""

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Sorts streamed text into reasoning and answer. A tag may be split over any number of chunks."""

    def __init__(self) -> None:
        self._held = ""
        self._thinking = False
        self._has_thought = False
        # Once this is set, all further text is answer.
        self.answering = False

    def split(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that this chunk completes."""
        text, self._held = self._held + text, ""
        if not self._thinking and not self._has_thought:
            start = text.lstrip()
            if start.startswith(_OPEN):
                self._thinking, text = True, start.removeprefix(_OPEN)
            elif _OPEN.startswith(start):
                self._held = text
                return "", ""
        thought = ""
        if self._thinking:
            thought, closed, text = text.partition(_CLOSE)
            if not closed:
                maybe_tag = thought.rfind("<", -len(_CLOSE))
                if maybe_tag >= 0 and _CLOSE.startswith(thought[maybe_tag:]):
                    thought, self._held = thought[:maybe_tag], thought[maybe_tag:]
                return thought, ""
            self._thinking, self._has_thought = False, True
        answer = text.lstrip() if self._has_thought else text
        self.answering = bool(answer)
        return thought, answer

    def flush(self) -> tuple[str, str]:
        """What was held back in case it began a tag."""
        held, self._held = self._held, ""
        return (held, "") if self._thinking else ("", held)
