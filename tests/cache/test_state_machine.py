"""Random histories of a cache. Every output must equal a cold run's."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from jitkv import AttentionLayer, OutOfPages, RecurrentLayer, SharedLayer

from .test_copying import COPIERS
from .test_steps import CHUNKED, FULL, LATENT, RECURRENT, SINKS, WINDOW
from .toy import Toy, with_late_copies

MAX_TOKENS, MAX_SEQUENCES, MAX_LENGTH, MAX_CHUNK, MAX_ROLLBACK = 80, 4, 60, 12, 2
NAMES, SALTS = "abcde", (None, None, None, "x")
RULES = {
    "step": 12, "give_up_a_step": 1, "match": 8, "publish": 8, "new_weights": 0.2, "fork": 2,
    "reorder": 1, "truncate": 3, "draft": 3, "accept": 6, "offload": 2, "restore": 3, "free": 6,
    "travel": 2, "carry_on_with_a_copy": 0.5,
}  # fmt: skip


class Machine:
    """Each rule makes one call, if there is a sequence that it suits."""

    def __init__(self, layers, device, seed, dtype=torch.float32, host_bytes=0):
        self.random = random.Random(seed)
        limits = {"max_tokens": MAX_TOKENS, "max_length": MAX_LENGTH, "dtype": dtype}
        self.toy = Toy(
            layers, device, max_sequences=MAX_SEQUENCES, max_chunk=MAX_CHUNK,
            max_rollback=MAX_ROLLBACK, host_bytes=host_bytes, **limits,
        )  # fmt: skip
        with_late_copies(self.toy)
        self.abroad = Toy(layers, device, page_size=self.random.choice([1, 3, 16]), **limits)
        self.recurrent = any(isinstance(layer, RecurrentLayer) for layer in layers)
        self.resident, self.away = {}, {}  # name -> length
        self.floor = {}  # name -> a length that truncation is sure to reach
        self.salts, self.parents = {}, {}
        self.published = [([], None)]
        self.seen = Counter()

    @property
    def cache(self):
        return self.toy.cache

    @property
    def settled(self):
        return [name for name in self.resident if name not in self.toy.trees]

    @property
    def unused(self):
        return [name for name in NAMES if name not in self.cache]

    def pick(self, names):
        """Zero or one of them."""
        return self.random.sample(sorted(names), min(1, len(names)))

    def some(self, names):
        return self.random.sample(names, self.random.randint(0, len(names)))

    def tokens(self, count):
        """Few different ones, so that prompts often share a prefix."""
        return self.random.choices([0, 1], [9, 1], k=count)

    def attempt(self, lengths, call):
        """Whatever keeps to the limits must fit. A refusal must change nothing."""
        before, after = self.cache.stats(), self.resident | lengths
        try:
            call()
        except OutOfPages as error:
            assert len(after) > MAX_SEQUENCES or sum(after.values()) > MAX_TOKENS
            assert error.needed > error.free
            assert self.cache.stats() == before
            self.seen["refusals"] += 1
            return False
        self.resident = after
        return True

    def append(self, counts, parents=None):
        old = {name: self.resident.get(name, 0) for name in counts}
        counts = {name: min(count, MAX_LENGTH - old[name]) for name, count in counts.items()}
        tokens = {name: self.tokens(count) for name, count in counts.items() if count}
        counts = {name: len(ids) for name, ids in tokens.items()}
        if parents is not None:
            parents = {name: parents[name][: counts[name]] for name in parents.keys() & counts}
            self.parents |= parents
        pad_to = self.random.choice([None, sum(counts.values()) + self.random.randint(0, 3)])
        before, fits = self.cache.stats(), self.cache.fits(counts)
        assert self.cache.stats() == before
        lengths = {name: old[name] + count for name, count in counts.items()}
        assert fits == self.attempt(lengths, lambda: self.toy.step(tokens, pad_to, parents))
        for name in counts if fits else ():
            self.floor[name] = max(self.floor.get(name, 0), old[name] - MAX_ROLLBACK)
            self.salts.setdefault(name, None)

    def step(self):
        names = self.some(self.settled + self.pick(self.unused))
        most = self.random.choice([1, 4, MAX_CHUNK])
        self.append({name: self.random.randint(1, most) for name in names})

    def give_up_a_step(self):
        for name in self.pick(self.settled):
            length = self.resident[name]
            if not self.cache.fits({name: 5}):
                return
            self.cache.begin_step({name: 5})
            if self.random.random() < 0.5:
                self.toy.step({})
            with pytest.raises(ValueError, match="not every layer has written"):
                self.cache.publish(name, self.toy.texts[name] + [0] * 5)
            if self.recurrent:
                self.forget(name)
            else:
                self.toy.truncate(name, length)
                self.floor[name] = max(self.floor[name], length - MAX_ROLLBACK)

    def match(self):
        for name in self.pick(self.unused):
            text, salt = self.random.choice(self.published[-12:])
            text = text[: self.random.choice([MAX_LENGTH, self.random.randint(0, MAX_LENGTH)])]
            text = (text + self.tokens(self.random.randint(1, 8)))[:MAX_LENGTH]
            salt = self.random.choice([salt, salt, *SALTS])
            on_host = self.cache.stats().host_cached_bytes
            if self.attempt({name: 0}, lambda: self.toy.match(name, text, salt)):  # noqa: B023
                self.resident[name] = hit = self.cache.length(name)
                self.floor[name], self.salts[name] = max(0, hit - MAX_ROLLBACK), salt
                self.seen["hits"] += hit > 0
                self.seen["returns"] += self.cache.stats().host_cached_bytes != on_host

    def publish(self):
        for name in self.pick(self.settled):
            self.toy.publish(name)
            self.published.append((self.toy.texts[name], self.salts[name]))

    def new_weights(self):
        self.toy.new_weights()
        self.abroad.weights = self.toy.weights
        assert self.cache.stats().cached_bytes == self.cache.stats().host_cached_bytes == 0
        self.published = [([], None)]
        # They must not travel: a loaded sequence publishes.
        self.salts |= {name: "stale" for name in self.cache.sequences if self.cache.length(name)}

    def inherit(self, sources):
        for known in (self.resident, self.floor, self.salts):
            known |= {target: known[source] for target, source in sources.items()}

    def fork(self):
        for source, target in zip(self.pick(self.settled), self.pick(self.unused), strict=False):
            lengths = {target: self.resident[source]}
            if self.attempt(lengths, lambda: self.toy.fork(source, target)):  # noqa: B023
                self.inherit({target: source})

    def reorder(self):
        if self.settled:
            sources = {
                name: self.random.choice(self.settled) for name in self.some([*self.resident])
            }
            self.toy.reorder(sources)
            self.inherit(sources)

    def truncate(self):
        for name in self.pick(self.resident):
            back = self.random.randint(0, self.random.choice([8, MAX_LENGTH]))
            length = max(0, len(self.toy.texts[name]) - back)
            try:
                self.toy.truncate(name, length)
            except ValueError:
                assert length < (self.resident[name] if self.recurrent else self.floor[name])
            else:
                self.resident[name], self.floor[name] = length, min(self.floor[name], length)

    def draft(self):
        if not self.recurrent:
            counts = {name: self.random.randint(1, 9) for name in self.some(self.settled)}
            parents = {
                name: [self.random.randint(max(-1, n - 3), n - 1) for n in range(counts[name])]
                for name in self.some([*counts])
            }
            self.append(counts, parents)

    def accept(self):
        paths = {name: [] for name in self.some([*self.toy.trees])}
        for name, path in paths.items():
            assert not self.cache.fits({name: 1})
            node = self.random.randint(-1, len(self.parents[name]) - 1)
            while node >= 0:
                path.insert(0, node)
                node = self.parents[name][node]
        self.toy.accept(paths)
        self.resident |= {name: len(self.toy.texts[name]) for name in paths}

    def offload(self):
        for name in self.pick(self.settled):
            self.cache.offload(name)
            self.away[name] = self.resident.pop(name)

    def restore(self):
        for name in self.pick(self.away):
            if self.attempt({name: self.away[name]}, lambda: self.cache.restore(name)):  # noqa: B023
                del self.away[name]

    def forget(self, name):
        self.toy.free(name)
        for known in (self.resident, self.away, self.floor, self.salts):
            known.pop(name, None)

    def free(self):
        for name in self.pick(self.resident | self.away):
            self.forget(name)

    def travel(self):
        """To a cache with other pages, and back under another name."""
        for name, new in zip(self.pick([*self.settled, *self.away]), self.unused, strict=False):
            if (salt := self.salts[name]) == "stale":
                return
            self.abroad.cache.load("guest", self.cache.export(name))
            self.abroad.adopt("guest", self.toy, name)
            if self.cache.length(name) < MAX_LENGTH and self.random.random() < 0.5:
                self.abroad.step({"guest": self.tokens(1)})
            tensors, length = self.abroad.cache.export("guest"), self.abroad.cache.length("guest")
            if self.attempt({new: length}, lambda: self.cache.load(new, tensors, salt)):  # noqa: B023
                self.toy.adopt(new, self.abroad, "guest")
                self.floor[new], self.salts[new] = length, salt
            self.abroad.free("guest")

    def carry_on_with_a_copy(self):
        self.toy.cache = COPIERS[self.random.choice(sorted(COPIERS))](self.cache)
        with_late_copies(self.toy)

    def check(self):
        lengths = {name: self.cache.length(name) for name in self.cache.sequences}
        assert lengths == self.resident | self.away
        sequences = self.cache._sequences
        for table in sequences.tables:
            rows = [table.row(row, sequences.lengths[row]) for row in sequences.rows.values()]
            entries = np.concatenate([[-1], *rows])
            held = np.bincount(entries[entries >= 0], minlength=table.allocator.pages + 1)
            assert np.array_equal(table.allocator.ref_counts, held)
        for tiers in self.cache._prefixes.kinds:
            for allocator in filter(None, (tiers.device, tiers.host)):
                check_every_page_is_in_one_place(allocator)

    def run(self, calls):
        for rule in self.random.choices([*RULES], [*RULES.values()], k=calls):
            getattr(self, rule)()
            self.check()
        self.seen["evictions"] = self.cache.stats().evictions
        for name in self.cache.sequences:
            self.forget(name)
        self.cache.forget_prefixes()
        stats = self.cache.stats()
        assert (stats.used_bytes, stats.cached_bytes, stats.offloaded_bytes) == (0, 0, 0)
        return self.seen


def check_every_page_is_in_one_place(allocator):
    free = allocator._free.peek(len(allocator._free))
    assert sorted([*free, *allocator.with_contents()]) == list(range(allocator.pages))
    assert allocator.has_shared_pages == (allocator.ref_counts > 1).any()
    assert allocator.cached_count == (allocator.published & (allocator.ref_counts == 0)).sum()
    pages = np.arange(allocator.pages)
    assert np.array_equal(allocator.find(allocator.ids[pages]), pages)
    assert len(allocator._copied_in) == allocator._is_copied_in.sum()
    assert not allocator.published[free].any()


MODELS = {
    "attention": ([FULL, WINDOW, SINKS, SharedLayer(1)], {}),
    "hybrid": ([WINDOW, RECURRENT, LATENT], {}),
    "windows": (
        [CHUNKED, AttentionLayer(2, 32, window=1, query_heads=4), SINKS],
        {"dtype": torch.int8},
    ),
    "recurrent": ([RECURRENT], {}),
}


@pytest.mark.parametrize("has_host_tier", [False, True], ids=["device", "host tier"])
@pytest.mark.parametrize("model", MODELS)
def test_any_history_matches_a_cold_run_and_leaks_no_page(real_backend, model, has_host_tier):
    (layers, options), seen = MODELS[model], Counter()
    host_bytes = has_host_tier * Toy(layers, "meta", max_tokens=80, **options).cache.stats().bytes
    for seed in range(2):
        seen += Machine(layers, real_backend.device, seed, host_bytes=host_bytes, **options).run(
            500
        )
    assert seen["hits"] and seen["evictions"] and seen["refusals"]
    # A checkpoint that is used stays on the host, so only pages are seen to return.
    assert bool(seen["returns"]) == (has_host_tier and model != "recurrent")
