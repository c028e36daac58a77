"""What SM90's compiler makes of the kernels that only it builds in this form."""

import re

import pytest

from jitkv.ops.registry import plan_for
from tests.attention.batches import moved_to_meta
from tests.attention.test_models import ON_A_GPU
from tests.build.test_targets import buildable, kernels_of

pytestmark = pytest.mark.slow


def instructions(name, scratch):
    op, *call = ON_A_GPU[name].call([20])
    args, options = moved_to_meta(*call)
    (source,) = plan_for(buildable("sm_90"), op, *args, **options).sources()
    kernels = kernels_of(source, scratch)
    assert not any(kernel.spilled_bytes for kernel in kernels)
    return "\n".join(line for kernel in kernels for line in kernel.instructions)


@pytest.mark.parametrize("name", ["llama", "mla"])
def test_streaming_copies_have_no_uniform_term(name, tmp_path):
    """With one, ptxas before 13.4 drops the cache policy's register and the copy traps."""
    targets = re.findall(r"LDGSTS\S*\.128 (\[.*?\])", instructions(name, tmp_path))
    assert targets
    assert not [target for target in targets if "UR" in target]


def test_many_latent_heads_use_warpgroup_products(tmp_path):
    assert "HGMMA.64x256x16" in instructions("mla, 100 heads", tmp_path)
