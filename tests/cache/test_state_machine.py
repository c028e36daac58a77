"""Random histories of a cache, against the dense model."""

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from jitkv import OutOfPages, RecurrentLayer

from .dense import Twin
from .test_copying import COPIERS
from .test_steps import FULL, RECURRENT, SINKS, WINDOW

MAX_TOKENS, MAX_SEQUENCES, MAX_LENGTH, MAX_CHUNK, MAX_ROLLBACK = 80, 4, 60, 12, 2
NAMES = "abcde"

has_resident = precondition(lambda machine: machine.resident)


class Machine(RuleBasedStateMachine):
    def __init__(self, layers, device):
        super().__init__()
        torch.manual_seed(0)
        self.twin = Twin(
            layers, device, max_tokens=MAX_TOKENS, max_sequences=MAX_SEQUENCES,
            max_length=MAX_LENGTH, max_chunk=MAX_CHUNK, max_rollback=MAX_ROLLBACK,
        )  # fmt: skip
        self.cache = self.twin.cache
        self.recurrent = any(isinstance(layer, RecurrentLayer) for layer in layers)
        self.resident, self.away = {}, {}  # name -> length
        self.floor = {}  # name -> a length that truncation is sure to reach

    def pick(self, data, names):
        return data.draw(st.sampled_from(sorted(names)))

    def attempt(self, lengths, call):
        """Whatever keeps to the limits must fit. A refusal must change nothing."""
        before, after = self.cache.stats(), self.resident | lengths
        try:
            call()
        except OutOfPages:
            assert len(after) > MAX_SEQUENCES or sum(after.values()) > MAX_TOKENS
            assert self.cache.stats() == before
            return False
        self.resident = after
        return True

    @rule(
        tokens=st.dictionaries(st.sampled_from(NAMES), st.integers(1, MAX_CHUNK), min_size=1),
        padding=st.none() | st.integers(0, 3),
        repeats=st.integers(1, 3),
    )
    def step(self, tokens, padding, repeats):
        for _ in range(repeats):
            old = {name: self.resident.get(name, 0) for name in tokens if name not in self.away}
            tokens = {name: min(tokens[name], MAX_LENGTH - old[name]) for name in old}
            tokens = {name: count for name, count in tokens.items() if count}
            pad_to = None if padding is None else sum(tokens.values()) + padding
            lengths = {name: old[name] + count for name, count in tokens.items()}
            if self.attempt(lengths, lambda: self.twin.step(tokens, pad_to)):  # noqa: B023
                for name in tokens:
                    self.floor[name] = max(self.floor.get(name, 0), old[name] - MAX_ROLLBACK)

    @has_resident
    @rule(data=st.data(), target_name=st.sampled_from(NAMES))
    def fork(self, data, target_name):
        source = self.pick(data, self.resident)
        if target_name not in self.cache:
            lengths = {target_name: self.resident[source]}
            if self.attempt(lengths, lambda: self.twin.fork(source, target_name)):
                self.floor[target_name] = self.floor[source]

    @has_resident
    @rule(data=st.data())
    def reorder(self, data):
        names = st.sampled_from(sorted(self.resident))
        sources = data.draw(st.dictionaries(names, names))
        self.twin.reorder(sources)
        self.resident |= {target: self.resident[source] for target, source in sources.items()}
        self.floor |= {target: self.floor[source] for target, source in sources.items()}

    @has_resident
    @rule(data=st.data(), back=st.integers(0, 8) | st.integers(0, MAX_LENGTH))
    def truncate(self, data, back):
        name = self.pick(data, self.resident)
        length = max(0, self.resident[name] - back)
        try:
            self.twin.truncate(name, length)
        except ValueError:
            assert length < (self.resident[name] if self.recurrent else self.floor[name])
        else:
            self.resident[name], self.floor[name] = length, min(self.floor[name], length)

    @has_resident
    @rule(data=st.data())
    def offload(self, data):
        name = self.pick(data, self.resident)
        self.cache.offload(name)
        self.away[name] = self.resident.pop(name)

    @precondition(lambda self: self.away)
    @rule(data=st.data())
    def restore(self, data):
        name = self.pick(data, self.away)
        if self.attempt({name: self.away[name]}, lambda: self.cache.restore(name)):
            del self.away[name]

    @precondition(lambda self: self.resident or self.away)
    @rule(data=st.data())
    def free(self, data):
        name = self.pick(data, self.resident | self.away)
        self.twin.free(name)
        for known in (self.resident, self.away, self.floor):
            known.pop(name, None)

    @rule(how=st.sampled_from(sorted(COPIERS)))
    def carry_on_with_a_copy(self, how):
        self.cache = self.twin.cache = COPIERS[how](self.cache)

    @invariant()
    def lengths_agree(self):
        lengths = {name: self.cache.length(name) for name in NAMES if name in self.cache}
        assert lengths == self.resident | self.away

    @invariant()
    def every_page_is_held_or_free(self):
        for index, table in enumerate(self.cache._sequences.tables):
            copying = [each.pages[index] for each in self.cache._transfers.in_flight]
            held = np.concatenate([table.values[table.values >= 0], *copying])
            assert np.array_equal(table.holders[:-1], np.bincount(held, minlength=table.pages))
            free = table._free[: table.free_count]
            assert sorted([*free, *set(held)]) == list(range(table.pages))

    def teardown(self):
        for name in self.resident | self.away:
            self.cache.free(name)
        stats = self.cache.stats()
        assert (stats.used_bytes, stats.offloaded_bytes, stats.sequences) == (0, 0, 0)


@pytest.mark.parametrize(
    "layers", [[FULL, WINDOW, SINKS], [WINDOW, RECURRENT]], ids=["attention", "hybrid"]
)
def test_any_history_matches_the_dense_model_and_leaks_no_page(real_backend, layers):
    examples = settings(max_examples=30, stateful_step_count=40)
    run_state_machine_as_test(lambda: Machine(layers, real_backend.device), settings=examples)
