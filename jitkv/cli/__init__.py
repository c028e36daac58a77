"""The `jitkv` command.

A command is a module in this package with a docstring, `add_arguments(parser)` and
`run(args) -> int`. Modules whose names start with an underscore are helpers.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from ..build import settings

# What bad input or a missing tool raises. Anything else is a bug and keeps its traceback.
_USER_ERRORS = (ValueError, IndexError, OSError, RuntimeError, ImportError, MemoryError)


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jitkv", description="JIT-compiled KV-cache kernels for LLM serving."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    names = [found.name for found in pkgutil.iter_modules(__path__) if found.name[0] != "_"]
    # Import only the command that was asked for; all of them are needed just for the help.
    for name in [argv[0]] if argv and argv[0] in names else names:
        module = importlib.import_module(f"{__name__}.{name}")
        description = (module.__doc__ or "").strip()
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _is_debugging() -> bool:
    try:
        return settings.debug()
    except ValueError:  # which may be the error to report
        return False


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. JITKV_DEBUG=1 keeps tracebacks."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser(argv)
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 2
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Keep Python from flushing again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _USER_ERRORS as error:
        if _is_debugging():
            raise
        print(f"jitkv {args.command}: error: {error}", file=sys.stderr)
        return 1
