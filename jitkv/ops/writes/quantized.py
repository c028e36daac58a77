"""write_quantized: an 8-bit write that computes its scales, per token or per page."""

from dataclasses import replace

import torch

from ...build.params import Params
from ...build.program import Float, Int
from ...formats import cache_dtype_name
from ..call import Call
from ..operand import Operand
from ..registry import CACHE, op
from ..scales import ScaleKind
from ..sides import MAX_HEAD_IN_REGISTERS, Scaling, Side, both_params, resolve_sides, token_lanes
from ..views import check_writable
from .slots import slot_params, written_slots
from .write import STAGES_TOKENS, launch_write

_SCALINGS = {ScaleKind.TOKEN: Scaling.PER_TOKEN, ScaleKind.PAGE: Scaling.PER_PAGE}
_LARGEST_SCALE_MAX = 1 << 20
_MAX_PAGE_ELEMENTS = 1 << 30  # of one head; the kernel counts them in 32 bits
_HEADS_TO_FILL_A_GPU = 2048
_LONGEST_CHUNK = 16


def write_quantized(
    key: torch.Tensor,
    value: torch.Tensor | None,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor | None,
    key_scale: torch.Tensor,
    value_scale: torch.Tensor | None,
    slots: torch.Tensor,
    layout: str = "BNHD",
    layer: int = 0,
    cache_dtype: torch.dtype | str | None = None,
    scale_max: float | None = None,
    pad_slot: int = -1,
) -> None:
    """Like `write` into an 8-bit cache, but computes each scale as `amax / scale_max`.

    Scales of shape [pages, page_size, heads] are per token, and [pages, 1, heads] per page. A write
    at a page's offset 0 starts its scale afresh; a later one can only raise it, and then rewrites
    the page's earlier tokens. A page's new tokens must be adjacent in the call and in slot order.
    """
    torch.ops.jitkv.write_quantized(
        key, value, key_cache, value_cache, key_scale, value_scale, slots, layout, layer,
        cache_dtype_name(cache_dtype), scale_max, pad_slot,
    )  # fmt: skip


@op(
    "write_quantized(Tensor key, Tensor? value, Tensor(a!) key_cache, Tensor(b!)? value_cache, "
    f"Tensor(c!) key_scale, Tensor(d!)? value_scale, Tensor slots, {CACHE}, "
    "float? scale_max=None, int pad_slot=-1) -> ()",
    overlaps=STAGES_TOKENS,
)
def plan_write_quantized(
    call: Call,
    key: Operand,
    value: Operand | None,
    key_cache: Operand,
    value_cache: Operand | None,
    key_scale: Operand,
    value_scale: Operand | None,
    slots: Operand,
    layout: str,
    layer: Int = 0,
    cache_dtype: str | None = None,
    scale_max: Float | None = None,
    pad_slot: Int = -1,
    batch: tuple[Int, Int, Int] | None = None,
) -> None:
    """`batch` is a sequence's length, and K's and V's extra bytes between two sequences."""
    call.run_on_device_of(key, value, key_cache, value_cache, key_scale, value_scale, slots)
    if scale_max is not None and not 1 <= scale_max <= _LARGEST_SCALE_MAX:
        raise call.error("scale_max", f"a number from 1 to {_LARGEST_SCALE_MAX}", scale_max)
    sides = resolve_sides(
        call, key, value, key_cache, value_cache, layout, layer, cache_dtype, key_scale, value_scale
    )
    check_writable(call, key_cache, value_cache, key_scale, value_scale)
    listed = slot_params(call, slots, pad_slot, sides)
    scales = zip(sides, (key_scale, value_scale), ("key_scale", "value_scale"), strict=False)
    sides = [_computing(call, side, scale, name, scale_max) for side, scale, name in scales]
    if batch is not None:
        sides = [
            replace(side, scaling=Scaling.PER_PAGE, batch_gap=gap)
            for side, gap in zip(sides, batch[1:], strict=True)
        ]
    if per_token := [side for side in sides if side.scaling is Scaling.PER_TOKEN]:
        launch_write(call, per_token, listed)
    if per_page := [side for side in sides if side.scaling is Scaling.PER_PAGE]:
        if call.debug:
            _check_runs(call, slots, int(pad_slot), sides[0].cache.page_size)
        if slots.shape[0]:
            params = _page_params(call, per_page, slots.shape[0], batch[0] if batch else None)
            call.launch("write_page_scaled", {**listed, **params})


def _computing(
    call: Call, side: Side, scale: Operand | None, name: str, scale_max: Float | None
) -> Side:
    cache = side.cache
    if scale is None or side.scale.kind not in _SCALINGS:
        expected = f"[{cache.pages}, {cache.page_size} or 1, {cache.heads}], per token or per page"
        raise call.error(scale.name if scale else name, expected, scale and list(scale.shape))
    scaling = _SCALINGS[side.scale.kind]
    widest = MAX_HEAD_IN_REGISTERS
    if scaling is Scaling.PER_PAGE:
        widest = _MAX_PAGE_ELEMENTS // cache.page_size
    if cache.width > widest:
        raise call.error(side.rows.name, f"a head size of at most {widest}", cache.width)
    return replace(side, scaling=scaling, scale_max=scale_max or side.scale_max)


def _page_params(call: Call, sides: list[Side], tokens: Int, batch_tokens: Int | None) -> Params:
    cache = sides[0].cache
    per_side = [
        {
            **side.params(call, side.vector(call)),
            "is_batched": batch_tokens is not None,
            "batch_tokens": call.at_run_time(1 if batch_tokens is None else batch_tokens),
            "batch_gap": call.at_run_time(side.batch_gap),
        }
        for side in sides
    ]
    # Few tokens are decoding, a run each; many are whole pages, where most tokens begin no run.
    chunk = call.program.sym(tokens * cache.heads // _HEADS_TO_FILL_A_GPU)
    return {
        "heads": call.specialise(cache.heads),
        "chunk": chunk.max(1).min(min(cache.page_size, _LONGEST_CHUNK)),
        "tokens_are_inner": call.target.is_gpu and token_lanes(sides) > 1,
        **both_params(per_side),
    }


def _check_runs(call: Call, slots: Operand, pad_slot: int, page_size: int) -> None:
    rows, listed = written_slots(slots, pad_slot)
    pages = listed // page_size
    continues = (pages.diff() == 0) & (rows.diff() == 1) & (listed.diff() > 0)
    if len(pages) - int(continues.sum()) != len(pages.unique()):
        expected = "each page's new tokens adjacent and in slot order"
        raise call.error(slots.name, expected, listed.tolist()[:64])
