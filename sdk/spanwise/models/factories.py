"""The factories, which put a model together, and the "provider:model" shorthands."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from spanwise.models import providers
from spanwise.models.authentication import ApiKey, KeySource
from spanwise.models.azure import ENTRA_OPTIONS, AzureEndpoint
from spanwise.models.base import Route
from spanwise.models.catalogue import Catalogue, OpenRouterList
from spanwise.models.direct import DirectModel
from spanwise.models.endpoint import Endpoint, clean_headers
from spanwise.models.files import FilePolicy
from spanwise.models.info import ModelInfo, Prices
from spanwise.models.litellm.completion import GENERIC_PREFIXES, LitellmModel
from spanwise.models.litellm.table import LitellmTable
from spanwise.models.options import check_options
from spanwise.models.protocol import Model
from spanwise.models.providers import Provider
from spanwise.models.vertex import GoogleSignIn, VertexEndpoint

_CONVENTIONAL_NAMES = {"bedrock": "aws.bedrock", "azure": "azure.ai.openai", "xai": "x_ai"}


def _route(
    provider: Provider,
    name: str,
    /,
    *,
    api_key: KeySource = None,
    base_url: str | None = None,
    headers: Mapping[str, str] | None = None,
    context_window: int | None = None,
    prices: Prices | None = None,
    allow_private_urls: bool = False,
    prompt_caching: bool = True,
    max_concurrency: int | None = None,
    **options: Any,
) -> Route:
    # These two are litellm's names.
    base_url = options.pop("api_base", None) or base_url
    headers = {**(headers or {}), **(options.pop("extra_headers", None) or {})}
    check_options(options, own_names=provider.factory_options, litellm_route=provider.litellm_prefix)
    if not isinstance(prices, Prices | None):
        raise TypeError("prices must be a spanwise.models.Prices(input, output), in dollars for a million tokens.")
    for option, count in (("context_window", context_window), ("max_concurrency", max_concurrency)):
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"{option} must be a whole number, at least 1, or None.")
    endpoint, catalogue = Endpoint(provider, base_url), Catalogue()
    if provider.listed_by == "litellm":
        catalogue = LitellmTable(provider.litellm_prefix, options.get("service_tier"))
    elif provider.listed_by == "openrouter":
        catalogue = OpenRouterList(endpoint)
    return Route(
        provider=provider,
        name=name,
        endpoint=endpoint,
        catalogue=catalogue,
        authentication=ApiKey(provider, api_key),
        files=FilePolicy(provider.accepted_files, provider.fetches_images, allow_private_urls),
        headers=clean_headers(headers),
        options=options,
        listed_name=name,
        context_window=context_window,
        prices=prices,
        prompt_caching=prompt_caching,
        max_concurrency=max_concurrency,
    )


def _direct(provider: Provider, model: str, options: dict[str, Any]) -> Model:
    route = _route(provider, model, **options)
    return DirectModel(route, LitellmModel(route))


def openai_model(model: str, **options: Any) -> Model:
    """An OpenAI model: `openai_model("gpt-5.4-mini")`. The key is `OPENAI_API_KEY` unless one is given.

    Every factory takes these options:

    Args:
        api_key: The key, or a sync or async function that gives it for each attempt.
        base_url: Another address than the provider's own. It may have a query, or a user and password.
        headers: More HTTP headers for each request.
        context_window: In tokens, for a model that no table lists.
        prices: A `Prices`, for a model that no table lists.
        max_concurrency: The most requests that all runs may have open on this model object. The others wait.
        prompt_caching: Whether to mark the instructions and the newest message for Claude's cache. True by default.
        allow_private_urls: Whether files may be downloaded from private addresses. False by default.

    Any other keyword, such as `top_p=0.9`, is a provider option and goes into the request. `extra_body` holds fields to
    send exactly as they are. A misspelt factory option, a credential or a field that the agent owns is a TypeError.
    """
    return _direct(providers.OPENAI, model, options)


def openrouter_model(model: str, **options: Any) -> Model:
    """A model on OpenRouter: `openrouter_model("anthropic/claude-sonnet-4.6")`.

    The key is `OPENROUTER_API_KEY`. The options are those of `openai_model`.
    """
    return _direct(providers.OPENROUTER, model, options)


def tributary_model(model: str, **options: Any) -> Model:
    """A model on Tributary: `tributary_model(name)`.

    The key is `TRIBUTARY_API_KEY`. The options are those of `openai_model`.
    """
    return _direct(providers.TRIBUTARY, model, options)


def anthropic_model(model: str, **options: Any) -> Model:
    """Claude, or any server with Anthropic's Messages API: `anthropic_model("claude-haiku-4-5")`.

    The key is `ANTHROPIC_API_KEY`. The options are those of `openai_model`.
    """
    return _direct(providers.ANTHROPIC, model, options)


def gemini_model(model: str, **options: Any) -> Model:
    """A model on the Gemini API: `gemini_model("gemini-3.5-flash")`.

    The key is `GEMINI_API_KEY` or `GOOGLE_API_KEY`. The options are those of `openai_model`.
    """
    return _direct(providers.GEMINI, model, options)


def azure_model(model: str, *, api_version: str | None = None, base_model: str | None = None, **options: Any) -> Model:
    """A deployment on Azure OpenAI: `azure_model("chat", base_url="https://NAME.openai.azure.com")`.

    The address defaults to `AZURE_API_BASE`, and the key to `AZURE_OPENAI_API_KEY` or `AZURE_API_KEY`. For Microsoft
    Entra, give `api_key` a function that returns a token. The other options are those of `openai_model`.

    Args:
        model: The deployment's name.
        api_version: Defaults to `AZURE_API_VERSION`, and then to litellm's choice.
        base_model: The model behind the deployment, such as "gpt-5.4", which gives its prices and parameters.
    """
    route = _route(providers.AZURE, model, **options)
    route = replace(route, listed_name=base_model or model)
    given = {"api_version": api_version, "base_model": base_model and f"azure/{base_model}"}
    for_litellm = {name: value for name, value in given.items() if value}
    # litellm finds a key or another way to sign in by itself.
    keyless = ApiKey(replace(providers.AZURE, key_variables=()), options.get("api_key"))
    substitute = LitellmModel(replace(route, authentication=keyless, options={**route.options, **for_litellm}))
    if "/" in model or any(map(ENTRA_OPTIONS.fullmatch, options)):
        return substitute
    return DirectModel(replace(route, endpoint=AzureEndpoint(route.endpoint.given, api_version)), substitute)


def vertex_model(
    model: str,
    *,
    project: str | None = None,
    location: str | None = None,
    credentials: str | dict[str, Any] | None = None,
    **options: Any,
) -> Model:
    """A model on Vertex AI: `vertex_model("gemini-3.5-flash", project="acme", location="europe-west1")`.

    It needs the `vertex` extra. Models other than Gemini and Claude go through `litellm.acompletion`. An `api_key` is
    an access token to use in place of credentials. The other options are those of `openai_model`.

    Args:
        project: Defaults to `VERTEXAI_PROJECT`, and then to the credentials' own.
        location: Defaults to `VERTEXAI_LOCATION`, and then to one that litellm lists for the model.
        credentials: A service account's file or JSON. Defaults to `VERTEXAI_CREDENTIALS`, and then to Google's search.
    """
    given = {"vertex_project": project, "vertex_location": location, "vertex_credentials": credentials}
    place: dict[str, Any] = {name: options.pop(name, None) or value for name, value in given.items()}
    provider = providers.VERTEX_CLAUDE if "claude" in model else providers.VERTEX
    route = _route(provider, model, **options)
    for_litellm = {name: value for name, value in place.items() if value}
    substitute = LitellmModel(replace(route, options={**route.options, **for_litellm}))
    if "/" in model or not model.startswith(("gemini", "claude")):
        return substitute
    sign_in = GoogleSignIn(provider, options.get("api_key"), place["vertex_credentials"])
    endpoint = VertexEndpoint(
        provider, route.endpoint.given, place["vertex_project"], place["vertex_location"], sign_in
    )
    return DirectModel(replace(route, endpoint=endpoint, authentication=sign_in), substitute)


def litellm_model(model: str, **options: Any) -> Model:
    """Any route of litellm's: `litellm_model("bedrock/...")`. It calls `litellm.acompletion`, so its callbacks fire.

    The options are those of `openai_model`, and litellm's own, such as `aws_region_name`.
    """
    prefix, name = _split_name(model)
    if not prefix:
        raise ValueError(f'The model "{model}" names no provider. Write it as in "openai:gpt-5.4-mini".')
    other = Provider(
        _CONVENTIONAL_NAMES.get(prefix, prefix),
        prefix,
        listed_by="litellm",
        takes_cache_marks=prefix not in GENERIC_PREFIXES,
        accepted_files=providers.CHAT_FILES,
        fetches_images=False,
    )
    vertex = providers.VERTEX_CLAUDE if "claude" in name else providers.VERTEX
    named = {"anthropic": providers.ANTHROPIC, "gemini": providers.GEMINI, "vertex_ai": vertex}
    return LitellmModel(_route(replace(named.get(prefix, other), factory_options=()), name, **options))


def chat_completions_model(model: str, *, base_url: str, provider: str = "chat_completions", **options: Any) -> Model:
    """Any Chat Completions server, without litellm: `chat_completions_model("qwen3", base_url="http://host/v1")`.

    `provider` is its name in traces. No key is read from the environment. The options are those of `openai_model`.
    """
    server = Provider(provider, accepted_files=providers.CHAT_FILES, factory_options=("provider",))
    return DirectModel(_route(server, model, base_url=base_url or "", **options))


def responses_model(model: str, *, base_url: str, provider: str = "open_responses", **options: Any) -> Model:
    """Any Open Responses server, without litellm: `responses_model("qwen3", base_url="http://host/v1")`.

    `provider` is its name in traces. No key is read from the environment. The options are those of `openai_model`.
    """
    server = Provider(provider, paths={"responses": "responses"}, factory_options=("provider",))
    return DirectModel(_route(server, model, base_url=base_url or "", **options))


_SHORTHANDS: dict[str, Callable[..., Model]] = {
    "openai": openai_model,
    "openrouter": openrouter_model,
    "tributary": tributary_model,
    "anthropic": anthropic_model,
    "gemini": gemini_model,
    "vertex": vertex_model,
    "azure": azure_model,
}


def resolve_model(model: str | Model, **options: Any) -> Model:
    """The model that a shorthand stands for, with these factory options: `resolve_model("openai:gpt-5.4", top_p=0.9)`.

    Any other "provider:model" or "provider/model" is a `litellm_model`. A model object is returned as it is.
    """
    if not isinstance(model, str):
        if not isinstance(model, Model):
            raise TypeError(f"A model is a string, or has provider, name and stream. Got {type(model).__name__}.")
        if options:
            raise TypeError(f"{', '.join(options)} cannot be given to a model that is already made.")
        return model
    provider, _, name = model.partition(":")
    if name and provider in _SHORTHANDS:
        return _SHORTHANDS[provider](name, **options)
    return litellm_model(model, **options)


def model_info(name: str) -> ModelInfo | None:
    """A model's limits and prices, as in `model_info("openai:gpt-5.4-mini")`. None if unknown or unreachable.

    They come from litellm's table, or from OpenRouter's own list for its models. It blocks, since it may have to import
    litellm or make a request.
    """
    provider, model = _split_name(name)
    if provider == "openrouter":
        return OpenRouterList(Endpoint(providers.OPENROUTER, None)).info(model)
    return LitellmTable("vertex_ai" if provider == "vertex" else provider).info(model)


def _split_name(name: str) -> tuple[str, str]:
    """The provider and model of "provider:model" or "provider/model". The provider is "" if there is none."""
    match = re.match(r"([\w-]+)[:/](.+)", name)
    return (match[1], match[2]) if match else ("", name)
