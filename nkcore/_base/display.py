"""Notebook displays. This is the one reference to a higher package, and it is followed late."""

import importlib


class Displayed:
    __slots__ = ()

    def _repr_html_(self) -> str | None:
        html: str | None = importlib.import_module("nkcore._notebook.displays").draw(self)
        return html
