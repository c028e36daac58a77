"""Which kernels an H100 would need for the calls that an engine makes here."""

import contextlib
import zlib
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode as is_recording

from jitkv.build.target import Target
from jitkv.cache import groups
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


@contextlib.contextmanager
def fresh_prefixes(least):
    """Gives the sizes of the batches that attend with prefixes, which must be their own step's.

    A CPU finds no groups, so stale ones would do no harm here. A hash of the batch stands in.
    """
    batches, find, attend = set(), engine._find_prefixes, engine._attend

    def digest(table, lengths):
        return zlib.crc32(table.numpy().tobytes() + lengths.numpy().tobytes()) >> 1

    def finding(table, lengths, page_size):
        found = find(table, lengths, page_size)
        return found if is_recording() else found.fill_(digest(table, lengths))

    def attending(*args):
        table, lengths, prefixes = *args[5:7], args[23]
        if prefixes is not None and not is_recording():
            assert prefixes[0] == digest(table, lengths)
            batches.add(len(lengths))
        attend(*args)

    with (
        mock.patch.object(groups, "blind_batches", return_value=range(least, 99)),
        mock.patch.multiple(engine, _find_prefixes=finding, _attend=attending),
    ):
        yield batches


def kernels_warmed(name, model, page_size, cache_dtype):
    shapes = read_model(Path(model))
    backend = BACKENDS[name](shapes, H100, torch.bfloat16, page_size, cache_dtype, None, "tensor")
    return set(sources_of(backend.calls, H100))
