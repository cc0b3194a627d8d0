"""The choices for one call as kernels: compiled side by side, loaded, and ready to queue."""

import contextlib
import dis
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nkcore import _compiler
from nkcore._backends import Binary
from nkcore._base import DeviceError, KernelError
from nkcore._base.interrupts import checkpoint, long_step
from nkcore._base.native.workers import core_count
from nkcore._compiler.fingerprint import Reach
from nkcore._compiler.references import code_objects
from nkcore._compiler.signature import constants_in
from nkcore._device import Stream
from nkcore._kernel.core import Kernel, kernel_state
from nkcore._kernel.geometry import MAX_THREADS
from nkcore._kernel.launch import Launch
from nkcore._kernel.specializations import Policy, with_general
from nkcore._kernel.variant import Variant
from nkcore._memory.view import View
from nkcore._runtime.context import Context
from nkcore._runtime.work import Work
from nkcore._tuning.digests import digest_of
from nkcore._tuning.progress import progress
from nkcore._tuning.space import Call, Choice, Sizes, label_of

# Checks take registers, which must not make a block too large that the real code can run.
_CHECKED = {
    "checked": True,
    "launch_bounds": MAX_THREADS,
    "max_registers": None,
    "specialize": False,
}
_JOBS_WORTH_FORKING = 3


class Rejection(Exception):
    """Its text is why a choice is out."""


class Build:
    """The code that all choices with the same constants and options share."""

    def __init__(self, call: Call, kernel: Kernel, args: tuple[Any, ...], sizes: Sizes) -> None:
        self.kernel, self._context, self._geometry = kernel, call.stream.context, sizes[0]
        self._arguments = kernel_state(kernel).read(args, call.stream)
        signature, options = self._arguments.signature, kernel_state(kernel).options
        reach = Reach().of_kernel(kernel.py_func, constants_in(signature))
        self.source = repr((reach.digest, options, signature, *map(str, signature)))
        self.can_be_stored = (
            kernel_state(kernel).cache and not reach.opaque and not options.jit.link
        )
        self.variant: Variant | None = None
        self.error: str | None = None
        self.has_atomics = "atomic" in reach.words
        self.has_while = _has_while(reach)  # It may never end on integers that are not its own.
        self._is_transparent = not reach.opaque

    def use(self, views: Sequence[View]) -> None:
        """Host arrays are on the device by now, and the code should suit them as they are there."""
        self._arguments.operands = dict(zip(self._arguments.operands, views, strict=True))

    def compile(self, only_cached: bool = False) -> list[Binary]:
        kernel, views = self.kernel, self._arguments.device_views()
        given = kernel.py_func, self._arguments.signature, kernel_state(kernel).options
        policy = Policy(*given, self._context.backend.arch)
        wanted = with_general(policy.first(views, self._arguments.integers, self._geometry))
        return _compiler.compile_variants(
            *given, policy.arch, kernel_state(kernel).cache, wanted, only_cached
        )

    def compile_in_child(self) -> list[Binary] | str:
        """Nothing, if only the parent can tell."""
        try:
            binaries = self.compile()
        except TypeError as error:  # Something opaque may fail only because of the fork.
            return str(error) if self._is_transparent else []
        return binaries if all(binary.cacheable for binary in binaries) else []

    def load(self, compiled: list[Binary] | str) -> None:
        """Given nothing, it compiles."""
        if isinstance(compiled, str):
            self.error = compiled
            return
        try:
            with rejecting(self._context):
                given = self._context, self._arguments, self._geometry, compiled
                self.variant = kernel_state(self.kernel).variant(*given)
        except Rejection as rejection:
            self.error = str(rejection)

    def written(self) -> set[int]:
        """The numbers of the arrays."""
        parameters = self.variant.written if self.variant else ()
        return {i for i, at in enumerate(self._arguments.parameter_of) if at in parameters}


def _has_while(reach: Reach) -> bool:
    """In the kernel or its helpers. A `for` loop jumps back too, but to its iterator."""
    variables = *reach.variables.values(), *reach.rarely_changed.values()
    for code in (c for v in variables if v.name == "__code__" for c in code_objects(v.value)):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for target in (step.argval for step in steps if "JUMP_BACKWARD" in step.opname):
            if next(step for step in steps if step.offset >= target).opname != "FOR_ITER":
                return True
    return False


@dataclass(eq=False)
class Candidate:
    choice: Choice
    name: str  # of its record
    args: tuple[Any, ...]
    sizes: Sizes
    plain: Build
    checked: Build

    def work(self, build: Build, stream: Stream, views: list[View]) -> Work:
        """Its launch on these arrays, in place of the caller's."""
        if build.error is not None:
            raise Rejection(build.error)
        launch = Launch(build.kernel, self.sizes, stream)
        arguments, state, variant, _ = launch._prepare(self.args)
        return launch._command(state, variant, arguments, views)[1]


@contextlib.contextmanager
def rejecting(context: Context) -> Iterator[None]:
    """Tells what is wrong with one choice from what ends all of them."""
    try:
        yield
    except (TypeError, ValueError, KernelError, DeviceError) as error:
        if context.backend.failure is not None:
            raise
        error.__traceback__ = None  # A cycle there would keep all the copies.
        raise Rejection(str(error)) from None


def candidates_for(call: Call) -> tuple[dict[int, Candidate], dict[int, str]]:
    """By the number of the choice: those to try, and the reasons of those that cannot start."""
    space, backend = call.space, call.stream.backend
    reference = space.reference and space.reference.function
    common = _compiler.cache_key(
        backend.arch,
        "tuning",
        repr((backend.model, backend.sm_count, call.rounded, space.rtol, space.atol)),
        *map(digest_of, (space.launch.function, reference)),
    )
    labels = {id(value): label_of(value) for values in space.values.values() for value in values}
    builds: dict[object, Build] = {}

    def build(args: tuple[Any, ...], sizes: Sizes, options: dict[str, Any]) -> Build:
        key = (
            repr(sorted(options.items())),
            kernel_state(space.kernel).read(args, call.stream).signature,
        )
        if key not in builds:
            builds[key] = Build(call, space.kernel_with(**options), args, sizes)
        return builds[key]

    found, refused = {}, {}
    for number, choice in enumerate(space.choices):
        checkpoint()
        if not call.allows(choice):
            continue
        if isinstance(sizes := call.sizes(choice), str):
            refused[number] = sizes
            continue
        args, options = call.all_args(choice), space.options(choice)
        try:
            with rejecting(call.stream.context):
                plain = build(args, sizes, options)
                checked = build(args, sizes, options | _CHECKED)
        except Rejection as rejection:
            refused[number] = str(rejection)
            continue
        parts = common, plain.source, sorted((n, labels[id(value)]) for n, value in choice.items())
        name = hashlib.sha256(repr(parts).encode()).hexdigest()
        found[number] = Candidate(choice, name, args, sizes, plain, checked)
    return found, refused


def load_all(call: Call, builds: Iterable[Build], views: Sequence[View]) -> None:
    from nkcore._compiler import forked

    missing = []
    for build in dict.fromkeys(builds):
        if build.variant is None and build.error is None:
            build.use(views)
            if cached := build.compile(only_cached=True):
                build.load(cached)
            else:
                missing.append(build)
    left = dict(enumerate(missing))
    with progress(f"compiling {call.space.kernel.__name__}", len(missing)) as step:
        if len(missing) >= _JOBS_WORTH_FORKING and core_count() > 1:
            long_step(_compiler.prepare_to_fork, call.stream.backend.arch)
            jobs = [build.compile_in_child for build in missing]
            with contextlib.closing(forked.as_finished(jobs, core_count())) as finished:
                for number, compiled in finished:
                    left.pop(number).load(compiled)
                    step()
        for build in left.values():
            build.load([])
            step()
