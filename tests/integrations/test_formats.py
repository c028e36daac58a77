"""A model on a 4-bit cache computes what it does on keys and values that were rounded alike."""

import torch
import transformers

from jitkv.integrations.transformers import paged_cache
from jitkv.integrations.transformers.models import cache_keyword
from tests.cache.dense import as_stored

from .models import VOCABULARY, small_model

FORMATS = "int4,nvfp4"


class RoundingCache(transformers.DynamicCache):
    def update(self, key, value, *args, **kwargs):
        rounded = as_stored(key, FORMATS), as_stored(value, FORMATS, is_value=True)
        return super().update(*rounded, *args, **kwargs)


@torch.inference_mode()
def test_a_prompt_and_the_next_token():
    model, tokens = small_model("llama"), torch.randint(1, VOCABULARY, (1, 21))
    expected = model(tokens, **{cache_keyword(model): RoundingCache()}).logits
    assert not torch.allclose(model(tokens).logits, expected, atol=0.01)
    with paged_cache(model, 32, FORMATS) as cache:
        logits = [
            model(part, **{cache_keyword(model): cache}).logits for part in tokens.split(20, 1)
        ]
    torch.testing.assert_close(torch.cat(logits, 1), expected, rtol=0, atol=1e-3)
