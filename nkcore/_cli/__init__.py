"""The `nkcore` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from nkcore import __version__
from nkcore._errors import Error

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
    options = parser.parse_args(arguments)
    try:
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
