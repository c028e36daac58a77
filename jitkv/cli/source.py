"""Print the rendered source of a model's kernels, without compiling them.

For a kernel that has been built, `jitkv cache source NAME` prints what the compiler was given.
"""

import argparse

from ..build.entry import entry_name
from ..prebuild import sources_for
from ._model import add_model_arguments, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="KERNEL", help="such as write or decode")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    sources = sources_for(**model_options(args))
    chosen = [source for source in sources if source.name == args.kernel]
    if not chosen:
        names = ", ".join(dict.fromkeys(source.name for source in sources))
        raise ValueError(f"KERNEL must be one of {names}, got {args.kernel!r}")
    for source in chosen:
        print(f"// {entry_name(source)}\n{source.render()}")
    return 0
