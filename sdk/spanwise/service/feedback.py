"""A user's verdict on an answer, recorded as a score of its run."""

from typing import Annotated

from fastapi import APIRouter, Depends
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool

from spanwise.service.access import Caller
from spanwise.service.problems import DOCUMENTED, Refusal
from spanwise.service.service import Service
from spanwise.service.stored import Stored
from spanwise.tracing.scores import MAX_EXPLANATION, check_name, record_span_score


class Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid")

    conversation_id: str = Field(max_length=255, description="Or a front end's thread id.")
    trace_id: str = Field(pattern=r"^[0-9a-fA-F]{32}$", description="Of an answer in that conversation.")
    name: Annotated[str, AfterValidator(check_name)] = Field(description="A later score replaces one of this name.")
    value: StrictBool | Annotated[float, Field(strict=True, ge=-1e9, le=1e9)] = Field(description="Higher is better.")
    comment: str | None = Field(None, max_length=MAX_EXPLANATION, description="Kept only if content is captured.")


def add_routes(router: APIRouter, service: Service) -> None:
    @router.post("/v1/feedback", status_code=204, responses=DOCUMENTED)
    async def feedback(body: Feedback, who: Annotated[Caller, Depends(service.caller)]) -> None:
        place = await service.find(who, body.conversation_id)
        stored = await Stored.read(service.settings.conversations, place.id)
        # A client that sends one traceparent with several requests has several runs in one trace.
        runs = [run for run in stored.runs.values() if run.trace_id == body.trace_id.lower()]
        if not runs:
            raise Refusal(404, "trace_not_found", "No run of this conversation has that trace_id.")
        record_span_score(body.trace_id, runs[-1].span_id, body.name, body.value, body.comment)
