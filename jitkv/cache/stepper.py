"""Begins steps, and knows whether the current one may still write and whether it has run."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .append import Placement, Plan, append, plan_append
from .drafts import Indices, plan_trees
from .indices import StepBuilder
from .layers import SharedLayer, require_integers
from .limits import require_at_most
from .sequences import Sequences
from .step import Step
from .storage import Storage
from .tiers import Tiers
from .transfers import Transfers, copy_pages


@dataclass
class _Progress:
    """Of one layer. torch.compile replays a store to it with no guard, unlike one to a list."""

    is_written: bool = False  # in this step, by `write`, `view` or `state`


class Stepper:
    def __init__(
        self, sequences: Sequences, storage: Storage, tiers: list[Tiers], transfers: Transfers
    ) -> None:
        self._sequences, self._storage = sequences, storage
        self._tiers, self._transfers = tiers, transfers
        self.builder = StepBuilder(sequences, storage)
        layers = storage.blueprint.layers
        self._progress = [_Progress() for _ in layers]
        pairs = zip(self._progress, layers, strict=True)
        self._to_write = [each for each, layer in pairs if not isinstance(layer, SharedLayer)]
        self.count = 0
        self.step: Step | None = None
        self._plan: Plan | None = None
        self._lost_pages = False
        # Where the step's tokens start in each sequence that has them, forks included. Made lazily.
        self._starts: dict[Hashable, int] | None = None
        self._recorded_sizes: set[int] = set()  # padded sizes that a CUDA graph may serve

    def __getstate__(self) -> dict[str, object]:
        """A copy has no current step, and no graph."""
        unwritten = {} if self._has_run() else self._pending()
        ended: dict[str, object] = {
            "step": None,
            "_plan": None,
            "_starts": None,
            "_recorded_sizes": set(),
        }
        return {**vars(self), **ended, "_lost_pages": False, "unwritten": unwritten}

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state)
        self._give_up(vars(self).pop("unwritten"))

    def begin(
        self,
        tokens: Mapping[Hashable, int],
        pad_to: int | None,
        parents: Mapping[Hashable, Indices] | None,
    ) -> Step:
        sequences, names = self._sequences, tuple(tokens)
        if pad_to is not None:
            require_integers("begin_step", 0, pad_to=pad_to)
            require_at_most("begin_step", "pad_to", pad_to, sequences.max_step_tokens)
            pad_to = int(pad_to)
        plan = plan_append(sequences, tokens)
        if pad_to is not None and plan.tokens > pad_to:
            raise ValueError(
                f"begin_step: pad_to must be at least the step's {plan.tokens} tokens, got {pad_to}"
            )
        if parents and self._storage.states:
            raise ValueError(
                "begin_step: recurrent layers hold one state for each sequence, so they take no "
                "parents; fork before the step instead"
            )
        drafts, tree = ({}, None) if parents is None else plan_trees(names, plan, parents)
        frame = self.builder.prepare(plan, pad_to)
        self.end()

        placed = append(sequences, plan)
        sequences.drafts.update(drafts)
        self._prepare_memory(plan, placed)
        self.step = self.builder.build(names, plan, placed, tree, frame, pad_to)
        self._plan = plan
        for progress in self._to_write:
            progress.is_written = False
        self.count += 1
        return self.step

    def _prepare_memory(self, plan: Plan, placed: Placement) -> None:
        self._transfers.wait_for_rows(plan.rows)
        for table, tiers, (originals, copies) in zip(
            self._sequences.tables, self._tiers, placed.copies, strict=True
        ):
            if tiers.device.evicted or self._transfers.side.in_flight:
                tiers.before_writing(table.values[placed.entries])
            if len(copies):
                copy_pages(tiers.memory.tensors, originals, tiers.memory.tensors, copies)
        if plan.started:
            self._storage.zero_states(plan.started)

    # The forward pass

    def capturing(self) -> bool:
        return self._storage.on_gpu and torch.cuda.is_current_stream_capturing()

    def check(self, call: str, step: Step) -> None:
        if not step._valid:
            raise ValueError(
                f"{call}: step must be this cache's current step, got one that a later "
                "begin_step, accept, fork, reorder, match, load, offload or restore has ended"
            )
        # Comparing the steps themselves would tie a compiled graph to one of them.
        if self.step is None or step.positions is not self.step.positions:
            raise ValueError(f"{call}: step must be this cache's current step, got another cache's")
        if not step._can_be_captured and not torch.compiler.is_compiling() and self.capturing():
            raise ValueError(
                f"{call}: a captured step needs pad_to, as the tables of other steps move when "
                "their sequences grow"
            )

    def prefixes(self, step: Step, table: int) -> Tensor | None:
        """For `attend`. A graph also serves later steps, so this one's pages cannot decide."""
        groups = step._groups
        if groups is None or groups.table != table:
            return None
        in_graph = torch.compiler.is_compiling() or self.capturing()
        return groups.prefixes if (groups.serve_graphs if in_graph else groups.are_found) else None

    def note_write(self, step: Step, layer: int) -> None:
        self._progress[layer].is_written = True
        # Compiled code may be captured later, without coming by here.
        if self._storage.on_gpu if torch.compiler.is_compiling() else self.capturing():
            step._is_recorded = True

    # What has been written

    def _was_seen_to_run(self) -> bool:
        return self.step is None or all([each.is_written for each in self._to_write])

    def _has_run(self) -> bool:
        """A graph's replay leaves no trace, so a step that one could serve is taken on trust."""
        step = self.step
        if step is None or self._was_seen_to_run():
            return True
        return step._pad_to in self._recorded_sizes and not any(
            each.is_written for each in self._to_write
        )

    def _pending(self) -> dict[Hashable, int]:
        if self._starts is None:
            assert self.step is not None and self._plan is not None
            self._starts = dict(zip(self.step.sequences, self._plan.before.tolist(), strict=True))
        return self._starts

    def written(self, call: str, name: Hashable) -> int:
        """How many of a sequence's tokens every layer has."""
        sequences = self._sequences
        length = sequences.length(call, name)
        if name in sequences.swapped:
            return min(length, sequences.swapped[name].first_unwritten)
        length = min(length, int(sequences.first_unwritten[sequences.rows[name]]))
        return length if self._has_run() else min(length, self._pending().get(name, length))

    def _give_up(self, starts: Mapping[Hashable, int]) -> None:
        rows = np.array([self._sequences.rows[name] for name in starts], np.int64)
        self._mark_unwritten(rows, np.array([*starts.values()], np.int64))

    def _mark_unwritten(self, rows: np.ndarray, starts: np.ndarray) -> None:
        first = self._sequences.first_unwritten
        first[rows] = np.minimum(first[rows], starts)

    # What ends a step

    def end(self) -> None:
        if self.step is None or self._plan is None:
            return
        if not self._has_run():
            if self._starts is None:
                self._mark_unwritten(self._plan.rows, self._plan.before)
            else:
                self._give_up(self._starts)
        if self.step._is_recorded and self.step._pad_to is not None:
            self._recorded_sizes.add(self.step._pad_to)
        self.step._valid = False
        self.step, self._plan, self._starts, self._lost_pages = None, None, None, False

    def note_cut(self, lengths: Mapping[Hashable, int]) -> None:
        """Some sequences have given up pages."""
        if self.step is None:
            return
        starts = self._pending()
        for name, length in lengths.items():
            self._lost_pages |= name in starts
            if name in starts and length <= starts[name]:
                del starts[name]

    def note_share(self, sources: Mapping[Hashable, Hashable]) -> None:
        if self.step is None:
            return
        starts, lost_before = self._pending(), self._lost_pages
        inherited = {name: starts[of] for name, of in sources.items() if of in starts}
        involved = bool(inherited) or not starts.keys().isdisjoint(sources)
        self.note_cut({name: 0 for name, of in sources.items() if name != of})
        starts.update(inherited)
        # Forks share the pages that the step will write, but get copies of the states.
        if lost_before or (involved and self._storage.states and not self._was_seen_to_run()):
            self.end()

    def note_reuse(self) -> None:
        """A step whose memory may have gone to another sequence must not write any more."""
        if self._lost_pages:
            self.end()

    def note_copy(self, names: Iterable[Hashable]) -> None:
        """A copy made before the step has run would miss what the step writes."""
        if not self._was_seen_to_run() and not self._pending().keys().isdisjoint(names):
            self.end()

    def note_move(self, names: Iterable[Hashable]) -> None:
        """The step's slots no longer hold these sequences' tokens."""
        if self.step is not None and (
            self._lost_pages or not self._pending().keys().isdisjoint(names)
        ):
            self.end()
