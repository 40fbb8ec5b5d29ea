"""A directory that is followed for long must not keep what its writer has deleted."""

import gzip
import os
from pathlib import Path

import pytest

from agent_trace.sources import files, storage
from agent_trace.sources.loader import Loader
from tests.viewer.recording import greeting, trip


def deleted_bytes_held():
    descriptors = (each for each in Path("/proc/self/fd").iterdir() if each.exists())
    return sum(each.stat().st_size for each in descriptors if os.readlink(each).endswith(" (deleted)"))


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs Linux's /proc")
@pytest.mark.parametrize("in_place", [0, 2**30])
def test_disk_and_traces_are_given_up_with_their_files(in_place, tmp_path, monkeypatch):
    size = len(trip().score("helpful", 1).lines())
    monkeypatch.setattr(files, "_IN_PLACE_BYTES", in_place)
    monkeypatch.setattr(storage, "_SPOOL_FILE_SIZE", size)
    loader, held_before = Loader([str(tmp_path)]), deleted_bytes_held()
    for number in range(30):
        trip(at=number).score("helpful", 1).write(tmp_path / f"{number}.jsonl")
        (tmp_path / f"{number - 3}.jsonl").unlink(missing_ok=True)
        store = loader.load()
    assert (len(store.traces), len(store.logs)) == (3, 3)
    assert deleted_bytes_held() - held_before < 6 * size
    assert not [span for trace in store.traces.values() for span in trace.spans.values() if span.read().damage]


@pytest.mark.parametrize("deleted", ["a.jsonl", "a.jsonl.gz"])
def test_spans_that_another_file_also_has_stay(deleted, tmp_path):
    lines = greeting().write(tmp_path / "a.jsonl").read_bytes()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    loader = Loader([str(tmp_path)])
    loader.load()
    (tmp_path / deleted).unlink()
    (trace,) = loader.load().traces.values()
    assert [span.read().damage for span in trace.spans.values()] == [""] * 4


def test_a_file_that_was_named_keeps_its_traces_when_it_rotates(tmp_path):
    path = greeting().write(tmp_path / "spans.jsonl")
    loader = Loader([str(path)])
    loader.load()
    path.rename(tmp_path / "old")
    greeting().write(path)
    assert len(loader.load().traces) == 2
