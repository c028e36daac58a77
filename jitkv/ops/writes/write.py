"""write: K and V into their slots, as they are, cast, or divided by given scales."""

import torch

from ...build import settings
from ...build.params import Params
from ...build.program import Int
from ...formats import cache_dtype_name
from ..call import Call
from ..operand import Operand
from ..overlaps import Overlaps
from ..registry import CACHE, op
from ..sides import Scaling, Side, both_params, resolve_sides, token_lanes
from ..views import check_writable, widest_access
from .slots import slot_params

STAGES_TOKENS = Overlaps(staged=("slots", "key", "value"))
_BLOCK_THREADS = 256
_TILE_WIDTH = 128


def write(
    key: torch.Tensor,
    value: torch.Tensor | None,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor | None,
    slots: torch.Tensor,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: torch.dtype | str | None = None,
    key_scale: torch.Tensor | None = None,
    value_scale: torch.Tensor | None = None,
    pad_slot: int = -1,
) -> None:
    """Writes row i of `key` and `value`, each [tokens, heads, width], to slot `slots[i]`.

    A slot is `page * page_size + offset`; a negative one, or `pad_slot`, is skipped. `layout` names
    the caches' axes, and their strides are free. Into an 8-bit cache the values are divided by the
    scales, which are fp32 with one element, or [heads], [pages, 1, heads] or [pages, page_size,
    heads]. `cache_dtype` names what a uint8 cache holds.
    """
    torch.ops.jitkv.write(
        key, value, key_cache, value_cache, slots, layout, layer, cache_dtype_name(cache_dtype),
        key_scale, value_scale, pad_slot,
    )  # fmt: skip


@op(
    "write(Tensor key, Tensor? value, Tensor(a!) key_cache, Tensor(b!)? value_cache, Tensor slots, "
    f"{CACHE}, Tensor? key_scale=None, Tensor? value_scale=None, int pad_slot=-1) -> ()",
    overlaps=STAGES_TOKENS,
)
def plan_write(
    call: Call,
    key: Operand,
    value: Operand | None,
    key_cache: Operand,
    value_cache: Operand | None,
    slots: Operand,
    layout: str,
    layer: Int = 0,
    cache_dtype: str | None = None,
    key_scale: Operand | None = None,
    value_scale: Operand | None = None,
    pad_slot: Int = -1,
) -> None:
    call.run_on_device_of(key, value, key_cache, value_cache, slots, key_scale, value_scale)
    sides = resolve_sides(
        call, key, value, key_cache, value_cache, layout, layer, cache_dtype, key_scale, value_scale
    )
    check_writable(call, key_cache, value_cache)
    launch_write(call, sides, slot_params(call, slots, pad_slot, sides))


def launch_write(call: Call, sides: list[Side], slots: Params) -> None:
    if slots["tokens"] == 0:
        return
    params = {**slots, "heads": call.specialise(sides[0].cache.heads)}
    if call.target.is_gpu:
        params |= _thread_params(call, sides)
        params["releases_early"] = call.at_run_time(settings.dependent_launch())
    else:
        params |= both_params([side.params(call, 1) for side in sides])
    call.launch("write", params)


def _thread_params(call: Call, sides: list[Side]) -> Params:
    """Shares a row among `lanes` threads, each of which takes `steps` vectors."""
    vectors = [side.vector(call) for side in sides]
    counts = [side.cache.width // vector for side, vector in zip(sides, vectors, strict=True)]
    tokens, lanes = token_lanes(sides), max(counts)
    if any(side.scaling is Scaling.PER_TOKEN for side in sides):
        # A row's threads find its largest value together: a power of two of them, in one block.
        sharing_a_row = call.target.wave_size if tokens == 1 else _BLOCK_THREADS // tokens
        lanes = min(1 << (lanes - 1).bit_length(), sharing_a_row)

    def side_params(side: Side, vector: int, count: int) -> Params:
        cache, itemsize = side.cache, side.cache.dtype.itemsize
        run, alignment = cache.token.run(itemsize), cache.alignment(along=cache.token)
        sharing = {Scaling.PER_TOKEN: lanes, Scaling.PER_TILE: _TILE_WIDTH // vector}
        return {
            **side.params(call, vector),
            "steps": -(-count // lanes),
            "scale_lanes": sharing.get(side.scaling, 0),
            "transposes": 1 < vector <= tokens
            and widest_access(vector, run, alignment, itemsize) == vector,
        }

    return {
        "token_lanes": tokens,
        "lanes": call.specialise(lanes),
        **both_params([side_params(*each) for each in zip(sides, vectors, counts, strict=True)]),
    }
