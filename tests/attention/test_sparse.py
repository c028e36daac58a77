"""decode_mla_sparse: each query attends to a list of slots."""

import pytest
import torch

import jitkv
from tests.attention.batches import DS_MLA, E4M3, FP16, check, run
from tests.attention.test_models import mla
from tests.oracle import moved

EVERYWHERE = {"8 heads, 656 bytes": mla(8, cache=DS_MLA)}
ON_A_GPU = {
    "16 heads": mla(16),
    "16 heads, e4m3 by token, pages of 3": mla(16, cache=E4M3, scales=("token",), page_size=3),
    "32 heads, 656 bytes": mla(32, cache=DS_MLA),
    "64 heads, 656 bytes": mla(64, cache=DS_MLA),
    "64 heads, e4m3": mla(64, cache=E4M3, scales=("tensor",)),
    "128 heads, fp16": mla(128, dtype=FP16, page_size=1),
}
MODEL = EVERYWHERE["8 heads, 656 bytes"]


def sparse_call(model, tokens, k, keys=300):
    """Lists with repeats and gaps, of the only slots that do not hold NaN."""
    _, (_, cache, table, _, scale), options = model.call([keys])
    positions = torch.randint(keys, (tokens, k))
    slots = table[0, positions // model.page_size] * model.page_size + positions % model.page_size
    indices = slots.int().where(torch.rand(tokens, k) > 0.2, -torch.randint(1, 9, ()).int())
    query = torch.randn(tokens, model.heads, model.width).to(model.dtype)
    return "decode_mla_sparse", [query, cache, indices, scale], options


def check_model(backend, model, tokens, k):
    op, args, options = sparse_call(model, tokens, k)
    args[2][1], args[2][2, : k // 2] = -1, -1
    out, lse = check(backend, op, args, options)
    assert (out[1] == 0).all() and (lse[1] == -torch.inf).all()
    counts = torch.randint(k, (tokens,))
    counts[0] = k + 5
    args[2] = args[2].long().where(torch.arange(k) < counts[:, None], 1 << 40)
    check(backend, op, args, options | {"counts": counts})


@pytest.mark.parametrize("name", EVERYWHERE)
def test_model(backend, name):
    check_model(backend, EVERYWHERE[name], 4, 75)


@pytest.mark.parametrize("name", EVERYWHERE | ON_A_GPU)
def test_model_with_long_lists(gpu, name):
    for tokens, k in [(5, 333)] if gpu.is_simulated else [(3, 2048), (300, 333)]:
        check_model(gpu, (EVERYWHERE | ON_A_GPU)[name], tokens, k)


def test_a_slot_listed_twice_counts_twice(addressing_backend):
    op, args, options = sparse_call(MODEL, 1, 20)
    args[0].zero_()
    args[2][0] = args[2].max()
    assert run(addressing_backend, op, args, options)[1].exp().round().unique().tolist() == [20]


def test_lists_of_no_entries(addressing_backend):
    out, lse = run(addressing_backend, *sparse_call(MODEL, 2, 0))
    assert (out == 0).all() and (lse == -torch.inf).all()


@pytest.mark.parametrize("beyond", [0, 1 << 32])
def test_a_slot_past_the_cache_is_reported_and_skipped(addressing_backend, beyond):
    op, args, options = sparse_call(MODEL, 2, 20)
    args[2] = args[2].long()
    args[2][0, 3] = -1
    expected, _ = run(addressing_backend, op, args, options)
    args[2][0, 3] = slot = len(args[1]) * 64 + beyond
    with addressing_backend.faulting(f"decode_mla_sparse.*slot {slot} "):
        assert torch.equal(run(addressing_backend, op, args, options)[0], expected)


def test_bad_arguments_are_named():
    _, (query, cache, indices, scale), options = sparse_call(MODEL, 2, 20)
    with pytest.raises(ValueError, match=r"indices: expected shape \[2, k\]"):
        jitkv.decode_mla_sparse(query, cache, indices[:1], scale, **options)
    with pytest.raises(ValueError, match="indices: expected"):
        jitkv.decode_mla_sparse(query, cache, indices.float(), scale, **options)
    with pytest.raises(ValueError, match=r"counts: expected shape \[2\]"):
        jitkv.decode_mla_sparse(query, cache, indices, scale, counts=indices[0], **options)


def test_opcheck(real_backend):
    _, args, options = moved(sparse_call(MODEL, 2, 20), real_backend.device)
    torch.library.opcheck(torch.ops.jitkv.decode_mla_sparse.default, args, options)
