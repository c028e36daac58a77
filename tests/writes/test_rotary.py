import pytest
import torch

import jitkv
from tests.oracle import assert_same_storages, marked, moved, randn, run_both
from tests.writes.layouts import make_caches, mixed_slots

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def angles(size, dtype=torch.float32):
    theta = torch.arange(50)[:, None] * 1e4 ** -torch.linspace(0, 1, size // 2)
    return torch.cat([theta.cos(), theta.sin()], 1).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "held", "layout", "width", "rotary_size", "neox", "norms"),
    [
        (BF16, BF16, "BNHD", 128, 128, True, ""),
        (BF16, FP8, "BHN(2D)", 128, 64, True, "qk"),
        (torch.float16, torch.int8, "BHDNd,BHDN", 80, 32, False, "k"),
        (torch.float32, torch.float32, "B2HND", 96, 90, False, "q"),
        (torch.float32, BF16, "BNHD", 576, 64, True, "qk"),
    ],
)
def test_against_the_reference(
    addressing_backend, dtype, held, layout, width, rotary_size, neox, norms
):
    caches, _, _ = make_caches(layout, held, width=width)
    qkv, slots = randn(23, 10, width, dtype=dtype), mixed_slots(8, 16, 21)
    query, key, value = qkv.split([6, 2, 2], 1)
    scales = {"key_scale": torch.rand(2) + 0.01} if held.itemsize == 1 else {}
    weights = {"query_norm": randn(width, dtype=dtype), "key_norm": torch.randn(width)}
    (got, _), (expected, _) = run_both(
        addressing_backend, "rotary_write", query, key, value, *caches, slots,
        torch.randint(0, 50, (21,)), angles(rotary_size), layout, neox=neox, key_out=key, **scales,
        **{name: weight for name, weight in weights.items() if name[0] in norms},
    )  # fmt: skip
    step = torch.finfo(dtype).eps
    torch.testing.assert_close(got[:3], expected[:3], rtol=step, atol=2e-5)
    assert torch.equal(got[0][21:], query[21:]) and not torch.equal(got[0][20], query[20])
    # Whatever the rotation's last bit, the cache holds exactly what `write` makes of key_out.
    jitkv.reference.write(got[1], value, *caches, slots, layout, **scales)
    assert_same_storages(got[3:5], tuple(caches))


@pytest.mark.parametrize(
    ("neox", "expected"), [(True, [-3, -4, 1, 2, 5, 6]), (False, [-2, 1, -4, 3, 5, 6])]
)
def test_a_quarter_turn(real_backend, neox, expected):
    row = torch.arange(1.0, 7).view(1, 1, 6)
    args = (
        row.clone(),
        row,
        torch.ones(1, 1, 10),
        torch.zeros(1, 1, 1, 6),
        torch.zeros(1, 1, 1, 10),
    )
    zero, turn = torch.tensor([0]), torch.tensor([[0.0, 0, 1, 1]])
    args = moved((*args, zero, zero, turn), real_backend.device)
    jitkv.rotary_write(*args, neox=neox)
    assert args[0].flatten().tolist() == args[3].flatten().tolist() == expected
    assert torch.equal(args[1].cpu(), row) and (args[4] == 1).all()


@pytest.mark.parametrize(
    ("slot", "position", "words"),
    [(0, 50, "position 50"), (0, -1, "position -1"), (128, 0, "slot 128")],
)
def test_bad_indices(addressing_backend, slot, position, words):
    query, key, value = randn(1, 10, 128).split([6, 2, 2], 1)
    caches = marked(8, 16, 2, 128), marked(8, 16, 2, 128)
    before = (
        query,
        key,
        value,
        *caches,
        torch.tensor([slot]),
        torch.tensor([position]),
        angles(128),
    )
    args = moved(before, addressing_backend.device)
    with addressing_backend.faulting(f"jitkv.rotary_write: {words} "):
        jitkv.rotary_write(*args)
    assert_same_storages(args, before)
