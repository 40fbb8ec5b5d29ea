"""Turns a file into what a route can carry: text, a link, or a data URL."""

import mimetypes
import re
from typing import Any, Literal

from msgspec import Struct

from spanwise.errors import ModelFailure
from spanwise.items import IMAGES_AND_PDF, TEXT_TYPES, File, FileItem, inline_bytes, media_type
from spanwise.models.downloads import download


class WireFile(Struct, frozen=True):
    form: Literal["image", "audio", "document"]
    kind: str
    # An https link, or a data URL.
    url: str

    @property
    def base64(self) -> str | None:
        return self.url.partition(",")[2] if self.url.startswith("data:") else None

    @property
    def filename(self) -> str:
        return f"file{mimetypes.guess_extension(self.kind) or ''}"


class FilePolicy(Struct, frozen=True):
    # Prefixes of the MIME types that the route takes. Text always passes.
    accepted: tuple[str, ...] = IMAGES_AND_PDF
    # Whether the provider fetches https images itself.
    passes_image_links: bool = True
    allow_private_urls: bool = False

    async def prepare(self, file: FileItem, cache: dict[Any, Any]) -> str | WireFile:
        kind = media_type(file.kind).replace("image/jpg", "image/jpeg")
        is_text = bool(TEXT_TYPES.fullmatch(kind))
        if not is_text and not kind.startswith(self.accepted):
            raise ModelFailure("unsupported_file", f"This model cannot take {kind}.")
        family = kind.partition("/")[0]
        if family == "image" and not is_text and self.passes_image_links and file.content.startswith("https://"):
            return WireFile("image", kind, file.content)
        data = await self._read(file.content, cache)
        if is_text:
            return f'<file type="{kind}">\n{_decode(data, file.kind)}\n</file>'
        form: Any = family if family in ("image", "audio") else "document"
        return WireFile(form, kind, File.from_bytes(data, kind).content)

    async def _read(self, url: str, cache: dict[Any, Any]) -> bytes:
        try:
            data = inline_bytes(url)
        except ValueError:
            raise ModelFailure("unsupported_file", "A file's data URL is not valid base64.") from None
        if data is None:
            if url not in cache:
                cache[url] = await download(url, allow_private=self.allow_private_urls)
            data = cache[url]
        return data


def _decode(data: bytes, kind: str) -> str:
    charset = re.search(r'charset="?([\w-]+)', kind, re.IGNORECASE)
    try:
        return data.decode(charset[1] if charset else "utf-8-sig")
    except (UnicodeDecodeError, LookupError):
        raise ModelFailure(
            "unsupported_file",
            f"A {media_type(kind)} file is not valid {charset[1] if charset else 'UTF-8'}. "
            f'Name its encoding, as in kind="{media_type(kind)}; charset=cp1252".',
        ) from None
