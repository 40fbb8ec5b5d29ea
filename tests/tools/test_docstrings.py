"""Nothing that an author writes for the model is lost or garbled."""

import functools
import json
import random
import re
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from spanwise import RunContext, Tool, tool


def described(docstring):
    def search(ctx: RunContext, query: str, limit: int = 5):
        pass

    search.__doc__ = docstring
    definition = tool(search).definition
    texts = {name: schema.get("description") for name, schema in definition.parameters["properties"].items()}
    return definition.description, texts


GOOGLE = """Search.

    Args:
        ctx: The run.
        query (str): Words, such as
            site:example.com.
        limit (int, optional): At most: 50.

    Returns:
        query: The words again.

    Note:
        Costs money.

    Never call it twice.
    """
NUMPY = """Search.

    Parameters
    ----------
    query : str
        Words, such as
        site:example.com.
    limit : int, optional
        At most: 50.

    Returns
    -------
    query : str
        The words again.

    Never call it twice.
    """
SPHINX = """Search.

    :param str query: Words, such as
        site:example.com.
    :param limit: At most: 50.
    :type limit: int
    :returns: The words again.

    Never call it twice.
    """


@pytest.mark.parametrize(
    ("docstring", "rest"),
    [
        (GOOGLE, "Returns:\n    query: The words again.\n\nNote:\n    Costs money."),
        (NUMPY, "Returns\n-------\nquery : str\n    The words again."),
        (SPHINX, ":returns: The words again."),
        (SPHINX.replace("  :", "  @"), "@returns: The words again."),
    ],
    ids=["google", "numpy", "sphinx", "epydoc"],
)
def test_parameters_go_to_the_schema_and_the_rest_stays_as_written(docstring, rest):
    assert described(docstring) == (
        f"Search.\n\n{rest}\n\nNever call it twice.",
        {"query": "Words, such as\nsite:example.com.", "limit": "At most: 50."},
    )


@pytest.mark.parametrize(
    ("docstring", "description", "query"),
    [
        ("Args:\n    query: Words.", "", "Words."),
        ("Search.\nArgs:\nquery: Words.\nReturns:\nlimit: Hits.", "Search.\nReturns:\nlimit: Hits.", "Words."),
        ("Search.\n\nArgs:\n  query: Words\n  and more.\nBe brief.", "Search.\n\nBe brief.", "Words\nand more."),
        ("Search.\n\nArgs:\n  - `query`: Words.", "Search.", "Words."),
        ("Search.\n\nArgs:\n  query (ISO date): Day (UTC): any.", "Search.", "Day (UTC): any. (ISO date)"),
        ("Search.\n\nArgs:\n  qeury: Words.", "Search.\n\nArgs:\n  qeury: Words.", None),
        ("Search.\n\nArgs:\n  Whatever you like.", "Search.\n\nArgs:\n  Whatever you like.", None),
        ("Search.\n\nExample:\n  query: cats", "Search.\n\nExample:\n  query: cats", None),
        ("Search.\n\n:warning: Slow.", "Search.\n\n:warning: Slow.", None),
    ],
)
def test_untidy_docstrings(docstring, description, query):
    assert described(docstring) == (description, {"query": query, "limit": None})


def test_no_word_is_lost_or_repeated_in_any_layout():
    rng = random.Random(2)
    shapes = ["Args:", "Parameters", "----------", "Returns:", "", "", "W", "W: W", "query: W", "limit (W): W"]
    shapes += ["query : W", "limit", ":param query: W", ":type limit: W", ":param W: W", ":raises W: W", "- query: W"]
    for _ in range(400):
        layout = "\n".join(" " * rng.choice([0, 0, 4, 4, 8]) + rng.choice(shapes) for _ in range(rng.randrange(12)))
        docstring = re.sub("W", lambda match: f"word{match.start()}", layout)
        seen = json.dumps(described(docstring))
        assert sorted(re.findall(r"word\d+", seen)) == sorted(re.findall(r"word\d+", docstring)), docstring


def test_other_ways_to_describe_a_tool_lose_nothing():
    class Trip(BaseModel):
        city: str

    def book(trip):
        """Book.

        Args:
            trip: One a day.
            city: In English.
        """

    def count(number: Annotated[int, Field(description="Positive.")]):
        """Count.

        Args:
            number: Of seats.
        """

    by_model, by_value = Tool(execute=book, parameters=Trip).definition, Tool(execute=book, parameters=str).definition
    assert "trip: One a day." in by_model.description
    assert by_model.parameters["properties"]["city"]["description"] == "In English."
    assert by_value.parameters["properties"]["value"]["description"] == "One a day."
    assert tool(count).definition.parameters["properties"]["number"]["description"] == "Positive.\nOf seats."
    bound = functools.partial(count, number=1)
    bound.__doc__ = "Count one."
    assert tool(bound).definition.description == "Count one."
