import os

import pytest
from temporalio.client import Client

from tests.support.stores import postgres, postgres_url  # noqa: F401
from tests.temporal.server import temporal_server
from tests.temporal.site import Site

# No test may reach a real cluster through the developer's own settings.
for name in list(os.environ):
    if name.startswith("TEMPORAL_"):
        del os.environ[name]


@pytest.fixture(scope="session")
def address():
    with temporal_server() as running:
        yield running


@pytest.fixture
async def site(address, tmp_path):
    return Site(await Client.connect(address), tmp_path)
