"""Kernels to PTX and cubins with numba-cuda, for any architecture and without a GPU."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from nkcore._backends import Binary
from nkcore._backends.cuda.driver import install_command
from nkcore._base import DeviceError, DType, is_bfloat16
from nkcore._compiler.assumptions import Assumptions, written_arrays
from nkcore._compiler.frontend import (
    bindings,
    calls,
    float8,
    inference,
    numbers,
    overloads,
    walrus,
    weak,
)
from nkcore._compiler.frontend.numba_types import to_numba
from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.frontend.translate import Translator
from nkcore._compiler.frontend.writes import written_arguments
from nkcore._compiler.numba_cuda import atomics, comparisons, entry, gaps, indexing, messages
from nkcore._compiler.options import Options
from nkcore._compiler.references import home_of, is_builtin, is_library
from nkcore._compiler.signature import ArgType, Signature


@functools.cache
def numba_cuda() -> Any:
    """`numba.cuda`, with its registries loaded, which two threads cannot do at once."""
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        return _load_registries()


@functools.cache
def _load_registries() -> Any:
    # numba-cuda 0.30 looks up numpy.row_stack as they load, and NumPy 2.5 has removed it.
    stand_in = "row_stack" not in vars(np)
    try:
        if importlib.util.find_spec("numba_cuda") is None:
            raise ImportError("numba-cuda is not installed")
        if stand_in:
            vars(np)["row_stack"] = lambda tup: np.vstack(tup)
        from numba import cuda
        from numba.cuda import models
        from numba.cuda.descriptor import cuda_target

        cuda.cudadrv.nvvm.NVVM()
        cuda.cudadrv.nvrtc.get_supported_ccs()
        models.register_model(float8.Float8)(float8.model(models.PrimitiveModel))
        weak.register_models(models.register_model, cuda.datamodel.models)
        cuda_target.typing_context.refresh()
        cuda_target.target_context.refresh()
    except Exception as error:
        raise DeviceError(
            f"the CUDA compiler does not work ({error}); run `{install_command()}`"
        ) from error
    finally:
        if stand_in:
            vars(np).pop("row_stack", None)
    return cuda


class GpuTranslator(Translator):
    target = "cuda"

    def jit(self, function: FunctionType, options: dict[str, Any]) -> Any:
        kept = ("fastmath", "lineinfo", "inline", "forceinline")
        chosen = {name: options[name] for name in kept if options.get(name)}
        # Not `cuda.jit`, which may be nkcore's own; see interop/_numba_cuda.
        return numba_cuda().decorators.jit(device=True, **chosen)(function)

    def declare(self, dispatcher: Any, signature: Any) -> None:
        dispatcher.compile_device(signature.args, signature.return_type)

    def complete(self, library: Any) -> None:
        """Add the code of any helpers that were compiled elsewhere."""


def prepare() -> None:
    """After this, plain `@cuda.jit` kernels compile on NumPy 2.5 too."""
    numba_cuda()


def new_translator(options: Options | None = None) -> GpuTranslator:
    numba_cuda()
    return GpuTranslator(options)


def _element_type(dtype: DType) -> Any:
    if is_bfloat16(dtype):
        return numba_cuda().types.bfloat16
    return importlib.import_module("numba.cuda.np.numpy_support").from_dtype(dtype)


def numba_type(kind: ArgType) -> Any:
    return to_numba(kind, _element_type)


def _capability(arch: str) -> tuple[int, int]:
    # Left to itself, numba-cuda would compile for the nearest one that it knows.
    known = {f"sm_{cc[0]}{cc[1]}": cc for cc in numba_cuda().cudadrv.nvrtc.get_supported_ccs()}
    if arch not in known:
        raise ValueError(f"this CUDA compiler has no {arch!r}; it knows {', '.join(known)}")
    capability: tuple[int, int] = known[arch]
    return capability


@contextlib.contextmanager
def compiling_for(arch: str, translator: Translator, is_builtin: bool) -> Iterator[tuple[int, int]]:
    """Answer for the current device, which numba-cuda asks for when it meets a helper."""
    from numba.core.compiler_lock import global_compiler_lock

    cuda, capability = numba_cuda(), _capability(arch)
    device = SimpleNamespace(compute_capability=capability)
    context = cuda.descriptor.cuda_target.target_context
    lowering = messages.with_checks(cuda.lowering.CUDALower)
    with (
        global_compiler_lock,
        cuda.compiler.global_compiler_lock,
        patched(cuda.dispatcher, get_current_device=lambda: device),
        patched(cuda.compiler.CUDANativeLowering, lowering_class=lowering),
        overloads.copied(translator, context, cuda.typing.templates, is_builtin),
        inference.extended(cuda.core.typeinfer),
        bindings.applied(cuda.core.interpreter.Interpreter),
        calls.as_in_python(cuda.core),
        walrus.allowed(cuda.core.interpreter.Interpreter),
        gaps.filled(cuda),
        contextlib.nullcontext() if is_builtin else comparisons.minding_nans(),
        indexing.made_plain(cuda) if translator.options.optimize else contextlib.nullcontext(),
        atomics.on_16_bit_floats(cuda, capability),
        numbers.known_to(context, "numba.cuda", is_builtin),
    ):
        yield capability


def _lower(
    function: FunctionType,
    signature: Signature,
    options: Options,
    translator: GpuTranslator,
    cc: Any,
) -> Any:
    cuda = numba_cuda()
    compiled = cuda.compiler.compile_cuda(
        bindings.kernel_for(translator, function, signature),
        cuda.types.void,
        tuple(map(numba_type, signature)),
        lineinfo=options.lineinfo,
        fastmath=options.fastmath,
        nvvm_options={"fastmath": options.fastmath, "opt": 3 if options.jit.opt else 0},
        cc=cc,
        max_registers=options.max_registers,
        # numba-cuda's default, which can gain a fifth. The built-in kernels are tuned without it.
        lto=options.jit.lto and not is_builtin(function) and cuda.cudadrv.driver._have_nvjitlink(),
    )
    library = compiled.library
    translator.complete(library)
    kernel = library.get_function(compiled.fndesc.llvm_func_name)
    if translator.sites:
        messages.pass_report_down(kernel, library.modules)
    cuda.compiler.kernel_fixup(kernel, False)
    cuda.cudadrv.nvvm.set_launch_bounds(kernel, options.launch_bounds)
    if any("numba_attempt_nocopy_reshape" in str(module) for module in library.modules):
        library.add_linking_file(str(Path(cuda.__file__).with_name("reshape_funcs.cu")))
    for code in options.jit.link:
        library.add_linking_file(code)
    callbacks = *library._setup_functions, *library._teardown_functions
    if not all(is_library(home_of(callback)) for callback in callbacks):
        raise TypeError(
            f"kernel {function.__name__} links code with a setup_callback or a teardown_callback, "
            "which nkcore cannot call; pass what they set up as an argument"
        )
    library.needs_cudadevrt = library.use_cooperative
    gaps.drop_counting(library, kernel.module)
    return compiled


def _variants(
    compiled: Any,
    signature: Signature,
    translator: Translator,
    cc: Any,
    wanted: Sequence[Assumptions | None],
) -> Iterator[tuple[Any, Binary]]:
    """A library for each, and all but the image that it will link to. The general one is first."""
    name, written = compiled.fndesc.llvm_func_name, written_arguments(compiled, translator)
    kernel, waits = compiled.library.get_function(name), entry.can_wait(compiled.library, cc)
    may_talk = any(wanted) and entry.threads_may_talk(compiled.library)
    wait, sites = entry.add_wait(kernel) if waits else None, tuple(translator.sites)
    for assumed in wanted:
        apart: tuple[int, ...] = ()
        if assumed is not None:
            apart = () if may_talk else assumed.apart(written_arrays(signature, written))
            entry.add_assumptions(kernel, wait, compiled, assumed, apart)
        texts = [str(module) for module in compiled.library.modules]
        if assumed is not None and assumed.is_short:
            texts = [*map(indexing.with_few_blocks, texts)]
        binary = Binary(b"", name, written, sites=sites, waits_on_entry=waits, apart=apart)
        binary = replace(binary, is_cooperative=compiled.library.use_cooperative)
        yield _with_code(compiled.library, texts), binary


def _with_code(library: Any, modules: list[str]) -> Any:
    made = object.__new__(type(library))  # `copy.copy` would pickle it.
    caches: dict[str, Any] = {name: {} for name in vars(library) if name.endswith("_cache")}
    vars(made).update(vars(library) | caches, _llvm_strs=modules)
    return made


def to_ptx(
    function: FunctionType,
    signature: Signature,
    options: Options,
    arch: str,
    assumed: Assumptions | None,
) -> str:
    translator = GpuTranslator(options)
    with compiling_for(arch, translator, is_builtin(function)) as cc:
        compiled = _lower(function, signature, options, translator, cc)
        ((library, _),) = _variants(compiled, signature, translator, cc, [assumed])
        return str(library.get_asm_str(cc))


def usage_of(
    function: FunctionType,
    signature: Signature,
    options: Options,
    arch: str,
    assumed: Assumptions | None,
) -> tuple[int, ...]:
    translator = new_translator(options)
    from nkcore._compiler.numba_cuda import linking

    with compiling_for(arch, translator, is_builtin(function)) as cc:
        compiled = _lower(function, signature, options, translator, cc)
        ((library, _),) = _variants(compiled, signature, translator, cc, [assumed])
        return linking.usage_of(library, compiled.fndesc.llvm_func_name, cc)


def to_binaries(
    function: FunctionType,
    signature: Signature,
    options: Options,
    arch: str,
    translator: GpuTranslator,
    wanted: Sequence[Assumptions | None] = (None,),
) -> list[Binary]:
    """Cubins, because a driver refuses PTX from a compiler that is newer than itself."""
    from nkcore._compiler.numba_cuda import linking  # It needs numba-cuda as it is imported.

    with compiling_for(arch, translator, is_builtin(function)) as cc:
        compiled = _lower(function, signature, options, translator, cc)
        variants = list(_variants(compiled, signature, translator, cc, wanted))
        images = linking.to_cubins([library for library, _ in variants], cc)
    return [replace(made, image=image) for (_, made), image in zip(variants, images, strict=True)]
