"""What we ask litellm in place of calling `acompletion`, which costs more CPU than a whole turn does here.

Questions and answers are plain data, so that they can be remembered. No key, message or schema is ever part of one.
The provider classes are litellm's plug-in interface, not its calling API, so they may change in any release.
"""

import copy
import inspect
from typing import Any

from spanwise.errors import ModelFailure
from spanwise.models.litellm.loader import litellm

Json = dict[str, Any]

_SYSTEM, _USER = {"role": "system", "content": "."}, {"role": "user", "content": "."}
# Stands for the agent's tools, whose mere presence changes some answers.
_SOME_TOOL = {"type": "function", "function": {"name": "tool", "parameters": {"type": "object", "properties": {}}}}


class UnexpectedAnswer(Exception):
    """This version of litellm cannot be asked in the way that we know."""


def table_row(route: str) -> Json:
    """What litellm knows of "provider/model". `listed` is false where it has only guessed from the model's family."""
    module = litellm()
    row: Json = {"azure_api_version": getattr(module, "AZURE_DEFAULT_API_VERSION", "2024-10-21")}
    try:
        info = module.get_model_info(route)
    except Exception:
        return row
    listed = module.model_cost.get(info.get("key"))
    found = {name: value for name, value in info.items() if value is not None} | (listed or {})
    return row | found | {"listed": listed is not None}


def request_shape(prefix: str, model: str, formats: list[str], url: str, wanted: Json, has_tools: bool) -> Json:
    """The `format`, `parameters`, `betas` and `system_role` of a request that has these OpenAI-style parameters."""
    try:
        shape = _shape(prefix, model, formats, url, wanted, has_tools)
        if "tools" in shape["parameters"]:
            # Only the tools that the options add are kept.
            others = _shape(prefix, model, formats, url, wanted, has_tools=False)["parameters"]
            shape["parameters"]["tools"] = others.get("tools")
        shape["parameters"] = {name: value for name, value in shape["parameters"].items() if value is not None}
        return shape
    except Exception as error:
        refusal = ModelFailure("client", f"litellm refused the request: {error}")
    try:
        # If even the plainest request fails, the fault is in how we ask, and not in these parameters.
        _shape(prefix, model, formats, url, {"stream": True}, has_tools)
    except Exception as error:
        raise UnexpectedAnswer(f"{type(error).__name__}: {error}") from None
    raise refusal


def map_parameters(prefix: str, model: str, wanted: Json) -> Json:
    """The parameters under the provider's names, without those that the model does not take."""
    arguments = copy.deepcopy(wanted) | {"model": model, "custom_llm_provider": prefix, "drop_params": True}
    return dict(litellm().get_optional_params(**arguments))


def _shape(prefix: str, model: str, formats: list[str], url: str, wanted: Json, has_tools: bool) -> Json:
    if has_tools:
        wanted = wanted | {"tools": [_SOME_TOOL, *wanted.get("tools", ())]}
    parameters = map_parameters(prefix, model, {name: value for name, value in wanted.items() if name != "metadata"})
    unknown = parameters.pop("extra_body", None) or {}
    if "metadata" in wanted and formats[0] != "gemini":
        # litellm takes this name for its own logs, and would not send it.
        unknown["metadata"] = wanted["metadata"]
    parameters.pop("json_mode", None)
    shape: Json = {"format": formats[0], "betas": [], "system_role": "system"}
    if formats[0] == "responses" or ("responses" in formats and _needs_responses(prefix, model, url, parameters)):
        return shape | {"format": "responses", "parameters": parameters | unknown}
    if shape["format"] == "gemini":
        if table_row(f"{prefix}/{model}").get("supports_system_messages") is False:
            shape["system_role"] = "user"
        return shape | {"parameters": parameters | unknown}

    module, headers = litellm(), {}
    config = module.utils.ProviderConfigManager.get_provider_chat_config(model, module.LlmProviders(prefix))
    route = {"custom_llm_provider": prefix, "api_base": url, "drop_params": True}
    if prefix == "anthropic":
        headers = config.validate_environment({}, model, [_USER], parameters, route, api_key="unused")
    body = config.transform_request(model, copy.deepcopy([_SYSTEM, _USER]), parameters, route, headers)
    first_message = body.pop("messages")[0]
    if shape["format"] == "chat":
        shape["system_role"] = first_message["role"]
    else:
        del body["system"]
        shape["betas"] = sorted(filter(None, headers.get("anthropic-beta", "").split(",")))
    return shape | {"parameters": body | unknown}


def _needs_responses(prefix: str, model: str, url: str, parameters: Json) -> bool:
    check = litellm().main.responses_api_bridge_check
    facts = {"tools": parameters.get("tools"), "reasoning_effort": parameters.get("reasoning_effort"), "api_base": url}
    # Older versions weigh fewer of these.
    taken = inspect.signature(check).parameters
    info, _ = check(model, prefix, **{fact: value for fact, value in facts.items() if fact in taken})
    return bool(info.get("mode") == "responses")
