"""Generates, for one compiled kernel, the function that repeats a launch with like arguments.

It is the hot path, so it is straight-line code that checks each argument against what was
compiled and returns true, having done nothing, if anything differs. The general path then decides.
"""

import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from nkcore._base import Layout
from nkcore._compiler.signature import ArgType, ArrayType, ScalarType
from nkcore._exchange import libraries, tensor_key
from nkcore._kernel.arguments import Packed, packed
from nkcore._kernel.geometry import MAX_THREADS
from nkcore._kernel.variant import Variant
from nkcore._memory.view import HasView
from nkcore._ordering.submit import enqueue, try_repeat
from nkcore._runtime import blockers, process

Launcher = Callable[[Any, tuple[Any, ...]], bool]

_LAYOUTS_KEPT = 1024
_UNFIT = Packed(None, b"", b"", 0, 0, 0)
_tensor_layouts: defaultdict[int, dict[Any, Packed]] = defaultdict(dict)  # for each GPU
_cupy_layouts: dict[tuple[Any, ...], Packed] = {}


def _tensor_layout(tensor: Any, key: object, known: dict[Any, Packed], gpu: int) -> Packed:
    if not tensor.is_cuda or tensor.get_device() != gpu:
        return _UNFIT
    return _remember(key, libraries.tensor_layout(tensor), known)


def _cupy_layout(array: Any, key: tuple[Any, ...]) -> Packed:
    return _remember(key, Layout(*key[:3]), _cupy_layouts)


def _remember(key: object, layout: Layout, known: dict[Any, Packed]) -> Packed:
    if len(known) >= _LAYOUTS_KEPT:
        known.clear()
    found = known[key] = packed(layout)
    return found


class _LauncherSource:
    """Argument `a0` has the view `v0`, the packed layout `p0` and the address `d0`."""

    def __init__(self, variant: Variant) -> None:
        self.variant, context = variant, variant.context
        self.checks: list[str] = []
        self.values: list[str] = []
        self.ours: list[int] = []
        self.foreign: dict[int, str] = {}  # with what must be kept alive
        self.bumped: list[str] = []
        self.library_streams: dict[str, None] = {}
        self.names: dict[str, Any] = {
            "context": context,
            "default": context.default_stream,
            "stream_for": context.stream_for,
            "submit": variant.submit_with_report or context.backend.submit,
            "pack": variant.command.pack,
            "work": variant.work,
            "watch": variant.watch,
            "lock": process.lock,
            "blockers": blockers.listed,
            "layouts": _cupy_layouts,
            "tensor_layout": _tensor_layout,
            "cupy_layout": _cupy_layout,
            "try_repeat": try_repeat,
            "enqueue": enqueue,
            "Unfit": (struct.error, ValueError, OverflowError, RuntimeError, BufferError),
        }

    def add(self, i: int, sample: Any, kind: ArgType) -> bool:
        """Handle arguments like `sample` in position `i`, if that is possible."""
        self.names |= {f"T{i}": type(sample), f"K{i}": kind}
        self.checks.append(f"if type(a{i}) is not T{i}: return True")
        if isinstance(kind, ScalarType):
            if kind.dtype.isbuiltin != 1:  # One of ml_dtypes', which goes as its bits.
                return False
            is_complex = kind.dtype.kind == "c"
            self.values.append(f"a{i}.real, a{i}.imag" if is_complex else f"a{i}")
            return kind.dtype.kind in "biufc" and not (type(sample) is int and kind.format == "Q")
        if not isinstance(kind, ArrayType):
            return False
        index, written = self.variant.context.index, i in self.variant.written
        if isinstance(sample, HasView):
            self.ours.append(i)
            self.checks.append(f"v{i} = a{i}._view; p{i} = v{i}.layout.packed; d{i} = v{i}.ptr")
            self.checks.append(f"if p{i} is None{f' or v{i}.readonly' * written}: return True")
        elif libraries.is_tensor(sample) and sample.is_cuda:
            torch = sys.modules["torch"]
            self.names |= {
                "tensor_key": tensor_key.reader(),
                "on_gpu": _tensor_layouts[index],
                "grad_enabled": torch.is_grad_enabled,
                "torch_stream": torch._C._cuda_getCurrentRawStream,
                "bump": libraries.version_bumper(),
            }
            lazy = f"a{i}.is_neg()" + f" or a{i}.is_conj()" * (kind.dtype.kind == "c")
            self.checks += (
                f"if {lazy}: return True",
                f"if a{i}.requires_grad and grad_enabled(): return True",
                f"key = tensor_key(a{i}); d{i} = a{i}.data_ptr()",
                f"p{i} = on_gpu.get(key) or tensor_layout(a{i}, key, on_gpu, {index})",
            )
            current = f"stream_for(s) if (s := torch_stream({index})) else default"
            self.library_streams[current] = None
            self.foreign[i] = f"(a{i}, a{i}.untyped_storage())"
            self.bumped += [f"a{i}"] * written
        elif libraries.is_cupy_array(sample):
            self.names["cupy_stream"] = sys.modules["cupy"].cuda.get_current_stream
            alignment = f", a{i}.dtype.alignment" * bool(kind.dtype.names)  # `==` ignores it.
            self.checks += (
                f"memory = a{i}.data; d{i} = memory.ptr",
                f"if memory.device_id != {index}: return True",
                f"key = a{i}.dtype, a{i}.shape, a{i}.strides{alignment}",
                f"p{i} = layouts.get(key) or cupy_layout(a{i}, key)",
            )
            current = f"stream_for(s.ptr, s) if (s := cupy_stream({index})).ptr else default"
            self.library_streams[current] = None
            self.foreign[i] = f"a{i}"
        else:
            return False
        misaligned = f"d{i} & {kind.dtype.alignment - 1}"
        self.checks.append(f"if p{i}.kind is not K{i} or {misaligned}: return True")
        self.values.append(f"p{i}.before, d{i}, p{i}.after")
        return True

    def lines(self) -> list[str]:
        variant, is_limited = self.variant, self.variant.max_threads < MAX_THREADS
        others = [f"other{n}" for n in range(len(self.library_streams))]
        arrays = [*self.ours, *self.foreign]
        reads, writes = (
            "".join(f"v{i}, " for i in arrays if (i in variant.written) == write)
            for write in (False, True)
        )
        accesses = f"stream, ({reads}), ({writes})"
        command = "stream, command" if variant.submit_with_report else "command"
        submit = f"if status := submit({command}): stream.backend.launch_failed(status)"
        unset = "other0 if launch._follows_library else default" if others else "default"
        return [
            "def launcher(launch, arguments):",
            *[f"  if launch._threads > {variant.max_threads}: return True"] * is_limited,
            f"  if launch._shared > {variant.function.max_dynamic_shared}: return True",
            "  try:",
            f"    {''.join(f'a{i}, ' for i in range(len(variant.signature)))} = arguments",
            *(f"    {check}" for check in self.checks),
            *(f"    other{n} = {how}" for n, how in enumerate(self.library_streams)),
            f"    if (given := launch._stream) is None: stream = {unset}",
            "    elif not (stream := given._state) or stream.context is not context: return True",
            f"    command = pack({variant.function.handle}, stream.handle, launch._geometry,",
            f"                   {', '.join(self.values)})",
            "  except Unfit: return True",
            *["  if check := watch.check: check()"] * variant.watch.has_variables,
            "  with lock:",
            *(self._with_foreign if others else self._ours)(accesses, submit, others),
        ]

    def _ours(self, accesses: str, submit: str, others: list[str]) -> list[str]:
        return [
            f"    if try_repeat({accesses}):",
            f"      {submit}",
            "      return False",
            *(f"  if v{i}.allocation().context is not context: return True" for i in self.ours),
            f"  enqueue({accesses}, work(launch._geometry, command))",
        ]

    def _with_foreign(self, accesses: str, submit: str, others: list[str]) -> list[str]:
        known, every = "stream.foreign_accesses", ", ".join(others)
        lines = [
            *(f"    v{i} = {known}.get((d{i}, p{i}.low, p{i}.high))" for i in self.foreign),
            *(f"    if v{i} is None: return True" for i in self.foreign),
            f"    others = () if stream is {' is '.join(others)} else {{{every}}} - {{stream}}",
            f"    if not (position := try_repeat({accesses}, None, others)): return True",
        ]
        for i, owner in self.foreign.items():
            lines += (
                f"    if (kept := v{i}.kept).array is a{i}: kept.position = position",
                f"    else: v{i}.kept = stream.keep({owner}, p{i}.nbytes, (id(a{i}), d{i}), a{i})",
            )
        return [
            *lines,
            f"    {submit}",
            "    for other in others: other.wait_for(stream, position)",
            *([f"  bump(({', '.join(self.bumped)},))"] if self.bumped else []),
            "  if stream.keeps_much: stream.release_kept(not blockers)",
        ]


def generate(variant: Variant, samples: Sequence[Any]) -> Launcher | None:
    source = _LauncherSource(variant)
    for i, (sample, kind) in enumerate(zip(samples, variant.signature, strict=True)):
        if not source.add(i, sample, kind):
            return None
    if not source.ours and not source.foreign:
        return None  # Nothing would tie the launch to this device.
    exec(compile("\n".join(source.lines()), "<launcher>", "exec"), source.names)
    launcher: Launcher = source.names["launcher"]
    return launcher
