"""Records a release: `PYTHONPATH=<its checkout> python record_release.py <its commit>`.

Run it once with each Python version, because a kernel's pickle holds bytecode.
"""

import dataclasses
import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np
from numba import cuda

import nkcore as nk

BYTECODE = f"python{sys.version_info.major}.{sys.version_info.minor}"
MODULES = nk, nk.interop, nk.memory, nk.system, nk.testing
# Their constructors take nkcore's internals, so no program calls them.
MADE_BY_NKCORE = {"Array", "Comparison", "Device", "Event", "Kernel", "Launch", "Spawned", "Stream"}
BOOKKEEPING = {"__del__", "__getattr__"}


def make_kernel():
    @nk.kernel(fastmath=True, launch_bounds=128, reads=["x"])
    def double(out, x):
        i = cuda.grid(1)
        if i < x.size:
            out[i] = 2 * x[i]

    return double


def results():
    """One of each kind of object that calls give, and whose class has no public name."""
    tracked = nk.memory.Tracked(nk.Pool("cpu"))
    held = nk.zeros(3, "i2", memory=tracked)
    report = nk.memory_report()
    with nk.share(held) as share, nk.Channel.listen(share.name) as listener:
        spawned = nk.spawn(int)
        spawned.result()
        return [
            *(make_kernel()[1, 1], make_kernel().compile(held, held), share, listener, spawned),
            *(tracked.allocations[0], tracked.upstream.stats(), report.pools[0], report.blocks[0]),
            *(nk.timeit(lambda: nk.fill(held, 1)), nk.trace()),
        ]


def public_objects():
    named = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in m.__all__}
    named |= {type(result).__name__: type(result) for result in results()}
    found = dict(named)
    for name, kind in named.items():
        for member in dir(kind) if inspect.isclass(kind) else ():
            value = inspect.getattr_static(kind, member, None)
            is_special = member.endswith("__") and member not in BOOKKEEPING
            is_ours = getattr(getattr(value, "fget", value), "__module__", None) or ""
            if not member.startswith("_") or (is_special and is_ours.startswith("nkcore")):
                found[f"{name}.{member}"] = getattr(kind, member)
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            found[f"{name}.{field.name}"] = None
    return found


def parameters(name, value):
    """Each one's name, kind and default."""
    owner, _, member = name.rpartition(".")
    is_internal = member == "__init__" and owner.rpartition(".")[2] in MADE_BY_NKCORE
    if not inspect.isroutine(value) or is_internal or inspect.ismethoddescriptor(value):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def values():
    from nkcore._memory.neighbours import LibraryUsage  # Only a GPU's report has one.
    from nkcore.system._source import GpuLost

    _, info, _, _, _, tracked, stats, _, _, timing, _ = results()
    array = nk.to_device(np.arange(6, dtype="i2").reshape(2, 3))
    pinned = nk.full(2, 1.5, "f4", memory=array.device.pinned_memory)
    unequal, equal = nk.compare(array, 0, atol=1), nk.compare(array, array)
    assert equal
    assert not unequal
    library = LibraryUsage(name="CuPy", device="cuda:0", live=1, cached=2)
    errors = [
        kind("what failed")
        for kind in (*vars(nk).values(), nk.memory.OverrunError, GpuLost)
        if inspect.isclass(kind) and issubclass(kind, nk.Error)
    ]
    return {
        "arrays": [array.T, array.buffer, pinned],
        "device": array.device,
        "errors": [*errors, nk.KernelError("failed", "k", "k.py", 7, (1, 0, 0), (2, 0, 0))],
        "comparisons": [unequal, equal],
        "kernel_info": info,
        "pool_stats": stats,
        "memory_report": dataclasses.replace(nk.memory_report(), libraries=(library,)),
        "tracked_allocation": dataclasses.replace(tracked, filename="program.py"),
        "timing": timing,
        "event_record": nk.system.EventRecord("xid", 79, 1.5, "00000000:01:00.0", "GPU-1", 2, 3),
    }


def describe(value):
    """All that a program can read from it, as JSON."""
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    if isinstance(value, nk.Buffer):
        return ["Buffer", describe(value.view("u1"))]
    if isinstance(value, nk.Array):
        return [repr(value), value.to_numpy().tolist()]
    if isinstance(value, nk.Device):
        return value.uuid
    if isinstance(value, nk.Comparison):
        return [str(value), value.size, value.mismatches]
    if isinstance(value, Exception):
        return [type(value).__name__, str(value), describe(sorted(vars(value).items()))]
    if dataclasses.is_dataclass(value):
        fields = {f.name: describe(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    return value


def write_table(path, table):
    rows = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in sorted(table.items()))
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def record(folder):
    folder.mkdir(exist_ok=True)
    kernel = make_kernel()
    launches = kernel, kernel[1, 4], kernel.forall(0)
    (folder / f"kernels.{BYTECODE}.pickle").write_bytes(pickle.dumps(launches))
    if (folder / "surface.json").exists():
        return
    public, stored = public_objects(), values()
    write_table(folder / "surface.json", {n: parameters(n, v) for n, v in public.items()})
    write_table(folder / "values.json", {name: describe(v) for name, v in stored.items()})
    for name, value in stored.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    # Functions, classes and methods are stored by the names of their modules.
    references = {
        name: value
        for name, value in public.items()
        if inspect.isfunction(value) or inspect.isclass(value)
        if value.__module__.startswith("nkcore") and "__" not in name
    }
    (folder / "references.pickle").write_bytes(pickle.dumps(references))


if __name__ == "__main__":
    record(Path(__file__).parent / sys.argv[1])
