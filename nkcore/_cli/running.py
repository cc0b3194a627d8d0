"""`nkcore run`: this process becomes the program, so its status and signals are the program's."""

import os
import sys
from typing import NoReturn

import nkcore as nk
from nkcore._cli import Failure
from nkcore.interop._numba_cuda import findings, pass_on_to_children


def run(program: list[str], device: str | None, checked: bool, races: bool) -> NoReturn:
    """`program` is a script or `-m` and a module, and then its arguments."""
    if program in ([], ["-m"]):
        raise Failure("name a program: nkcore run script.py, or nkcore run -m module")
    if device is not None:
        try:
            os.environ["NKCORE_DEVICE"] = nk.device(device).name
        except ValueError as error:
            raise Failure(str(error)) from None
    if checked or races:
        os.environ["NKCORE_CHECKED"] = "races" if races else "1"
    if os.environ.get("NKCORE_CHECKED", "") not in ("", "0"):
        findings.start()
    pass_on_to_children()
    os.execv(sys.executable, [sys.executable, *program])
