"""Python runs this as it starts. It imports nkcore only if the program imports Numba."""

import atexit
import importlib.machinery
import importlib.util
import os
import sys


class _AtNumba:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "numba":
            from nkcore.interop import replace_numba_cuda

            replace_numba_cuda()


def _fail_for_findings(owner: int, path: str) -> None:
    """Any process of the program may have had one, and may have caught it."""
    if os.getpid() != owner:
        return
    with open(path) as file:
        findings = dict.fromkeys(file.read().split("\0")[:-1])
    os.unlink(path)
    if findings:
        import ctypes

        print(*(f"nkcore: {text}" for text in findings), sep="\n", file=sys.stderr)
        # An exit function cannot set the status, and `os._exit` would leave files unwritten.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _run_the_hidden_one() -> None:
    here = os.path.dirname(__file__)
    elsewhere = [path for path in sys.path if os.path.abspath(path) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, elsewhere)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _AtNumba())
_owner, _, _path = os.environ.get("_NKCORE_FINDINGS", "").partition(":")
if _owner == str(os.getpid()):
    atexit.register(_fail_for_findings, os.getpid(), _path)  # The first to come is the last to run.
_run_the_hidden_one()
