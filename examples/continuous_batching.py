"""A serving loop: continuous batching, chunked prefill, prefix hits and preemption.

    python examples/continuous_batching.py [MODEL]

The requests share a system prompt, and need more room than the cache has. Each must get the tokens
that transformers gives it alone. Needs jitkv[transformers], and downloads 270 MB.
"""

from collections import deque

import torch
from stock_model import check, greedy_step, is_finished, load
from transformers import PreTrainedModel

import jitkv
from jitkv.integrations.transformers import layers_of, ragged_steps

TOKENS_PER_STEP = 48


class Server:
    def __init__(self, model: PreTrainedModel, cache: jitkv.PagedKVCache, prompts: dict) -> None:
        self.model, self.cache, self.prompts = model, cache, prompts
        self.texts = {name: list(prompt) for name, prompt in prompts.items()}
        self.waiting, self.running = deque(prompts), []
        self.has_room = True  # false from a refusal until a request finishes
        self.preemptions = 0

    def run(self) -> dict:
        """Returns each request's prompt and answer."""
        with ragged_steps(self.model, self.cache) as run_step:
            while self.waiting or self.running:
                self.admit()
                tokens = self.schedule()
                while not self.cache.fits({name: len(ids) for name, ids in tokens.items()}):
                    self.preempt()
                    tokens = self.schedule()
                for name, token in greedy_step(run_step, tokens).items():
                    self.advance(name, token)
        return self.texts

    def unseen(self, name: str) -> list[int]:
        return self.texts[name][self.cache.length(name) :]

    def admit(self) -> None:
        """One prefill at a time, so that the next request can match what this one publishes."""
        is_prefilling = any(len(self.unseen(name)) > 1 for name in self.running)
        if not self.waiting or not self.has_room or is_prefilling:
            return
        name = self.waiting[0]
        try:
            if name in self.cache:
                self.cache.restore(name)
            else:
                self.cache.match(name, self.texts[name])
        except jitkv.OutOfPages:
            self.has_room = False
        else:
            self.running.append(self.waiting.popleft())

    def schedule(self) -> dict:
        """Each running request gets a token, and a prefill also what is left of the budget."""
        spare = TOKENS_PER_STEP - len(self.running)
        return {name: self.unseen(name)[: 1 + spare] for name in self.running}

    def preempt(self) -> None:
        """Move the youngest request to host memory, and to the front of the queue."""
        if len(self.running) == 1:
            raise SystemExit(f"{self.running[0]!r} is too long for the cache")
        self.waiting.appendleft(self.running.pop())
        self.cache.offload(self.waiting[0])
        self.has_room = False
        self.preemptions += 1

    def advance(self, name: str, token: int) -> None:
        prompt, text = self.prompts[name], self.texts[name]
        if self.cache.length(name) <= len(prompt):
            self.cache.publish(name, text)
        if self.unseen(name):  # its prefill goes on
            return
        text.append(token)
        if is_finished(self.model, prompt, text):
            self.cache.publish(name, text)  # for the chat's next turn
            self.cache.free(name)
            self.running.remove(name)
            self.has_room = True


def main() -> None:
    model, prompts = load("cuda" if torch.cuda.is_available() else "cpu")
    cache = jitkv.PagedKVCache(
        layers_of(model.config), max_tokens=144, max_sequences=4, dtype=model.dtype,
        device=model.device,
    )  # fmt: skip
    server = Server(model, cache, prompts)
    check(model, prompts, server.run())
    stats = cache.stats()
    print(
        f"{len(prompts)} requests in {stats.steps} steps, {stats.hit_tokens} tokens from cached "
        f"prefixes, {server.preemptions} preemptions: the same tokens as transformers"
    )


if __name__ == "__main__":
    main()
