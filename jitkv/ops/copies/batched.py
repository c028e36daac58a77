"""batched_copy: many raw address ranges at once."""

from dataclasses import replace

import torch
from torch import Tensor

from ...build.program import Int
from ..arguments.views import check_dtype
from ..planning import Call, Operand
from ..registry import fakes, op, plans
from .devices import common_params, list_params


@op()
def batched_copy(
    src_addresses: Tensor,
    dst_addresses: Tensor,
    sizes: Tensor,
    device: torch.device | str | int,
    max_blocks: int = 0,
) -> None:
    """Copies `sizes[i]` bytes from `src_addresses[i]` to `dst_addresses[i]`, on `device`.

    `src_addresses` and `dst_addresses` are int64 [tasks], and `sizes` is int32 or int64 [tasks] or
    [1]. Each list may be on the host or on `device`. `max_blocks` caps the thread blocks; 0 picks.

    The addresses are not checked: they must be memory that `device` can reach and that stays alive
    until the copy has run, and no target may overlap another range. On AMD GPUs registered host
    memory, such as `pinned_empty`'s, has another address on the device. A list on the host is
    translated; a list on the device must already hold the device's addresses.

    It cannot be traced by torch.compile: use `copy_pages` there.
    """


@fakes(batched_copy)
def _refuse_tracing() -> None:
    raise RuntimeError(
        "jitkv.batched_copy cannot be traced, since the compiler cannot order accesses to raw "
        "addresses; use jitkv.copy_pages, or call it outside the compiled region"
    )


@plans(batched_copy)
def plan_batched_copy(
    call: Call,
    src_addresses: Operand,
    dst_addresses: Operand,
    sizes: Operand,
    device: torch.device,
    max_blocks: Int,
) -> None:
    src, dst = src_addresses, dst_addresses
    call.run_on(device := _resolve(call, device))
    for entries in (src, dst, sizes):
        if entries.device.type != "cpu" and entries.device != device:
            raise call.error(entries.name, f"a tensor on the host or on {device}", entries.device)
    for addresses in (src, dst):
        check_dtype(call, addresses, (torch.int64,))
    source_list = list_params(call, src)
    count = src.shape[0]
    if sizes.ndim == 0 or (sizes.ndim == 1 and sizes.shape[0] == 1):
        sizes = replace(sizes, shape=(count,), strides=(0,))
    elif sizes.shape != (count,):
        raise call.error(sizes.name, f"shape [1] or [{count}]", f"shape {list(sizes.shape)}")
    params = {
        "src": source_list,
        "dst": list_params(call, dst, count),
        "sizes": list_params(call, sizes),
        **common_params(call, count, max_blocks),
    }
    if count > 0:
        call.launch("batched_copy", params)


def _resolve(call: Call, device: torch.device) -> torch.device:
    """The device as a tensor on it would name it."""
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise call.error("device", "a CPU or a CUDA or ROCm GPU", device)
    if (device.index or 0) >= torch.cuda.device_count():
        raise call.error("device", "a device that this machine has", device)
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )
