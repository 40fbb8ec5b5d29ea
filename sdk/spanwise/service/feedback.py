"""A user's verdict on an answer, recorded as a score of its run."""

from typing import Annotated, Self

from fastapi import APIRouter, Depends
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, model_validator

from spanwise.agent import Progress
from spanwise.service.access import Caller
from spanwise.service.messages import is_from_a_user, last_turn_start, message_id
from spanwise.service.problems import DOCUMENTED, Refusal
from spanwise.service.service import Service
from spanwise.service.stored import Stored
from spanwise.tracing.scores import MAX_EXPLANATION, check_name, record_span_score

# A client chooses the rest of the name. Without this it could replace a score of the application's, or of a scorer.
_PREFIX = "user."


def _score_name(name: str) -> str:
    return check_name(_PREFIX + check_name(name))


class Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid")

    conversation_id: str = Field(max_length=255, description="Or a front end's thread id.")
    trace_id: str | None = Field(None, pattern=r"^[0-9a-fA-F]{32}$", description="Of an answer in that conversation.")
    message_id: str | None = Field(None, description="In place of trace_id: the user's message that was answered.")
    name: Annotated[str, AfterValidator(_score_name)] = Field(
        description=f"The score is named {_PREFIX}NAME, and replaces an earlier one of that name."
    )
    value: StrictBool | Annotated[float, Field(strict=True, ge=-1e9, le=1e9)] = Field(description="Higher is better.")
    comment: str | None = Field(None, max_length=MAX_EXPLANATION, description="Kept only if content is captured.")

    @model_validator(mode="after")
    def _names_one_run(self) -> Self:
        if (self.trace_id is None) == (self.message_id is None):
            raise ValueError("Give either trace_id or message_id.")
        return self


def add_routes(router: APIRouter, service: Service) -> None:
    @router.post("/v1/feedback", status_code=204, responses=DOCUMENTED)
    async def feedback(body: Feedback, who: Annotated[Caller, Depends(service.caller)]) -> None:
        place = await service.find(who, body.conversation_id)
        stored = await Stored.read(service.settings.conversations, place.id)
        if body.trace_id:
            runs = [run for run in stored.runs.values() if run.trace_id == body.trace_id.lower()]
        else:
            runs = _runs_that_answered(stored, body.message_id)
        if not runs:
            raise Refusal(404, "trace_not_found", "No run of this conversation has that trace_id or message_id.")
        # Several runs share a message if one paused, and a trace if their requests had one traceparent.
        record_span_score(runs[-1].trace_id, runs[-1].span_id, body.name, body.value, body.comment)


def _runs_that_answered(stored: Stored, question_id: str | None) -> list[Progress]:
    """Those that began and stopped in the turn of this user's message, oldest first."""
    question = next((item for item in stored.items if is_from_a_user(item) and message_id(item) == question_id), None)
    history = stored.turn_of(question.item_id) if question else None
    if not history:
        return []
    turn = {item.item_id for item in history[last_turn_start(history) :]}
    return [run for run in stored.runs.values() if run.began_after in turn and run.last_item in turn]
