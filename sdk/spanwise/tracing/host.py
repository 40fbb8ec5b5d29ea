"""What the environment says about the machine that this process runs on."""

import math
import os
from contextlib import suppress
from functools import cache

_SERVERLESS_VARIABLES = (
    "AWS_LAMBDA_FUNCTION_NAME",
    "K_SERVICE",  # Cloud Run
    "FUNCTION_TARGET",  # Cloud Functions
    "FUNCTIONS_WORKER_RUNTIME",  # Azure Functions
    "VERCEL",
)
_CGROUP_MEMORY_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def is_serverless() -> bool:
    """Whether the host may freeze the process as soon as it has answered."""
    return any(os.environ.get(name) for name in _SERVERLESS_VARIABLES)


def memory_limit() -> float:
    """The bytes that this function or container may use, or infinity."""
    with suppress(KeyError, ValueError):
        return int(os.environ["AWS_LAMBDA_FUNCTION_MEMORY_SIZE"]) * 1_000_000
    for path in _CGROUP_MEMORY_FILES:
        with suppress(OSError, ValueError), open(path) as file:
            return int(file.read())
    return math.inf
