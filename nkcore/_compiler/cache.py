"""Compiled kernels and their timings on disk. A missing or damaged entry is made again."""

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
from pathlib import Path

from nkcore._backends import Binary
from nkcore._compiler.sites import ReportSite

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("NKCORE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nkcore")


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def read_bytes(key: str) -> bytes | None:
    try:
        with (directory() / key).open("rb") as file:
            if os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                return None  # It is code, so another user's is not trusted.
            digest, body = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return body if digest == _digest(key, body) else None


def read(key: str) -> Binary | None:
    if (body := read_bytes(key)) is None:
        return None
    header, _, image = body.partition(b"\n")
    fields = json.loads(header)
    lists = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    lists["sites"] = tuple(ReportSite(*site) for site in lists["sites"])
    return Binary(image, **(fields | lists))


def write(key: str, binary: Binary) -> None:
    fields = dataclasses.asdict(binary)
    image = fields.pop("image")
    write_bytes(key, json.dumps(fields).encode() + b"\n" + image)


def write_bytes(key: str, body: bytes) -> None:
    """Store an entry by renaming it into place, so that readers see all of it or none."""
    # A full disk or a read-only home only costs time; `nkcore doctor` reports it.
    with contextlib.suppress(OSError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        fd, partial = tempfile.mkstemp(dir=directory(), suffix=".partial")
        try:
            with os.fdopen(fd, "wb") as file:
                file.write(_digest(key, body) + body)
            os.replace(partial, directory() / key)
        except BaseException:
            os.unlink(partial)
            raise
