from dataclasses import dataclass

import numpy as np
import pytest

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
