import os
import sqlite3
from collections import ChainMap, UserString
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from pydantic import BaseModel, Field, SecretStr, field_serializer

from spanwise import Agent, File, ModelOutput
from spanwise.testing import ScriptedModel, call
from tests.tools.calling import use


@dataclass
class Stats:
    count: int


class Connection:
    def __repr__(self):
        return "Connection(password=hunter2)"


def circular():
    value = []
    value.append(value)
    return value


async def returning(value):
    def give():
        return value

    return await use([give], call("give"))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.int64(3), "3"),
        ({"mean": np.float32(0.1), "ok": np.bool_(True)}, '{"mean":0.1,"ok":true}'),
        (np.arange(4).reshape(2, 2), "[[0,1],[2,3]]"),
        ([np.array([0.1], dtype="float16"), np.longdouble(2), np.array(5)], "[[0.1],2.0,5]"),
        ({np.int64(1): Stats(np.uint8(2))}, '{"1":{"count":2}}'),
        (np.array(["2027-01-02T03:04"], dtype="datetime64[ns]"), '["2027-01-02T03:04:00.000000000"]'),
        (np.timedelta64(5, "ns"), '"5 nanoseconds"'),
    ],
)
async def test_numpy_values_are_plain_values(value, text):
    assert [(item.content, item.is_error) for item in await returning(value)] == [(text, False)]


@pytest.mark.parametrize("make", [Connection, circular, lambda: b"\xff", lambda: (1 / 0 for _ in "a")])
async def test_a_value_that_cannot_be_encoded_still_says_that_the_call_ran(make, caplog):
    (result,) = await returning(make())
    assert not result.is_error and result.content.startswith("The call ran") and "hunter2" not in result.content
    assert "cannot be written as JSON" in caplog.text

    value = make()

    def finish():
        return ModelOutput(value)

    ended = await Agent(ScriptedModel([call("finish")]), tools=[finish]).run("Go.")
    assert ended.output is value and ended.finish_reason == "tool_output" and not ended.history[-1].is_error


async def test_what_can_be_encoded_is_kept():
    (result,) = await returning({"order": 7, "link": Connection()})
    assert result.content.endswith('{"order":7,"link":"<Connection>"}')
    text, file = await returning([Connection(), File.from_bytes(b"png", "image/png")])
    assert not text.is_error and file.kind == "image/png"


def rows(query):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute(query).fetchall()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"a": 1}.keys(), '["a"]'),
        ({"a": 1}.values(), "[1]"),
        ({"a": 1}.items(), '[["a",1]]'),
        ({"pages": range(3)}, '{"pages":[0,1,2]}'),
        (MappingProxyType({"a": ChainMap({"b": 1})}), '{"a":{"b":1}}'),
        ([UserString("ab"), memoryview(b"cd")], '["ab","cd"]'),
        (rows("select 1 id, 'Ann' name"), '[{"id":1,"name":"Ann"}]'),
        (rows("select 1 id, 2 id"), '[[["id",1],["id",2]]]'),
    ],
)
async def test_any_mapping_or_collection_is_shown_by_its_contents(value, text):
    assert [item.content for item in await returning(value)] == [text]


class Account(BaseModel):
    name: str = Field(serialization_alias="user")
    salt: bytes
    card: str = "4111"
    password: SecretStr = SecretStr("hunter2")
    token: str = Field("hunter2", exclude=True)

    @field_serializer("card", when_used="json")
    def mask(self, card):
        return "****"


ODD_NAME = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([{"id": 1, "hash": b"\xff", "tag": b"ok"}], '[{"id":1,"hash":"<bytes>","tag":"ok"}]'),
        (["a", ODD_NAME, Path(ODD_NAME), {ODD_NAME: 1}], '["a","caf?","caf?",{"caf?":1}]'),
        ({b"\xfe": 1, b"\xff": 2}, '[["<bytes>",1],["<bytes>",2]]'),
        (rows("select 1 id, x'ff' hash"), '[{"id":1,"hash":"<bytes>"}]'),
        ((Stats(b"\xff"), Connection()), '[{"count":"<bytes>"},"<Connection>"]'),
        (Account(name="Ann", salt=b"\xff"), '{"user":"Ann","salt":"<bytes>","card":"****","password":"**********"}'),
        (iter([1, b"\xff", 3]), '[1,"<bytes>",3]'),
        ([7, iter([1, b"\xff", 3])], '[7,"<list_iterator>"]'),
        ([7, range(10**12), {1: Connection()}.values()], '[7,"<range>",["<Connection>"]]'),
    ],
)
async def test_a_part_that_cannot_be_shown_costs_only_itself(value, text):
    (result,) = await returning(value)
    assert result.content.startswith("The call ran.") and result.content.endswith(f": {text}")


async def test_the_tools_own_value_is_not_changed():
    value = [Stats(b"\xff"), Account(name="Ann", salt=b"\xff")]
    await returning(value)
    assert value[0].count == value[1].salt == b"\xff"
