"""litellm's table of models, as a catalogue."""

from dataclasses import dataclass

from spanwise.models.catalogue import Catalogue, Listing
from spanwise.models.litellm.answers import ask
from spanwise.models.litellm.questions import table_row

# For some other providers, such as Ollama, litellm asks the server, so its answer must not be remembered.
_FIXED_ROWS = ("openai", "azure", "anthropic", "gemini", "vertex_ai")


@dataclass(frozen=True)
class LitellmTable(Catalogue):
    prefix: str
    service_tier: object = None

    def listing(self, model: str) -> Listing:
        route = f"{self.prefix}/{model.removeprefix('responses/')}".lstrip("/")
        return Listing(ask(table_row, route) if self.prefix in _FIXED_ROWS else table_row(route), self.service_tier)
