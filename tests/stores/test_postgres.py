"""What is particular to Postgres: its tables, its connections and its URL."""

import asyncio
import subprocess
import sys
import traceback
from contextlib import suppress

import psycopg
import pytest

from spanwise import Agent, Conversation, MiddlewareError, PostgresStore
from spanwise.stores import extend
from spanwise.testing import ScriptedModel
from tests.support.checks import run_python
from tests.support.server import free_port

integration = pytest.mark.integration


@integration
async def test_replicas_that_start_together_take_turns_to_create_the_tables(postgres, postgres_url):
    # Two at once fail only if they meet within microseconds. This makes the meeting certain, and always an error.
    trap = """
        CREATE FUNCTION one_at_a_time() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
            ASSERT NOT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'), 'two are creating tables';
            PERFORM pg_sleep(0.03);
        END $$;
        CREATE EVENT TRIGGER trap ON ddl_command_start EXECUTE FUNCTION one_at_a_time()
    """
    postgres.query(trap, postgres_url)
    await asyncio.gather(*(PostgresStore(postgres_url).append("log", "x") for _ in range(12)))
    assert await PostgresStore(postgres_url).read("log") == "x" * 12


@integration
@pytest.mark.parametrize("table", ['x"; DROP TABLE orders; --', "50% {parts} $1 %s", "Select", "shop.Ação", "t" * 57])
async def test_the_tables_name_is_only_a_name(table, postgres, postgres_url):
    postgres.query("CREATE SCHEMA shop; CREATE TABLE orders ()", postgres_url)
    store = PostgresStore(postgres_url, table)
    async with store.lock("key"):
        await store.write("key", "text")
    assert (await store.read("key"), await PostgresStore(postgres_url).read("key")) == ("text", None)
    tables = {name for (name,) in postgres.query("SELECT tablename FROM pg_tables", postgres_url)}
    name = table.removeprefix("shop.")
    assert {"orders", name, f"{name}_parts", f"{name}_locks"} <= tables


@pytest.mark.parametrize("table", ["", "a.b.c", ".a", "t" * 58, "a\0b"])
def test_a_name_that_postgres_would_change_is_refused(table):
    with pytest.raises(ValueError, match="table must be"):
        PostgresStore("postgresql://127.0.0.1:1", table)


@integration
async def test_a_database_with_other_defaults_and_a_role_that_may_not_create_tables(postgres):
    url = postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    database = url.rpartition("/")[2]
    postgres.query(f"ALTER DATABASE {database} SET default_transaction_isolation = 'serializable'")
    postgres.query(f"CREATE ROLE {database} LOGIN PASSWORD '{postgres.password}'")
    store = PostgresStore(url.replace("postgres:", f"{database}:"))
    with pytest.raises(psycopg.Error, match="permission denied"):
        await store.write("key", "")
    await PostgresStore(url).list_keys()
    postgres.query(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {database}", url)
    async with store.lock("日記"):
        await asyncio.gather(*(store.append("日記", "語") for _ in range(20)))
    assert await store.list_keys("日") == ["日記"] and await store.read("日記") == "語" * 20


@integration
async def test_a_change_whose_answer_is_lost_happens_once(postgres, postgres_url):
    to_lose = []

    async def relay(client_reader, client):
        async def forward():
            while data := await client_reader.read(65536):
                server.write(data)

        server_reader, server = await asyncio.open_connection("127.0.0.1", postgres.port)
        forwarding = asyncio.create_task(forward())
        with suppress(ConnectionError):
            while (data := await server_reader.read(65536)) and not (b"SELECT 1" in data and to_lose and to_lose.pop()):
                client.write(data)
        forwarding.cancel(), client.close(), server.close()

    await PostgresStore(postgres_url).write("log", "")
    proxy = await asyncio.start_server(relay, "127.0.0.1", port := free_port())
    store = PostgresStore(postgres_url.replace(f":{postgres.port}/", f":{port}/"))
    for change in (extend(store, "log", "a", 0), store.append("log", "b"), extend(store, "log", "c", 2)):
        to_lose.append(True)
        assert await change is not False and not to_lose
    assert await store.read("log") == "abc"
    proxy.close()


@integration
def test_a_forked_child_has_connections_of_its_own(postgres_url, tmp_path):
    code = f"""
        import asyncio, os, sys
        from spanwise import PostgresStore
        store = PostgresStore({postgres_url!r})
        async def add(count):
            for _ in range(count):
                await store.append("log", "x")
        asyncio.run(add(1))
        child = os.fork()
        asyncio.run(add(50))
        if child:
            os.wait()
            print(len(asyncio.run(store.read("log"))))
    """
    assert run_python(code, tmp_path).stdout == "101\n"


@integration
async def test_a_wrong_password_is_named_and_never_shown(postgres_url, spans, capture, caplog):
    caplog.set_level("DEBUG")
    store = PostgresStore(postgres_url.replace("hunter2", "hunter3"))
    with pytest.raises(MiddlewareError, match="password authentication failed") as raised:
        await Agent(ScriptedModel([]), middleware=[Conversation(store)]).run("Hi", conversation_id="c")
    shown = "".join(traceback.format_exception(raised.value)) + spans.text() + caplog.text + repr(vars(store))
    assert "hunter3" not in shown


@pytest.mark.parametrize("password", ["top@secret", "top/secret", "1/secret", "top%secret", "top secret"])
def test_a_password_that_is_not_encoded_is_not_quoted(password):
    url = f"postgresql://ada:{password}@127.0.0.1:1/shop"
    with pytest.raises(ValueError, match="percent-encoded") as raised:
        PostgresStore(url)
    assert "secret" not in "".join(traceback.format_exception(raised.value)) and raised.value.__context__ is None


@pytest.mark.parametrize(
    ("scheme", "said"), [("mysql", "no store for mysql URLs"), ("Postgres", "The store cannot be written")]
)
def test_serve_says_what_is_wrong_with_a_url(scheme, said, tmp_path):
    url = f"{scheme}://ada:hunter2@127.0.0.1:{free_port()}/shop"
    command = [sys.executable, "-m", "spanwise", "serve", "--port", "0", "--store", url]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and said in done.stderr
    assert "Traceback" not in done.stderr and "hunter2" not in done.stderr
