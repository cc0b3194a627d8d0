"""Dicts, lists and tuples of arrays by name, and tensors through a channel."""

import collections
import secrets

import numpy as np
import pytest
import torch
from support import PATIENCE, assert_waiting, eventually, in_use, run_script

import nkcore as nk
from nkcore._sharing import server

Layer = collections.namedtuple("Layer", "weight bias")


def test_another_process_gets_the_same_shape_and_memory():
    a, b = nk.zeros(4, "i8"), nk.full((2, 2), 3, "i8")
    nest = {"layers": [Layer(a, b.as_readonly())], 7: (a[2:], a.buffer), "none": {}}
    with nk.share(nest) as handle:
        nest.clear()
        printed = run_script(
            f"""
            import nkcore as nk
            nest = nk.attach({handle.name!r})
            (layer,) = nest["layers"]
            nk.fill(nest[7][0], 5)
            print(list(nest), type(layer).__name__, type(nest[7][1]).__name__, nest["none"])
            print(layer.weight.to_numpy(), layer.bias.readonly)
            """
        )
    assert printed == "['layers', 7, 'none'] Layer Buffer {}\n[0 0 5 5] True\n"
    assert a.to_numpy().tolist() == [0, 0, 5, 5]


@pytest.mark.parametrize(
    "make",
    [
        lambda a: [a],
        lambda a: (a,),
        lambda a: Layer(a, a),
        lambda a: collections.OrderedDict(a=a),
        lambda a: [],
        lambda a: {},
    ],
)
def test_a_container_keeps_its_type(make):
    nest = make(nk.zeros(1))
    with nk.share(nest) as handle:
        found = nk.attach(handle.name, timeout=0)
    assert (type(found), len(found)) == (type(nest), len(nest))


def test_more_arrays_than_one_answer_holds():
    rows = nk.to_device(np.arange(1500))
    nest = {f"{'block.' * 20}{i}": rows[i : i + 1] for i in range(1500)}
    with nk.share(nest) as handle:
        found = nk.attach(handle.name)
    assert [(k, a.ptr) for k, a in found.items()] == [(k, a.ptr) for k, a in nest.items()]


def test_each_array_brings_its_order(first):
    a, b = nk.zeros(4), nk.zeros(4)
    b.synchronize()
    with nk.share([a, b]) as handle, nk.Latch(first, timeout=PATIENCE):
        nk.fill(b, 1, stream=first)
        _, pending = nk.attach(handle.name)
        assert_waiting(pending)
    assert nk.compare(pending, 1)


def test_closing_lets_all_go(pool):
    before = set(server.offers)
    with nk.share([nk.zeros(100, memory=pool) for _ in range(3)]) as handle:
        nk.attach(handle.name)
    assert set(server.offers) == before
    eventually(lambda: not in_use(pool))


def closed_array():
    with nk.zeros(1) as array:
        return array


def circle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: [1], TypeError, r"not int \(at \['bad'\]\[0\]\)"),
        (lambda: torch.zeros(1), TypeError, r"not Tensor \(at \['bad'\]\)"),
        (lambda: nk.asarray(np.zeros(1)), TypeError, r"at \['bad'\]: only memory from"),
        (closed_array, nk.ClosedError, r"at \['bad'\]"),
        (lambda: {lambda: 0: nk.zeros(1)}, TypeError, "keys .* picklable"),
        (circle, ValueError, "contains itself"),
    ],
)
def test_one_bad_item_shares_nothing(pool, make, error, words):
    name, before = f"test-{secrets.token_hex(8)}", set(server.offers)
    with pytest.raises(error, match=words):
        nk.share({"good": nk.zeros(100, memory=pool), "bad": make()}, name)
    assert set(server.offers) == before
    with pytest.raises(nk.PeerError):
        nk.attach(name, timeout=0)
    eventually(lambda: not in_use(pool))


def test_a_tensor_is_copied_and_the_array_under_one_is_shared():
    def add_one(channel):
        copied, array = channel.recv()
        copied.add_(1)
        array.to_torch().add_(2)
        channel.send(array)

    array = nk.zeros(4, "f4")
    tensor, (ours, theirs) = array.to_torch(), nk.Channel.pair()
    future = nk.spawn(add_one, theirs)
    with ours:
        ours.send((tensor, array))
        ours.recv(PATIENCE).synchronize()
    future.result(PATIENCE)
    assert tensor.tolist() == [2] * 4
