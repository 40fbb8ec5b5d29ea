"""Conversation ids that are secrets: whoever has one may continue the conversation, so no span or log may hold it."""

import hashlib
import secrets

_SECRET = "secret."


def new_secret_id() -> str:
    return f"{_SECRET}{secrets.token_hex(16)}"


def digest(conversation_id: str) -> str:
    return f"sha256.{hashlib.sha256(conversation_id.encode(errors='surrogatepass')).hexdigest()}"


def private_name(owner: str, conversation_id: str | None) -> str:
    """A digest of the owner, or of an anonymous caller's conversation id. Private files and tasks are kept under it."""
    whose = f"owner {owner}" if owner else f"conversation {conversation_id}"
    return hashlib.sha256(whose.encode(errors="surrogatepass")).hexdigest()


def shown_id(conversation_id: str | None) -> str | None:
    """The id as spans and logs show it: a secret one as its digest, which also names its log in the store."""
    return digest(conversation_id) if conversation_id and conversation_id.startswith(_SECRET) else conversation_id
