"""Turns a launch that Dynamo is tracing into a node of its graph, or into a graph break."""

import enum
import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch._dynamo import exc, guards, variables
from torch._dynamo.source import NumpyTensorSource
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy.symbol import SymT, symbol_is_type

from nkcore._base import Error
from nkcore._kernel.core import Kernel, kernel_state
from nkcore._kernel.parameters import Parameters
from nkcore._tuning.tuned import TunedKernel
from nkcore.interop._torch import aliasing, operators
from nkcore.interop._torch.operators import INTEGER, NUMBER, READ, WRITTEN, name_of


def record(tx: Any) -> None:
    """`tx` is Dynamo's interpreter, in the frame of `substitutes._launch`."""
    given = {name: value.realize() for name, value in tx.symbolic_locals.items()}
    kernel = given.pop("kernel").guard_as_python_constant()
    try:
        _TracedCall(tx, kernel).record(**given)
        return
    except (TypeError, ValueError, Error) as error:  # The eager launch raises it, if it is a fault.
        reason = str(error)
    exc.unimplemented(
        gb_type="nkcore launch that cannot be an operator",
        context=repr(kernel),
        explanation=f"Kernel {kernel.__name__} cannot be launched from a graph: {reason}",
        hints=[],
    )


class _TracedCall:
    """Spells a call as source text, in which `a[i]` is what the graph computes."""

    def __init__(self, tx: Any, kernel: Kernel | TunedKernel) -> None:
        self._tx, self._kernel = tx, kernel
        self._proxies: list[Any] = []
        self._pattern: list[str] = []
        self._examples: list[Any] = []  # What the kernel is compiled for.
        self._tensors: dict[int, Any] = {}  # The fake tensors of the kernel's arrays.

    def record(self, how: Any, config: Any, has_stream: Any, args: Any, kwargs: Any) -> None:
        if has_stream.as_python_constant():
            raise ValueError("it is given a stream; leave that out, and it runs on PyTorch's")
        launch = self._spell_launch(how, config)
        signature = _parameters_of(self._kernel).signature
        names = [*signature.parameters, *[""] * len(given := args.unpack_var_sequence(self._tx))]
        positional = [self._spell_argument(*each) for each in zip(names, given, strict=False)]
        keywords = kwargs.keys_as_python_constant()
        named = {name: self._spell_argument(name, value) for name, value in keywords.items()}
        texts = [text for text, _ in positional] + [f"{k}={v[0]}" for k, v in named.items()]
        arguments = f"({', '.join(texts)})"

        writes, reports = self._find_effects(arguments)
        bound = signature.bind(*positional, **named).arguments
        for name, parameter in signature.parameters.items():
            if name not in bound and not _is_constant(parameter.default):
                raise TypeError(f"the default of {name} is an array; pass it as an argument")
        written = {slot for name in writes for slot in bound.get(name, ("", ()))[1]}
        for slot in aliasing.with_aliases(self._tensors, written, self._inputs()):
            aliasing.require_own_dtype(self._tensors[slot], self._traced_tensors())
            self._pattern[slot] = WRITTEN
        self._add_launch(launch + arguments, written, reports)

    def _find_effects(self, arguments: str) -> tuple[Collection[str], bool]:
        """The parameters that it writes, and whether it reports to the host."""
        kernel = self._kernel
        args, named = operators.function_of(f"(lambda *a, **k: (a, k)){arguments}")(*self._examples)
        if isinstance(kernel, TunedKernel):
            return kernel._effects(*args, **named)
        writes = kernel.compile(*args, **named).writes
        variants = kernel_state(kernel).variants.values()
        return writes, any(variant.submit_with_report for variant in variants)

    def _inputs(self) -> list[Any]:
        return _fakes(self._tx.output.root_tracer.graph.find_nodes(op="placeholder"))

    def _traced_tensors(self) -> list[Any]:
        return _fakes(node for tracer in self._tx.output.tracers for node in tracer.graph.nodes)

    def _add_launch(self, source: str, written: set[int], reports: bool) -> None:
        # A replay of a CUDA graph would neither read the host's memory nor report to it.
        on_host = any(isinstance(one, torch.Tensor) and one.is_cpu for one in self._examples)
        operator = operators.operator_for(source, "".join(self._pattern), not (reports or on_host))
        self._add_node(*operator, *self._proxies)
        if reports and written:  # It must run even if nothing else reads what it wrote.
            self._add_node(
                *operators.operator_for("None", READ, False), self._proxies[min(written)]
            )

    def _spell_launch(self, how: Any, config: Any) -> str:
        if isinstance(self._kernel, TunedKernel):  # It finds its own sizes when the graph runs.
            return name_of(self._kernel)
        if isinstance(how, variables.UserDefinedObjectVariable):
            config.as_python_constant()  # With this guarded, any such launch is as good as another.
            return name_of(how.value)
        sizes = ", ".join(map(self._spell, config.unpack_var_sequence(self._tx)))
        if self._tensors:
            raise TypeError("its launch size is a tensor; pass an integer")
        is_forall = how.as_python_constant() == "forall"
        return name_of(self._kernel) + (f".forall({sizes})" if is_forall else f"[{sizes}]")

    def _spell_argument(self, name: str, value: Any) -> tuple[str, list[int]]:
        """Its text, and where its arrays are among the operator's arguments."""
        first, is_fixed = len(self._proxies), name in _parameters_of(self._kernel).constants
        return self._spell(value, is_fixed), [slot for slot in self._tensors if slot >= first]

    def _spell(self, value: Any, is_fixed: bool = False) -> str:
        """What a kernel writes may depend on an `nk.Const`, so each value needs its own graph."""
        value = value.realize()
        if is_fixed and isinstance(value, variables.SymNodeVariable):
            return _spell_constant(value.evaluate_expr())
        if isinstance(value, variables.NumpyNdarrayVariable):
            return self._spell_numpy(value, is_fixed)
        if isinstance(value, variables.SymNodeVariable):
            return self._spell_symbol(value.as_proxy(), value.sym_num)
        kind = value.python_type()
        if isinstance(value, variables.TensorVariable):
            return self._spell_tensor(value.as_proxy(), kind)
        if issubclass(kind, tuple | list):
            items = "".join(
                f"{self._spell(item, is_fixed)}, " for item in value.unpack_var_sequence(self._tx)
            )
            if hasattr(kind, "_fields"):
                return f"{name_of(kind)}._make(({items}))"
            return f"[{items}]" if issubclass(kind, list) else f"({items})"
        if value.is_python_constant() or _is_constant(getattr(value, "value", value)):
            return _spell_constant(value.guard_as_python_constant())
        library = kind.__module__.partition(".")[0]
        raise TypeError(
            f"it is given {library}'s {kind.__name__}, and a graph has only tensors and numbers; "
            "make it a tensor outside the compiled function"
        )

    def _spell_tensor(self, proxy: Any, kind: type) -> str:
        """The operator does a `.view(dtype)` itself, because Inductor miscompiles writes to one."""
        fake, node, cast = _fake(proxy), proxy.node, ""
        if _is_view_call(node) and proxy.tracer is self._tx.output.current_tracer:
            source = _fake(viewed := torch.fx.Proxy(node.args[0], proxy.tracer))
            is_tracked = source.requires_grad and torch.is_grad_enabled()
            if source.dtype != fake.dtype and not is_tracked:
                proxy, cast = viewed, f".view({name_of(fake.dtype)})"
        self._tensors[len(self._proxies)] = _fake(proxy)
        return self._add_slot(proxy, READ, _stand_in(fake, kind)) + cast

    def _spell_symbol(self, proxy: Any, symbol: Any) -> str:
        if isinstance(symbol, int | torch.SymInt) and not isinstance(symbol, bool):
            return self._add_slot(proxy, INTEGER, 1)
        if isinstance(symbol, bool | torch.SymBool):
            bit = self._add_node(torch.sym_ite, proxy, 1, 0)  # Inductor cannot pass a bool.
            return f"bool({self._add_slot(bit, INTEGER, 1)})"
        if not any(symbol_is_type(one, SymT.FLOAT) for one in free_symbols(symbol)):
            return self._add_slot(proxy, NUMBER, 1.0)
        # PyTorch compiles again for each value of a float, unless it is used in tensor arithmetic.
        one = self._add_node(torch.ones, (), dtype=torch.float64, device="cpu")
        example = torch.ones((), dtype=torch.float64, device="cpu")
        return self._add_slot(self._add_node(torch.mul, one, proxy), READ, example) + ".item()"

    def _spell_numpy(self, value: Any, is_fixed: bool) -> str:
        """Dynamo holds NumPy's scalars as tensors, just like its arrays."""
        proxy = self._add_node(torch.as_tensor, value.as_proxy())
        fake = _fake(proxy)
        is_array = fake.ndim > 0
        if isinstance(value.source, NumpyTensorSource):
            guards.install_guard(value.source.base.make_guard(guards.GuardBuilder.TYPE_MATCH))
            is_array = not isinstance(self._real_value(value.source.base), np.generic)
        if is_array:
            raise TypeError("it is given a NumPy array; pass a tensor")
        if fake.constant is not None:
            scalar = fake.constant.numpy()[()]
            return f"np.{scalar.dtype}({_spell_constant(scalar.item())})"
        if is_fixed:
            raise TypeError("an nk.Const is given a NumPy scalar; pass a Python number")
        example = torch.ones((), dtype=fake.dtype, device="cpu")
        return self._add_slot(proxy, READ, example) + ".numpy(force=True)[()]"

    def _real_value(self, source: Any) -> Any:
        output = self._tx.output
        scope = {"L": output.local_scope, "G": output.global_scope}
        return source.get_value(scope, dict(guards._get_closure_vars()), {})

    def _add_slot(self, proxy: Any, kind: str, example: Any) -> str:
        self._proxies.append(proxy)
        self._pattern.append(kind)
        self._examples.append(example)
        return f"a[{len(self._proxies) - 1}]"

    def _add_node(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        proxy = self._tx.output.create_proxy("call_function", function, args, kwargs)
        wrap_fx_proxy(self._tx, proxy)
        return proxy


def _fake(proxy: Any) -> Any:
    return proxy.node.meta["example_value"]


def _parameters_of(kernel: Kernel | TunedKernel) -> Parameters:
    return kernel_state(kernel).parameters if isinstance(kernel, Kernel) else kernel._parameters


def _fakes(nodes: Any) -> list[Any]:
    values = (node.meta.get("example_value") for node in nodes)
    return [value for value in values if isinstance(value, FakeTensor)]


def _is_view_call(node: Any) -> bool:
    """Of `x.view(...)`, if no method such as `t_` can have changed either tensor's layout since."""
    if (node.op, node.target) != ("call_method", "view"):
        return False
    users = *node.users, *node.args[0].users
    return not any(user > node and str(user.target).endswith("_") for user in users)


def _stand_in(fake: Any, kind: type) -> Any:
    """A tiny real tensor for which a kernel compiles to the same code, or is refused alike."""
    is_plain = kind in (torch.Tensor, torch.nn.Parameter) and fake.layout is torch.strided
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(fake)
    if not is_plain or is_wrapped or fake.is_nested or fake.is_conj() or fake.is_neg():
        raise TypeError("it is given a tensor that is not a plain, dense one")
    shape, strides = [1] * fake.ndim, [1] * fake.ndim
    if not is_contiguous_or_false(fake):  # Its sizes may depend on data.
        if is_contiguous_or_false(fake.permute(*reversed(range(fake.ndim)))):
            shape[:2], strides[:2] = (2, 2), (1, 2)
        else:
            shape[0] = strides[0] = 2
    return torch.empty_strided(
        shape, strides, dtype=fake.dtype, device=fake.device, requires_grad=fake.requires_grad
    )


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    kinds = int, float, complex, str, enum.Enum, np.generic, np.dtype, torch.dtype
    return value is None or isinstance(value, kinds) or callable(value)


def _spell_constant(value: Any) -> str:
    if type(value) is complex:
        return f"complex({_spell_constant(value.real)}, {_spell_constant(value.imag)})"
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value) if value is None or type(value) in (bool, int, float) else name_of(value)
