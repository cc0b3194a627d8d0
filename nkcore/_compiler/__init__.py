"""Python functions to machine code, through the disk cache. Numba is imported only on a miss."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from nkcore._backends import Binary
from nkcore._backends.cpu import SCHEDULER
from nkcore._base import DeviceError, native
from nkcore._base.native import workers
from nkcore._compiler import cache, diagnostics
from nkcore._compiler.assumptions import Assumptions
from nkcore._compiler.fingerprint import fingerprint
from nkcore._compiler.inspected import INSPECTOR
from nkcore._compiler.options import Options
from nkcore._compiler.signature import ArgType, Signature, constants_in, parameters_of

BUILTINS = {
    "latch": "latch",
    "fill": "fill",
    "strided_copy": "strided_copy",
    "fill_pattern": "pattern",
    "verify_pattern": "pattern",
    "compare": "compare",
}
_BUILTIN_OPTIONS = Options(launch_bounds=(256, 4))
_CORES_WORTH_FORKING = 4
_PACKAGE = Path(__file__).parent.parent
_TOOLS = ("numba", "numba-cuda", "llvmlite", "numpy", "ml_dtypes")
_CUDA_TOOLS = ("cuda-bindings", "cuda-core", "nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12")
_CUDA_LIBRARIES = {  # and their wheels, for CUDA 13 and 12
    "nvvm": ("nvidia-nvvm", "nvidia-cuda-nvcc-cu12"),
    "nvJitLink": ("nvidia-nvjitlink", "nvidia-nvjitlink-cu12"),
    "nvrtc": ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"),
}


def compile_kernel(
    function: FunctionType, signature: Signature, options: Options, arch: str, use_cache: bool
) -> Binary:
    """For any arguments of these types."""
    return compile_variants(function, signature, options, arch, use_cache, [None])[0]


def compile_variants(
    function: FunctionType,
    signature: Signature,
    options: Options,
    arch: str,
    use_cache: bool,
    wanted: Sequence[Assumptions | None],
    only_cached: bool = False,
) -> list[Binary]:
    """The general variant, one with assumptions, or both in that order, from one run of Numba.

    With `only_cached` there are none unless the cache has them all.
    """

    def source(with_lines: bool) -> str | None:
        is_kept = use_cache and not options.jit.link
        return fingerprint(function, with_lines, constants_in(signature)) if is_kept else None

    def key(source: str, assumed: Assumptions | None) -> str:
        return cache_key(
            arch, source, *map(repr, (signature, options, assumed)), *map(str, signature)
        )

    def read_missing(source: str | None) -> list[Assumptions | None]:
        for assumed in wanted:
            if source and assumed not in found and (binary := cache.read(key(source, assumed))):
                found[assumed] = binary
        return [assumed for assumed in wanted if assumed not in found]

    found: dict[Assumptions | None, Binary] = {}
    # Code that moves within its file stays cached, unless it can name its own lines.
    anywhere = source(options.lineinfo)
    if read_missing(anywhere) and (missing := read_missing(in_place := source(with_lines=True))):
        if only_cached:
            return []
        with _reporting(function, signature, options, arch):
            found |= zip(missing, _build(function, signature, options, arch, missing), strict=True)
        # Compiling loads Numba's plug-ins, and gives other threads time to change a global.
        for assumed in missing if source(with_lines=True) == in_place else ():
            chosen = in_place if found[assumed].sites else anywhere
            if chosen and found[assumed].cacheable:
                cache.write(key(chosen, assumed), found[assumed])
    return [_ready_to_load(found[assumed], options) for assumed in wanted]


def _ready_to_load(binary: Binary, options: Options) -> Binary:
    libraries = tuple(_library(name) for name in (SCHEDULER, INSPECTOR) if name in binary.imports)
    return dataclasses.replace(binary, libraries=libraries, carveout=options.jit.carveout)


def _build(
    function: FunctionType,
    signature: Signature,
    options: Options,
    arch: str,
    wanted: Sequence[Assumptions | None] = (None,),
) -> list[Binary]:
    target = _target(arch)
    translator = target.new_translator(options)
    binaries = target.to_binaries(function, signature, options, arch, translator, wanted)
    if translator.warned:  # From the cache it would be silent.
        return [dataclasses.replace(binary, cacheable=False) for binary in binaries]
    return list(binaries)


@functools.cache
def _library(name: str) -> Binary:
    return _cached(lambda: _target("host").library_binary(name), "host", name)


def compile_ptx(
    function: FunctionType,
    signature: Signature,
    options: Options,
    arch: str,
    assumed: Assumptions | None = None,
) -> str:
    with _reporting(function, signature, options, arch):
        return str(_target("sm").to_ptx(function, signature, options, arch, assumed))


class CubinUsage(NamedTuple):
    """What one thread of a cubin takes, and its block's static shared memory."""

    registers: int
    spilled_bytes: int
    shared_bytes: int


def usage_of(
    function: FunctionType,
    signature: Signature,
    options: Options,
    arch: str,
    use_cache: bool,
    assumed: Assumptions | None,
) -> CubinUsage:
    def build() -> Binary:
        with _reporting(function, signature, options, arch):
            found = _target("sm").usage_of(function, signature, options, arch, assumed)
        return Binary(b"", "", traits=found)

    is_kept = use_cache and not options.jit.link
    source = is_kept and fingerprint(function, False, constants_in(signature))
    inputs = *map(repr, (signature, options, assumed)), *map(str, signature)
    return CubinUsage(
        *(_cached(build, arch, "usage", source, *inputs) if source else build()).traits
    )


def numba_type(kind: ArgType) -> Any:
    """As numba-cuda has it."""
    return _target("sm").numba_type(kind)


def builtin_source(name: str) -> tuple[FunctionType, Signature]:
    function = getattr(importlib.import_module(f"nkcore.kernels.{BUILTINS[name]}"), name)
    return function, parameters_of(function)


def compile_builtin(name: str, arch: str, in_parts: bool = False) -> Binary:
    def build() -> Binary:
        function, signature = builtin_source(name)
        if in_parts and (slow := function.__globals__.get("SLOW_TO_COMPILE")):
            from nkcore._compiler.numba_cuda import parts

            return parts.to_binary(function, signature, _BUILTIN_OPTIONS, arch, slow)
        target, translator = _target(arch), _builtin_translator(arch)
        binary: Binary = target.to_binaries(
            function, signature, _BUILTIN_OPTIONS, arch, translator
        )[0]
        return binary

    return _cached(build, arch, name, _source_digest("kernels"))


def compile_builtins_at_once(names: list[str], arch: str) -> dict[str, Binary]:
    """Some of those that the cache lacks, if there are the cores to compile them side by side."""
    keys = {name: cache_key(arch, name, _source_digest("kernels")) for name in names}
    missing = [name for name, key in keys.items() if cache.read(key) is None]
    if len(missing) < 2 or workers.core_count() < _CORES_WORTH_FORKING:
        return {}
    from nkcore._compiler import forked

    prepare_to_fork(arch)
    jobs = {n: functools.partial(compile_builtin, n, arch, arch != "host") for n in missing}
    with forked.running(jobs) as results:
        native.load_ahead()  # The cache lacks that too, and this process would be idle.
        # What cannot be cached holds addresses, which mean nothing outside the child.
        return {name: binary for name, binary in results().items() if binary.cacheable}


def prepare_to_fork(arch: str) -> None:
    """Loads the compiler once for all the children."""
    _builtin_translator(arch)


def _target(arch: str) -> Any:
    for setting in ("ENABLE_CUDASIM", "DISABLE_JIT"):
        if getattr(importlib.import_module("numba").config, setting):
            raise DeviceError(
                f"kernels cannot be compiled while NUMBA_{setting} is set; unset it, and choose "
                "the CPU device with NKCORE_DEVICE=cpu if you want no GPU"
            )
    return importlib.import_module(f"{__name__}.{'cpu' if arch == 'host' else 'numba_cuda.target'}")


@functools.cache
def _builtin_translator(arch: str) -> Any:
    """One for all of them, so that they share their helpers' compiled code."""
    return _target(arch).new_translator()


def cache_key(arch: str, *inputs: str) -> str:
    machine = native.host_processor() if arch == "host" else _cuda_toolchain()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    everything = inputs, arch, machine, settings, _toolchain()
    return hashlib.sha256(repr(everything).encode()).hexdigest()


def _cached(build: Callable[[], Binary], arch: str, *inputs: str) -> Binary:
    key = cache_key(arch, *inputs)
    binary = cache.read(key)
    if binary is None:
        binary = build()
        if binary.cacheable:
            cache.write(key, binary)
    return binary


def installed_version(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _toolchain() -> tuple[object, ...]:
    sources = map(_source_digest, ("_compiler", "_backends", "_base", "kernels"))
    return sys.version, *sources, *map(installed_version, _TOOLS)


@functools.cache
def _cuda_toolchain() -> tuple[object, ...]:
    found: list[object] = [*map(installed_version, _CUDA_TOOLS)]
    for library, wheels in _CUDA_LIBRARIES.items():
        versions = [*map(installed_version, wheels)]
        found.append(versions if any(versions) else _file_of(library))
    return tuple(found)


def _file_of(library: str) -> object:
    """One from conda or the system's toolkit has no version until it is loaded."""
    with contextlib.suppress(ImportError, RuntimeError, OSError):  # Compiling will explain.
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = Path(load_nvidia_dynamic_lib(library).abs_path).resolve()
        return str(path), path.stat().st_size, path.stat().st_mtime_ns
    return None


@functools.cache
def _source_digest(folder: str) -> str:
    paths = sorted(path for path in (_PACKAGE / folder).rglob("*") if path.suffix in (".py", ".ll"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@contextlib.contextmanager
def _reporting(
    function: FunctionType, signature: Signature, options: Options, arch: str
) -> Iterator[None]:
    """Turn the compiler's errors, which mean that code and arguments do not fit, into TypeError."""
    try:
        yield
    except Exception as error:
        if not diagnostics.is_the_kernels_fault(error):
            raise
        other = functools.partial(_build, function, signature, options, "host")
        for_the_cpu = None if arch == "host" else other
        raise diagnostics.explain(error, function, signature, for_the_cpu) from None
