"""An agent's settings."""

from dataclasses import dataclass

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class AgentConfig:
    """Settings for every model of an agent: `Agent(config=AgentConfig(temperature=0.2))`. None leaves one unset.

    Args:
        reasoning_effort: "none", "minimal", "low", "medium", "high", "xhigh" or "max".
        api_timeout: Seconds for one whole attempt.
        max_turns: How many model responses, each with its tool calls, a run may take.
        tool_choice: A tool's name or "required", which forces a call in the first turn only; or "none".
        parallel_tool_calls: False asks the model for one call a turn, and runs them one by one if it makes more.
        max_parallel_tools: How many of a turn's calls run at once.
    """

    temperature: float | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None
    api_timeout: float = 600
    max_turns: int = 50
    tool_choice: str | None = None
    parallel_tool_calls: bool | None = None
    max_parallel_tools: int | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature <= 2:
            raise ValueError("temperature must be between 0 and 2.")
        if self.reasoning_effort not in (None, *_EFFORTS):
            raise ValueError(f"reasoning_effort must be one of: {', '.join(_EFFORTS)}.")
        if not self.api_timeout > 0:
            raise ValueError("api_timeout must be above 0.")
        require_count("max_turns", self.max_turns)
        for name in ("max_tokens", "max_parallel_tools"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if not isinstance(self.tool_choice, str | None):
            raise TypeError('tool_choice must be the name of a tool, "required" or "none".')
        if not isinstance(self.parallel_tool_calls, bool | None):
            raise TypeError("parallel_tool_calls must be True, False or None.")


def require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a whole number, at least 1.")
