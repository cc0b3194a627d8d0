"""Generates, for one compiled kernel, the function that repeats a launch with like arguments.

It is the hot path, so it is straight-line code that checks each argument against what was
compiled and returns true, having done nothing, if anything differs. The general path then decides.
"""

import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from nkcore import _modes, _order, _runtime
from nkcore._compiler.signature import ArgType, ArrayType, ScalarType
from nkcore._exchange import libraries
from nkcore._history import NO_USE
from nkcore._holds import holds
from nkcore._launch import tensor_key
from nkcore._launch.arguments import Packed, packed
from nkcore._launch.variant import Variant
from nkcore._layout import Layout
from nkcore._view import View

Shortcut = Callable[[Any, tuple[Any, ...]], bool]

_LAYOUTS_KEPT = 1024
_UNFIT = Packed(None, b"", b"", 0, 0, 0)
_tensor_layouts: defaultdict[int, dict[Any, Packed]] = defaultdict(dict)  # for each GPU
_cupy_layouts: dict[tuple[Any, ...], Packed] = {}


def _tensor_layout(tensor: Any, key: object, known: dict[Any, Packed], gpu: int) -> Packed:
    if not tensor.is_cuda or tensor.get_device() != gpu:
        return _UNFIT
    return _remember(key, libraries.tensor_layout(tensor), known)


def _cupy_layout(array: Any, key: tuple[Any, ...]) -> Packed:
    return _remember(key, Layout(*key), _cupy_layouts)


def _remember(key: object, layout: Layout, known: dict[Any, Packed]) -> Packed:
    if len(known) >= _LAYOUTS_KEPT:
        known.clear()
    found = known[key] = packed(layout)
    return found


class _Source:
    def __init__(self, variant: Variant) -> None:
        device = variant.device
        self.checks: list[str] = []
        self.values: list[str] = []
        self.ours: list[tuple[int, bool]] = []
        self.foreign: list[tuple[int, bool, str]] = []  # with what must be kept alive
        self.bumped: list[str] = []
        self.library_lanes: dict[str, None] = {}
        self.names: dict[str, Any] = {
            "device": device,
            "default_lane": device._default_lane,
            "backend": device._backend,
            "submit": variant.submit,
            "pack": variant.command.pack,
            "lock": _runtime.lock,
            "holds": holds,
            "NO_USE": NO_USE,
            "layouts": _cupy_layouts,
            "tensor_layout": _tensor_layout,
            "cupy_layout": _cupy_layout,
            "enqueue": _order.enqueue,
            "detours": _modes.detours,
            "setting": _modes.setting,
            "Unfit": (struct.error, OverflowError, RuntimeError, BufferError),
        }

    def add(self, i: int, sample: Any, kind: ArgType, written: bool) -> bool:
        """Handle arguments like `sample` in position `i`, if that is possible."""
        self.names |= {f"T{i}": type(sample), f"K{i}": kind}
        self.checks.append(f"if type(a{i}) is not T{i}: return True")
        if isinstance(kind, ScalarType):
            is_complex = kind.dtype.kind == "c"
            self.values.append(f"a{i}.real, a{i}.imag" if is_complex else f"a{i}")
            return kind.dtype.kind in "biufc" and not (type(sample) is int and kind.format == "Q")
        if not isinstance(kind, ArrayType):
            return False
        index = self.names["device"].index
        if isinstance(sample, View):
            self.ours.append((i, written))
            self.checks.append(f"p{i} = a{i}._layout.packed; d{i} = a{i}._ptr")
            self.checks.append(f"if p{i} is None{f' or a{i}._readonly' * written}: return True")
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
            self.library_lanes[
                f"device._lane_for(s) if (s := torch_stream({index})) else default_lane"
            ] = None
            self.foreign.append((i, written, f"(a{i}, a{i}.untyped_storage())"))
            self.bumped += [f"a{i}"] * written
        elif libraries.is_cupy_array(sample):
            self.names["cupy_stream"] = sys.modules["cupy"].cuda.get_current_stream
            self.checks += (
                f"memory = a{i}.data; d{i} = memory.ptr",
                f"if memory.device_id != {index}: return True",
                f"key = a{i}.dtype, a{i}.shape, a{i}.strides",
                f"p{i} = layouts.get(key) or cupy_layout(a{i}, key)",
            )
            self.library_lanes[
                f"device._lane_for(s.ptr, s) if (s := cupy_stream({index})).ptr else default_lane"
            ] = None
            self.foreign.append((i, written, f"a{i}"))
        else:
            return False
        self.checks.append(
            f"if p{i}[0] is not K{i} or d{i} & {kind.dtype.alignment - 1}: return True"
        )
        self.values.append(f"p{i}[1], d{i}, p{i}[2]")
        return True

    @property
    def arrays(self) -> list[tuple[int, bool]]:
        return [*self.ours, *((i, written) for i, written, _ in self.foreign)]

    def lines(self, variant: Variant, count: int) -> list[str]:
        function = variant.function
        others = [f"other{n}" for n in range(len(self.library_lanes))]
        stale = " or ".join(
            [
                "holds or detours or setting()",
                *(f"u{i}.may_{'write' if w else 'read'} is not lane" for i, w in self.arrays),
            ]
        )
        unset = "other0 if launch._follows_library else default_lane" if others else "default_lane"
        return [
            "def shortcut(launch, arguments):",
            f"  if len(arguments) != {count}: return True",
            f"  if launch._threads > {variant.max_threads}: return True",
            f"  if launch._shared > {function.max_dynamic_shared}: return True",
            f"  {''.join(f'a{i}, ' for i in range(count))} = arguments",
            "  try:",
            *(f"    {check}" for check in self.checks),
            *(f"    {name} = {how}" for name, how in zip(others, self.library_lanes, strict=True)),
            "    stream = launch._stream",
            f"    if stream is None: lane = {unset}",
            "    else:",
            "      lane = stream._lane",
            "      if lane is None or lane.device is not device: return True",
            f"    command = pack({function.handle}, lane.handle, launch._geometry,",
            f"                   {', '.join(self.values)})",
            "  except Unfit: return True",
            "  with lock:",
            *(f"    u{i} = a{i}._use" for i, _ in self.ours),
            *(
                f"    u{i} = lane.foreign_uses.get((d{i}, p{i}[4], p{i}[5]), NO_USE)"
                for i, _, _ in self.foreign
            ),
            f"    if {stale}: return True" if self.foreign else f"    if not ({stale}):",
            *(self._with_foreign(others) if self.foreign else self._with_ours_alone()),
        ]

    def _record(self, indent: str) -> list[str]:
        return [
            f"{indent}position = lane.position = lane.position + 1",
            *(f"{indent}u{i}.{'wrote' if w else 'read'} = position" for i, w in self.arrays),
        ]

    def _with_ours_alone(self) -> list[str]:
        reads, writes = ([f"a{i}" for i, w in self.ours if w == write] for write in (False, True))
        return [
            *self._record("      "),
            "      if status := submit(command): backend.launch_failed(status)",
            "      return False",
            *(f"  if a{i}._allocation().device is not device: return True" for i, _ in self.ours),
            f"  enqueue(lane, [{', '.join(reads)}], [{', '.join(writes)}], (command, submit))",
        ]

    def _with_foreign(self, others: list[str]) -> list[str]:
        return [
            *(f"    if {o} is not lane: lane.follow({o}, {o}.advance())" for o in others),
            *self._record("    "),
            *(
                line
                for i, _, owner in self.foreign
                for line in (
                    f"    kept = u{i}.kept",
                    f"    if kept.array is a{i}: kept.position = position",
                    f"    else: u{i}.kept = lane.keep({owner}, p{i}[3], (id(a{i}), d{i}), a{i})",
                )
            ),
            "    if status := submit(command): backend.launch_failed(status)",
            *(f"    if {o} is not lane: {o}.follow(lane, position)" for o in others),
            *([f"  bump(({', '.join(self.bumped)},))"] if self.bumped else []),
            "  if lane.crowded: lane.relieve(not holds)",
        ]


def generate(variant: Variant, samples: Sequence[Any]) -> Shortcut | None:
    source = _Source(variant)
    for i, (sample, kind) in enumerate(zip(samples, variant.signature, strict=True)):
        if not source.add(i, sample, kind, i in variant.written):
            return None
    if not source.ours and not source.foreign:
        return None  # Nothing would tie the launch to this device.
    exec(compile("\n".join(source.lines(variant, len(samples))), "<launch>", "exec"), source.names)
    shortcut: Shortcut = source.names["shortcut"]
    return shortcut
