"""Trees of draft tokens."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jitkv import PagedKVCache

from .test_prefixes import text
from .test_steps import CHUNKED, FULL, LATENT, RECURRENT, SINKS, WINDOW
from .toy import Toy

TREE = [-1, 0, 0, 2]


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "jitkv"
        return func(*args, **kwargs or {})


def test_siblings_share_a_position_and_do_not_see_each_other(real_backend):
    toy = Toy([FULL, WINDOW], real_backend.device)
    toy.step({"a": text(1, 20), "b": text(2, 3)})
    step = toy.step({"a": [1, 2], "b": [3, 4, 5]}, pad_to=6, parents={"a": [-1, -1]})
    assert step.positions.tolist() == [20, 20, 3, 4, 5, 0]
    assert (step.tree.dtype, step.tree.tolist()) == (torch.int64, [1, 2, 1, 3, 7, 0])


def test_64_drafts_use_the_sign_bit_and_a_longer_prefill_stays_causal(real_backend):
    toy = Toy([FULL], real_backend.device)
    parents = torch.tensor([-1, *range(62), 0])
    step = toy.step({"a": text(1, 64), "b": text(2, 70)}, parents={"a": parents})
    assert step.tree[63] == 1 - 2**63
    toy.accept({"a": [0, 63]})
    toy.feed("a", [0])


def test_a_padded_step_without_a_tree_leaves_a_causal_mask_for_a_graph():
    cache = PagedKVCache([FULL], 64)
    mask = cache.begin_step({"a": 4}, 4, {"a": TREE}).tree
    assert cache.begin_step({"b": 3}, 4).tree is None
    assert mask.tolist() == [1, 3, 7, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize(("path", "launches"), [([0, 2, 3], 1), ([0, 1], 0), ([], 0)])
def test_accept_moves_a_path_of_all_pools_and_scales_in_one_launch(
    real_backend, dtype, path, launches
):
    toy = Toy([FULL, FULL, LATENT, WINDOW, SINKS, CHUNKED], real_backend.device, dtype)
    toy.step({"a": text(1, 18), "b": text(2, 7)})
    toy.fork("a", "fork")
    toy.step({"a": text(3, 4), "b": text(4, 4)}, parents={"a": TREE, "b": TREE})
    with Launches() as counter:
        toy.accept({"a": path, "b": path})
    assert (counter.count, toy.cache.length("a")) == (launches, 18 + len(path))
    toy.step({"a": [0], "b": [0], "fork": [0]})
    toy.publish("a")
    assert toy.serve([*toy.texts["a"], 0]) == (19 + len(path)) // 4 * 4


def test_accept_needs_no_free_page(real_backend):
    toy = Toy([FULL], real_backend.device, torch.int8, max_tokens=12, max_sequences=1)
    toy.feed("a", text(1, 6))
    toy.step({"a": text(2, 6)}, parents={"a": [-1, -1, 1, 2, 3, 4]})
    toy.accept({"a": [1, 2, 3, 4, 5]})
    toy.feed("a", [0])


def test_accept_ends_the_step_whose_slots_it_moves():
    toy = Toy([FULL])
    step = toy.step({"a": text(1, 4)}, parents={"a": TREE})
    toy.accept({"a": [0, 2]})
    with pytest.raises(ValueError, match="has ended"):
        toy.cache.view(step, 0)


def begin(parents, count=4):
    return lambda cache: cache.begin_step({"b": count}, parents=parents)


REFUSALS = [
    (begin({"c": TREE}), "must name sequences of the step, got 'c'"),
    (begin({"b": [-1, 0]}), "one for each of its 4 tokens"),
    (begin({"b": [-1] * 65}, 65), "at most 64, got 65"),
    (begin({"b": [-1, 1, 0, 0]}), "-1 or an earlier token's index"),
    (begin({"b": [-2, 0, 0, 0]}), r"got \[-2, 0, 0, 0\]"),
    (begin({"b": [-1.0, 0, 0, 2]}), "a list of integers"),
    (lambda c: c.accept("a", [0, 3]), "from parent to child"),
    (lambda c: c.accept("a", [2, 3]), "from a root"),
    (lambda c: c.accept("a", [-4]), r"got \[-4\]"),
    (lambda c: c.accept("a", [0, 4]), r"got \[0, 4\]"),
    (lambda c: c.accept_all({"a": [0], "b": [0]}), "'b' does not end in a tree"),
    (lambda c: c.accept("c", []), "no sequence 'c'"),
    (lambda c: c.begin_step({"a": 1}), "begin_step: .* accept a path first"),
    (lambda c: c.fork("a", "c"), "fork: .* accept a path first"),
    (lambda c: c.truncate("a", 7), "truncate: .* accept a path first"),
    (lambda c: c.offload("a"), "offload: .* accept a path first"),
    (lambda c: c.export("a"), "export: .* accept a path first"),
    (lambda c: c.publish("a", text(1, 9)), "publish: .* accept a path first"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[r[1] for r in REFUSALS])
def test_a_refusal_changes_nothing(call, message):
    toy = Toy([FULL])
    toy.step({"a": text(1, 5), "b": [0]})
    toy.step({"a": text(2, 4)}, parents={"a": TREE})
    before = toy.cache.stats()
    with pytest.raises(ValueError, match=message):
        call(toy.cache)
    assert toy.cache.stats() == before
    toy.accept({"a": [0, 2, 3]})
    toy.step({"a": [0], "b": [0]})


def test_recurrent_layers_take_no_tree():
    with pytest.raises(ValueError, match="recurrent layers"):
        PagedKVCache([FULL, RECURRENT], 16).begin_step({"a": 4}, parents={"a": TREE})
