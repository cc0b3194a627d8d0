"""Bytes on disk under a key. A missing or damaged entry reads as `None`."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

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
