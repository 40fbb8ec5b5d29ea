"""One contract for every store."""

import asyncio
import os
import random
import signal
import subprocess
import traceback

import pytest

from spanwise import Agent, DiskStore, MemoryStore, PostgresStore, RedisStore, Store, file_tools, task_tools
from spanwise.stores import extend, read_from
from spanwise.testing import ScriptedModel, call
from tests.support.checks import python_command, results, run_python

NETWORKED = [pytest.param(kind, marks=pytest.mark.integration) for kind in ("redis", "postgres")]


def recipe(kind, request, tmp_path):
    if kind in ("redis", "postgres"):
        return f"{kind.title()}Store({request.getfixturevalue(f'{kind}_url')!r}, lease=1)"
    return f"DiskStore({str(tmp_path / 'store')!r})" if kind == "disk" else "MemoryStore()"


def build(code):
    return eval(code, {store.__name__: store for store in (DiskStore, MemoryStore, PostgresStore, RedisStore)})


@pytest.fixture(params=["memory", "disk", *NETWORKED])
def store(request, tmp_path):
    return build(recipe(request.param, request, tmp_path))


@pytest.fixture(params=["disk", *NETWORKED])
def shared_store(request, tmp_path):
    """The code that makes a store, for other processes to run too."""
    return recipe(request.param, request, tmp_path)


async def test_reading_and_writing(store):
    assert isinstance(store, Store) and await store.read("a/b.txt") is None and await store.list_keys() == []
    await store.write("a/b.txt", "old")
    await store.write("a/b.txt", "Olá\r\n")
    await store.append("a/b.txt", "more")
    await store.append("a[1]*", "")
    assert (await store.read("a/b.txt"), await store.read("a[1]*"), await store.read("a")) == ("Olá\r\nmore", "", None)
    async with store.lock("a/b.txt"):
        assert await store.list_keys() == ["a/b.txt", "a[1]*"]
    assert (await store.list_keys("a/b"), await store.list_keys("a[1]"), await store.list_keys("../")) == (
        ["a/b.txt"],
        ["a[1]*"],
        [],
    )
    await store.delete("a/b.txt")
    await store.delete("a/b.txt")
    assert await store.list_keys("a/") == []


@pytest.mark.parametrize(
    "key", ["../up", "/etc/passwd", "a/../../up", "", "a//b", "a\\..\\b", "a\0", ".spanwise/x", "x" * 300]
)
async def test_keys_that_could_escape_are_refused(store, key):
    with pytest.raises(ValueError, match="key"):
        await store.write(key, "x")


async def test_a_symlink_does_not_lead_out_of_the_folder(tmp_path):
    (tmp_path / "store").mkdir()
    (secret := tmp_path / "secret").write_text("private")
    (tmp_path / "store/link").symlink_to(secret)
    (tmp_path / "store/up").symlink_to(tmp_path)
    store = DiskStore(tmp_path / "store")
    for attempt in (
        store.read("link"),
        store.append("link", "x"),
        store.write("up/new", "x"),
        store.delete("up/secret"),
    ):
        with pytest.raises(ValueError, match="outside"):
            await attempt
    assert await store.list_keys() == await store.list_keys("up/") == [] and secret.read_text() == "private"


async def test_an_append_can_state_what_it_extends(store):
    assert not await extend(store, "log", "late", 5) and await store.read("log") is None
    assert await extend(store, "log", "Olá", 0)
    assert not await extend(store, "log", "stale", 0) and not await extend(store, "log", "characters", 3)
    winners = await asyncio.gather(*(extend(store, "log", letter, 4) for letter in "abcdefgh"))
    assert winners.count(True) == 1 and await store.read("log") == "Olá" + "abcdefgh"[winners.index(True)]


async def test_any_text_and_any_allowed_key_behave_as_in_a_dict(store):
    chance, expected = random.Random(15), {}
    wide = "/".join("".join(chr(chance.randrange(0x20000, 0x2A000)) for _ in range(60)) for _ in range(15))
    keys = ["a", "A", "a%", "a_", "it's; -- {values} $1", "é/x", f"{wide}/1", f"{wide}/2"]
    for _ in range(300):
        key, text = chance.choice(keys), "".join(chance.choices("a\0\n\\é😀", k=chance.randrange(4)))
        action, before = chance.choice(["write", "append", "extend", "delete"]), expected.get(key, "")
        if action == "delete":
            await store.delete(key)
            expected.pop(key, None)
        elif action == "extend":
            size = chance.choice([len(before.encode()), 0, 3])
            assert await extend(store, key, text, size) == (size == len(before.encode()))
            expected |= {key: before + text} if size == len(before.encode()) else {}
        else:
            await getattr(store, action)(key, text)
            expected[key] = text if action == "write" else before + text
        offset, prefix = chance.randrange(12), key[: chance.choice([0, 1, 2, 500, 1000])]
        assert await store.read(key) == expected.get(key)
        assert await read_from(store, key, offset) == expected.get(key, "").encode()[offset:]
        assert await store.list_keys(prefix) == sorted(one for one in expected if one.startswith(prefix))


async def test_writes_appends_and_deletes_at_once_leave_whole_pieces(store):
    for _ in range(10):
        changes = [store.write("key", "W" * 9), store.append("key", "a" * 7), store.delete("key")]
        await asyncio.gather(*changes, store.write("key", "W" * 9), store.append("key", "a" * 7))
        text = await store.read("key") or ""
        assert text.removeprefix("W" * 9).replace("a" * 7, "") == "" and await extend(store, "key", "", len(text))


async def test_deleted_keys_leave_no_files(tmp_path):
    store = DiskStore(tmp_path)
    for key in "abc":
        async with store.lock(key):
            await store.append(key, "x")
            await store.delete(key)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


async def test_a_change_and_its_new_name_are_synced_before_it_returns(tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (fsync(descriptor), synced.add(os.fstat(descriptor).st_ino)))
    store = DiskStore(tmp_path)
    for folder, change in (("a", store.append), ("b", store.write)):
        await change(f"{folder}/key", "x")
        assert {(tmp_path / name).stat().st_ino for name in (".", folder, f"{folder}/key")} <= synced
        synced.clear()


async def test_a_lock_excludes_other_processes(shared_store):
    code = f"""
        import asyncio
        from spanwise import *
        async def main(store):
            for _ in range(40):
                async with store.lock("count"):
                    await store.write("count", str(int(await store.read("count") or 0) + 1))
        asyncio.run(main({shared_store}))
    """
    for process in [subprocess.Popen(python_command(code)) for _ in range(3)]:
        assert process.wait() == 0
    assert await build(shared_store).read("count") == "120"


@pytest.mark.parametrize("kind", NETWORKED)
@pytest.mark.parametrize("wanted", [False, True])
async def test_a_frozen_holder_loses_its_lock_only_to_another(kind, wanted, request, tmp_path):
    shared_store = recipe(kind, request, tmp_path)
    code = f"""
        import asyncio
        from spanwise import *
        async def main(store):
            async with store.lock("key"):
                print(flush=True)
                input()
                await store.write("key", "frozen")
        asyncio.run(main({shared_store}))
    """
    store, pipe = build(shared_store), subprocess.PIPE
    with subprocess.Popen(python_command(code), stdin=pipe, stdout=pipe, stderr=pipe, text=True) as holder:
        holder.stdout.readline()
        holder.send_signal(signal.SIGSTOP)
        await asyncio.sleep(1.5)
        for _ in range(2 * wanted):
            async with store.lock("key"):
                await store.write("key", "other")
        holder.send_signal(signal.SIGCONT)
        _, errors = holder.communicate("\n")
    assert (await store.read("key"), "LockLostError" in errors) == ("other" if wanted else "frozen", wanted)


async def test_a_reader_never_sees_half_a_write(store):
    await store.write("key", "0" * 500_000)
    done = await asyncio.gather(
        *(step for digit in "12345" for step in (store.write("key", digit * 500_000), store.read("key")))
    )
    assert all(len(text) == 500_000 and len(set(text)) == 1 for text in done[1::2])


async def test_a_lock_excludes_and_survives_a_cancel(store):
    async def add_one():
        async with store.lock("count"):
            count = int(await store.read("count") or 0)
            await asyncio.sleep(0)
            await store.write("count", str(count + 1))

    await asyncio.gather(*(add_one() for _ in range(20)))
    assert await store.read("count") == "20"
    for ticks in range(6):
        task = asyncio.create_task(add_one())
        for _ in range(ticks):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    async with store.lock("count", timeout=0):
        with pytest.raises(TimeoutError):
            await store.lock("count", timeout=0.01).__aenter__()


async def test_appends_from_several_processes_never_interleave(shared_store):
    code = f"""
        import asyncio, sys
        from spanwise import *
        async def main(store):
            await asyncio.gather(*(store.append("log", sys.argv[1] * 100_000 + "\\n") for _ in range(20)))
        asyncio.run(main({shared_store}))
    """
    for process in [subprocess.Popen([*python_command(code), letter]) for letter in "abc"]:
        assert process.wait() == 0
    lines = (await build(shared_store).read("log")).split()
    assert sorted(lines) == [letter * 100_000 for letter in "abc" for _ in range(20)]


async def test_a_live_process_keeps_its_lease_and_a_dead_one_loses_it(shared_store):
    code = f"""
        import asyncio
        from spanwise import *
        async def main():
            async with {shared_store}.lock("key"):
                print(flush=True)
                await asyncio.sleep(600)
        asyncio.run(main())
    """
    store = build(shared_store)
    with subprocess.Popen(python_command(code), stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            with pytest.raises(TimeoutError):
                await store.lock("key", timeout=1.5).__aenter__()
        finally:
            holder.kill()
    async with store.lock("key"):
        await store.write("key", "mine")


async def test_bounded_memory_forgets_the_oldest_key_that_is_not_in_use():
    store = MemoryStore(max_bytes=30)
    async with store.lock("a"):
        for key in "abcd":
            await store.write(key, "x" * 10)
    assert await store.list_keys() == ["a", "c", "d"]


async def test_the_file_tools_stay_under_their_prefix(store):
    await store.write("conversations/private", "x")
    model = ScriptedModel(
        [
            call("write_file", path="notes/a.md", content="Hello"),
            [call("read_file", path=path) for path in ("notes/a.md", "b.md", "../conversations/private")],
            [call("list_files"), call("list_files", starts_with="../")],
            "Done.",
        ]
    )
    _, read, missing, escaped, *listed = results((await Agent(model, tools=[file_tools(store)]).run("Go.")).history)
    assert (
        (read, listed) == ("Hello", ['["notes/a.md"]', "[]"]) and "no file" in missing and "not a valid key" in escaped
    )


async def test_the_task_tools_are_safe_under_parallel_calls(store):
    model = ScriptedModel(
        [
            [call("create_task", title=f"Task {number}") for number in range(15)],
            [call("update_task", id=number, status="done") for number in range(2, 16)],
            [call("list_tasks", status="pending"), call("get_task", id=15), call("get_task", id=0)],
            "Done.",
        ]
    )
    pending, last, missing = results((await Agent(model, tools=task_tools(store)).run("Go.")).history)[-3:]
    assert pending.count('"id"') == 1 and '"done"' in last and "no task 0" in missing


@pytest.mark.parametrize("password", ["secret/x", "secret#x", "secret?x", "x[secret]x", "1/secret", "1?secret"])
def test_a_redis_password_that_is_not_encoded_is_not_quoted(password):
    url = f"redis://ada:{password}@cache.invalid:6379/0"
    with pytest.raises(ValueError, match="percent-encoded") as raised:
        RedisStore(url)
    assert "secret" not in "".join(traceback.format_exception(raised.value)) and raised.value.__context__ is None


def test_only_a_url_that_cannot_work_is_refused():
    for url in ("redis://:a@b%2F@cache.invalid/1", "rediss://cache.invalid?username=a@b", "unix:///run/a@b.sock"):
        RedisStore(url)
    for store in (RedisStore, PostgresStore):
        with pytest.raises(TypeError, match="must be a string, not NoneType"):
            store(None)
    with pytest.raises(ValueError, match="takes a folder"):
        DiskStore("postgresql://ada:secret@db.invalid/shop")


async def test_a_folder_goes_with_its_last_key_even_while_others_write_there(tmp_path):
    store = DiskStore(tmp_path)

    async def come_and_go(key, add):
        for _ in range(50):
            await add(key, "x")
            assert await store.read(key) == "x"
            await store.delete(key)

    await store.write("kept/key", "")
    adders = [store.write, store.append] * 2
    await asyncio.gather(*(come_and_go(f"kept/a/b/{number}", add) for number, add in enumerate(adders)))
    assert [path.name for path in (tmp_path / "kept").iterdir()] == ["key"]
    await store.delete("kept/key")
    assert [path.name for path in tmp_path.iterdir()] == [".spanwise"]


def test_a_disk_store_waits_while_too_many_files_are_open(tmp_path):
    code = """
        import asyncio, contextlib, os, resource
        from spanwise import DiskStore
        from spanwise.stores import StoreUnavailableError

        async def main(store):
            await store.append("a/first", "x")
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            taken = []
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.dup(1))
            append = asyncio.create_task(store.append("a/log", "once"))
            # A write waits longer than this does.
            with contextlib.suppress(StoreUnavailableError):
                print(await store.list_keys())
            while not append.done():
                os.close(taken.pop())
                await asyncio.wait([append], timeout=1.1)
            await append
            print(await store.read("a/log"))

        asyncio.run(main(DiskStore("store")))
    """
    assert run_python(code, tmp_path).stdout == "once\n"
