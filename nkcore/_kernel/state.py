"""All that a `Kernel` has: its source, its options, and the code compiled for it so far."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from nkcore._backends import Binary
from nkcore._compiler.inspected import CHECK
from nkcore._compiler.options import Options
from nkcore._compiler.signature import Signature, command_format, constants_in
from nkcore._inspection.subject import Program
from nkcore._kernel import launcher, messages, wrapping
from nkcore._kernel.arguments import Arguments
from nkcore._kernel.parameters import Parameters
from nkcore._kernel.specializations import Policy, Specializations, with_general
from nkcore._kernel.variant import Variant
from nkcore._kernel.watch import Watch
from nkcore._runtime import loading
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState


class KernelState:
    def __init__(
        self, function: FunctionType, options: Options, cache: bool, reads: Iterable[str]
    ) -> None:
        self.function, self.options, self.cache = function, options, cache
        self.parameters = Parameters(function)
        names, reads = self.parameters.names, {reads} if isinstance(reads, str) else set(reads)
        if unknown := reads.difference(names):
            raise ValueError(f"reads names {unknown}, but the parameters are {names}")
        self.reads = [name for name in names if name in reads]
        self.watch = Watch(function)
        self.variants: dict[tuple[Context, Signature], Variant] = {}
        self.launchers: tuple[launcher.Launcher, ...] = ()
        self.last_launcher: launcher.Launcher = lambda launch, arguments: True
        self._programs: dict[tuple[Signature, str], Program] = {}
        self._exact_numbers = itertools.count()

    def read(
        self,
        args: tuple[Any, ...],
        stream: StreamState | None,
        afterwards: wrapping.Callbacks | None = None,
    ) -> Arguments:
        args, jit = self.parameters.in_order(args, {}), self.options.jit
        if jit.signatures or jit.extensions:
            callbacks = [] if afterwards is None else afterwards
            args = wrapping.Conversion(jit, self.parameters.names, stream, callbacks).apply(args)
        how = self.options.promotion, self.parameters.constant_type, jit.is_served
        return Arguments(self.parameters.names, args, stream, *how)

    def program(self, signature: Signature, mode: str) -> Program:
        self.watch.review()
        if (signature, mode) not in self._programs:
            given = self.function, signature, self.options, self.cache, mode
            self._programs[signature, mode] = Program(*given)
            self.watch.start(constants_in(signature))
        return self._programs[signature, mode]

    def variant(
        self, context: Context, arguments: Arguments, sizes: bytes, compiled: Iterable[Binary] = ()
    ) -> Variant:
        signature = arguments.signature
        if (variant := self.variants.get((context, signature))) is not None:
            return variant
        self.watch.review()
        command, views = command_format(signature), arguments.device_views()
        policy = Policy(self.function, signature, self.options, context.backend.arch)
        assumed = policy.first(views, arguments.integers, sizes)
        made: list[Binary] = []

        def compile_all() -> Binary:
            made.extend(compiled or policy.compile(self.cache, *with_general(assumed)))
            return made[0]

        binary, function = general = loading.load(context, self.function.__name__, compile_all)
        special = None
        if policy.is_on:
            special = Specializations(context, policy, self.cache, general, self._exact_numbers)
            if assumed is not None and special.may_add_one():
                special.add(assumed, made[1])
        threads = min(function.max_threads, self.options.max_threads)
        written = frozenset(binary.written).difference(map(self.parameters.names.index, self.reads))
        program = self.program(signature, CHECK) if self.options.races else None
        submit = None
        if binary.sites or program:
            submit = messages.Reporter(context, self.function.__name__, binary, program).submit
        self.watch.start(constants_in(signature))
        variant = Variant(
            context, signature, command, function, special, threads, written, submit, self.watch
        )
        return self.variants.setdefault((context, signature), variant)
