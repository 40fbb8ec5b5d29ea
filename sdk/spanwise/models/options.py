"""Checks the keywords that a factory passes on to the provider, and merges them with what the agent sends."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from spanwise.errors import ModelFailure

FACTORY_OPTIONS = (
    "api_key",
    "base_url",
    "headers",
    "context_window",
    "prices",
    "allow_private_urls",
    "prompt_caching",
    "max_concurrency",
)
# Names that the agent or the transport owns, and what to use instead.
_REFUSED = {
    r"model": "Give the model's name as the first argument.",
    r"messages|input|contents|prompt": "Give the input to run().",
    r"system|instructions|system_?instruction": "Use Agent(instructions=).",
    r"functions|function_call": "Use Agent(tools=).",
    r"stream": "Every request streams.",
    r"(request_|stream_)?timeout": "Use AgentConfig(api_timeout=).",
    r"(max|num)_retries": "Use Agent(retry_strategy=).",
    r"(api_|server_)?url|(azure_)?endpoint|host": "Did you mean base_url?",
    r"\w+_headers": "Did you mean headers?",
}
_CREDENTIAL = re.compile(r"(key|token|secret|password|credentials?|auth|authorization|bearer)$", re.IGNORECASE)
_HARMLESS = re.compile(r"(cache_?key|(continuation|credit|bos|eos|pad|stop)_?token)$", re.IGNORECASE)
# The options by which litellm signs in on some routes. It keeps them out of the request.
_SIGNS_IN = {
    "bedrock": r"aws_\w+",
    "sagemaker": r"aws_\w+",
    "azure": r"azure_(ad_token|password)|client_secret",
    "vertex_ai": r"vertex_(ai_)?credentials",
    "watsonx": r"(watsonx_)?token|zen_api_key",
    "oci": r"oci_key",
}
# Options that add to what the agent sends under the same name.
_MERGED = ("tools", "include", "stream_options")
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_ANSWER_FORMAT = re.compile(r"(response|output)?format|response(json)?schema")
_HOLDS_OPTIONS = ("extra_body", "text", "output_config", "generationConfig")
_REASONING_OPTIONS = ("thinking", "reasoning", "thinkingConfig")
_REASONING_OFF = (("type", "disabled"), ("effort", "none"), ("enabled", False), ("thinkingBudget", 0))


def check_options(options: Mapping[str, Any], *, own_names: Collection[str] = (), litellm_route: str = "") -> None:
    """Raise TypeError for a keyword that must not go into a request. `own_names` are the factory's further options."""
    factory_names = {_normalized(name): name for name in (*FACTORY_OPTIONS, *own_names)}
    for name in options:
        import difflib

        if nearest := difflib.get_close_matches(_normalized(name), factory_names, n=1, cutoff=0.8):
            raise TypeError(f"Unknown option {name}. Did you mean {factory_names[nearest[0]]}?")
    extra_body = options.get("extra_body") or {}
    if not isinstance(extra_body, Mapping):
        raise TypeError("extra_body must be a dict of fields for the request.")
    sign_in = next((names for route, names in _SIGNS_IN.items() if litellm_route.startswith(route)), "")
    for name, value in options.items():
        if not re.fullmatch(sign_in, name):
            _check_field(name, value)
    for name, value in extra_body.items():
        if name in _MERGED:
            raise TypeError(f"{name} in extra_body would replace the agent's. Pass it as an option of its own.")
        _check_field(name, value)


def _normalized(name: str) -> str:
    return name.lower().replace("_", "")


def _check_field(name: str, value: object) -> None:
    for pattern, advice in _REFUSED.items():
        if re.fullmatch(pattern, name, re.IGNORECASE):
            raise TypeError(f"{name} cannot be a model option. {advice}")
    if _CREDENTIAL.search(name) and not _HARMLESS.search(name) and not isinstance(value, int | float | None):
        raise TypeError(f"The option {name} would put a credential in the request's body. Use api_key or headers.")
    if name in ("n", "candidate_count", "candidateCount") and value not in (1, None):
        raise TypeError(f"{name} must be 1: an agent reads one answer.")
    if name in ("tools", "include") and not isinstance(value, list | tuple | None):
        raise TypeError(f"The option {name} must be a list.")
    if name == "tools" and isinstance(value, list | tuple) and not all(isinstance(tool, dict) for tool in value):
        raise TypeError("The option tools takes the provider's own definitions, as dicts. Use Agent(tools=) for yours.")


def with_options(parameters: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The agent's parameters and the model's options together. An option wins a setting, and None leaves it out."""
    merged = dict(parameters)
    if options.keys() & _TOKEN_LIMITS:
        merged.pop("max_tokens", None)
    return {name: value for name, value in deep_merge(merged, options).items() if value is not None}


def asks_for_reasoning(options: Mapping[str, Any]) -> bool | None:
    """Whether a provider's own option turns reasoning on or off. None if there is no such option."""
    fields = {**options, **(options.get("extra_body") or {})}
    for name in _REASONING_OPTIONS:
        value = fields.get(name)
        if isinstance(value, Mapping):
            return not any(setting in _REASONING_OFF for setting in value.items())
        if value is not None:
            return bool(value)
    return None


def deep_merge(base: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in more.items():
        both_are_objects = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = deep_merge(merged[name], value) if both_are_objects else value
    return merged


def require_no_answer_format(options: Mapping[str, Any]) -> None:
    """For a request that has an output type."""
    for name, value in options.items():
        if name in _HOLDS_OPTIONS and isinstance(value, Mapping):
            require_no_answer_format(value)
        elif value and _ANSWER_FORMAT.fullmatch(_normalized(name)):
            raise ModelFailure("client", f"The model option {name} would replace the agent's output=. Keep one.")
