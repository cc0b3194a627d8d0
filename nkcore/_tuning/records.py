"""What is known about each choice: in this process, and as one entry of the disk cache."""

import dataclasses
import json
from collections.abc import Iterable

from nkcore._base import disk_cache
from nkcore._tuning.candidates import Candidate


@dataclasses.dataclass
class Record:
    """Facts alone, since a verdict depends on the other choices too."""

    extents: list[int]  # exactly, as it was tried
    geometry: str
    failure: str | None = None
    seconds: float = 0.0
    group: str = ""  # The choices of one group gave the same outputs.
    differs: dict[str, str] = dataclasses.field(default_factory=dict)  # from these groups, and how
    gaps: dict[str, int] = dataclasses.field(default_factory=dict)  # See `outputs.count_gaps`.
    is_blind: bool = False  # It changed no output and none was marked, so any skipping would pass.


class Records:
    def __init__(self) -> None:
        self._kept: dict[str, Record] = {}

    def find(self, candidates: Iterable[Candidate], extents: list[int]) -> dict[Candidate, Record]:
        found = {}
        for candidate in candidates:
            record = self._kept.get(candidate.name) or self._read(candidate)
            # This notices a change to `launch` that its digest cannot see.
            if record and (
                record.extents != extents or record.geometry == candidate.sizes[0].hex()
            ):
                found[candidate] = record
        return found

    def _read(self, candidate: Candidate) -> Record | None:
        body = disk_cache.read_bytes(candidate.name) if candidate.plain.can_be_stored else None
        try:
            return Record(**json.loads(body)) if body else None
        except TypeError:  # Another release has written it.
            return None

    def keep(self, candidate: Candidate, record: Record) -> None:
        self._kept[candidate.name] = record
        if candidate.plain.can_be_stored:
            disk_cache.write_bytes(candidate.name, json.dumps(vars(record)).encode())
