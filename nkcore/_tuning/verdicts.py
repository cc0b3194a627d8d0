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
        for record in ran.values():
            if record.group == self._leader:
                self._differences |= record.differs
            elif self._leader in record.differs:
                self._differences[record.group] = record.differs[self._leader]

        leading = [one for one, record in ran.items() if record.group == self._leader]
        self.leading = sorted(leading, key=lambda one: records[one].seconds)
        self.accepted = self.leading if self.has_majority else []
        self.blind = [one for one in self.accepted if records[one].is_blind]
        compared = {self._leader, *self._differences}
        self.unsure = [one for one, record in ran.items() if record.group not in compared]

    def reason(self, one: _T) -> str | None:
        record = self._records[one]
        if record.failure is not None:
            return record.failure
        if record.group != self._leader:
            others = "most choices'" if self.has_majority else "the largest group's"
            how = self._differences.get(record.group, "they were not the same twice")
            return f"its outputs are not {others}: {how}"
        if not self.has_majority:
            most, ran = self.votes[self._leader], self.votes.total()
            return f"the largest group with the same outputs has only {most} of {ran} choices"
        return None


def skipping(records: Mapping[_T, Record]) -> dict[_T, int]:
    """How many more elements of an output each leaves out than another with the same outputs."""
    gaps = [
        (one, (record.group, name, *record.extents), count)
        for one, record in records.items()
        for name, count in record.gaps.items()
        if record.failure is None
    ]
    fewest: dict[object, int] = {}
    for _, key, count in gaps:
        fewest[key] = min(count, fewest.get(key, count))
    most: dict[_T, int] = {}
    for one, key, count in gaps:
        if count - fewest[key] > most.get(one, 0):
            most[one] = count - fewest[key]
    return most
