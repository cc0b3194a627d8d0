"""Which stream the native question about captures names, with stand-ins for the libraries."""

import itertools
import sys
from types import SimpleNamespace

import pytest

from nkcore._runtime.libraries import capture_probe

A, B, C = (1 << 40) + 16, (1 << 40) + 32, (1 << 40) + 48


def probe(own, is_capturing, *current_stream_of):
    backend = SimpleNamespace(is_capturing=is_capturing)
    context = SimpleNamespace(backend=backend, index=3, current_stream_of=[*current_stream_of])
    return capture_probe(context, own), context


@pytest.mark.parametrize("captured", [None, A, B, C])
def test_it_asks_about_its_own_stream_and_then_each_library(captured):
    for own, torch, cupy in itertools.product([0, A], [0, A, B], [0, A, C]):
        asked = []
        ask, _ = probe(
            own,
            lambda handle, asked=asked: asked.append(handle) or handle == captured,
            lambda index, at=torch: {3: int(str(at))}[index],  # Equal, and not the same object.
            lambda index, at=cupy: {3: SimpleNamespace(ptr=at)}[index],
        )
        assert ask() == (captured if captured in (own, torch, cupy) else 0)
        assert 0 not in asked
        assert asked.count(own) == bool(own)


def test_a_library_that_loads_later_is_asked_too():
    ask, context = probe(A, lambda handle: handle == B)
    assert ask() == 0
    context.current_stream_of.append(lambda index: B)
    assert ask() == B


def test_errors_come_through():
    with pytest.raises(ZeroDivisionError):
        probe(0, bool, lambda index: 1 // 0)[0]()
    with pytest.raises(AttributeError):
        probe(0, bool, lambda index: None)[0]()
    for own in 0, A:
        with pytest.raises(KeyError):
            probe(own, {}.__getitem__, lambda index: B)[0]()


@pytest.mark.parametrize("captured", [None, A, B])
def test_it_keeps_no_reference(captured):
    stream = SimpleNamespace(ptr=B)
    ask, _ = probe(A, lambda handle: handle == captured, lambda index: stream)
    before = [sys.getrefcount(part) for part in (A, B, stream)]
    for _ in range(3):
        ask()
    assert [sys.getrefcount(part) for part in (A, B, stream)] == before
