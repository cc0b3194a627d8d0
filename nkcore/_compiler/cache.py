"""Compiled kernels on disk. A missing or damaged entry is made again."""

import dataclasses
import json

from nkcore._backends import Binary
from nkcore._base.disk_cache import read_bytes, write_bytes
from nkcore._compiler.sites import ReportSite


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
