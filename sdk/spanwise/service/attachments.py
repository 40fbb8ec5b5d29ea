"""Files that a client sends. Whatever they claim, only bytes with a plain MIME type reach the conversation."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote_to_bytes

from spanwise.errors import ModelFailure
from spanwise.items import File, InputFile, InputItem, InputText
from spanwise.models.downloads import MAX_BYTES, download
from spanwise.service.problems import Refusal

_MOST_LINKS = 20
_MIME_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,100}(; ?[\w-]{1,40}=[\w.,+-]{1,100}){0,4}", re.ASCII)


@dataclass(frozen=True)
class Attachment:
    kind: str | None
    url: str

    @property
    def is_link(self) -> bool:
        return self.url[:8].lower().startswith(("http://", "https://"))


def _refusal(detail: str) -> Refusal:
    return Refusal(400, "invalid_file", detail)


def _kind(attachment: Attachment) -> str:
    if not _MIME_TYPE.fullmatch(attachment.kind or ""):
        raise _refusal("A file needs a MIME type, such as image/png.")
    return str(attachment.kind)


def _inline_file(attachment: Attachment) -> File:
    header, comma, data = attachment.url.partition(",")
    if not (comma and header.lower().startswith("data:")):
        raise _refusal("A file must be a data URL or, in a user's message, an http(s) link.")
    try:
        is_base64 = header.lower().endswith(";base64")
        content = base64.b64decode("".join(data.split()), validate=True) if is_base64 else unquote_to_bytes(data)
    except ValueError:
        raise _refusal("A file's data URL is not valid.") from None
    return File.from_bytes(content, _kind(attachment))


def to_result(given: Any) -> Any:
    """A tool's result from a client, with each file in it read."""
    if isinstance(given, list):
        return [_inline_file(part) if isinstance(part, Attachment) else part for part in given]
    return given


async def to_input(parts: Sequence[str | Attachment]) -> list[InputItem]:
    """Links are fetched now, so that no model fetches them with its own access to the network."""
    if sum(isinstance(part, Attachment) and part.is_link for part in parts) > _MOST_LINKS:
        raise _refusal(f"A message may link to at most {_MOST_LINKS} files.")
    items: list[InputItem] = []
    downloaded = 0
    for part in parts:
        if isinstance(part, str):
            items.append(InputText(part))
        elif part.is_link:
            kind, content = _kind(part), await _download(part.url)
            downloaded += len(content)
            if downloaded > MAX_BYTES:
                raise _refusal(f"A message's files may have at most {MAX_BYTES // 10**6} MB in all.")
            items.append(InputFile.from_bytes(content, kind))
        else:
            file = _inline_file(part)
            items.append(InputFile(file.kind, file.content))
    return items


async def _download(url: str) -> bytes:
    try:
        return await download(url, allow_private=False)
    except (ModelFailure, ValueError, OverflowError):
        # The cause would tell a client which private names exist.
        raise _refusal(
            f"A linked file could not be fetched. It must be public, and at most {MAX_BYTES // 10**6} MB."
        ) from None
