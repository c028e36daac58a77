"""Every causal language model of transformers gives the stock logits, or is refused with a reason.

To see each type's outcome:  pytest -m slow tests/integrations/test_every_model.py -s
"""

import collections

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from jitkv.integrations.transformers import paged_cache, ragged_steps
from jitkv.integrations.transformers.models import cache_keyword

from .models import WINDOW, assert_same, build, generate, left_padded, snapshot, tiny_config

LEAST_MATCHES = 90
MOST_PARAMETERS = 30_000_000
LENGTHS = [2 * WINDOW + 3, WINDOW - 2, WINDOW + 5]
OPTIONS = {"max_new_tokens": 4, "do_sample": False, "use_cache": True}


def tiny_model(model_type, depth):
    config = tiny_config(model_type, num_hidden_layers=depth)
    if build(config, "meta").num_parameters() > MOST_PARAMETERS:
        raise MemoryError("the tiny sizes leave it large")
    model = build(config)
    for parameter in model.parameters():
        if not parameter.any():  # a gate or a sink of zero would hide a fault
            parameter.data.normal_(std=0.1)
    return model


def stock_run(model_type, inputs):
    """Four layers show most patterns of layers, but some types run only at another depth."""
    for depth in (4, 2, ...):
        try:
            model = tiny_model(model_type, depth)
            expected = generate(model, inputs, **OPTIONS)
            assert torch.stack(expected.logits).isfinite().all()
            return model, expected
        except Exception:
            if depth is ...:
                raise


def tolerance(expected):
    """The deepest types differ by nearly this much between two of transformers' own attentions."""
    return 1e-3 * max(1, torch.stack(expected.logits).abs().max().item())


def check_batch(model, inputs, expected):
    """The second time most of the prompt is cached, and the last time it comes in chunks."""
    with paged_cache(model, 256, page_size=4, max_sequences=3) as cache:
        for chunk in (None, None, WINDOW + 2):
            if chunk:
                cache.reset()
            options = OPTIONS | {cache_keyword(model): cache, "prefill_chunk_size": chunk}
            result = generate(model, inputs, **options)
            assert_same(result, expected, tolerance(expected))
    return cache.paged


def check_ragged(model, cache, inputs):
    """A decode, the rest of a prefill and a whole one, against each text alone."""
    texts = [row[-length:] for row, length in zip(inputs["input_ids"], LENGTHS, strict=True)]
    for name in cache.sequences:
        cache.free(name)
    with ragged_steps(model, cache) as run_step:
        run_step({"a": texts[0][:-1], "b": texts[1][:4]})
        logits = run_step({"a": texts[0][-1:], "b": texts[1][4:], "c": texts[2]})
    for text, found in zip(texts, logits, strict=True):
        alone = generate(model, {"input_ids": text[None]}, **OPTIONS | {"max_new_tokens": 1})
        torch.testing.assert_close(found, alone.logits[0][0], atol=tolerance(alone), rtol=0)


def outcome(model_type):
    """Its kind, and what there is to say."""
    inputs = left_padded(LENGTHS)
    try:
        model, expected = stock_run(model_type, inputs)
    except Exception as error:
        return "does not run tiny", repr(error)
    before, kind = snapshot(model), "refused"
    try:
        cache, kind = check_batch(model, inputs, expected), "matches, but has no ragged step"
        check_ragged(model, cache, inputs)
        kind, reason = "matches", ""
    except Exception as error:
        reason = str(error)
        if type(error) is not ValueError or not reason.startswith(("paged_cache", "ragged_steps")):
            return "fails", f"{error!r} ({kind})"
    return (kind, reason) if snapshot(model) == before else ("fails", "the model has changed")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_type_matches_or_is_refused():
    outcomes = collections.defaultdict(dict)
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        kind, reason = outcome(model_type)
        outcomes[kind][model_type] = reason
        print(f"{model_type}: {kind}: {reason[:300]}")
    print({kind: len(types) for kind, types in outcomes.items()})
    assert not outcomes["fails"]
    assert len(outcomes["matches"]) >= LEAST_MATCHES
