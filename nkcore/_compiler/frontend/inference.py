"""Has a target infer the types of a kernel and its helpers with our additions."""

import contextlib
import functools
from types import ModuleType
from typing import Any

from nkcore._compiler.frontend.negative_powers import NegativePowers
from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.frontend.sizes import ConstantSizes
from nkcore._compiler.frontend.translate import translator_of
from nkcore._compiler.frontend.weak_typing import WeakTyping, has_weak_numbers
from nkcore._compiler.frontend.zero_dimensions import ZeroDimensions


@functools.cache
def _mixed(*bases: type) -> type:
    return type("TypeInferer", bases, {})


def extended(typeinfer: ModuleType) -> contextlib.AbstractContextManager[None]:
    """`typeinfer` is the target's module."""
    theirs = typeinfer.TypeInferer

    def inferer(context: Any, code: Any, warnings: Any) -> Any:
        function = code.func_id.func
        is_ours = translator_of(function) is not None
        ours: list[type] = [ZeroDimensions, ConstantSizes, NegativePowers] * is_ours
        ours += [WeakTyping] * has_weak_numbers(function)
        return _mixed(*ours, theirs)(context, code, warnings)

    return patched(typeinfer, TypeInferer=inferer)
