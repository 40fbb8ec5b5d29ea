"""What all the requests of one app share."""

from dataclasses import dataclass
from typing import Any

from spanwise.agent import Agent, Budget
from spanwise.middleware import Conversation
from spanwise.service.access import Access
from spanwise.service.display import Display
from spanwise.service.signals import Signals


@dataclass(frozen=True)
class Settings:
    agent: Agent[Any]
    conversations: Conversation
    signals: Signals
    access: Access
    display: Display
    budget: Budget | None
    timeout: float
    keep_alive: float
    max_runs: int
    cancels_on_disconnect: bool
    takes_client_tools: bool
