"""Durable runs on Temporal: any worker can take a run over, and none is busy while it waits. Extra `temporal`."""

# A client (`starting`, `handle`) puts a run's content in its ticket in the store, and gives Temporal only the key.
# The `workflow` calls `activities` on a worker, where each `attempt` reads the ticket and runs the ordinary loop.
# Decisions travel the same way: a "delivery" in the ticket, and its random token through Temporal.

from spanwise.errors import import_extra

import_extra("temporalio", "temporal")

from spanwise.temporal.failures import RunCancelledError  # noqa: E402
from spanwise.temporal.handle import RunHandle, get_run  # noqa: E402
from spanwise.temporal.starting import start_run  # noqa: E402
from spanwise.temporal.worker import create_worker  # noqa: E402

__all__ = ["RunCancelledError", "RunHandle", "create_worker", "get_run", "start_run"]
