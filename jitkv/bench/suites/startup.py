"""What compiling costs a new process, after torch and the device have started."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import torch

from jitkv.bench import SELF_TIMED, Call, Case

# Prints the microseconds of `import jitkv` with a first write, then of a write that needs another
# kernel.
_PROGRAM = """
import json, sys, time
import torch

device = torch.device(sys.argv[1])
wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
slots = torch.arange(16, device=device)
key, value = torch.randn(2, 16, 8, 128, device=device).bfloat16()
pools = [torch.empty(2, 4, 16, 8, 128, dtype=dtype, device=device)
         for dtype in (torch.bfloat16, torch.float8_e4m3fn)]
times = []
for pool in pools:
    wait()
    start = time.perf_counter()
    import jitkv
    torch.ops.jitkv.write(key, value, pool[0], pool[1], slots)
    wait()
    times.append((time.perf_counter() - start) * 1e6)
print(json.dumps(times))
"""


def _run_process(cache_dir: str, device: torch.device) -> list[float]:
    environment = {**os.environ, "JITKV_CACHE_DIR": cache_dir}
    environment.pop("JITKV_PREBUILT_DIRS", None)
    command = [sys.executable, "-c", _PROGRAM, str(device)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr[-1000:])
    return json.loads(done.stdout.splitlines()[-1])


def cases(device: torch.device) -> Iterator[Case]:
    @functools.cache
    def measure() -> list[float]:
        with tempfile.TemporaryDirectory(prefix="jitkv-bench-") as cache_dir:
            return _run_process(cache_dir, device) + _run_process(cache_dir, device)

    def contender(index: int, _: object) -> Call:
        return lambda: measure()[index]

    steps = [
        (c, s) for c in ("empty cache", "warm cache") for s in ("first call", "further kernel")
    ]
    for index, (cache, step) in enumerate(steps):
        yield Case(cache, step, tuple, {"jitkv": partial(contender, index)}, methods=(SELF_TIMED,))
