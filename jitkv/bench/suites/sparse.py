"""Sparse MLA: each query attends to 2,048 random rows of a pool, as in DeepSeek-V3.2."""

import functools
import importlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from jitkv import reference
from jitkv.bench import BACK_TO_BACK, Call, Case, peers
from jitkv.bench.case import Contender
from jitkv.bench.steps import BF16, FP8, I32
from jitkv.formats import LATENT_DIM, ROPE_DIM

POOL_ROWS, PAGE_SIZE, TOP, ROW_BYTES, SOFTMAX_SCALE = 1 << 20, 64, 2048, 656, 192**-0.5
ROWS = (  # heads, requests, and the queries of each
    *((8, requests, 1) for requests in (1, 8, 64)),
    *((16, *size) for size in ((8, 1), (64, 1), (128, 2), (1, 4096))),
    (64, 64, 1),
    *((128, *size) for size in ((8, 1), (128, 2))),
)


@functools.lru_cache(maxsize=1)
def _pools(device: torch.device) -> tuple[Tensor, Tensor]:
    """The same values as rows of 656 bytes, and in bf16."""
    random = partial(torch.randn, POOL_ROWS // PAGE_SIZE, PAGE_SIZE, dtype=BF16, device=device)
    latent, rope = random(LATENT_DIM).to(FP8), random(ROPE_DIM)
    scales = torch.ones_like(rope[..., :4], dtype=torch.float32)
    packed = torch.cat([part.view(torch.uint8) for part in (latent, scales, rope)], -1)
    return packed, torch.cat([latent.to(BF16), rope], -1)


class Layer:
    def __init__(self, heads: int, requests: int, queries: int, device: torch.device) -> None:
        self.packed, self.rows = _pools(device)
        shape = requests, queries, heads, LATENT_DIM + ROPE_DIM
        self.query = torch.randn(shape, dtype=BF16, device=device)
        self.indices = torch.randint(POOL_ROWS, (requests, queries, TOP), dtype=I32, device=device)


def _jitkv(layer: Layer, is_packed: bool = True) -> partial[Tensor]:
    cache, name = (layer.packed, "fp8_ds_mla") if is_packed else (layer.rows, None)
    arguments = layer.query.flatten(0, 1), cache, layer.indices.flatten(0, 1), SOFTMAX_SCALE
    return partial(torch.ops.jitkv.decode_mla_sparse, *arguments, LATENT_DIM, "BND", 0, name)


def _exact(layer: Layer) -> Tensor:
    return reference.decode_mla_sparse_float64(*_jitkv(layer).args)[0]


def _flash_mla(layer: Layer) -> Call:
    """It takes 64 or 128 heads. The padding is not timed."""
    mla = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
    heads = layer.query.shape[2]
    padded = torch.nn.functional.pad(layer.query, (0, 0, 0, max(64 - heads, 0)))
    run = partial(
        mla.flash_mla_with_kvcache, padded, layer.packed[:, :, None], None, None, LATENT_DIM,
        mla.get_mla_metadata()[0], None, SOFTMAX_SCALE, False, True, layer.indices,
    )  # fmt: skip
    return lambda: run()[0].flatten(0, 1)[:, :heads]


def _flashinfer(layer: Layer) -> Call:
    """It takes 8 heads and at most 64 queries."""
    ops, sizes = peers.flashinfer("mla._sparse_mla_sm90"), layer.query.shape[:2]
    workspace = layer.packed.new_zeros(ops.get_sparse_mla_sm90_workspace_size_bytes(*sizes))
    counts = torch.full_like(layer.indices[:, 0, 0], TOP)
    run = partial(
        ops.sparse_mla_decode_sm90, layer.query, layer.packed, layer.indices, counts, workspace,
        sm_scale=SOFTMAX_SCALE, backend="specialized",
    )  # fmt: skip
    return lambda: run().flatten(0, 1)


def cases(device: torch.device) -> Iterator[Case]:
    if device.type == "cpu":
        return
    for heads, requests, queries in ROWS:
        contenders: dict[str, Contender] = {
            "jitkv": _jitkv,
            "jitkv bf16": partial(_jitkv, is_packed=False),
            "vllm FlashMLA": _flash_mla,
            **({"flashinfer": _flashinfer} if heads == 8 else {}),
        }
        nbytes = requests * queries * TOP * ROW_BYTES
        yield Case(
            f"sparse MLA, {heads} heads", f"{requests} x {queries}",
            partial(Layer, heads, requests, queries, device), contenders,
            min(max((200 << 20) // nbytes, 3), 64), nbytes, methods=(BACK_TO_BACK,),
            exact=_exact if requests * queries <= 64 else None,
        )  # fmt: skip
