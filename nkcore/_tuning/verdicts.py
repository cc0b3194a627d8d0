"""Which choices are right, by their records. It touches no device."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from nkcore._tuning.records import Record

_T = TypeVar("_T", bound=Hashable)


class Verdicts(Generic[_T]):
    """The largest group is right if it has more than half of the choices that ran."""

    def __init__(self, records: Mapping[_T, Record]) -> None:
        self._records = records
        ran = {one: record for one, record in records.items() if record.failure is None}
        self.votes = Counter(record.group for record in ran.values())
        self._leader, most = (*self.votes.most_common(1), ("", 0))[0]
        self.has_majority = 2 * most > len(ran)

        self._differences: dict[str, str] = {}  # from the largest group
        self._fewest: dict[tuple[int, ...], int] = {}
        for record in ran.values():
            if record.group == self._leader:
                self._differences |= record.differs
                if (count := record.unwritten) is not None:
                    extents = tuple(record.extents)
                    self._fewest[extents] = min(count, self._fewest.get(extents, count))
            elif self._leader in record.differs:
                self._differences[record.group] = record.differs[self._leader]

        agreeing = [one for one, record in ran.items() if record.group == self._leader]
        leading = [one for one in agreeing if not self._skipped(records[one])]
        self.leading = sorted(leading, key=lambda one: records[one].seconds)
        self.accepted = self.leading if self.has_majority else []
        compared = {self._leader, *self._differences}
        self.unsure = [one for one, record in ran.items() if record.group not in compared]

    def _skipped(self, record: Record) -> int:
        count = record.unwritten
        return 0 if count is None else count - self._fewest[tuple(record.extents)]

    def reason(self, one: _T) -> str | None:
        record = self._records[one]
        if record.failure is not None:
            return record.failure
        if record.group != self._leader:
            others = "most choices'" if self.has_majority else "the largest group's"
            how = self._differences.get(record.group, "they were not the same twice")
            return f"its outputs are not {others}: {how}"
        if skipped := self._skipped(record):
            return f"it leaves out {skipped:,} elements that other choices write"
        if not self.has_majority:
            most, ran = self.votes[self._leader], self.votes.total()
            return f"the largest group with the same outputs has only {most} of {ran} choices"
        return None
