from tests.support.stores import postgres, postgres_url  # noqa: F401
