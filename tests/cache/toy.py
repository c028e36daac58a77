"""A model whose keys, values and states depend on every earlier token, and on its weights."""

import functools
import zlib
from collections import deque

import numpy as np
import torch

from jitkv import LatentLayer, PagedKVCache, RecurrentLayer, SharedLayer

from .dense import SCALE, as_stored, dense_attention

FEATURES = 509


@functools.cache
def features(seed, *shape):
    """The same in every version of torch, since a stored export holds some."""
    values = np.random.RandomState(seed).standard_normal((FEATURES, *shape))
    return torch.from_numpy(values).float()


def mix(history, token):
    return (history * 1_000_003 + token + (token >> 32) + 1) % (2**61 - 1)


class Toy:
    """Runs a cache as an engine would, and compares every output with a cold run's."""

    def __init__(self, layers, device="cpu", dtype=torch.float32, **limits):
        limits = {"max_tokens": 256, "max_sequences": 6, "page_size": 4, **limits}
        self.cache = PagedKVCache(layers, dtype=dtype, device=device, **limits)
        self.input_dtype = (
            torch.bfloat16 if dtype in ("fp8_ds_mla", torch.bfloat16) else torch.float32
        )
        self.weights = 0
        self.texts = {}  # name -> token ids
        self.histories = {}  # name -> a hash of the salt, and then of the text up to each token
        self.trees = {}  # name -> the token ids of its drafts, and the history of each

    def _extended(self, history, tokens):
        history = list(history)
        for token in tokens:
            history.append(mix(history[-1], token + 7919 * self.weights))
        return history

    def _start(self, name, tokens, salt):
        self.texts[name] = list(tokens)
        self.histories[name] = self._extended([zlib.crc32(repr(salt).encode())], tokens)

    # What an engine does

    def match(self, name, tokens, salt=None):
        hit = self.cache.match(name, tokens, salt)
        assert hit == self.cache.length(name) < len(tokens)
        self._start(name, [int(token) for token in tokens[:hit]], salt)
        return hit

    def feed(self, name, tokens, chunk=None, publish=False):
        tokens = list(tokens)
        for start in range(0, len(tokens), chunk or len(tokens)):
            self.step({name: tokens[start:][:chunk]})
            if publish:
                self.publish(name)

    def serve(self, tokens, salt=None, chunk=None):
        """One request from start to end. Returns its hit."""
        hit = self.match("request", tokens, salt)
        self.feed("request", tokens[hit:], chunk, publish=True)
        self.free("request")
        return hit

    def publish(self, name):
        self.cache.publish(name, self.texts[name])

    def new_weights(self):
        self.weights += 1
        self.cache.forget_prefixes()

    def free(self, name):
        self.cache.free(name)
        del self.texts[name], self.histories[name]
        self.trees.pop(name, None)

    def fork(self, source, target):
        self.cache.fork(source, target)
        self.adopt(target, self, source)

    def reorder(self, sources):
        self.cache.reorder(sources)
        for known in (self.texts, self.histories):
            known |= {target: known[source] for target, source in sources.items()}
        self.trees = {name: tree for name, tree in self.trees.items() if name not in sources}

    def adopt(self, name, other, source):
        self.texts[name], self.histories[name] = other.texts[source], other.histories[source]

    def truncate(self, name, length):
        self.cache.truncate(name, length)
        self.texts[name] = self.texts[name][:length]
        self.histories[name] = self.histories[name][: length + 1]
        self.trees.pop(name, None)

    def accept(self, paths):
        if len(paths) == 1:
            self.cache.accept(*next(iter(paths.items())))
        else:
            self.cache.accept_all(paths)
        for name, path in paths.items():
            tokens, histories = self.trees.pop(name)
            self.texts[name] = self.texts[name] + [tokens[index] for index in path]
            if path:
                self.histories[name] = histories[path[-1]]

    def step(self, tokens, pad_to=None, parents=None):
        """`tokens` has each sequence's new token ids."""
        step = self.cache.begin_step(
            {name: len(ids) for name, ids in tokens.items()}, pad_to, parents
        )
        self.run(step, tokens, parents or {})
        return step

    def run(self, step, tokens, parents=()):
        # Each run of rows is some last tokens of one history: a sequence's, or one draft's.
        runs = []
        for name, ids in tokens.items():
            if name not in self.texts:
                self._start(name, [], None)
            if name in parents:
                histories = []
                for token, parent in zip(ids, parents[name], strict=True):
                    before = histories[parent] if parent >= 0 else self.histories[name]
                    histories.append(self._extended(before, [token]))
                self.trees[name] = list(ids), histories
                runs += [(history[1:], 1) for history in histories]
            else:
                self.texts[name] = self.texts[name] + list(ids)
                self.histories[name] = self._extended(self.histories[name], ids)
                runs.append((self.histories[name][1:], len(ids)))
        positions = [p for history, count in runs for p in range(len(history))[-count:]]
        assert step.positions[: len(positions)].tolist() == positions
        runs = [(torch.tensor(history) % FEATURES, count) for history, count in runs]
        for number, layer in enumerate(self.cache.layers):
            (self._recur if isinstance(layer, RecurrentLayer) else self._attend)(step, number, runs)

    # The layers

    def _recur(self, step, number, runs):
        """A state is the sum of its tokens' features, in whole numbers."""
        states, indices = self.cache.state(step, number)
        for seed, state in enumerate(states):
            table = features(seed, *state.shape[1:]).mul(4).round().to(state.dtype)
            for index, (history, count) in zip(indices.tolist(), runs, strict=False):
                state[index] += table[history[-count:]].sum(0).to(state.device)
                assert torch.equal(state[index].cpu(), table[history].sum(0))

    def _attend(self, step, number, runs):
        cache, source = self.cache, number
        while isinstance(cache.layers[source], SharedLayer):
            source = cache.layers[source].source
        layer = cache.layers[source]
        if isinstance(layer, LatentLayer):
            shapes = [(1, layer.latent_size + layer.rotary_size)]
        else:
            shapes = [
                (layer.heads, n) for n in (layer.head_size, layer.value_size or layer.head_size)
            ]
        tables = [features(2 * source + n, *shape) / 2 for n, shape in enumerate(shapes)]
        tables = [table.to(self.input_dtype) for table in tables]
        queries = features(100 + number, layer.query_heads, shapes[0][1]).to(self.input_dtype)
        new = torch.zeros(len(step.positions), dtype=torch.int64)
        real = torch.cat([new[:0], *(history[-count:] for history, count in runs)])
        new[: len(real)] = real

        if source == number:
            cache.write(step, number, *(table[new].to(cache.device) for table in tables))
        out = cache.attend(step, number, queries[new].to(cache.device), SCALE).cpu()

        row, tolerance = 0, 1e-4 if self.input_dtype == torch.float32 else 6e-2
        for history, count in runs:
            key, *others = (as_stored(x[history], cache.dtype, i) for i, x in enumerate(tables))
            value = others[0] if others else key[..., : layer.latent_size]
            expected = dense_attention(queries[history[-count:]], key, value, layer, SCALE)
            assert (out[row : row + count] - expected).abs().max() <= tolerance
            row += count


class LateSideStream:
    """A side stream for the CPU, whose copies run as late as they may: when they are waited for."""

    def __init__(self):
        self.in_flight, self.issued = deque(), 0

    def run(self, copy, tensors):
        self.issued += 1
        self.in_flight.append((self.issued, copy))
        return self.issued

    def wait(self, ticket):
        while self.in_flight and self.in_flight[0][0] <= ticket:
            self.in_flight.popleft()[1]()

    def synchronize(self):
        self.wait(self.issued)


def with_late_copies(toy):
    if toy.cache.device.type == "cpu":
        toy.cache._transfers.side = LateSideStream()
    return toy
