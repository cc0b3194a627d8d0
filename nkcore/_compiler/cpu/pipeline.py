"""Numba's CPU pipeline, stopped at LLVM IR, with the CPU device's own lowering."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, codegen, compiler, lowering, typed_passes, untyped_passes
from numba.core.compiler_machinery import register_pass
from numba.core.errors import TypingError

from nkcore._compiler.cpu import indices, placeholders
from nkcore._compiler.cpu.marks import Marks
from nkcore._compiler.frontend.counted_loops import CountedLoops
from nkcore._compiler.frontend.definitions import assignments, operation
from nkcore._compiler.frontend.division import ShortDivision
from nkcore._compiler.frontend.operators import OperatorChecks
from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.frontend.promotion import is_16_bit_float
from nkcore._compiler.frontend.translate import local_types, refuses_zero_divisors, translator_of
from nkcore._compiler.references import is_builtin

_SUBROUTINES: dict[Any, Any] = {}  # Apart from those of the host's own code, which do raise.


class _Lower(Marks, CountedLoops, OperatorChecks, ShortDivision, lowering.Lower):  # type: ignore[misc]
    def init(self) -> None:
        """As on a GPU, Numba's subroutines do not raise for a zero divisor, as in `0.0 ** -2`.

        They do where the kernel could catch the error, which it cannot on a GPU.
        """
        super().init()
        translator = translator_of(function := self.func_ir.func_id.func)
        if refuses_zero_divisors(function) or (translator and translator.has_try):
            return
        context, flags = self.context, compiler.Flags()  # The context is this function's own copy.
        flags.error_model, context.cached_internal_func = "numpy", _SUBROUTINES
        context.compile_subroutine = functools.partial(context.compile_subroutine, flags=flags)

    def report_address(self) -> Any:
        return indices.placeholder(self.builder, "report", ir.IntType(64))

    def block_and_thread(self) -> list[Any]:
        names = [f"{name}.{axis}" for name in ("blockIdx", "threadIdx") for axis in indices.AXES]
        return [indices.placeholder(self.builder, name) for name in names]

    def lower_inst(self, inst: Any) -> None:
        self.builder.lowering = self  # How a barrier learns its line.
        block, blocks = self.builder.block, self.builder.function.blocks
        done, known = len(block.instructions), len(blocks)
        super().lower_inst(inst)
        for added in (block.instructions[done:], *(new.instructions for new in blocks[known:])):
            for callee in (i.callee for i in added if isinstance(i, ir.CallInstr)):
                if isinstance(callee, ir.InlineAsm):
                    self._refuse("inline PTX")
                if callee.name.startswith(("llvm.nvvm.", "__nv_")):
                    self._refuse(callee.name)

    def _lower_call_RecursiveCall(self, callee: Any, call: Any, signature: Any) -> Any:
        """By name: for another function or other types, Numba needs a pointer from its JIT."""
        context, builder, kinds = self.context, self.builder, signature.args
        if compiled := callee.dispatcher_type.dispatcher.overloads.get(kinds):
            context.add_linking_libs([compiled.library])
        target = callee.get_overloads(kinds)
        name = context.mangler(
            target.qualname, kinds, abi_tags=self.fndesc.abi_tags, uid=target.uid
        )
        declared = context.call_conv.get_function_type(signature.return_type, kinds)
        function = cgutils.get_or_insert_function(self.module, declared, name)
        values = self.fold_call_args(callee, signature, call.args, call.vararg, call.kws)
        status, result = context.call_conv.call_function(
            builder, function, signature.return_type, kinds, values
        )
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return result

    def _lower_call_FunctionType(self, callee: Any, call: Any, signature: Any) -> Any:
        plain_call = self.builder.call

        def through(target: Any, values: Any, *rest: Any, **keywords: Any) -> Any:
            if isinstance(target, ir.CastInstr) and target.operands[0].name.startswith("jit_addr"):
                target, values = placeholders.calling(self.module), [*target.operands, *values]
            return plain_call(target, values, *rest, **keywords)

        with patched(self.builder, call=through):
            return super()._lower_call_FunctionType(callee, call, signature)

    def _refuse(self, name: str) -> None:
        raise TypingError(f"{name} is not available on the CPU device", self.loc)

    def lower_assign(self, kind: Any, inst: Any) -> Any:
        node, step = inst.value, operation(inst.value)
        if step == "call" and self._is_view_as_narrow(node, kind):
            raise TypingError(f"only an array can be viewed as {kind}", self.loc)
        if step == "call" and (extreme := self._float_extreme(node)) is not None:
            return self.context.cast(self.builder, *extreme, kind)
        if step == "call" and (rounded := self._round_single(node)) is not None:
            return self.context.cast(self.builder, rounded, types.float64, kind)
        value = node.value if step in ("Global", "FreeVar") else None
        if step == "getattr" and isinstance(self.typeof(node.value.name), types.Module):
            value = getattr(self.typeof(node.value.name).pymod, node.attr, None)
        if value is indices.LANE_ID:
            return self.context.cast(self.builder, indices.lane(self.builder), types.int32, kind)
        return super().lower_assign(kind, inst)

    def _is_view_as_narrow(self, call: Any, result: Any) -> bool:
        """Numba would take it for the float32 that it is in a register."""
        owner = getattr(self.typeof(call.func.name), "this", None)
        return is_16_bit_float(result) and isinstance(owner, types.Number) and bool(call.args)

    def _float_extreme(self, call: Any) -> tuple[Any, Any] | None:
        """On a GPU, `min` and `max` of two floats pass over a NaN."""
        callee = getattr(self.typeof(call.func.name), "typing_key", None)
        if (callee is not min and callee is not max) or len(call.args) != 2:
            return None
        kinds = [self.typeof(argument.name) for argument in call.args]
        if not {types.float32, types.float64}.issuperset(kinds):
            return None
        values = [self._cast_var(argument, max(kinds)) for argument in call.args]
        real, name = values[0].type, f"llvm.{callee.__name__}num"
        function = self.module.declare_intrinsic(name, [real], ir.FunctionType(real, [real] * 2))
        return self.builder.call(function, values), max(kinds)

    def _round_single(self, call: Any) -> Any:
        """On a GPU, `round(x, digits)` scales and rounds a float32 in double precision."""
        callee = getattr(self.typeof(call.func.name), "typing_key", None)
        if callee is not round or len(call.args) != 2:
            return None
        if self.typeof(call.args[0].name) != types.float32:
            return None
        signature = types.float64(types.float64, types.int64)
        values = list(map(self._cast_var, call.args, signature.args))
        return self.context.get_function(round, signature)(self.builder, values)


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Is only linked, because its placeholders could not run."""

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _UnoptimisedLibrary(_Library):
    """`entry` needs the loops of a user's kernel as they were written."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "nkcore_lowering"
    lowering_class = _Lower

    def run_pass(self, state: Any) -> bool:
        library = _Library if is_builtin(state.func_id.func) else _UnoptimisedLibrary
        state.library = library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.flags.no_compile = True
        super().run_pass(state)
        # Callers find a function by its entry point, which must be a builtin and is never called.
        key = object().__sizeof__
        state.targetctx.insert_user_function(key, state["cr"].fndesc, [state.library])
        state["cr"] = state["cr"]._replace(cfunc=key)
        return True


@register_pass(mutates_CFG=False, analysis_only=True)
class _Validation(typed_passes.NoPythonSupportedFeatureValidation):  # type: ignore[misc]
    """Numba wants a scalar's `.view` right after a call into `numpy`, and numba-cuda does not."""

    _name = "nkcore_validation"

    def run_pass(self, state: Any) -> bool:
        with contextlib.ExitStack() as hidden:
            for block in state.func_ir.blocks.values():
                for node in block.find_exprs("getattr"):
                    if node.attr == "view":
                        node.attr = ""
                        hidden.callback(setattr, node, "attr", "view")
            return bool(super().run_pass(state))


_OUR_PASSES = {
    typed_passes.NativeLowering: _Lowering,
    typed_passes.NoPythonSupportedFeatureValidation: _Validation,
}


class _Compiler(compiler.CompilerBase):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.locals = local_types(function) or self.state.locals
        return super().compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_OUR_PASSES.get(step, step), description) for step, description in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]


def jit(function: Callable[..., Any], fastmath: Any = False, inline: bool = False) -> Any:
    """A function that compiled code can call, and Python cannot."""
    return numba.njit(
        function,
        pipeline_class=_Compiler,
        fastmath=fastmath,
        inline="always" if inline else "never",
        error_model="numpy",
        boundscheck=False,
        _nrt=False,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )


@contextlib.contextmanager
def lambdas_as_helpers() -> Iterator[None]:
    """Numba would compile a lambda or an inner function that is passed on as ordinary host code."""
    step = untyped_passes.MakeFunctionToJitFunction
    theirs = step.run_pass

    def run_pass(self: Any, state: Any) -> bool:
        made = [s for _, s in assignments(state.func_ir) if operation(s.value) == "make_function"]
        has_changed = bool(theirs(self, state))
        for node in (each.value for each in made if operation(each.value) == "Global"):
            if translator_of(node.value.py_func):
                node.value = jit(node.value.py_func)
        return has_changed

    with patched(step, run_pass=run_pass):
        yield


def placeholders_resolved() -> contextlib.AbstractContextManager[None]:
    """Numba loads its own `map`, say, with the helper linked in. That copy never runs, but a
    symbol that it lacks aborts the process."""
    theirs = codegen.JITCodeLibrary._finalize_final_module

    def finalize(library: Any) -> None:
        module = library._final_module
        for symbol in (*module.functions, *module.global_variables):
            if symbol.is_declaration and symbol.name.startswith("nkcore."):
                binding.add_symbol(symbol.name, 1)
        theirs(library)

    return patched(codegen.JITCodeLibrary, _finalize_final_module=finalize)
