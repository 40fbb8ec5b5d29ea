"""Names that clients choose: thread ids and idempotency keys. Only digests of them are stored, traced or logged."""

import hashlib
import json
import re
import secrets

from spanwise.conversation_ids import new_secret_id

# An issued id is this prefix and 32 hex digits. The prefix is what keeps an id off spans.
_SECRET_PREFIX = new_secret_id()[:-32]
_REQUEST_PREFIX = "request."
_RANDOM_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-[47][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}", re.IGNORECASE)
_WORD_OR_NUMBER = re.compile(r"([A-Za-z]?[a-z]*|[A-Z]*)[0-9]*")


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def thread_conversation(owner: str, thread_id: str) -> str:
    """The conversation id behind an owner's thread."""
    return _SECRET_PREFIX + digest_of("thread", owner, thread_id)


def key_conversation(owner: str, key: str) -> str:
    """The conversation that a request with this idempotency key starts, so that a retry finds it again."""
    return _SECRET_PREFIX + digest_of("key", owner, key)


def run_id(key_digest: str | None, body_digest: str) -> str:
    """Each request is one durable run. With an idempotency key, a retry of it is the same run."""
    return f"{_REQUEST_PREFIX}{key_digest}.{body_digest}" if key_digest else _REQUEST_PREFIX + secrets.token_hex(8)


def is_run_of_key(run_id: str, key_digest: str) -> bool:
    return run_id.startswith(f"{_REQUEST_PREFIX}{key_digest}.")


def is_run_of_a_request(run_id: str) -> bool:
    """False for a run that the application started itself."""
    return run_id.startswith(_REQUEST_PREFIX)


def looks_random(name: str) -> bool:
    """False for what a person or a counter would choose. Nothing can prove that a name really is random."""
    pieces = re.findall(r"[A-Za-z0-9]+", name)
    characters = "".join(pieces)
    if len(characters) < 16 or len(set(characters)) < 7:
        return False
    return bool(_RANDOM_UUID.search(name)) or not all(map(_WORD_OR_NUMBER.fullmatch, pieces))
