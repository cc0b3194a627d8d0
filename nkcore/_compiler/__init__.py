"""Python functions to machine code, through the disk cache. Numba is imported only on a miss."""

import contextlib
import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from nkcore import _native
from nkcore._backends import Binary
from nkcore._compiler import cache
from nkcore._compiler.fingerprint import fingerprint
from nkcore._compiler.options import Options
from nkcore._compiler.signature import Signature, from_annotation

BUILTINS = {
    "latch": "latch",
    "fill": "fill",
    "strided_copy": "strided_copy",
    "fill_pattern": "pattern",
    "verify_pattern": "pattern",
    "compare": "compare",
    "report": "compare",
}
_BUILTIN_OPTIONS = Options(launch_bounds=(256, 4))
_PACKAGE = Path(__file__).parent.parent
_TOOLS = ("numba", "numba-cuda", "llvmlite", "numpy", "cuda-bindings", "nvidia-nvvm")


def compile_kernel(
    function: FunctionType, signature: Signature, options: Options, arch: str, use_cache: bool
) -> Binary:
    def build() -> Binary:
        with _reporting(function, signature):
            target = _target(arch)
            binary: Binary = target.to_binary(function, signature, options, arch, _translator(arch))
        return binary

    source = fingerprint(function, options.lineinfo) if use_cache else None
    if source is None:
        return build()
    return _cached(build, arch, source, repr(signature), *map(str, signature), repr(options))


def compile_ptx(function: FunctionType, signature: Signature, options: Options, arch: str) -> str:
    with _reporting(function, signature):
        return str(_target("sm").to_ptx(function, signature, options, arch))


def builtin_source(name: str) -> tuple[FunctionType, Signature]:
    function = getattr(importlib.import_module(f"nkcore.kernels.{BUILTINS[name]}"), name)
    annotations = [kind for key, kind in function.__annotations__.items() if key != "return"]
    return function, tuple(map(from_annotation, annotations))


def compile_builtin(name: str, arch: str) -> Binary:
    def build() -> Binary:
        translator = _builtin_translator(arch)
        source = builtin_source(name)
        binary: Binary = _target(arch).to_binary(*source, _BUILTIN_OPTIONS, arch, translator)
        return binary

    return _cached(build, arch, name, _source_digest("kernels"))


def _target(arch: str) -> Any:
    return importlib.import_module(f"{__name__}.{'cpu' if arch == 'host' else 'gpu'}")


def _translator(arch: str) -> Any:
    return _target(arch).new_translator()


_builtin_translator = functools.cache(_translator)  # They share their helpers' compiled code.


def _cached(build: Callable[[], Binary], arch: str, *inputs: str) -> Binary:
    processor = _native.host_processor() if arch == "host" else None
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    key = hashlib.sha256(repr((inputs, arch, processor, settings, _toolchain())).encode())
    binary = cache.read(key.hexdigest())
    if binary is None:
        binary = build()
        if binary.cacheable:
            cache.write(key.hexdigest(), binary)
    return binary


def installed_version(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _toolchain() -> tuple[object, ...]:
    return sys.version, _source_digest("_compiler"), *map(installed_version, _TOOLS)


@functools.cache
def _source_digest(folder: str) -> str:
    paths = sorted(path for path in (_PACKAGE / folder).rglob("*") if path.suffix in (".py", ".ll"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@contextlib.contextmanager
def _reporting(function: FunctionType, signature: Signature) -> Iterator[None]:
    """Turn the compiler's errors, which mean that code and arguments do not fit, into TypeError."""
    from numba.core.errors import NumbaError, UnsupportedBytecodeError

    try:
        yield
    except (NumbaError, UnsupportedBytecodeError) as error:
        code = function.__code__
        raise TypeError(
            f"cannot compile kernel {function.__name__}({', '.join(map(str, signature))}) from "
            f"{code.co_filename}:{code.co_firstlineno}\n{error}"
        ) from None
