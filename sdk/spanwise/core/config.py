"""An agent's settings."""

from dataclasses import dataclass

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class AgentConfig:
    """Settings for every model of an agent. `api_timeout` bounds one whole attempt, in seconds."""

    temperature: float | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None
    api_timeout: float = 600
    max_turns: int = 50

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature <= 2:
            raise ValueError("temperature must be between 0 and 2.")
        if self.reasoning_effort not in (None, *_EFFORTS):
            raise ValueError(f"reasoning_effort must be one of: {', '.join(_EFFORTS)}.")
        if not self.api_timeout > 0:
            raise ValueError("api_timeout must be above 0.")
        require_count("max_turns", self.max_turns)
        if self.max_tokens is not None:
            require_count("max_tokens", self.max_tokens)


def require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number, at least 1.")
