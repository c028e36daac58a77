"""Continuous batching on the bare cache: chunked prefill, decoding, and offloading under pressure.

    python examples/continuous_batching.py

A toy model serves more requests than its cache has room for. Each must get the tokens that it
gets when it runs alone.
"""

from collections import deque

import torch

import jitkv

VOCABULARY, HEADS, HEAD_SIZE = 256, 4, 32
LAYERS = [jitkv.AttentionLayer(HEADS, HEAD_SIZE, window=32), jitkv.AttentionLayer(HEADS, HEAD_SIZE)]
NEW_TOKENS, TOKENS_PER_STEP = 40, 48
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = HEADS * HEAD_SIZE
        self.tokens = torch.nn.Embedding(VOCABULARY, width)
        self.positions = torch.nn.Embedding(512, width)
        self.qkv = torch.nn.ModuleList(torch.nn.Linear(width, 3 * width) for _ in LAYERS)
        self.head = torch.nn.Linear(width, VOCABULARY)

    def forward(
        self, tokens: torch.Tensor, cache: jitkv.PagedKVCache, step: jitkv.Step
    ) -> list[int]:
        x = self.tokens(tokens) + self.positions(step.positions)
        for layer, qkv in enumerate(self.qkv):
            query, key, value = qkv(x).unflatten(1, (3, HEADS, HEAD_SIZE)).unbind(1)
            cache.write(step, layer, key, value)
            x = x + 4 * cache.attend(step, layer, query, softmax_scale=1.0).flatten(1)
        return self.head(x[step.starts[1:] - 1]).argmax(-1).tolist()


def schedule(cache: jitkv.PagedKVCache, texts: dict, running: list) -> dict:
    """Each running request gets a token; those in prefill share what is left of the budget."""
    counts, spare = {}, TOKENS_PER_STEP - len(running)
    for name in running:
        missing = len(texts[name]) - (cache.length(name) if name in cache else 0)
        counts[name] = min(missing, 1 + spare)
        spare -= counts[name] - 1
    return counts


@torch.inference_mode()
def serve(model: Model, prompts: dict) -> tuple[dict, int]:
    """Returns each request's new tokens, and the number of offloads."""
    cache = jitkv.PagedKVCache(LAYERS, 192, max_sequences=4, dtype=torch.float32, device=DEVICE)
    texts = {name: list(prompt) for name, prompt in prompts.items()}
    waiting, running, offloads, has_room = deque(prompts), [], 0, True
    while waiting or running:
        try:
            if waiting and has_room and len(running) < 4:
                if waiting[0] in cache:
                    cache.restore(waiting[0])
                running.append(waiting.popleft())
        except jitkv.OutOfPages:
            has_room = False

        counts = schedule(cache, texts, running)
        try:
            step = cache.begin_step(counts)
        except jitkv.OutOfPages:  # nothing has changed: put the youngest request back, and retry
            waiting.appendleft(running.pop())
            if waiting[0] in cache:
                cache.offload(waiting[0])
                offloads += 1
            has_room = False
            continue

        rows = [t for name, n in counts.items() for t in texts[name][: cache.length(name)][-n:]]
        chosen = model(torch.tensor(rows, device=DEVICE), cache, step)
        for name, token in zip(step.sequences, chosen, strict=True):
            if cache.length(name) == len(texts[name]):  # its prefill is over
                texts[name].append(token)
            if len(texts[name]) == len(prompts[name]) + NEW_TOKENS:
                cache.free(name)
                running.remove(name)
                has_room = True
    return {name: text[-NEW_TOKENS:] for name, text in texts.items()}, offloads


def main() -> None:
    torch.manual_seed(0)
    model = Model().to(DEVICE)
    lengths = [70, 5, 90, 33, 12, 120]
    prompts = {i: torch.randint(VOCABULARY, (n,)).tolist() for i, n in enumerate(lengths)}
    together, offloads = serve(model, prompts)
    for name, prompt in prompts.items():
        if serve(model, {name: prompt})[0][name] != together[name]:
            raise SystemExit(f"request {name} got other tokens than it does alone")
    print(f"{len(prompts)} requests, {offloads} offloads: the same tokens as one at a time")


if __name__ == "__main__":
    main()
