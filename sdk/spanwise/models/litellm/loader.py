"""Imports litellm on first use: off the event loop, and without its calls home or its printing.

If the application has imported litellm itself, none of its settings is touched.
"""

import importlib
import logging
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

from spanwise.importing import collector_paused

# Older versions know only these, which LITELLM_OFFLINE_MODE has since come to imply.
OFFLINE_VARIABLES = ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS")

_lock = threading.Lock()
_litellm: Any = None
_imported_by_us = False
# Its table of models and its on/off settings, as they were straight after our import.
_as_imported: tuple[dict[str, Any], dict[str, bool]] | None = None


def litellm() -> Any:
    """Blocks for seconds the first time, so an event loop must make that call in a thread."""
    global _litellm
    if _litellm is None:
        with _lock:
            if _litellm is None:
                _litellm = importlib.import_module("litellm") if belongs_to_application() else _import()
    return _litellm


def belongs_to_application() -> bool:
    return "litellm" in sys.modules and not _imported_by_us


def is_offline() -> bool:
    """Whether its table is the one that it was installed with."""
    return os.environ.get("LITELLM_OFFLINE_MODE", "true").strip().lower() == "true"


def is_as_imported(models: Iterable[str]) -> bool:
    """False once the application has registered one of these models, or changed an on/off setting, after our import."""
    if _as_imported is None:
        return False
    table, switches = _as_imported
    names = {model.rpartition("/")[2] for model in models}
    rows = ((name, row) for name, row in list(_litellm.model_cost.items()) if name.rpartition("/")[2] in names)
    return all(table.get(name) == row for name, row in rows) and switches == _switches(_litellm, switches)


def _switches(module: Any, names: Iterable[str]) -> dict[str, bool]:
    settings = vars(module)
    return {name: settings[name] for name in names if isinstance(settings[name], bool) and not name.startswith("_")}


def _import() -> Any:
    global _imported_by_us, _as_imported
    _imported_by_us = True
    if is_offline():
        for name in ("LITELLM_OFFLINE_MODE", *OFFLINE_VARIABLES):
            os.environ.setdefault(name, "true")
    # In any other mode it loads a .env file.
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    with collector_paused():
        module: Any = importlib.import_module("litellm")
        module.suppress_debug_info = True
        if "LITELLM_LOG" not in os.environ:
            logging.getLogger("LiteLLM").setLevel(logging.WARNING)
        table = {name: dict(row) for name, row in module.model_cost.items()}
        _as_imported = table, _switches(module, list(vars(module)))
    return module
