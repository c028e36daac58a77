"""Where a copy runs, given that its tensors may be on a GPU or on the host."""

import torch

from ...build.params import Params
from ...build.program import Int
from ..arguments.views import index_params
from ..planning import Call, Operand


def run_on_gpu_of(call: Call, *operands: Operand) -> None:
    """On the one GPU that holds any of them, or else on the CPU."""
    on_gpu = [operand for operand in operands if operand.device.type != "cpu"]
    if on_gpu:
        call.run_on_device_of(on_gpu[0], *on_gpu)
    else:
        call.run_on(torch.device("cpu"))


def is_on_host(call: Call, operand: Operand) -> bool:
    """Whether it is in other memory than that of the device running the call."""
    return operand.device != call.device


def list_params(call: Call, entries: Operand, length: Int | None = None) -> Params:
    on_host = call.at_run_time(is_on_host(call, entries))
    return {**index_params(call, entries, length), "on_host": on_host}


def common_params(call: Call, count: Int, max_blocks: Int) -> Params:
    """Nothing is compiled in: one binary per target serves every copy."""
    if max_blocks < 0:
        raise call.error("max_blocks", "a number of thread blocks, or 0 to pick one", max_blocks)
    values = {"count": count, "max_blocks": max_blocks, "debug": call.debug}
    return {name: call.at_run_time(value) for name, value in values.items()}
