"""The cache object: the host time of its calls, its host tier, and a decode step of `generate`."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from jitkv.bench import SELF_TIMED, Call, Case
from jitkv.bench.case import Contender
from jitkv.bench.timing import synchronize
from jitkv.cache import AttentionLayer, PagedKVCache
from jitkv.ops.copies import pinned_empty

SEQUENCES, TIMED_STEPS = 256, 192
PROMPT_TOKENS, SYSTEM_TOKENS = 32768, 32
LLAMA_3_8B_TOKEN_BYTES = 32 * 2 * 8 * 128 * 2
NEW_TOKENS, UNTIMED_TOKENS = 48, 8  # the first steps compile and capture
LLAMA_3_2_1B = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64,
}  # fmt: skip
SMALL_LLAMA = LLAMA_3_2_1B | {
    "vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2,
}  # fmt: skip


def _filled_cache(
    windows: list[int | None], length: int, device: torch.device, evicts: bool = False
) -> PagedKVCache:
    """Lengths differ, so that each step finds some sequences at the end of a page."""
    longest = length + SEQUENCES + TIMED_STEPS
    layers = [AttentionLayer(1, 8, window) for window in windows]  # a step never touches the pools
    cache = PagedKVCache(layers, SEQUENCES * longest, SEQUENCES, longest, device=device)
    for number in range(SEQUENCES + SEQUENCES // 8 if evicts else 0):
        _cache_prompt(cache, [number] * longest)
    for number in range(SEQUENCES):
        cache.begin_step({f"request {number}": length + number})
    return cache


def _prefill(cache: PagedKVCache, name: str, tokens: int) -> None:
    step = cache.begin_step({name: tokens})
    for number, layer in enumerate(cache.layers):
        assert isinstance(layer, AttentionLayer)
        shape = (tokens, layer.heads, layer.head_size)
        rows = torch.ones(shape, dtype=torch.bfloat16, device=cache.device)
        cache.write(step, number, rows, rows)


def _cache_prompt(cache: PagedKVCache, token_ids: list[int]) -> None:
    _prefill(cache, "prompt", len(token_ids) - cache.match("prompt", token_ids))
    cache.publish("prompt", token_ids)
    cache.free("prompt")


def _short_sequences(sequences: int, max_length: int, device: torch.device) -> PagedKVCache:
    """Of about 400 tokens, in the same pools whatever `max_length` is."""
    cache = PagedKVCache([AttentionLayer(1, 8)], 2**21, sequences, max_length, device=device)
    cache.begin_step({f"request {number}": 392 + number % 16 for number in range(sequences)})
    return cache


def _median_us(cache: PagedKVCache, prepare: Callable[[list[str]], Call]) -> float:
    """`prepare` takes the sequences' names, never in the same order twice."""
    names, times = [f"request {number}" for number in range(cache.stats().sequences)], []
    for turn in range(TIMED_STEPS):
        call = prepare(names[turn:] + names[:turn])
        synchronize(cache.device)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def _begin_step_us(cache: PagedKVCache, pad_to: int | None = None) -> float:
    return _median_us(
        cache, lambda names: partial(cache.begin_step, dict.fromkeys(names, 1), pad_to)
    )


def _reorder_us(cache: PagedKVCache) -> float:
    return _median_us(
        cache, lambda names: partial(cache.reorder, dict(pairwise(names + names[:1])))
    )


def _limit_cases(device: torch.device) -> Iterator[Case]:
    """Time must follow the sequences, and not `max_length`."""

    def contender(measure: Callable[[PagedKVCache], float], max_length: int, count: int) -> Call:
        return lambda: measure(_short_sequences(count, max_length, device))

    for count in (SEQUENCES, 10 * SEQUENCES):
        calls: dict[str, Callable[[PagedKVCache], float]] = {
            "begin_step": _begin_step_us,
            "padded begin_step": partial(_begin_step_us, pad_to=count),
            "reorder": _reorder_us,
        }
        for name, measure in calls.items():
            yield Case(
                group=f"{name} at 400 tokens, by max_length",
                size=f"{count} sequences",
                setup=partial(int, count),
                contenders={
                    "jitkv 8192": partial(contender, measure, 8192),
                    "jitkv 2^20": partial(contender, measure, 2**20),
                },
                methods=(SELF_TIMED,),
            )


def _prompt_ids(length: int) -> list[int]:
    """A system prompt that all share, and then tokens of its own."""
    return [*range(SYSTEM_TOKENS), *torch.randint(128256, (length - SYSTEM_TOKENS,)).tolist()]


def _cached_prefixes(windows: list[int | None], count: int, device: torch.device) -> PagedKVCache:
    layers, tokens = [AttentionLayer(1, 2, window) for window in windows], 2**22
    cache = PagedKVCache(layers, tokens, 1, 2 * PROMPT_TOKENS, device=device)
    for _ in range(count):
        _cache_prompt(cache, _prompt_ids(SYSTEM_TOKENS + 512))
    return cache


def _prefix_us(call: str, convert: Callable[[list[int]], Any], cache: PagedKVCache) -> float:
    """Publishes new prompts of `PROMPT_TOKENS`, and matches them."""
    times: dict[str, list[float]] = {"publish": [], "match": []}

    def timed(method: str, token_ids: Any) -> None:
        synchronize(cache.device)
        start = time.perf_counter()
        getattr(cache, method)("prompt", token_ids)
        times[method].append(time.perf_counter() - start)
        cache.free("prompt")

    for _ in range(15):
        token_ids = convert(_prompt_ids(PROMPT_TOKENS + 1))
        _prefill(cache, "prompt", len(token_ids) - cache.match("prompt", token_ids))
        timed("publish", token_ids)
        timed("match", token_ids)
    return statistics.median(times[call]) * 1e6


def _prefix_cases(tables: dict[str, list[int | None]], device: torch.device) -> Iterator[Case]:
    forms: dict[str, Callable[[list[int]], Any]] = {
        "jitkv list": list,
        "jitkv tensor": torch.tensor,
    }
    for (name, windows), call, count in product(tables.items(), ("match", "publish"), (50, 5000)):
        yield Case(
            group=f"{call} of {PROMPT_TOKENS} tokens, {name}",
            size=f"{count} other prefixes",
            setup=partial(_cached_prefixes, windows, count, device),
            contenders={
                form: partial(partial, _prefix_us, call, convert) for form, convert in forms.items()
            },
            methods=(SELF_TIMED,),
        )


def _until_done_us(call: Call, device: torch.device, prepare: Call = tuple) -> float:
    """The median wall time of `call` and of all the work that it queues, on any stream."""
    times = []
    for _ in range(4):
        prepare()
        synchronize(device)
        start = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def _return_from_host(tokens: int, device: torch.device) -> float:
    layers, token_ids = [AttentionLayer(8, 128)] * 32, _prompt_ids(tokens + 1)
    host_bytes = (tokens + 16) * LLAMA_3_8B_TOKEN_BYTES
    cache = PagedKVCache(layers, tokens + 1, 1, device=device, host_bytes=host_bytes)
    _cache_prompt(cache, token_ids)

    def evict() -> None:
        if "prompt" in cache:
            cache.free("prompt")
        cache.begin_step({"filler": tokens + 1})
        cache.free("filler")
        if cache.stats().cached_bytes:
            raise RuntimeError("the prefix is still on the device")

    def match() -> None:
        if cache.match("prompt", token_ids) != tokens:
            raise RuntimeError("the prefix did not come back whole")

    return _until_done_us(match, device, evict)


def _memcpy_from_host(tokens: int, device: torch.device) -> float:
    source = pinned_empty(tokens * LLAMA_3_8B_TOKEN_BYTES, dtype=torch.uint8).fill_(1)
    target = torch.empty_like(source, device=device)
    return _until_done_us(partial(target.copy_, source, non_blocking=True), device)


def _host_tier_case(device: torch.device) -> Case:
    tokens = PROMPT_TOKENS if device.type == "cuda" else 1024
    return Case(
        group="match of a Llama-3-8B prefix on the host",
        size=f"{tokens} tokens",
        setup=lambda: device,
        contenders={
            "jitkv": partial(partial, _return_from_host, tokens),
            "one memcpy": partial(partial, _memcpy_from_host, tokens),
        },
        nbytes=tokens * LLAMA_3_8B_TOKEN_BYTES,
        ceiling="one memcpy",
        methods=(SELF_TIMED,),
    )


@functools.cache
def _model(device: torch.device) -> Any:
    import transformers

    sizes = LLAMA_3_2_1B if device.type == "cuda" else SMALL_LLAMA
    config = transformers.AutoConfig.for_model(
        "llama", **sizes, max_position_embeddings=8192, eos_token_id=None, tie_word_embeddings=True
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _prompts(batch: int, context: int, device: torch.device) -> Tensor:
    return torch.randint(1024, (batch, context), device=device)


def _generate_us(prompts: Tensor, cache: Any, compiled: bool) -> float:
    """The median time from one token to the next. `generate` waits for the device after each."""
    import transformers

    from jitkv.integrations.transformers.models import cache_keyword

    model, stamps = _model(prompts.device), []

    def stamp(_tokens: Tensor, scores: Tensor) -> Tensor:
        stamps.append(time.perf_counter())
        return scores

    torch.compiler.reset()  # or a second batch size would make the shapes dynamic
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=NEW_TOKENS,
        logits_processor=transformers.LogitsProcessorList([stamp]),
        disable_compile=not compiled,
        **{cache_keyword(model): cache},
    )
    return statistics.median(b - a for a, b in pairwise(stamps[UNTIMED_TOKENS:])) * 1e6


def _jitkv(prompts: Tensor, compiled: bool) -> Call:
    from jitkv.integrations.transformers import paged_cache

    batch, length = len(prompts), prompts.shape[1] + NEW_TOKENS

    def call() -> float:
        model = _model(prompts.device)
        with paged_cache(model, batch * length, max_sequences=batch, max_length=length) as cache:
            return _generate_us(prompts, cache, compiled)

    return call


def _dynamic_cache(prompts: Tensor) -> Call:
    return partial(_generate_us, prompts, None, compiled=False)


def _dynamic_cache_on_flash(prompts: Tensor) -> Call:
    """On an H100 SDPA prefers cuDNN, which builds a plan for each new length: at every step."""
    return sdpa_kernel(SDPBackend.FLASH_ATTENTION)(_dynamic_cache(prompts))


def _static_cache(prompts: Tensor) -> Call:
    from transformers import StaticCache

    config, length = _model(prompts.device).config, prompts.shape[1] + NEW_TOKENS
    return lambda: _generate_us(prompts, StaticCache(config, length), compiled=True)


def cases(device: torch.device) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    tables: dict[str, list[int | None]] = {"one table": [None], "two tables": [512, None]}
    for name, windows in tables.items():
        sizes = [(1024, False), (1024, True), *([(32768, False)] if on_gpu else [])]
        for length, evicts in sizes:
            yield Case(
                group=f"begin_step of {SEQUENCES} sequences, {name}",
                size=f"length {length}{', evicting' if evicts else ''}",
                setup=partial(_filled_cache, windows, length, device, evicts),
                contenders={"jitkv": lambda cache: partial(_begin_step_us, cache)},
                methods=(SELF_TIMED,),
            )
    yield from _limit_cases(device)
    yield from _prefix_cases(tables, device)
    yield _host_tier_case(device)
    if find_spec("transformers") is None:
        return

    contenders: dict[str, Contender] = {"jitkv": partial(_jitkv, compiled=on_gpu)}
    if on_gpu:  # `generate` compiles only there
        contenders["jitkv uncompiled"] = partial(_jitkv, compiled=False)
        contenders["StaticCache compiled"] = _static_cache
        contenders["DynamicCache flash"] = _dynamic_cache_on_flash
    contenders["DynamicCache"] = _dynamic_cache
    model, context = ("Llama 3.2 1B", 4096) if on_gpu else ("a small Llama", 256)
    for batch in (1, 32) if on_gpu else (1, 4):
        yield Case(
            group=f"decode step of {model}, context {context}",
            size=f"batch {batch}",
            setup=partial(_prompts, batch, context, device),
            contenders=contenders,
            tokens=batch,
            methods=(SELF_TIMED,),
        )
