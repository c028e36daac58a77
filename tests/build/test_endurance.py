"""What a fleet does to the build cache over time."""

import random
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import jitkv
from jitkv.build import entry, store, upkeep
from jitkv.ops.registry import Op
from tests.build.processes import TIMEOUT_SECONDS, wait_until


def warm_writes(device, calls):
    """Every run-time size changes from call to call, after one call to warm up."""
    fused = torch.ones(64, 6, 64, dtype=torch.bfloat16, device=device)
    pools = [fused.new_zeros(layers, pages, 2, 16, 2, 64) for layers, pages in ((3, 8), (2, 11))]
    slots = torch.arange(64, device=device)
    for call in calls:
        tokens, pool = 2 + call % 61, pools[call % 2]
        key, value = fused[:tokens, 2:4], fused[:tokens, 4:]
        torch.ops.jitkv.write(key, value, pool, None, slots[:tokens], "LB2NHD", call % len(pool))
    return pools


def resident_bytes():
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+) kB", status)[1]) * 1024


def test_100_000_warm_calls_never_plan_or_build_and_memory_is_flat(real_backend):
    warm_writes(real_backend.device, [0])
    with (
        mock.patch.object(Op, "plan", side_effect=AssertionError("a planner ran")),
        mock.patch.object(store, "load", side_effect=AssertionError("a library was looked up")),
    ):
        warm_writes(real_backend.device, range(2000))
        before = resident_bytes()
        pools = warm_writes(real_backend.device, range(100_000))
        grown = resident_bytes() - before
    assert pools[0][0, 0].eq(1).all()
    assert grown < 1_600_000, "the smallest leak, 16 bytes a call, would come to this much"


def test_no_size_of_a_batch_pool_or_table_needs_another_kernel(real_backend):
    def serve(requests, pages, columns, layer):
        rows = torch.ones(requests, 2, 64, dtype=torch.bfloat16, device=real_backend.device)
        pool, indices = (
            rows.new_zeros(pages, 3, 2, 16, 2, 64),
            torch.arange(requests + 1).to(rows.device),
        )
        table, where = indices.new_zeros(requests, columns), {"layout": "BL2NHD", "layer": layer}
        jitkv.write(rows, rows, pool, None, indices[:-1], **where)
        jitkv.gather(pool, None, table, indices, rows, rows.clone(), **where)
        assert jitkv.decode(rows, pool, None, table, indices[1:].clamp(max=16), **where).eq(1).all()

    serve(2, 8, 3, 0)
    loaded = set(store._opened)
    for sizes in [(1, 1, 1, 2), (77, 9, 1, 1), (300, 500, 4000, 2)]:
        serve(*sizes)
    assert set(store._opened) == loaded


@pytest.mark.slow
def test_a_waiter_outwaits_a_build_of_45_seconds(sandbox):
    sandbox.before_compiles("sleep 45")
    owner = sandbox.start()
    wait_until(sandbox.compiles)
    assert "waiting for another process to build write-cpu" in sandbox.run()
    owner.finish()
    assert sandbox.compiles() == 1


@pytest.mark.slow
def test_50_kills_at_random_moments_of_a_build(sandbox):
    sandbox.run()  # the first process also starts the fork server
    sandbox.libraries()[0].unlink()
    start = time.monotonic()
    sandbox.run()
    build_seconds, moments, cut_short = time.monotonic() - start, random.Random(0), 0
    for round_number in range(50):
        sandbox.libraries()[0].unlink()  # what the killed builds left stays
        victim = sandbox.start()
        time.sleep(moments.uniform(0, 1.1 * build_seconds))
        victim.kill(with_children=round_number % 2 == 1)
        cut_short += not sandbox.libraries()
        assert "waiting" not in sandbox.run()
    assert cut_short >= 10 and list(upkeep.unfinished(sandbox.cache))


@pytest.mark.slow
def test_8_ranks_under_torchrun_compile_each_kernel_once(sandbox):
    program = sandbox.root / "rank.py"
    program.write_text(
        "import torch\n"
        "from tests.build.processes import write_and_check\n"
        "for dtype in (torch.bfloat16, torch.float16, torch.float32):\n"
        "    write_and_check(dtype)\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "8"]
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", "0"]
    variables = {"JITKV_PREBUILT_DIRS": "", "PYTHONPATH": ":".join(sys.path)}
    subprocess.run(
        [*torchrun, *rendezvous, program],
        env=sandbox.environment | variables,
        timeout=TIMEOUT_SECONDS,
        check=True,
    )
    assert sandbox.compiles() == len(sandbox.libraries()) == 4  # with the dispatcher
    assert all(map(entry.is_whole, sandbox.libraries()))
