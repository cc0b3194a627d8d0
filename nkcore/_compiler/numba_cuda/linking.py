"""Links a cubin, also with an nvJitLink that is older than NVVM, as the one PyTorch pins is."""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from cuda.bindings import nvrtc
from cuda.bindings.nvjitlink import nvJitLinkError
from cuda.core import ObjectCode
from numba.core.errors import TypingError
from numba.cuda.cudadrv import driver
from numba.cuda.cudadrv import nvrtc as numba_nvrtc

from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.numba_cuda import assembler_fault

# NVRTC's line information, as for float16's header, may not link with NVVM's before it is PTX.
_NEEDS_PTX = re.compile("newer version of nvJitLink|'Debug Info Version': IDs have conflicting")
_NEWEST_KNOWN = re.compile(r"Unsupported \.version .*current version is '([\d.]+)'")
_VERSION = re.compile(rb"^\.version [\d.]+", re.MULTILINE)
_USAGE = r"(?i)used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes smem"
_LINKERS_USAGE = re.compile(r"stack, \d+ bytes smem")
_patching = threading.Lock()


def to_cubins(libraries: Sequence[Any], cc: tuple[int, int]) -> list[bytes]:
    """Side by side, since NVVM and nvJitLink let go of the GIL."""
    if not threading.main_thread().is_alive():  # At exit, an executor takes no more work.
        return [_to_cubin(library, cc) for library in libraries]
    with ThreadPoolExecutor() as threads:
        others = [threads.submit(_to_cubin, library, cc) for library in libraries[1:]]
        return [_to_cubin(libraries[0], cc), *(other.result() for other in others)]


def usage_of(library: Any, name: str, cc: tuple[int, int]) -> tuple[int, ...]:
    """Registers, spilled bytes and shared bytes. Only the assembler's log tells spills apart."""
    logs = []

    class Logging(driver.Linker):  # type: ignore[misc]
        def link(self, target: str) -> Any:
            code = super().link(target)
            logs.append(self.get_info_log())
            return code

    verbose = functools.partial(
        driver.LinkerOptions, ptxas_options=["-v"], verbose=True, no_cache=True
    )
    with patched(driver, Linker=Logging, LinkerOptions=verbose):
        _to_cubin(library, cc)
    # A cooperative kernel is linked with the device runtime, which has kernels of its own.
    log = re.sub(rf"Function properties for '(?!{re.escape(name)}').*\n.*", "", logs[-1])
    registers, spills, shared = ([*map(int, re.findall(one, log))] for one in _USAGE)
    # Without LTO only the linker knows, and for sm_90 it counts the driver's own kilobyte too.
    reserved = 1024 if cc == (9, 0) and _LINKERS_USAGE.search(log) else 0
    return max(registers), sum(spills), max([0, *(n - reserved for n in shared)])


def _to_cubin(library: Any, cc: tuple[int, int]) -> bytes:
    try:
        if library._lto:
            cubin = bytes(library.get_cubin(cc).code)
            if not assembler_fault.may_be_in(cubin, cc):
                return cubin
    except nvJitLinkError as error:
        if not _NEEDS_PTX.search(str(error)):
            raise
    linker = driver._Linker(max_registers=library._max_registers, cc=cc, lto=False)
    with _patching, patched(numba_nvrtc, Program=_PtxProgram):
        library._link_all(linker, cc)
    cubin = _link_ptx(linker)
    if assembler_fault.may_be_in(cubin, cc):
        _edit_ptx(linker, assembler_fault.with_sums_of_words)
        cubin = _link_ptx(linker)
    if assembler_fault.may_be_in(cubin, cc):  # Only -O0 never uses the instruction.
        options = linker._get_linker_options(ptx=False)
        options = replace(options, ptxas_options=[*(options.ptxas_options or ()), "-O0"])
        linker._get_linker_options = lambda ptx: options
        cubin = _link_ptx(linker)
    return cubin


def _link_ptx(linker: Any) -> bytes:
    try:
        return bytes(linker.complete().code)
    except nvJitLinkError as error:
        if not (newest := _NEWEST_KNOWN.search(str(error))):
            raise
    # Only its first line is too new. The assembler would refuse an instruction that it lacks.
    _edit_ptx(linker, functools.partial(_VERSION.sub, f".version {newest[1]}".encode()))
    return bytes(linker.complete().code)


def _edit_ptx(linker: Any, edit: Callable[[bytes], bytes]) -> None:
    linker._object_codes = [
        ObjectCode.from_ptx(edit(bytes(code.code)), name=code.name)
        if code.code_type == "ptx"
        else code
        for code in linker._object_codes
    ]


class _PtxProgram:
    """cuda.core's needs a driver to make PTX of CUDA C, and warns if that is older than NVRTC."""

    def __init__(self, source: str, language: str, options: Any) -> None:
        self._source, self._name = source, options.name
        self._flags = options.as_bytes("nvrtc")

    def compile(self, target: str, logs: Any) -> Any:
        _, program = nvrtc.nvrtcCreateProgram(self._source.encode(), b"linked.cu", 0, [], [])
        try:
            if nvrtc.nvrtcCompileProgram(program, len(self._flags), self._flags)[0]:
                nvrtc.nvrtcGetProgramLog(program, log := bytearray(_size("ProgramLog", program)))
                raise TypingError(f"{self._name} does not compile: {log[:-1].decode()}")
            nvrtc.nvrtcGetPTX(program, ptx := bytearray(_size("PTX", program)))
            return ObjectCode.from_ptx(bytes(ptx), name=self._name)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def _size(part: str, program: Any) -> int:
    return int(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
