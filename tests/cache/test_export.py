"""Sequences that travel between caches."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save

from jitkv import AttentionLayer, LatentLayer, OutOfPages, RecurrentLayer, SharedLayer

from .test_prefixes import text
from .test_steps import FULL, SINKS, WINDOW
from .toy import Toy

# Never change these two, or the file: they stand for what users have stored.
STORED = Path(__file__).parent / "export_v1.safetensors"
STORED_LAYERS = [
    AttentionLayer(1, 8, value_size=4, query_heads=2),
    AttentionLayer(2, 4, window=7, sink_tokens=3, query_heads=2),
    LatentLayer(8, 4, query_heads=2),
    RecurrentLayer([(2, 3), ()]),
    SharedLayer(0),
    AttentionLayer(1, 4, chunk=8, query_heads=1),
]


def stored_sequence(device="cpu", **limits):
    toy = Toy(STORED_LAYERS, device, torch.int8, **limits)
    toy.feed("a", text(1, 19), chunk=5)
    return toy


@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_a_stored_export_of_version_1_loads_and_carries_on(real_backend, page_size):
    toy = Toy(STORED_LAYERS, real_backend.device, torch.int8, page_size=page_size)
    stored = load_file(STORED)
    toy.cache.load("b", stored)
    toy.adopt("b", stored_sequence(), "a")
    torch.testing.assert_close(toy.cache.export("b"), stored, rtol=0, atol=0)
    toy.feed("b", text(2, 11), chunk=6)


def test_the_format_is_the_documented_one():
    tensors = stored_sequence().cache.export("a")
    torch.testing.assert_close(tensors, load_file(STORED), rtol=0, atol=0)
    assert {name: list(x.shape) for name, x in tensors.items() if name.startswith("layers.1")} == {
        "layers.1.key": [9, 2, 4], "layers.1.key_scale": [9, 2],
        "layers.1.value": [9, 2, 4], "layers.1.value_scale": [9, 2],
    }  # fmt: skip
    description = json.loads(bytes(tensors["description"].tolist()))
    assert description["first_tokens"] == [0, 13, 0, None, 0, 16]


@pytest.mark.parametrize(
    ("dtype", "layers"),
    [
        (torch.float32, [FULL, SINKS]),
        (torch.bfloat16, [FULL]),
        (torch.float8_e4m3fnuz, [WINDOW]),
        ("fp8_ds_mla", [LatentLayer(query_heads=4)]),
    ],
    ids=lambda value: None if isinstance(value, list) else str(value),
)
@pytest.mark.parametrize("length", [0, 23])
def test_every_format_travels_through_safetensors(real_backend, dtype, layers, length):
    here, there = Toy(layers, real_backend.device, dtype), Toy(layers, "cpu", dtype, page_size=3)
    here.feed("a", text(1, 23), chunk=8)
    here.truncate("a", length)
    resident = here.cache.export("a")
    here.cache.offload("a")
    assert save(here.cache.export("a")) == save(resident)
    there.cache.load("b", load(save(resident)))
    there.adopt("b", here, "a")
    there.feed("b", [0])


def test_an_export_is_not_a_view_of_the_cache():
    toy = stored_sequence()
    toy.cache.offload("a")
    for tensor in toy.cache.export("a").values():
        tensor.zero_()
    toy.cache.restore("a")
    toy.feed("a", [0])


def test_tokens_that_the_export_lacks_are_never_resumed_from_or_published():
    here, there = Toy([SINKS]), Toy([SINKS], page_size=8, max_rollback=8)
    here.feed("a", text(1, 20), chunk=1)
    there.cache.load("a", here.cache.export("a"))  # tokens 0 to 2, and 14 to 19
    there.adopt("a", here, "a")
    there.cache.offload("a")
    there.cache.restore("a")
    for length in (19, 6):
        with pytest.raises(ValueError, match="has given back"):
            there.truncate("a", length)
    there.publish("a")
    assert there.serve(text(1, 21)) == 0


def test_a_loaded_sequence_publishes_under_its_salt():
    here, there = Toy([FULL]), Toy([FULL])
    here.feed("a", text(1, 8))
    there.cache.load("a", here.cache.export("a"), salt="x")
    there.cache.publish("a", text(1, 8))
    assert [there.cache.match(salt, text(1, 9), salt) for salt in (None, "x")] == [0, 8]


def described(**changes):
    def change(tensors):
        description = json.loads(bytes(tensors["description"].tolist())) | changes
        return tensors | {"description": torch.tensor([*json.dumps(description).encode()]).byte()}

    return change


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name))}


def without(name):
    return lambda tensors: {key: x for key, x in tensors.items() if key != name}


DAMAGE = [
    (changed("version", lambda x: x + 1), "version must be 1, got 2; it is from a newer jitkv"),
    (changed("version", lambda x: x.float()), "'version' must be a tensor of torch.int64"),
    (without("version"), "incomplete: it lacks 'version'"),
    (without("description"), "lacks 'description'"),
    (without("layers.5.value_scale"), "lacks 'layers.5.value_scale'"),
    (without("layers.3.state.1"), "lacks 'layers.3.state.1'"),
    (changed("description", lambda x: x[:-9]), "description is cut or damaged"),
    (changed("description", lambda x: x.new_tensor([*b"[]"])), "description is damaged"),
    (changed("layers.2.key", lambda x: x[:-1]), r"must be torch.uint8 \[19, 12\].* \[18, 12\]"),
    (changed("layers.0.key_scale", lambda x: x.half()), "got torch.float16"),
    (changed("layers.0.key", lambda x: x.numpy()), "got ndarray"),
    (changed("layers.4.key", lambda _: torch.ones(1)), "has 'layers.4.key'"),
    (described(dtype="float8_e5m2"), "dtype must be this cache's int8, got float8_e5m2"),
    (described(layers=[]), "this cache's 6 layers, got 0"),
    (described(length=2**40), r"more than max_length \(256\)"),
    (described(length="19"), "must be a count of tokens"),
    (described(length=20, first_tokens=[0, 14, 0, None, 0, 16]), "as its description says"),
    (described(first_tokens=[0, 14, 0, None, 0, 16]), "from 13 or earlier"),
    (described(first_tokens=None), "got first_tokens None"),
    (lambda tensors: str(STORED), "must be a dict from export, got str"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE, ids=[d[1] for d in DAMAGE])
def test_a_damaged_export_is_refused_with_the_cause_and_changes_nothing(damage, message):
    cache = Toy(STORED_LAYERS, dtype=torch.int8).cache
    before = cache.stats()
    with pytest.raises(ValueError, match=message):
        cache.load("a", damage(load_file(STORED)))
    assert (cache.stats(), cache.sequences) == (before, ())


@pytest.mark.parametrize(
    "layer", [WINDOW, AttentionLayer(4, 16), AttentionLayer(2, 32, chunk=64), LatentLayer(32, 32)]
)
def test_another_models_export_is_refused(layer):
    toy = Toy([FULL])
    toy.feed("a", [0])
    with pytest.raises(ValueError, match=r"layer 0 must be \{.*\}, got \{'type': 'attention'"):
        Toy([layer]).cache.load("a", toy.cache.export("a"))


def test_a_load_needs_a_new_name_and_room():
    toy = stored_sequence(max_tokens=24, max_sequences=2)
    before = toy.cache.stats()
    with pytest.raises(ValueError, match="'a' already"):
        toy.cache.load("a", load_file(STORED))
    with pytest.raises(OutOfPages, match="need 5 more pages, and 2 of 7"):
        toy.cache.load("b", load_file(STORED))
    assert toy.cache.stats() == before
