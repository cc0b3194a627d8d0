"""Native code for a pure-Python wheel: LLVM IR, compiled and linked in this process."""

import ctypes
import functools
import hashlib
import itertools
import string
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from nkcore._base import disk_cache

T = TypeVar("T")

libc = ctypes.CDLL(None, use_errno=True)

_METH_O, _METH_FASTCALL = 0x0008, 0x0080
_TP_CALL = 50
_library_numbers = itertools.count()
_loaders: list[Callable[[], object]] = []


def leak(obj: object) -> None:
    """Keep `obj` through interpreter shutdown, for native code that may still use it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(obj))


@functools.cache
def llvm() -> Any:
    import llvmlite.binding

    llvmlite.binding.initialize_native_target()
    llvmlite.binding.initialize_native_asmprinter()
    return llvmlite.binding


@functools.cache
def host_processor() -> tuple[str, str]:
    return llvm().get_host_cpu_name(), llvm().get_host_cpu_features().flatten()


def target_machine() -> Any:
    name, features = host_processor()
    target = llvm().Target.from_triple(llvm().get_process_triple())
    return target.create_target_machine(name, features, opt=3, reloc="pic", codemodel="small")


def parse(source: str, machine: Any) -> Any:
    module = llvm().parse_assembly(source)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    return module


@functools.cache
def _jit() -> Any:
    jit = llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    leak(jit)
    return jit


def link(image: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> dict[str, int]:
    """Load an object file for the life of the process, and return the addresses of `exports`."""
    builder = llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    library = builder.link(_jit(), f"nkcore{next(_library_numbers)}")
    leak(library)
    return {name: library[name] for name in exports}


def _compile(source: str) -> bytes:
    """A line with the names that it defines, then the object file."""
    machine = target_machine()
    module = parse(source, machine)
    inliner = llvm().create_new_module_pass_manager()
    inliner.add_always_inliner_pass()
    inliner.run(
        module, llvm().create_pass_builder(machine, llvm().create_pipeline_tuning_options())
    )
    exports = [
        function.name
        for function in module.functions
        if not function.is_declaration and function.linkage == llvm().Linkage.external
    ]
    return b"%s\n%s" % (" ".join(exports).encode(), machine.emit_object(module))


class _DottedTemplate(string.Template):
    idpattern = r"[\w.]+"


def _load(
    paths: Sequence[Path], constants: Mapping[str, object], objects: Mapping[str, object]
) -> dict[str, int]:
    """Objects' addresses are left to the linker, so that the code serves every process."""
    source = "".join(path.read_text() for path in paths)
    source += "".join(f"@id.{name} = external global i8\n" for name in objects)
    addresses = {name: f"ptrtoint (ptr @id.{name} to i64)" for name in objects}
    source = _DottedTemplate(source).substitute({**constants, **addresses})
    inputs = source, Path(__file__).read_text(), host_processor(), llvm().llvm_version_info
    key = f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.native"
    if (entry := disk_cache.read_bytes(key)) is None:
        disk_cache.write_bytes(key, entry := _compile(source))
    exports, _, image = entry.partition(b"\n")
    imports = {f"id.{name}": id(value) for name, value in objects.items()}
    return link(image, exports.decode().split(), imports)


def load_source(*paths: Path, **constants: int) -> dict[str, int]:
    """Compile IR files as one, with `$NAME` replaced; return the addresses of what they define."""
    return _load(paths, constants, {})


def load_with_objects(
    *paths: Path, named: Mapping[str, object] | None = None, **constants: int
) -> dict[str, int]:
    """For files that read Python's objects with objects.ll, or name these by their address."""
    objects = {"None": None, "True": True, "zero": 0, "int": int, "tuple": tuple, **(named or {})}
    leak(objects)
    constants |= {"ob_type": object.__basicsize__ - 8, "ob_size": object.__basicsize__}
    constants |= {"ob_item": tuple.__basicsize__, "ob_sval": bytes.__basicsize__ - 1}
    return _load((Path(__file__).with_name("objects.ll"), *paths), constants, objects)


def loader(load: Callable[[], T]) -> Callable[[], T]:
    """For code that nearly every program needs. It is loaded once, at its first use or sooner."""
    _loaders.append(cached := functools.cache(load))
    return cached


def load_ahead() -> None:
    for load in _loaders:
        load()


def slot_offsets(slots: Mapping[type, Sequence[str]]) -> dict[str, int]:
    """Where in their instances these `__slots__` lie, under names such as `View.ref`."""
    return {f"{k.__name__}.{name}": _slot_offset(k, name) for k in slots for name in slots[k]}


def _slot_offset(kind: type, name: str) -> int:
    instance: object = object.__new__(kind)
    setattr(instance, name, marker := object())
    words = (ctypes.c_size_t * (kind.__basicsize__ // 8)).from_address(id(instance))
    return 8 * list(words).index(id(marker))


def replace_call(kind: type, address: int) -> None:
    """Calls of instances go to `PyObject *f(self, args, kwargs)`, until `__call__` is next set.

    The method stays in the class for all that look at it there, such as Dynamo.
    """
    words = ctypes.c_size_t * (type.__basicsize__ // 8)
    # The slot is found in a class of its own, since another thread may be changing this one.
    sample = type("Sample", (), {"__call__": lambda self: None})
    signature = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)
    call = signature(("PyType_GetSlot", ctypes.pythonapi))(sample, _TP_CALL)
    words.from_address(id(kind))[list(words.from_address(id(sample))).index(call)] = address


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(address: int, state: object = b"", *, variadic: bool = False) -> Callable[..., Any]:
    """Wrap `PyObject *f(state, argument)` as a builtin, which is far cheaper than a ctypes call.

    A variadic one is `f(state, arguments, count)`.
    """
    definition = _MethodDef(b"native", address, _METH_FASTCALL if variadic else _METH_O, None)
    leak(definition)
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    create = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[..., Any] = create(ctypes.addressof(definition), state, None)
    return function
