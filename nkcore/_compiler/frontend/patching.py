"""Numba has few ways to pass things in, so ours stand in for its own under its compiler lock."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def patched(owner: object, **attributes: object) -> Iterator[None]:
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name in attributes:
            if name in own:
                setattr(owner, name, own[name])
            elif name in vars(owner):
                delattr(owner, name)
