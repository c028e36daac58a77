"""An engine in a process of its own, which answers the driver's requests."""

import faulthandler
import itertools
import json
import os
import random
import tempfile
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import jitkv

from .arms import Arm

_SETTLING_STEPS = 4


def serve(connection: Connection, log: Path) -> None:
    """Each request names a method of Worker. A reply is (result, None) or (None, traceback)."""
    with log.open("w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    faulthandler.enable()
    worker = Worker()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(worker, method)(*arguments), None))
        except Exception:
            traceback.print_exc()
            connection.send((None, traceback.format_exc()))


class Worker:
    def __init__(self) -> None:
        """Imports vLLM, which takes no GPU memory, while earlier arms are still starting."""
        from vllm import LLM, ModelRegistry, SamplingParams
        from vllm.model_executor.models.mistral import MistralForCausalLM
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        # These two only shorten the start: no sampler that greedy decoding never runs is compiled,
        # and no process inspects the model's class.
        GPUModelRunner._dummy_sampler_run = lambda *args, **kwargs: None
        ModelRegistry.register_model("MistralForCausalLM", MistralForCausalLM)
        self._llm_class, self._params_class = LLM, SamplingParams
        self._names = map(str, itertools.count())
        self._decoding: list[str] = []

    def start(self, arm: Arm, model: dict[str, Any]) -> str:
        """Returns what vLLM made of the options."""
        from vllm.compilation.counter import compilation_counter

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(model))
            self._llm = self._llm_class(folder, **arm.options(model))
        self._llm.apply_model(_draw_weights)
        self._engine = self._llm.llm_engine
        self._vocabulary = range(3, model["vocab_size"])
        config = self._engine.vllm_config
        cache, compilation = config.cache_config, config.compilation_config
        tokens, room = cache.num_gpu_blocks * cache.block_size, cache.kv_cache_memory_bytes
        density = f", {tokens * 2**30 / room:.0f} to a GiB" if room else ""
        return (
            f"{tokens} tokens{density}; "
            f"pages of {cache.block_size} in {cache.kv_cache_layout}"
            f"{', growing' if cache.enable_extensible_kv_cache else ''}; "
            f"{compilation_counter.num_cudagraph_captured} graphs, {compilation.cudagraph_mode}; "
            f"{compilation_counter.num_backend_compilations} compilations"
        )

    def _add(self, seed: str, lengths: Sequence[int], shared: int = 0, **params: Any) -> list[str]:
        """A seed gives every arm the same prompts, which the prefix cache has not seen."""
        draw, names = random.Random(seed).choices, []
        prefix = draw(self._vocabulary, k=shared)
        for length in lengths:
            names.append(next(self._names))
            prompt = {"prompt_token_ids": prefix + draw(self._vocabulary, k=length)}
            greedy = self._params_class(temperature=0, ignore_eos=True, detokenize=False, **params)
            self._engine.add_request(names[-1], prompt, greedy)
        return names

    def _drain(self) -> list[Any]:
        outputs = []
        while self._engine.has_unfinished_requests():
            outputs += self._engine.step()
        return outputs

    def log_probabilities(self, seed: str, lengths: Sequence[int], tokens: int) -> list[list[Any]]:
        """Each request's tokens with theirs. One joins in each step, so the steps are mixed."""
        names, outputs = [], []
        for length in lengths:
            names += self._add(f"{seed} {length}", [length], max_tokens=tokens, logprobs=0)
            outputs += self._engine.step()
        final = {one.request_id: one.outputs[0] for one in outputs + self._drain() if one.finished}
        jitkv.check()
        return [
            [(t, step[t].logprob) for t, step in zip(one.token_ids, one.logprobs, strict=True)]
            for one in map(final.__getitem__, names)
        ]

    def generate(self, seed: str, lengths: Sequence[int], tokens: int) -> float:
        """The seconds for the whole batch."""
        from vllm.sampling_params import RequestOutputKind

        self._add(seed, lengths, max_tokens=tokens, output_kind=RequestOutputKind.FINAL_ONLY)
        start = time.perf_counter()
        self._drain()
        return time.perf_counter() - start

    def begin_decoding(self, seed: str, requests: int, length: int, shared: int) -> None:
        self._decoding = self._add(seed, [length] * requests, shared, max_tokens=None)
        waiting = set(self._decoding)
        while waiting:
            waiting -= {output.request_id for output in self._engine.step()}

    def decode(self, steps: int) -> float:
        """The seconds for each step."""
        for _ in range(_SETTLING_STEPS):
            self._engine.step()
        start = time.perf_counter()
        tokens = sum(len(self._engine.step()) for _ in range(steps))
        seconds = time.perf_counter() - start
        if tokens != steps * len(self._decoding):
            raise RuntimeError(f"{steps} steps of {len(self._decoding)} made {tokens} tokens")
        return seconds / steps

    def end_decoding(self) -> None:
        self._engine.abort_request(self._decoding)
        for _ in range(_SETTLING_STEPS):  # vLLM schedules ahead
            self._engine.step()
        jitkv.check()


def _draw_weights(model: torch.nn.Module) -> None:
    """Under vLLM's tiny dummy weights, wrong attention would change nothing."""
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(0, 0.02)
        elif weight.ndim == 1:  # of a norm
            weight.data.fill_(1)
