"""The bodies of requests and responses."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, StrictBool, Tag, model_validator

from spanwise.items import WaitsFor
from spanwise.usage import Usage


class WrongField(ValueError):
    """For a check of a whole request, which pydantic would not put down to any one field."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Verdict(BaseModel):
    model_config = ConfigDict(extra="forbid")

    approved: StrictBool
    arguments: dict[str, Any] | None = Field(
        default=None, description="With an approval: run the call with these instead."
    )
    reason: str | None = Field(default=None, description="With a denial: why, for the model to read.")

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if (self.reason if self.approved else self.arguments) is not None:
            raise ValueError("An approval may have arguments, and a denial a reason, but not the other way round")
        return self


# With the discriminator, a wrong value gets the error of the one type that it was meant to be.
_Decision = Annotated[
    Annotated[StrictBool, Tag("flag")] | Annotated[Verdict, Tag("verdict")],
    Discriminator(lambda given: "verdict" if isinstance(given, dict | Verdict) else "flag"),
]


class ChatRequest(BaseModel):
    # So that a client which sends history or instructions hears that it cannot.
    model_config = ConfigDict(extra="forbid")

    message: str | None = Field(None, min_length=1, description="Without one, the conversation goes on as it stands.")
    conversation_id: str | None = Field(None, max_length=100, description="From an earlier response.")
    approvals: dict[str, _Decision] = Field({}, description="Decisions on `pending` calls, by id.")
    results: dict[str, Any] = Field({}, description="Results of `pending` calls of external tools, by id.")

    @model_validator(mode="after")
    def _has_something_to_do(self) -> Self:
        if (self.approvals or self.results) and self.conversation_id is None:
            raise WrongField("conversation_id", "Field required with approvals and results")
        if self.message is None and self.conversation_id is None:
            raise WrongField("message", "Field required")
        if self.message is not None and self.message.isspace():
            raise WrongField("message", "The message has no text")
        if self.approvals.keys() & self.results.keys():
            raise WrongField("results", "A call takes a decision or a result, and not both")
        return self


class Call(BaseModel):
    id: str
    name: str
    input: Any = Field(description="The validated arguments, the model's text if they were invalid, or null if hidden.")


class PendingCall(Call):
    waits_for: WaitsFor


class FinishedCall(Call):
    result: str | None = Field(description="Null if the tool is hidden.")
    ok: bool


class Source(BaseModel):
    url: str
    title: str | None


class ChatResponse(BaseModel):
    answer: str
    agent: str = Field(description="The agent that has the conversation now.")
    sources: list[Source] = Field(description="The web pages that the model cited.")
    conversation_id: str
    finish_reason: str
    iterations: int
    tool_calls: list[FinishedCall]
    pending: list[PendingCall] = Field(description="Calls that wait for a decision or a result.")
    usage: Usage
    trace_id: str | None


class ShownCall(Call):
    result: str | None = None
    ok: bool | None = Field(default=None, description="Null until the call has ended.")


class ShownFile(BaseModel):
    kind: str
    url: str


class Message(BaseModel):
    """A user's message, or one response of a model with what its calls gave."""

    role: Literal["user", "assistant"]
    agent: str | None = None
    text: str = ""
    reasoning: str = ""
    files: list[ShownFile] = []
    tool_calls: list[ShownCall] = []
    sources: list[Source] = []


class ConversationState(BaseModel):
    conversation_id: str
    messages: list[Message]
    pending: list[PendingCall]
    running: bool


class WaitingCall(Call):
    conversation_id: str
    owner: str | None = Field(description="Null for an anonymous caller.")


class Approvals(BaseModel):
    approvals: list[WaitingCall]


class Health(BaseModel):
    status: str = "ok"
    models: list[str] | None = Field(default=None, description="Left out when a token is required and was not sent.")
    tools: list[str] | None = None


class FieldError(BaseModel):
    field: str
    message: str


class Problem(BaseModel):
    """RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    request_id: str
    conversation_id: str | None = None
    errors: list[FieldError] | None = None
    tool_calls: list[FinishedCall] | None = Field(default=None, description="Calls that ended before the failure.")
