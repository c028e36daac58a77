"""A model of the cache that keeps every token of every sequence in plain tensors."""

import torch

from jitkv import LatentLayer, PagedKVCache, RecurrentLayer, reference

SCALE = 0.2


def dense_attention(query, key, value, layer, softmax_scale, softcap=None, sinks=None, window=None):
    """The last `len(query)` tokens attend, in float64."""
    group = query.shape[1] // key.shape[1]
    key, value = (x.double().repeat_interleave(group, 1) for x in (key, value))
    logits = torch.einsum("qhd,khd->hqk", query.double(), key) * softmax_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    position = torch.arange(len(key))
    distance = position[-len(query) :, None] - position
    near = distance < (window or layer.window or len(key))
    visible = (distance >= 0) & (near | (position < layer.sink_tokens))
    if layer.chunk:
        visible &= position[-len(query) :, None] // layer.chunk == position // layer.chunk
    logits = logits.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        extra = sinks.cpu().double()[:, None, None].expand(-1, len(query), 1)
        logits = torch.cat([logits, extra], -1)
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., : len(key)], value)


def as_stored(rows, dtype, is_value=False):
    """What a cache of this dtype gives back."""
    if "," in str(dtype):
        name = dtype.split(",")[is_value]
        dtype = name if name in ("int4", "nvfp4") else getattr(torch, name)
    if dtype == "int4":
        return reference.unpack_int4(*reference.pack_int4(rows))
    if dtype == "nvfp4":
        return reference.unpack_nvfp4(*reference.pack_nvfp4(rows))
    if dtype == "fp8_ds_mla":
        return reference.formats.unpack_ds_mla(reference.formats.pack_ds_mla(rows))
    if dtype.itemsize > 1:
        return rows.to(dtype).float()
    scale = reference.computed_scale(rows, reference.formats.LARGEST[dtype])[..., None]
    return reference.dequantize(reference.quantize(rows, dtype, scale), scale)


class Twin:
    """Does everything to a cache and to the dense model, and compares what they compute."""

    def __init__(self, layers, device="cpu", dtype=torch.float32, input_dtype=None, **limits):
        limits = {"max_tokens": 512, "max_sequences": 6, "page_size": 4, **limits}
        self.cache = PagedKVCache(layers, dtype=dtype, device=device, **limits)
        self.input_dtype = input_dtype or dtype
        self.dense = {}  # name -> for each layer, (key, value) or the states

    def random(self, *shape):
        return torch.randn(shape).to(self.input_dtype)

    def step(self, tokens, pad_to=None, **options):
        step = self.cache.begin_step(tokens, pad_to)
        self.run(step, tokens, **options)
        return step

    def run(self, step, tokens, **options):
        ends = torch.tensor([0, *map(int, tokens.values())]).cumsum(0).tolist()
        rows = {name: slice(*ends[i : i + 2]) for i, name in enumerate(tokens)}
        for name in tokens:
            self.dense[name] = dict(self.dense.get(name, {}))  # forks share the old one
        for number, layer in enumerate(self.cache.layers):
            if isinstance(layer, RecurrentLayer):
                self._recur(step, number, rows)
            else:
                self._attend(step, number, rows, {"softmax_scale": SCALE, **options})

    def _recur(self, step, number, rows):
        states, indices = self.cache.state(step, number)
        updates = [torch.randn(len(indices), *s.shape[1:]).to(s.dtype) for s in states]
        before = [state[indices].cpu() for state in states]
        for state, update in zip(states, updates, strict=True):
            state[indices] = state[indices] + update.to(state.device)
        for request, name in enumerate(rows):
            expected = self.dense[name].get(number) or [torch.zeros_like(x[0]) for x in before]
            torch.testing.assert_close([x[request] for x in before], expected, rtol=0, atol=0)
            self.dense[name][number] = [
                a + b[request] for a, b in zip(expected, updates, strict=True)
            ]

    def _attend(self, step, number, rows, options):
        layer, count = self.cache.layers[number], len(step.positions)
        if isinstance(layer, LatentLayer):
            inputs = [self.random(count, size) for size in (layer.latent_size, layer.rotary_size)]
            key = self._as_stored(torch.cat(inputs, -1)[:, None])
            value = key[..., : layer.latent_size]
        else:
            sizes = (layer.head_size, layer.value_size or layer.head_size)
            inputs = [self.random(count, layer.heads, size) for size in sizes]
            key, value = map(self._as_stored, inputs)
        query = self.random(count, layer.query_heads or key.shape[1], key.shape[2])

        device = self.cache.device
        self.cache.write(step, number, *(x.to(device) for x in inputs))
        out = self.cache.attend(step, number, query.to(device), **options).cpu()

        expected = torch.zeros(*query.shape[:2], value.shape[2], dtype=torch.float64)
        for name, own in rows.items():
            old = self.dense[name].get(number, (key[:0], value[:0]))
            held = torch.cat([old[0], key[own]]), torch.cat([old[1], value[own]])
            self.dense[name][number] = held
            assert step.positions[own].tolist() == list(range(len(old[0]), len(held[0])))
            expected[own] = dense_attention(query[own], *held, layer, **options)
        tolerance = 1e-4 if self.input_dtype == torch.float32 else 6e-2
        assert out.dtype == query.dtype
        torch.testing.assert_close(out.double(), expected, rtol=0, atol=tolerance)

    def _as_stored(self, rows):
        return as_stored(rows, self.cache.dtype)

    def fork(self, source, target):
        self.cache.fork(source, target)
        self.dense[target] = self.dense[source]

    def reorder(self, sources):
        self.cache.reorder(sources)
        self.dense |= {target: self.dense[source] for target, source in sources.items()}

    def truncate(self, name, length):
        self.cache.truncate(name, length)
        self.dense[name] = {
            number: held if isinstance(held, list) else (held[0][:length], held[1][:length])
            for number, held in self.dense[name].items()
        }

    def free(self, name):
        self.cache.free(name)
        del self.dense[name]

    def used_pages(self):
        return [pool.used_pages for pool in self.cache.stats().pools]
