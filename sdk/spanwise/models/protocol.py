"""What the loop asks of a model."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from spanwise.events import Delta, DeltaToolArguments, ToolUseStart
from spanwise.items import Item, OutputItem, OutputText, ProviderTool, ToolDef
from spanwise.usage import UNREPORTED, Usage

# After "pause" the provider wants the same turn sent back, with its response so far, to go on with it.
FinishReason = Literal["stop", "tool_call", "length", "content_filter", "pause"]


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """What `Model.stream` is asked: `ModelRequest(instructions, messages, tools)`. A setting of None is not sent."""

    instructions: str | None
    messages: Sequence[Item]
    tools: Sequence[ToolDef] = ()
    # With structured output: answer by calling this tool, or with JSON text that fits its parameters.
    output: ToolDef | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None
    # Lives as long as the run, for a model to keep what it has already encoded.
    cache: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)
    # About `tools`: a tool's name, "required" or "none". With "none" the model may still call `output`.
    tool_choice: str | None = None
    parallel_tool_calls: bool | None = None
    # Given only to a model whose `runs_provider_tools` is true. It raises "unsupported_tool" for those that it lacks.
    provider_tools: Sequence[ProviderTool] = ()
    # False when no stream shows the answer. A model may then join the deltas that arrive together.
    is_watched: bool = field(default=True, repr=False, compare=False)

    @property
    def all_tools(self) -> Sequence[ToolDef]:
        """The tools, and the output tool if there is one."""
        return [*self.tools, self.output] if self.output else self.tools


@dataclass(slots=True)
class ModelResponse:
    """The last thing that `Model.stream` yields: `ModelResponse(items, finish_reason, usage)`, in the model's order."""

    items: list[OutputItem]
    finish_reason: FinishReason = "stop"
    usage: Usage = UNREPORTED
    id: str | None = None
    model: str | None = None

    @property
    def text(self) -> str:
        """All of its text, without reasoning."""
        return "".join(item.content for item in self.items if isinstance(item, OutputText))


@dataclass(frozen=True, slots=True)
class SentSettings:
    """A model may yield this first, when it sends other settings than the request asked for. Spans then show these."""

    temperature: float | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None


# What `Model.stream` yields.
ModelOutputEvent = SentSettings | Delta | ToolUseStart | DeltaToolArguments | ModelResponse


@runtime_checkable
class Model(Protocol):
    """What an agent calls: any object with `provider`, `name` and `stream`, as in `Agent(MyModel())`.

    It may also have `async prepare()`, called when a run starts, and `async info()`, which returns a ModelInfo.
    """

    @property
    def provider(self) -> str:
        """Who serves the model, as traces name it."""
        ...

    @property
    def name(self) -> str:
        """The model's name at its provider."""
        ...

    def stream(self, request: ModelRequest) -> AsyncIterator[ModelOutputEvent]:
        """Make one attempt: yield deltas, then the finished response, or raise ModelFailure.

        An empty delta only says that the model is still working.
        """
        ...


async def prepare(model: Model) -> None:
    if hasattr(model, "prepare"):
        await model.prepare()
