"""What SM90's compiler makes of the kernels that only it builds in this form."""

import re

import pytest

from tests.build import matrix
from tests.build.test_targets import buildable, kernels_of

pytestmark = pytest.mark.slow


def instructions(entry, scratch):
    (source,) = matrix.sources(entry, buildable("sm_90"))
    return "\n".join(line for kernel in kernels_of(source, scratch) for line in kernel.instructions)


@pytest.mark.parametrize("entry", ["decode", "mla"])
def test_streaming_copies_have_no_uniform_term(entry, tmp_path):
    """With one, ptxas before 13.4 drops the cache policy's register and the copy traps."""
    targets = re.findall(r"LDGSTS\S*\.128 (\[.*?\])", instructions(entry, tmp_path))
    assert targets
    assert not [target for target in targets if "UR" in target]


def test_many_latent_heads_use_warpgroup_products(tmp_path):
    assert "HGMMA.64x256x16" in instructions("mla, wide", tmp_path)


@pytest.mark.parametrize(
    "entry", ["prefill", "prefill, 64, invariant", "prefill, 256", "prefill, x-packed"]
)
def test_16_bit_pages_reach_the_prefill_kernel_by_tma(entry, tmp_path):
    assert "UTMALDG" in instructions(entry, tmp_path)
