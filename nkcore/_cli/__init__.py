"""The `nkcore` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from nkcore import __version__
from nkcore._base import Error

_INTERRUPTED = 130


class Failure(Exception):
    """Something that the user can mend, reported in one line."""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nkcore", description="Try out and check nkcore.")
    parser.add_argument("--version", action="version", version=f"nkcore {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run kernels in two processes on one array")
    demo.add_argument("file", nargs="?", type=Path, help="a .npy file of real numbers")
    demo.add_argument("--device", help="for example cuda:1 or cpu")
    commands.add_parser("doctor", help="check the installation, and say how to mend it")
    watch = commands.add_parser("monitor", help="print the driver's events as they come")
    watch.add_argument("--device", help="for example cuda:1 or a UUID; by default, every GPU")
    watch.add_argument("--kinds", help="for example xid,ecc_double,unbind; by default, all")
    watch.add_argument("--timeout", type=float, help="stop after this many seconds")
    watch.add_argument("--json", action="store_true", help="print one JSON object a line")
    start = commands.add_parser("run", help="run a program with numba.cuda served by nkcore")
    start.add_argument("--device", help="for example cuda:1 or cpu")
    start.add_argument("--checked", action="store_true", help="check indices and assertions")
    start.add_argument("--races", action="store_true", help="check for data races too")
    start.add_argument("-m", nargs=argparse.REMAINDER, help="a module and its arguments")
    start.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")
    options = parser.parse_args(arguments)
    try:
        if options.command == "run":
            from nkcore._cli import running

            program = options.script if options.m is None else ["-m", *options.m, *options.script]
            running.run(program, options.device, options.checked, options.races)
        if options.command == "monitor":
            from nkcore._cli import monitor

            return monitor.run(options.device, options.kinds, options.timeout, options.json)
        if options.command == "doctor":
            from nkcore._cli import doctor

            return doctor.run()
        from nkcore._cli import loading

        values, device = loading.values(options.file), loading.device(options.device)
        from nkcore._cli.demo import run

        run(values, device)
    except (Failure, Error) as error:
        print(f"nkcore: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
