"""The two-level peer must do the same work as jitkv. Here jitkv stands in for its kernels."""

import random
import sys
from types import SimpleNamespace

import pytest
import torch

import jitkv
from jitkv.bench.steps import Layer, Step, attend
from jitkv.bench.suites import prefixes


def flash_attention(layer, causal):
    def call(return_softmax_lse):
        out, lse = torch.empty_like(layer.query), torch.empty(layer.query.shape[:2])
        inputs = layer.query, layer.keys, layer.values, layer.table, layer.lengths
        jitkv.attend_into(out, lse, *inputs, query_starts=layer.starts, causal=causal)
        return out, lse

    return call


def merge(out, prefix, prefix_lse, suffix, suffix_lse, prefill_tokens_with_context):
    members = slice(prefill_tokens_with_context)
    weight = (prefix_lse - suffix_lse[members]).sigmoid()[..., None]
    out.copy_(suffix)
    out[members] = suffix[members].float().lerp(prefix.float(), weight)


@pytest.mark.parametrize(("groups", "loners"), [(1, 0), (4, 3)])
def test_two_levels_give_each_request_its_result(monkeypatch, groups, loners):
    monkeypatch.setattr(prefixes, "flash_attention", flash_attention)
    module = SimpleNamespace(merge_attn_states=merge)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.ops.triton_merge_attn_states", module)
    random.seed(0)
    torch.manual_seed(0)
    step = Step(((1, 96),) * 12 + ((1, 32),) * loners, shared_keys=64, groups=groups)
    layer = Layer(step, torch.device("cpu"))

    # The peer sorts the batch, so each result is matched with the nearest.
    found, expected = prefixes._two_levels(layer)(), attend(layer)()
    order = torch.cdist(found.flatten(1).float(), expected.flatten(1).float()).argmin(1)
    assert sorted(order.tolist()) == list(range(len(expected)))
    torch.testing.assert_close(found, expected[order], atol=0.01, rtol=0.02)
