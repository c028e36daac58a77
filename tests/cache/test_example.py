"""The serving example on a small model. CI runs both examples on real weights."""

from pathlib import Path

import pytest
import torch

from jitkv import PagedKVCache
from jitkv.integrations.transformers import layers_of
from tests.integrations.models import small_model


def test_the_serving_loop_hits_and_preempts_and_changes_no_token(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    from continuous_batching import Server, check

    model, system = small_model("llama"), list(range(3, 60))
    prompts = {n: system + torch.randint(3, 60, (n,)).tolist() for n in (20, 5, 33, 12, 1)}
    cache = PagedKVCache(layers_of(model.config), 128, 4, dtype=torch.float32)
    server = Server(model, cache, prompts)
    check(model, prompts, texts := server.run())
    assert server.preemptions and cache.stats().hit_tokens == 4 * 48
    texts[5][-1] += 1
    with pytest.raises(SystemExit, match="5 got other tokens"):
        check(model, prompts, texts)
