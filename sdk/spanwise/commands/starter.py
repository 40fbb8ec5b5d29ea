"""The agent that `spanwise serve` and `spanwise chat` run when none is named."""

import os
import re

from spanwise.agent import Agent
from spanwise.commands.starter_tools import calculator, convert_units, glossary
from spanwise.items import ToolResultText, ToolUse
from spanwise.models import Model, ModelRequest
from spanwise.testing import ScriptedModel, call

_PROVIDERS = {
    "openai": ("OPENAI_API_KEY", "gpt-5.4-mini"),
    "anthropic": ("ANTHROPIC_API_KEY", "claude-haiku-4-5"),
    "gemini": ("GEMINI_API_KEY", "gemini-3.5-flash"),
    "openrouter": ("OPENROUTER_API_KEY", "openai/gpt-5.4-mini"),
}


def _offline_answer(request: ModelRequest) -> str | ToolUse:
    last = request.messages[-1]
    if isinstance(last, ToolResultText):
        return last.content
    text = last.content.strip()[:1000]
    if match := re.fullmatch(r"calc:\s*(.+)", text, re.IGNORECASE | re.DOTALL):
        return call("calculator", expression=match[1])
    if match := re.fullmatch(r"convert:?\s+(-?[\d.]+)\s*([a-z]+)\s+to\s+([a-z]+)", text, re.IGNORECASE):
        return call("convert_units", value=match[1], from_unit=match[2], to_unit=match[3])
    if match := re.fullmatch(r"define:\s*(.+)", text, re.IGNORECASE):
        return call("glossary", term=match[1])
    return 'I am an offline model. Try "calc: (2 + 3) * 4 ^ 2", "convert 10 km to mi" or "define: span".'


def starter_agent() -> tuple[Agent[str], str]:
    """The agent, and a sentence that says which model it uses and why."""
    provider = os.environ.get("AGENT_PROVIDER", "").strip().lower()
    variable, default_name = _PROVIDERS.get(provider, ("", ""))
    model: str | Model
    if os.environ.get(variable):
        model = f"{provider}:{os.environ.get('AGENT_MODEL') or default_name}"
        choice = f"Using {model}."
    else:
        model = ScriptedModel(_offline_answer, name="offline")
        missing = f"{variable} is not set" if variable else f"AGENT_PROVIDER is not one of {', '.join(_PROVIDERS)}"
        choice = f"Using the offline model, since {missing}."
    instructions = "Answer briefly. Use your tools for arithmetic, units and definitions."
    return Agent(model, name="starter", instructions=instructions, tools=[calculator, convert_units, glossary]), choice
