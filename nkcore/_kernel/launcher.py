"""Generates, for one compiled kernel, the function that launches it with arguments of like types.

It is the hot path, so it is straight-line code, which any address, shape and strides go through.
It returns true, having done nothing, if an argument does not fit what was compiled.
`Launch._launch` then decides.
"""

import functools
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from nkcore._backends import COMMAND_HEAD
from nkcore._base import is_ml_float
from nkcore._compiler.assumptions import is_integer
from nkcore._compiler.signature import (
    ArgType,
    ArrayType,
    ConstType,
    ScalarType,
    TupleType,
    constant_key,
)
from nkcore._exchange import allocators, inbound, libraries
from nkcore._kernel import packing
from nkcore._kernel.geometry import MAX_THREADS
from nkcore._kernel.variant import Variant
from nkcore._memory.allocation import ForeignAllocation, Span, exported
from nkcore._memory.view import NOT_PACKED, HasView, View
from nkcore._ops.operands import require_writable
from nkcore._ordering import rule
from nkcore._ordering.submit import enqueue
from nkcore._runtime import blockers, process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import Work

Launcher = Callable[[Any, tuple[Any, ...]], bool]

UNFIT = (struct.error, ValueError, OverflowError, RuntimeError, BufferError, AttributeError)
_places: weakref.WeakKeyDictionary[Any, Context] = weakref.WeakKeyDictionary()  # of Numba's arrays
_keys: dict[tuple[Context, ArrayType], object] = {}  # which say what a view was packed for
_SEEN = False, *NOT_PACKED[1:]
_generated: weakref.WeakSet[Launcher] = weakref.WeakSet()
_callbacks: list[Callable[[Launcher], None]] = []


def _place(array: Any) -> Context:
    view = inbound.operand(array)
    assert isinstance(view, View)
    return _places.setdefault(array, view.allocation().context)


def _keep(stream: StreamState, owner: object, span: Span, key: object) -> None:
    with process.lock:
        stream.keep(owner, span[1] - span[0], key)
    stream.release_kept(is_held=bool(blockers.listed))


def _enqueue(stream: StreamState, reads: list[Any], writes: list[Any], work: Work) -> bool:
    """For all that the rule's usual case leaves: other modes, captures, latches and peers."""
    views: list[Any] = [inbound.operand(array) for array in reads + writes]
    for view in views:
        if view.allocation().context is not stream.context:
            return True
    for view in views[len(reads) :]:  # One from `nk.asarray` may be a tensor's.
        require_writable("an argument", view, views)
    enqueue(stream, views[: len(reads)], views[len(reads) :], work)
    return False


class _Unsupported(Exception):
    pass


class _LauncherSource:
    """Array `a` has `a_bytes`, `a_span` and `a_size`, as `packing` gives them."""

    def __init__(self, variant: Variant) -> None:
        self.variant, context = variant, variant.context
        self.checks: list[str] = []
        self.values: list[str] = []
        self.format = COMMAND_HEAD
        self.accesses: list[str] = []
        self.arrays: dict[str, bool] = {}  # and whether each is written
        self.integers: list[str] = []
        self.current: dict[str, str] = {}  # how each library's current stream is found
        self.unseen: list[str] = []  # the streams of Numba's arrays
        self.afterwards: list[str] = []
        self.bumped: list[str] = []
        self.names: dict[str, Any] = {
            "context": context,
            "default": context.default_stream,
            "stream_for": context.stream_for,
            "submit": variant.submit_with_report or context.backend.submit,
            "work": variant.work,
            "general": variant.function,
            "special": variant.specializations,
            "watch": variant.watch,
            "exported": exported.starts,
            "covering": exported.covering,
            "foreign": ForeignAllocation(context, "device", 0, 0, None),
            "partial": functools.partial,
            "seen": _SEEN,
            "rule": rule,
            "enqueue": _enqueue,
            "keep": _keep,
            "is_ours": allocators.is_ours,
            "Unfit": UNFIT,
        }

    def refuse_if(self, *conditions: str) -> None:
        if any(conditions):
            self.checks.append(f"if {' or '.join(filter(None, conditions))}: return True")

    def add(self, a: str, sample: Any, kind: ArgType, is_written: bool) -> None:
        """Handle arguments like `sample` under the name `a`."""
        if isinstance(kind, ConstType):
            self.names |= {
                f"{a}_was": sample,
                f"{a}_key": constant_key(sample),
                "key_of": constant_key,
            }
            self.refuse_if(f"{a} is not {a}_was and key_of({a}) != {a}_key")
            return
        if libraries.is_tensor(sample):
            torch = sys.modules["torch"]
            self.names[f"{a}_types"] = {type(sample), torch.Tensor, torch.nn.Parameter}
            self.refuse_if(f"type({a}) not in {a}_types")
        else:
            self.names[f"{a}_type"] = type(sample)
            self.refuse_if(f"type({a}) is not {a}_type")
        if isinstance(kind, TupleType):
            items = [f"{a}_{i}" for i in range(len(kind.items))]
            self.checks.append(f"[{', '.join(items)}] = {a}")
            for item in zip(items, sample, kind.items, strict=True):
                self.add(*item, is_written)
        elif isinstance(kind, ScalarType):
            self._add_scalar(a, sample, kind)
        elif isinstance(kind, ArrayType):
            self._add_array(a, sample, kind, is_written)
        else:
            self.format += kind.format

    def _add_scalar(self, a: str, sample: Any, kind: ScalarType) -> None:
        self.format += kind.format
        self.integers += [a] * is_integer(kind)
        if kind.dtype.kind in "mM" or is_ml_float(kind.dtype):
            self._check_dtype(a, f"{a}.dtype", kind)
            self.values.append(f"{a}.view({kind.format!r})")
            return
        if isinstance(sample, int) and kind.format == "Q" and sample >> 63:
            self.refuse_if(f"not {a} >> 63")  # A smaller one is signed.
        self.values.append(f"{a}.real, {a}.imag" if kind.dtype.kind == "c" else a)

    def _check_dtype(self, a: str, found: str, kind: ArrayType | ScalarType) -> None:
        self.names[f"{a}_dtype"] = dtype = kind.dtype
        # `==` ignores a record's alignment.
        alignment = f" or dtype.alignment != {dtype.alignment}" * bool(dtype.names)
        self.refuse_if(f"(dtype := {found}) is not {a}_dtype and (dtype != {a}_dtype{alignment})")

    def _add_array(self, a: str, sample: Any, kind: ArrayType, is_written: bool) -> None:
        self.arrays[a] = is_written
        self.format += f"0q{struct.calcsize(kind.format)}s"
        self.values.append(f"{a}_bytes")
        self.names[f"{a}_pack"] = packing.for_arrays(kind)
        if isinstance(sample, HasView):
            self._add_ours(a, kind)
            return
        if libraries.is_tensor(sample) and sample.is_cuda:
            self._read_tensor(a, sample, kind)
        elif libraries.is_cupy_array(sample):
            self._read_cupy(a, sample, kind)
        elif type(sample).__name__ == "DeviceNDArray" and hasattr(sample, "__cuda_ndarray__"):
            self._read_numba(a, kind)
        else:
            raise _Unsupported
        # Memory of ours that comes back has its own history.
        self.checks.append(f"{a}_memory = exported and covering(*{a}_span) or foreign")
        self.accesses.append(f"({a}_memory, {a}_span, {is_written})")

    def _read_layout(self, a: str, address: str, holder: str, kind: ArrayType) -> None:
        self._check_dtype(a, f"{holder}.dtype", kind)
        given = f"{address}, {holder}.shape, {holder}.strides"
        self.checks.append(f"{a}_bytes, {a}_span, {a}_size = {a}_pack({given})")

    def _add_ours(self, a: str, kind: ArrayType) -> None:
        """A view never changes, so it keeps what its second launch has worked out.

        Most have only one, and what many of those kept would set off the garbage collector.
        """
        self.names[f"{a}_key"] = _keys.setdefault((self.variant.context, kind), object())
        kept = f"{a}_bytes, {a}_span, {a}_size, {a}_read, {a}_write"
        self.checks += (
            f"view = {a}._view; {a}_ref = view.ref",  # This keeps the memory against a `close`.
            f"key, {kept} = view.packed",
            f"if key is not {a}_key or {a}_ref is None:",
        )
        start = len(self.checks)
        self.checks.append("layout = view.layout")
        self._read_layout(a, "view.ptr", "layout", kind)
        self.checks += (
            f"memory = {a}_ref.allocation",
            f"{a}_read = memory, {a}_span, False",
            f"{a}_write = None if view.readonly else (memory, {a}_span, True)",
            f"if {a}_ref.source is not None: is_plain = False",
            "elif key is None: view.packed = seen",
            f"elif memory.context is context: view.packed = {a}_key, {kept}",
        )
        if len(self.arrays) == 1:  # The first array chooses the device.
            self.refuse_if("memory.context is not context and launch._stream is None")
        self.checks[start:] = [f"  {line}" for line in self.checks[start:]]
        self.refuse_if(f"{a}_write is None" * self.arrays[a])
        self.accesses.append(f"{a}_write" if self.arrays[a] else f"{a}_read")

    def _read_tensor(self, a: str, sample: Any, kind: ArrayType) -> None:
        torch, gpu = sys.modules["torch"], self.variant.context.index
        if sample.get_device() != gpu:
            raise _Unsupported
        self.names |= {
            f"{a}_pack": packing.for_tensors(kind, sample),
            "grad_enabled": torch.is_grad_enabled,
            "torch_stream": torch._C._cuda_getCurrentRawStream,
            "record": allocators.record_tensor,
            "bump": libraries.version_bumper(),
            "forward_ad": torch.autograd.forward_ad,
            "dispatch": torch.utils._python_dispatch,
            "is_tracing": torch._C._is_tracing,
        }
        if "torch" not in self.current:  # The general path looks at what PyTorch is recording.
            modes = "forward_ad._current_level >= 0", "dispatch._is_in_torch_dispatch_mode"
            self.refuse_if(*modes, "is_tracing()")
        found = f"(on_torch := torch_stream({gpu}))"
        self.current["torch"] = f"stream_for(on_torch) if {found} else default"
        self.checks.append(f"{a}_bytes, {a}_span, {a}_size, {a}_start = {a}_pack({a})")
        self.refuse_if(f"{a}.requires_grad and grad_enabled()")
        self.checks.append(f"{a}_storage = {a}.untyped_storage()")
        self.afterwards += (
            f"if (on_torch, {a}_start) not in getattr({a}_storage, {allocators.RECORDED!r}, ()):",
            f"  if not (record({a}, {a}_storage, {gpu}, on_torch) or is_ours({a}_memory)):",
            f"    keep(stream, ({a}, {a}_storage), {a}_span, (id({a}), {a}_span))",
        )
        self.bumped += [a] * self.arrays[a]

    def _read_cupy(self, a: str, sample: Any, kind: ArrayType) -> None:
        gpu = self.variant.context.index
        self.names["cupy_stream"] = sys.modules["cupy"].cuda.get_current_stream
        self.names["is_on_current"] = allocators.is_on_current_stream
        found = f"(on_cupy := (its := cupy_stream({gpu})).ptr)"
        self.current["cupy"] = f"stream_for(on_cupy, its) if {found} else default"
        self.refuse_if(f"({a}_data := {a}.data).device_id != {gpu}")
        self._read_layout(a, f"{a}_data.ptr", a, kind)
        # While only one stream has allocated from the pool, no block needs a look.
        self.names[f"{a}_pool"], self.names[f"{a}_arenas"] = allocators.pool_of(sample.data.mem)
        self.afterwards += (
            f"if not (getattr(memory := {a}_data.mem, 'pool', 0) is {a}_pool",
            f"        and len({a}_arenas) == 1 and on_cupy in {a}_arenas",
            f"        or is_on_current(memory, on_cupy, {a}_memory)):",
            f"  keep(stream, {a}, {a}_span, (id({a}), {a}_span))",
        )

    def _read_numba(self, a: str, kind: ArrayType) -> None:
        self.names |= {"places": _places, "place": _place}
        self.refuse_if(f"(places.get({a}) or place({a})) is not context")
        self._read_layout(a, f"{a}.device_ctypes_pointer.value or 0", a, kind)
        self.unseen.append(f"stream_for(int({a}.stream)) if {a}.stream else default")
        self.afterwards.append(f"keep(stream, {a}, {a}_span, None)")

    def _choice(self) -> list[str]:
        if (special := self.variant.specializations) is None:
            return []
        least = 1 << special.policy.least_bits
        given = ", ".join(
            [*(f"{a}_bytes, {a}_span, {a}_size" for a in self.arrays), *self.integers]
        )
        return [
            f"    if {' or '.join(f'{a}_size >= {least}' for a in self.arrays)}:",
            f"      chosen = special.choose(launch._geometry, launch._threads, {given})",
            "      if chosen is None: return True",
        ]

    def lines(self, parameters: list[str], defaults: int) -> list[str]:
        variant = self.variant
        streams = [*self.current.values(), *self.unseen]
        others = [f"other{n}" for n in range(len(streams))]
        unset = "other0 if launch._follows_library else default" if self.current else "default"
        reads, writes = ([a for a in self.arrays if self.arrays[a] == w] for w in (False, True))
        issue = "partial(submit, stream)" if variant.submit_with_report else "submit"
        call = f"rule.queue(stream, ({', '.join(self.accesses)},), {issue}, command"
        if others:
            is_alone = " is ".join(["stream", *others])
            call = f"({call}) if {is_alone} else {call}, ({', '.join(others)},))"
        return [
            "def launcher(launch, arguments):",
            *[f"  if launch._threads > {variant.max_threads}: return True"]
            * (variant.max_threads < MAX_THREADS),
            f"  if launch._shared > {variant.function.max_dynamic_shared}: return True",
            *["  if not general.fits(launch._geometry): return True"]
            * bool(variant.function.most_blocks),
            "  is_plain = True",
            "  try:",
            f"    [{', '.join(parameters)}] = arguments"
            + f" + function.__defaults__[-{defaults}:]" * bool(defaults),
            *(f"    {check}" for check in self.checks),
            *(f"    {other} = {how}" for other, how in zip(others, streams, strict=True)),
            f"    if (given := launch._stream) is None: stream = {unset}",
            "    elif (stream := given._state).context is not context: return True",
            "    chosen = general",
            *self._choice(),
            "    command = pack(chosen.handle, stream.handle, launch._geometry,",
            f"                   {', '.join(self.values)})",
            "  except Unfit: return True",
            *["  if check := watch.check: check()"] * variant.watch.has_variables,
            f"  if not (is_plain and {call})):",
            f"    return enqueue(stream, [{', '.join(reads)}], [{', '.join(writes)}],",
            "                   work(chosen, launch._geometry, command))",
            *(f"  {line}" for line in self.afterwards),
            *[f"  bump(({', '.join(self.bumped)},))"] * bool(self.bumped),
        ]


def for_each(callback: Callable[[Launcher], None]) -> None:
    """Call it with every launcher, made so far or later. No frame of ours lies under theirs."""
    with process.lock:
        _callbacks.append(callback)
        for launcher in _generated:
            callback(launcher)


def generate(variant: Variant, function: Any, given: Sequence[Any]) -> Launcher | None:
    source, left_out = _LauncherSource(variant), len(variant.signature) - len(given)
    samples = (*given, *function.__defaults__[-left_out:]) if left_out else given
    parameters = [f"a{i}" for i in range(len(samples))]
    try:
        for i, argument in enumerate(zip(parameters, samples, variant.signature, strict=True)):
            source.add(*argument, is_written=i in variant.written)
    except _Unsupported:
        return None
    if not source.arrays:
        return None  # Nothing would tie the launch to this device.
    source.names |= {"function": function, "pack": struct.Struct(source.format).pack}
    exec(compile("\n".join(source.lines(parameters, left_out)), "<launcher>", "exec"), source.names)
    launcher: Launcher = source.names["launcher"]
    with process.lock:
        _generated.add(launcher)
        for callback in _callbacks:
            callback(launcher)
    return launcher
