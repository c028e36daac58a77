"""write_quantized: an 8- or 4-bit write that computes its scales."""

from dataclasses import replace

from torch import Tensor

from ...build.params import Params
from ...build.program import Float, Int
from ..arguments.caches import CacheArguments
from ..arguments.kv import (
    MAX_HEAD_IN_REGISTERS,
    KvOperand,
    ScaleRule,
    Scaling,
    both_params,
    resolve_operands,
    token_lanes,
)
from ..arguments.scales import ScaleKind
from ..arguments.views import check_writable
from ..planning import CacheDtype, Call, Dynamic, Operand, Written
from ..registry import op, plans
from .slots import slot_params, written_slots
from .write import STAGES_TOKENS, launch_write

_SCALINGS = {ScaleKind.TOKEN: Scaling.PER_TOKEN, ScaleKind.PAGE: Scaling.PER_PAGE}
_LARGEST_SCALE_MAX = 1 << 20
_MAX_PAGE_ELEMENTS = 1 << 30  # of one head; the kernel counts them in 32 bits
_HEADS_TO_FILL_A_GPU = 2048
_LONGEST_CHUNK = 16


@op(STAGES_TOKENS)
def write_quantized(
    key: Tensor,
    value: Tensor | None,
    key_cache: Written[Tensor],
    value_cache: Written[Tensor] | None,
    key_scale: Written[Tensor],
    value_scale: Written[Tensor] | None,
    slots: Tensor,
    layout: str = "BNHD",
    layer: Dynamic = 0,
    cache_dtype: CacheDtype = None,
    scale_max: float | None = None,
    pad_slot: int = -1,
    key_factor: Tensor | None = None,
    value_factor: Tensor | None = None,
) -> None:
    """Like `write` into an 8- or 4-bit cache, but computes the scales.

    An 8-bit scale is `amax / scale_max`. A write at a page's offset 0 starts a page's scale afresh.
    A later one can only raise it, and then rewrites the page's earlier tokens. With such scales, a
    page's new tokens must be adjacent in the call and in slot order.

    Args:
        key, value: fp32, fp16 or bf16 [tokens, heads, head size]. `value` may be None.
        key_scale, value_scale: fp32 [pages, page_size, heads] for a scale per token, or
            [pages, 1, heads] for one per page. int4 takes the first, and nvfp4 takes
            float8_e4m3fn or uint8 [pages, page_size, heads, head size / 16].
        slots: int32 or int64 [tokens], each `page * page_size + offset`. A negative slot, or
            `pad_slot`, is skipped.
        key_cache, value_cache: the pages, with the axes that `layout` names and any strides.
            `value_cache` is None if `key_cache` holds V too. A 4-bit row is head size / 2 bytes.
        layout, layer: the caches' axes, and the index along an `L` axis.
        cache_dtype: what a uint8 cache holds, such as "int4", or K's and V's as "int8,int4".
        scale_max: for an 8-bit format; by default its largest value.
        key_factor, value_factor: fp32 of one positive element, by which all of an nvfp4 tensor's
            values are divided. The default is 1.
    """


@plans(write_quantized)
def plan_write_quantized(
    call: Call,
    key: Operand,
    value: Operand | None,
    slots: Operand,
    cache: CacheArguments,
    scale_max: Float | None = None,
    pad_slot: Int = -1,
    batch: tuple[Int, Int, Int] | None = None,
    rule: ScaleRule = ScaleRule.PLAIN,
) -> None:
    """`batch` is a sequence's length, and K's and V's extra bytes between two sequences."""
    call.run_on_device_of(key)
    operands = resolve_operands(call, key, value, cache)
    check_scale_max(call, scale_max, operands)
    given = cache.key_scale, cache.value_scale
    check_writable(call, cache.key_cache, cache.value_cache, *given)
    listed = slot_params(call, slots, pad_slot, operands)
    scales = zip(operands, given, ("key_scale", "value_scale"), strict=False)
    operands = [computing(call, kv, scale, name, scale_max) for kv, scale, name in scales]
    if batch is not None:
        operands = [
            replace(kv, scaling=Scaling.PER_PAGE, batch_gap=gap)
            for kv, gap in zip(operands, batch[1:], strict=True)
        ]
    if per_token := [
        replace(kv, rule=rule) for kv in operands if kv.scaling is not Scaling.PER_PAGE
    ]:
        launch_write(call, per_token, listed)
    if per_page := [kv for kv in operands if kv.scaling is Scaling.PER_PAGE]:
        if call.debug:
            _check_runs(call, slots, int(pad_slot), operands[0].cache.page_size)
        if slots.shape[0]:
            params = _page_params(call, per_page, slots.shape[0], batch[0] if batch else None)
            call.launch("write_page_scaled", {**listed, **params})


def check_scale_max(call: Call, scale_max: Float | None, computed: list[KvOperand]) -> None:
    if scale_max is None:
        return
    if not 1 <= scale_max <= _LARGEST_SCALE_MAX:
        raise call.error("scale_max", f"a number from 1 to {_LARGEST_SCALE_MAX}", scale_max)
    if all(kv.is_four_bit for kv in computed):
        raise call.error("scale_max", "None, as no 8-bit scale is computed", scale_max)


def computing(
    call: Call, kv: KvOperand, scale: Operand | None, name: str, scale_max: Float | None
) -> KvOperand:
    """The operand, with `scale` to be computed."""
    cache = kv.cache
    if kv.is_four_bit:
        return kv
    if scale is None or kv.scale.kind not in _SCALINGS:
        expected = f"[{cache.pages}, {cache.page_size} or 1, {cache.heads}], per token or per page"
        raise call.error(scale.name if scale else name, expected, scale and list(scale.shape))
    scaling = _SCALINGS[kv.scale.kind]
    widest = MAX_HEAD_IN_REGISTERS
    if scaling is Scaling.PER_PAGE:
        widest = _MAX_PAGE_ELEMENTS // cache.page_size
    if cache.head_dim > widest:
        raise call.error(kv.rows.name, f"a head size of at most {widest}", cache.head_dim)
    return replace(kv, scaling=scaling, scale_max=scale_max or kv.scale_max)


def _page_params(
    call: Call, operands: list[KvOperand], tokens: Int, batch_tokens: Int | None
) -> Params:
    cache = operands[0].cache
    per_operand = [
        {
            **kv.params(call, kv.vector(call)),
            "is_batched": batch_tokens is not None,
            "batch_tokens": call.at_run_time(1 if batch_tokens is None else batch_tokens),
            "batch_gap": call.at_run_time(kv.batch_gap),
        }
        for kv in operands
    ]
    # Few tokens are decoding, a run each; many are whole pages, where most tokens begin no run.
    chunk = call.program.sym(tokens * cache.heads // _HEADS_TO_FILL_A_GPU)
    return {
        "heads": call.specialise(cache.heads),
        "chunk": chunk.max(1).min(min(cache.page_size, _LONGEST_CHUNK)),
        "tokens_are_inner": call.target.is_gpu and token_lanes(operands) > 1,
        **both_params(per_operand),
    }


def _check_runs(call: Call, slots: Operand, pad_slot: int, page_size: int) -> None:
    rows, listed = written_slots(slots, pad_slot)
    pages = listed // page_size
    continues = (pages.diff() == 0) & (rows.diff() == 1) & (listed.diff() > 0)
    if len(pages) - int(continues.sum()) != len(pages.unique()):
        expected = "each page's new tokens adjacent and in slot order"
        raise call.error(slots.name, expected, listed.tolist()[:64])
