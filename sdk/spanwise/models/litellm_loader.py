"""Imports litellm on first use: off the event loop, and without its calls home or its printing."""

import asyncio
import gc
import importlib
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_lock = threading.Lock()
_litellm: Any = None
# litellm imports these during its first call, which would stall the loop.
_LAZY_MODULES = (
    "openai.resources.chat",
    "anyio._backends._asyncio",
    "litellm.litellm_core_utils.logging_callback_manager",
    "litellm.llms.github_copilot.per_user_auth",
    "litellm.proxy.spend_tracking.savings",
)


def litellm() -> Any:
    """Blocks for seconds the first time. On an event loop, await `load` first."""
    global _litellm
    if _litellm is None:
        with _lock, _collector_paused():
            _litellm = _litellm or _import()
    return _litellm


async def load() -> None:
    if _litellm is None:
        await asyncio.to_thread(litellm)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The import makes so many objects that each pass of the collector over them stalls every thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # Moves them to the oldest generation without a pass.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def _import() -> Any:
    os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")
    # In any other mode it loads a .env file.
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    module: Any = importlib.import_module("litellm")
    module.suppress_debug_info = True
    # Otherwise it invents token counts when a provider sends none.
    module.disable_token_counter = True
    # A table of zeros is not a broken stream.
    module.REPEATED_STREAMING_CHUNK_LIMIT = 1_000_000
    if "LITELLM_LOG" not in os.environ:
        logging.getLogger("LiteLLM").setLevel(logging.WARNING)
    for name in _LAZY_MODULES:
        # Only a head start, so it does not matter if one has been renamed.
        with suppress(ImportError):
            importlib.import_module(name)
    return module
