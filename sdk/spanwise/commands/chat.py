"""The interactive chat."""

import asyncio
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from spanwise.agent import Agent, RunStream, Supply
from spanwise.errors import AgentError
from spanwise.events import Event
from spanwise.items import InputText, Item, ToolUse
from spanwise.threads import run_in_thread

# Control characters, and the marks that reverse text: either could disguise a call that awaits approval.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_NOTE_WIDTH = 160


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


class _Terminal:
    def __init__(self) -> None:
        self.interactive = sys.stdin.isatty() and sys.stdout.isatty()
        self._mid_line = False
        # A line that was typed at a question, and is to be read again as the next message.
        self.unread: list[str] = []
        if self.interactive:
            from prompt_toolkit import PromptSession

            self._session: PromptSession[str] = PromptSession()

    async def read(self, prompt: str) -> str | None:
        """None at the end of input, and "" after Ctrl+C."""
        if self.unread:
            return self.unread.pop()
        if not self.interactive:
            return await run_in_thread(lambda: sys.stdin.readline().lstrip("\ufeff") or None)
        try:
            return await self._session.prompt_async(prompt) + "\n"
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None

    def write(self, text: str) -> None:
        if text:
            print(printable(text), end="", flush=True)
            self._mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        self.write("\n" if self._mid_line else "")

    def note(self, text: str, *, whole: bool = False) -> None:
        self.end_line()
        if not whole:
            text = " ".join(text[: _NOTE_WIDTH * 4].split())
            text = text if len(text) <= _NOTE_WIDTH else f"{text[:_NOTE_WIDTH]}…"
        line = f"[{printable(text)}]"
        print(f"\x1b[2m{line}\x1b[0m" if self.interactive and not whole else line, flush=True)


@contextmanager
def _aborting_on_interrupt(stream: RunStream[Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    loop = asyncio.get_running_loop()
    previous = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(stream.cancel))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class _Chat:
    def __init__(self, agent: Agent[Any], deps: Any) -> None:
        self._agent, self._deps = agent, deps
        self._terminal = _Terminal()
        self._history: list[Item] = []
        self._shown = ""
        self.failed = False

    async def run(self) -> None:
        if self._terminal.interactive:
            self._terminal.note(
                f"{self._agent.name}: /reset forgets the conversation, /exit leaves, Ctrl+C stops a run"
            )
        while (line := await self._terminal.read("> ")) is not None:
            message = line.strip()
            if message.lower() == "/exit":
                return
            if message.lower() == "/reset":
                self._history = []
                self._terminal.note("conversation forgotten")
            elif message:
                pending = await self._send([*self._history, InputText(message)], {})
                while pending and (approvals := await self._ask(pending)):
                    pending = await self._send(self._history, approvals)

    async def _ask(self, calls: list[ToolUse]) -> dict[str, bool | Supply]:
        """Empty if the user stops or says something else. The next message then closes the calls unrun."""
        approvals: dict[str, bool | Supply] = {}
        for call in calls:
            if call.waits_for == "result":
                self._terminal.note(f"result needed: {call.name} {call.content}", whole=True)
                result = await self._terminal.read("Result: ")
                if not result or result.strip().lower() in ("/exit", "/reset"):
                    self._stop_asking(result)
                    return {}
                approvals[call.tool_use_id] = Supply(result.strip())
                continue
            self._terminal.note(f"approval needed: {call.name} {call.content}", whole=True)
            line = await self._terminal.read("Allow? [y/N] ")
            if not line or (answer := line.strip().lower()) not in ("y", "yes", "n", "no", ""):
                self._stop_asking(line)
                return {}
            approvals[call.tool_use_id] = answer.startswith("y")
        return approvals

    def _stop_asking(self, line: str | None) -> None:
        if line:
            self._terminal.unread.append(line)
        self._terminal.note("stopped")

    async def _send(self, history: list[Item], approvals: dict[str, bool | Supply]) -> list[ToolUse]:
        """Run, and return the calls that wait for approval."""
        stream = self._agent.stream(history, deps=self._deps, approvals=approvals, nested=True)
        self._answer_calls: set[str] = set()
        self._shown = ""
        try:
            with _aborting_on_interrupt(stream):
                async with stream:
                    async for event in stream:
                        self._show(event)
        except AgentError as error:
            self._terminal.note(f"error: {error}", whole=True)
            self.failed = True
            # A message that got nowhere is dropped, or one that is too long would fail every later turn too.
            self._history = error.history if approvals or error.new_items else self._history
            return []
        self._history = stream.history
        if stream.cancelled:
            self._terminal.note("stopped")
            return []
        result = stream.result
        if result.output_text != self._shown:
            self._terminal.end_line()
            self._terminal.write(result.output_text)
        self._terminal.end_line()
        if result.finish_reason == "length":
            self._terminal.note("cut off at the token limit")
        return result.pending

    def _show(self, event: Event) -> None:
        who = f"{event.agent}: " if event.parent_call_id else ""
        if event.type == "tool_use" and event.is_answer:
            self._answer_calls.add(event.tool_use_id)
        if getattr(event, "tool_use_id", None) in self._answer_calls:
            return
        if event.type == "delta_output_text" and not who:
            self._shown += event.delta
            self._terminal.write(event.delta)
        elif event.type == "tool_use" or event.type == "provider_tool_use":
            self._terminal.note(f"{who}{event.name} {event.content}")
        elif event.type == "tool_result_text":
            self._terminal.note(f"{who}{'failed' if event.is_error else 'result'}: {event.content}")
        elif event.type == "attempt_discarded" and not who:
            self._terminal.note(f"that answer broke off ({event.kind}); ignore it")
        elif event.type == "model_switched":
            self._terminal.note(f"{who}{event.from_model} failed ({event.kind}); falling back to {event.to_model}")
        elif event.type == "tool_progress":
            self._terminal.note(f"{who}{event.name}: {event.text}")
        elif event.type == "handoff":
            self._terminal.note(f"{who}{event.from_agent} hands over to {event.to_agent}")
        elif event.type == "answer_sent_back":
            self._terminal.note(f"{who}that answer was sent back: {event.problem}")
        elif event.type == "context_summary":
            self._terminal.note(f"{who}older turns summarised")
        if not who and event.type in ("tool_use", "attempt_discarded", "answer_sent_back"):
            self._shown = ""


async def cli(agent: Agent[Any], *, deps: Any = None) -> bool:
    """Chat with an agent in the terminal, or over piped input, a message a line. False if any run failed."""
    chat = _Chat(agent, deps)
    async with agent:
        await chat.run()
    return not chat.failed
