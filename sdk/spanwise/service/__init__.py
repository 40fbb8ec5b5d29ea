"""An agent over HTTP and server-sent events. Needs the `serve` extra."""

from spanwise.errors import import_extra

for _module in ("ag_ui", "fastapi", "sse_starlette"):
    import_extra(_module, "serve")

from spanwise.service.app import create_app  # noqa: E402

__all__ = ["create_app"]
