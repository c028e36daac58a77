"""Which kernels an H100 would need for the calls that an engine makes here."""

import contextlib
from pathlib import Path
from unittest import mock

import torch

from jitkv.build.target import Target
from jitkv.integrations import engine
from jitkv.integrations.vllm import latent
from jitkv.ops.recording import sources_of
from jitkv.ops.registry import plan_for
from jitkv.prebuild.config import read_model
from jitkv.prebuild.engines import BACKENDS

H100 = Target("cuda", "sm_90", 13)


@contextlib.contextmanager
def kernels_used():
    used = set()

    def planning(op):
        def call(*args, **kwargs):
            used.update(
                plan_for(H100, op.name().removeprefix("jitkv::"), *args, **kwargs).sources()
            )
            return op(*args, **kwargs)

        return call

    # A dispatch mode would not see into vLLM's own ops, from which these are called.
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(engine, "sources_of", return_value=[]))
        for module in (engine, latent):
            for name, op in list(vars(module).items()):
                if isinstance(op, torch._ops.OpOverload):
                    stack.enter_context(mock.patch.object(module, name, planning(op)))
        yield used


def kernels_warmed(name, model, page_size, cache_dtype):
    shapes = read_model(Path(model))
    backend = BACKENDS[name](shapes, H100, torch.bfloat16, page_size, cache_dtype, None, "tensor")
    return set(sources_of(backend.calls, H100))
