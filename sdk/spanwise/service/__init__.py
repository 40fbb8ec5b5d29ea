"""An agent over HTTP and server-sent events. Needs the `serve` extra."""

# A request's way through this folder:
#   guard       checks its origin, token and size, and opens its span
#   protocols/  read its body into an `Ask`
#   service     finds the caller's conversation, and starts a `Run` or follows one
#   gate        makes the checks that need the conversation's lock
#   narrator    turns the run's events and items into `updates`: only what an end user may see
#   feed        holds those for any number of readers, and protocols/ write them to each
# `reporter` fills a feed from a run in this process, and `retelling` fills one from the store.

from spanwise.errors import import_extra

for _module in ("ag_ui", "fastapi", "sse_starlette"):
    import_extra(_module, "serve")

from spanwise.service.app import create_app  # noqa: E402

__all__ = ["create_app"]
