"""Build every kernel that a model needs, with or without a GPU.

It first prints the shapes that it builds for. Run it with the torch that will serve.
MAX_JOBS caps the compilers that run at once.
"""

import argparse
import functools
import time

import torch

from ..build import render, store, ticket
from ..prebuild import sources_for
from ._model import add_model_arguments, model_options, names_a_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--kernel",
        action="append",
        default=[],
        metavar="DESCRIPTION",
        help="one more kernel, as an error under JITKV_DISABLE_JIT describes it",
    )


def run(args: argparse.Namespace) -> int:
    start = time.monotonic()
    sources = [render.dispatcher_source(), *map(ticket.decode, args.kernel)]
    if names_a_model(args) or not args.kernel:
        sources += sources_for(**model_options(args), report=functools.partial(print, flush=True))
    paths = store.build_all(sources, progress=True)
    for path in paths:
        print(path.stem)
    roots = " and ".join(dict.fromkeys(str(path.parent.parent) for path in paths))
    ready = f"{len(paths)} libraries for torch {torch.__version__} are ready in {roots}"
    print(f"{ready} ({time.monotonic() - start:.1f} s)")
    return 0
