"""Has a target infer the types of a kernel and its helpers with our additions."""

import contextlib
import functools
from types import ModuleType
from typing import Any

from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.frontend.weak_typing import WeakTyping, has_weak_numbers


@functools.cache
def _mixed(*bases: type) -> type:
    return type("TypeInferer", bases, {})


def extended(typeinfer: ModuleType) -> contextlib.AbstractContextManager[None]:
    """`typeinfer` is the target's module."""
    theirs = typeinfer.TypeInferer

    def inferer(context: Any, code: Any, warnings: Any) -> Any:
        ours = [WeakTyping] * has_weak_numbers(code.func_id.func)
        return _mixed(*ours, theirs)(context, code, warnings)

    return patched(typeinfer, TypeInferer=inferer)
