"""Builds kernels before they are needed, with or without the device that will run them."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import layout as layouts
from ..build import store
from ..build import target as targets
from ..build.render import Source
from ..cache import AttentionLayer, LatentLayer
from ..formats import FLOAT_DTYPES, dtype_name, formats_named, pair_name
from ..ops.arguments.caches import MAX_PAGE_SIZE, MAX_TOKEN_ELEMENTS

_log = logging.getLogger("jitkv")

ModelLike = str | os.PathLike[str] | Sequence[AttentionLayer | LatentLayer] | Callable[[], object]


def warm(
    model: ModelLike,
    target: str | None = None,
    tensor_parallel: int = 1,
    layout: str | None = None,
    dtype: torch.dtype | str | None = None,
    cache_dtype: torch.dtype | str | None = None,
    page_size: int | None = None,
    scales: str = "tensor",
    progress: bool = False,
    engine: str | None = None,
) -> list[Path]:
    """Builds every kernel that a model needs, `MAX_JOBS` at a time, and returns their paths.

    `model` is a config.json, its folder, a name on the Hugging Face hub, or a list of layers. It
    may also be a function that makes its own calls of the ops on meta tensors; then only `target`
    and `progress` apply.

    `target` is "sm_90", "gfx942", "gfx950" or "cpu", and needs no such device; the default is the
    best device present. Without a `layout` the kernels are `PagedKVCache`'s. With one they are the
    ops' on dense caches of that layout, with 8-bit `scales` per "tensor", "head", "page" or
    "token", or "none"; beside a 4-bit format they are per "token" unless per "page". `dtype` is
    that of keys and queries: by default the config's, and for a CPU float32 too. `cache_dtype`
    defaults to it, and `page_size` to 16.

    With an `engine`, "vllm" or "sglang", the kernels are those of jitkv's back end there, which
    need not be installed. `layout` and `cache_dtype` then take that engine's names, and they and
    `page_size` have its defaults.

    A config whose shapes are not certain raises ValueError. The shapes that were read are printed
    with `progress`, and otherwise logged at the level INFO.
    """
    options = (tensor_parallel, layout, dtype, cache_dtype, page_size, scales)
    report = print if progress else _log.info
    return store.build_all(sources_for(model, target, *options, report, engine), progress)


def sources_for(
    model: ModelLike,
    target: str | None,
    tensor_parallel: int,
    layout: str | None,
    dtype: torch.dtype | str | None,
    cache_dtype: torch.dtype | str | None,
    page_size: int | None,
    scales: str,
    report: Callable[[str], object] = _log.info,
    engine: str | None = None,
) -> list[Source]:
    """What `warm` would build. `report` gets the shapes, a line at a time."""
    from ..ops.recording import sources_of
    from .calls import SCALE_KINDS, Engine, cache_object_calls
    from .config import Model, read_model
    from .engines import BACKENDS

    chosen = targets.of_device(targets.best_device()) if target is None else targets.named(target)
    if callable(model):
        return sources_of(model, chosen)
    if isinstance(model, str | os.PathLike):
        shapes = read_model(Path(model))
    else:
        shapes = Model(tuple(one for one in model if isinstance(one, AttentionLayer | LatentLayer)))
        if not shapes.layers:
            raise ValueError(f"model must hold an AttentionLayer or LatentLayer, got {model!r}")
    for layer in shapes.layers:
        _check_sizes(layer)
    if scales not in SCALE_KINDS:
        raise ValueError(f"scales must be one of {', '.join(SCALE_KINDS)}, got {scales!r}")
    if engine is not None and engine not in BACKENDS:
        raise ValueError(f"engine must be one of {', '.join(BACKENDS)}, got {engine!r}")
    if page_size is None and engine:
        page_size = BACKENDS[engine].default_page_size
    elif page_size is None:
        page_size = 16 if layout is None or "N" in layouts.parse(layout)[0] else 1
    if not 1 <= page_size <= MAX_PAGE_SIZE:
        raise ValueError(f"page_size must be from 1 to {MAX_PAGE_SIZE}, got {page_size}")
    inputs = [
        _choose("dtype" if dtype else "the config's dtype", dtype or shapes.dtype, FLOAT_DTYPES)
    ]
    if dtype is None and not chosen.is_gpu:
        inputs.append(torch.float32)  # in which a CPU runs most models
    elif dtype is None and engine and inputs == [torch.float32]:
        inputs = [torch.bfloat16, torch.float16]  # an engine casts such a model to one of them
    share = shapes.shard(tensor_parallel)
    for line in shapes.describe():
        report(line)
    if tensor_parallel > 1:
        for line in share.describe():
            report(f"on each of {tensor_parallel} ranks, {line}")
    sources = []
    for input_dtype in dict.fromkeys(inputs):
        if engine:
            name = dtype_name(cache_dtype or "auto")
            report(
                f"{chosen.arch}: {dtype_name(input_dtype)} in {engine}, with the cache dtype "
                f"{name} and pages of {page_size}"
            )
            backend = BACKENDS[engine](share, chosen, input_dtype, page_size, name, layout, scales)
            sources += sources_of(backend.calls, chosen)
            continue
        stored = formats_named("cache_dtype", cache_dtype or input_dtype)
        if scales != "tensor" and (layout is None or not any(one.takes_scales for one in stored)):
            raise ValueError(f"scales {scales!r} need a layout and an 8-bit cache_dtype")
        report(
            f"{chosen.arch}: {dtype_name(input_dtype)} into a {pair_name(*stored)} cache "
            f"with pages of {page_size}"
        )
        common = (share, input_dtype, pair_name(*stored), page_size)
        if layout is None:
            sources += sources_of(functools.partial(cache_object_calls, *common), chosen)
        else:
            sources += sources_of(Engine(*common, layout, scales, True).calls, chosen)
    return list(dict.fromkeys(sources))


def _check_sizes(layer: AttentionLayer | LatentLayer) -> None:
    """The ops have the real limits, but torch must be able to make the tensors first."""
    for name, size in vars(layer).items():
        if name.endswith(("heads", "size")) and (size or 0) > MAX_TOKEN_ELEMENTS:
            raise ValueError(f"{name} is far past jitkv's limits, at {size}")


def _choose(argument: str, given: torch.dtype | str, choices: Sequence[Any]) -> Any:
    by_name = {dtype_name(choice): choice for choice in choices}
    if (name := str(given).removeprefix("torch.")) not in by_name:
        raise ValueError(f"{argument} must be one of {', '.join(by_name)}, got {given!r}")
    return by_name[name]
