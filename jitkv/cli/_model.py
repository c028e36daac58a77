"""The options that say which kernels a model needs."""

import argparse
from typing import Any

from ..cache import AttentionLayer, LatentLayer
from ..prebuild.calls import SCALE_KINDS
from ..prebuild.engines import BACKENDS


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a config.json, its folder, or a name on the hub")
    add("--target", help="sm_90, gfx942, gfx950 or cpu (default: the best device present)")
    add("--tensor-parallel", "--tp", type=int, default=1, metavar="RANKS")
    add(
        "--engine",
        choices=BACKENDS,
        help="for jitkv's back end there; the cache's options take its names and defaults",
    )
    add("--layout", help="for the ops on your own caches, such as BNHD (default: PagedKVCache's)")
    add("--dtype", help="of keys and queries (default: the config's, else bfloat16)")
    add("--cache-dtype", help="such as float8_e4m3fn, int4 or int8,int4 (default: --dtype)")
    add("--page-size", type=int, help="tokens in a page (default: 16)")
    add("--scales", choices=SCALE_KINDS, default="tensor", help="of an 8-bit cache with --layout")
    add = parser.add_argument_group("shapes, instead of MODEL").add_argument
    add("--heads", type=int, help="KV heads")
    add("--head-size", type=int)
    add("--value-size", type=int, help="(default: --head-size)")
    add("--query-heads", type=int, help="(default: --heads)")
    add("--latent-size", type=int, help="for MLA, instead of --heads and --head-size")
    add("--rotary-size", type=int, help="for MLA (default: 64)")


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `jitkv.warm`."""
    names = ("target", "tensor_parallel", "layout", "dtype", "cache_dtype", "page_size", "scales")
    options = {name: getattr(args, name) for name in names}
    return {"model": _model(args), "engine": args.engine, **options}


def names_a_model(args: argparse.Namespace) -> bool:
    return args.model is not None or bool(_shapes(args))


def _shapes(args: argparse.Namespace) -> dict[str, int]:
    names = ("heads", "head_size", "value_size", "query_heads", "latent_size", "rotary_size")
    return {name: size for name in names if (size := getattr(args, name)) is not None}


def _model(args: argparse.Namespace) -> Any:
    shapes = _shapes(args)
    if args.model is not None and not shapes:
        return args.model
    is_latent = shapes.keys() & {"latent_size", "rotary_size"}
    if args.model is None and not is_latent and shapes.keys() >= {"heads", "head_size"}:
        return [AttentionLayer(**shapes)]
    if args.model is None and shapes.keys() - {"rotary_size"} == {"latent_size", "query_heads"}:
        return [LatentLayer(**shapes)]
    raise ValueError("give one of: MODEL; --heads and --head-size; --latent-size and --query-heads")
