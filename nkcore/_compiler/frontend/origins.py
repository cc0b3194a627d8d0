"""Follows values through copies and into tuples, in statements that run one after another."""

from typing import Any

from numba import types

from nkcore._compiler.frontend.definitions import operation, variables_in
from nkcore._compiler.frontend.range_bounds import Extremes


class Origins:
    def __init__(self, typemap: Any) -> None:
        self._typemap = typemap
        self._origins: dict[str, set[object]] = {}

    def of(self, name: str) -> set[object]:
        """A token for its value, or one for each item. Until it is assigned, that is its name."""
        return self._origins.get(name, {name})

    def note(self, statement: Any) -> None:
        if operation(statement) != "Assign":
            return
        node, target = statement.value, statement.target.name
        is_copy = operation(node) == "Var" and self._keeps_value(node.name, target)
        if is_copy or operation(node) == "build_tuple":
            parts = (self.of(each.name) for each in variables_in(node))
            self._origins[target] = set().union(*parts)
        else:
            self._origins[target] = {object()}

    def _keeps_value(self, *names: str) -> bool:
        source, target = (self._typemap[name] for name in names)
        if isinstance(target, types.Integer):
            return Extremes.of_type(source).within(Extremes.of_type(target))
        return bool(source == target)
