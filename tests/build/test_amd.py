"""Each check of AMD's machine code fails once what it guards is taken out of the real source."""

from dataclasses import replace

import pytest

from jitkv.ops.attention import configs
from tests.build import amd, matrix
from tests.build.test_targets import buildable, kernels_of

pytestmark = pytest.mark.slow

DECODE, WRITE, LATENT = ("decode", "decode"), ("plain rows", "write"), ("mla", "decode")
PREFILL, COPY = ("prefill, e4m3", "prefill"), ("addresses", "batched_copy")
UNROLLED = "kUnrolledSteps<Gfx9Mainloop<P>> = decltype(P::config)::stages"
STAGE, FETCH = "stage_keys(present)", "fetch_keys()"
EITHER = "uint32_t either(bool is_first, uint32_t first, uint32_t second)"
FAULTS = {
    "a ring that moves": (*DECODE, UNROLLED, f"{UNROLLED} / 4", "all of its loads"),
    "one tile ahead": (*DECODE, "= T::Config::stages - 1", "= 1", "under two tiles"),
    "late keys": (*PREFILL, f"{STAGE}, {FETCH}", f"{FETCH}, {STAGE}", "all of its loads"),
    "a wave index by lane": (*DECODE, "__builtin_constant_p(lane)", "false", "uniform"),
    "the narrow MFMA": (*DECODE, "#if defined(__gfx950__)", "#if 0", "lacks gfx950's"),
    "values loaded apart": (*LATENT, "P::is_latent", "false", "loaded 2 times"),
    "arguments that stay": (*PREFILL, 'asm volatile("" : "+s"(zero));', "", "spills scalar"),
    "rows after the slot": (*WRITE, "  issue_loads();", "", "waits for the slot"),
    "an indexed array": (*COPY, EITHER, EITHER.replace("uint32_t", "uint32_t&"), "shared memory"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    entry, kernel, right, wrong, message = FAULTS[fault]
    (source,) = (one for one in matrix.sources(entry, buildable("gfx950")) if one.name == kernel)
    assert right in source.code, "the code to plant the fault in has changed"
    source = replace(source, code=source.code.replace(right, wrong))
    kernels = kernels_of(source, tmp_path)
    with pytest.raises(AssertionError, match=message):
        amd.check(source, kernels)


def test_head_tiles_of_16_rows_for_128_latent_heads_are_caught(monkeypatch, tmp_path):
    monkeypatch.setattr(configs, "q_tile", lambda problem, step, most: (16, 16, 1))
    (source,) = matrix.sources.__wrapped__("mla, 128 heads", buildable("gfx950"))
    with pytest.raises(AssertionError, match=r"loaded [89] times"):
        amd.check(source, kernels_of(source, tmp_path))
