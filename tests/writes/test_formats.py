import pytest
import torch

import jitkv
from jitkv.formats import FLOAT_DTYPES, LARGEST
from tests.oracle import marked, moved, run_both

E4M3, FNUZ, E5M2 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2
HALVES = (torch.bfloat16, torch.float16)


def all_patterns(dtype):
    count = 256**dtype.itemsize
    integers = torch.arange(count).to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return integers.view(dtype).view(-1, 1, 64)


def assert_same_but_for_nan_bits(got, expected):
    is_nan = expected.float().isnan()
    assert torch.equal(got.float().isnan(), is_nan)
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[got.itemsize]
    assert torch.equal(got.view(integer)[~is_nan], expected.view(integer)[~is_nan])


def assert_writes_as_reference(backend, key, dtype, scale=None):
    cache, slots = marked(len(key), 1, *key.shape[1:], dtype=dtype), torch.arange(len(key))
    got, expected = run_both(backend, "write", key, None, cache, None, slots, key_scale=scale)
    assert_same_but_for_nan_bits(got[0][2], expected[0][2])
    return got[0][2]


@pytest.mark.parametrize("source", HALVES, ids=str)
@pytest.mark.parametrize("dtype", LARGEST, ids=str)
def test_every_16_bit_pattern_into_8_bits(backend, source, dtype):
    for scale in (None, 0.37, 3.0, 1e-12, 1e-20, 1e-42, 2.0**100, -1.5, 0.0, torch.inf):
        given = None if scale is None else torch.tensor([scale])
        written = assert_writes_as_reference(backend, all_patterns(source), dtype, given)
        nans = written.view(torch.uint8)[written.float().isnan()]
        assert (nans == 0x80).all() if dtype == FNUZ else (nans & 0x7F == 0x7F).all()


@pytest.mark.parametrize("dtype", [E4M3, torch.int8], ids=str)
def test_the_division_is_ieee_beside_every_tie(backend, dtype):
    codes = all_patterns(dtype).float().flatten().nan_to_num().sort().values
    ties = torch.cat([(codes[1:] + codes[:-1]) / 2, codes[:1]])
    scales = torch.rand(64, 1) * 10.0 ** torch.randint(-12, 12, (64, 1))
    nearest = (ties * scales).view(torch.int32)
    key = torch.stack([nearest + step for step in (-1, 0, 1)]).view(torch.float32)
    assert_writes_as_reference(backend, key, dtype, scales.flatten())


@pytest.mark.parametrize("source", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_casts_are_torchs(addressing_backend, source, dtype):
    if source == torch.float32:
        exact = torch.cat([all_patterns(half).float() for half in HALVES]).view(torch.int32)
        offsets = torch.tensor(
            [0, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32
        )
        key = (exact + offsets[torch.randint(0, 7, exact.shape)]).view(torch.float32)
    else:
        key = all_patterns(source)
    written = assert_writes_as_reference(addressing_backend, key, dtype)
    assert_same_but_for_nan_bits(written[:, 0], key.to(dtype))


@pytest.mark.parametrize("dtype", LARGEST, ids=str)
def test_every_8_bit_pattern_reads_back(backend, dtype):
    cache, scale = all_patterns(dtype)[:, None], torch.tensor([0.37])
    table, starts, out = torch.arange(4)[None], torch.tensor([0, 4]), torch.zeros(4, 1, 64)
    got, _ = run_both(backend, "gather", cache, None, table, starts, out, None, key_scale=scale)
    assert_same_but_for_nan_bits(got[0][4], cache[:, 0].float() * scale)


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (E4M3, [1.0, -0.0, 448, 1e9], [0x38, 0x80, 0x7E, 0x7E]),
        (FNUZ, [1.0, 0, 0, 0], [0x40, 0, 0, 0]),
        (FNUZ, [-0.0, -1e-8, 240, 300], [0, 0, 0x7F, 0x7F]),
        (E5M2, [1.0, 0, torch.inf, -torch.inf], [0x3C, 0, 0x7B, 0xFB]),
        (torch.int8, [2.5, 3.5, -500, torch.nan], [2, 4, 0x81, 0]),
    ],
)
def test_known_bytes(backend, dtype, values, expected):
    key = torch.tensor(values, dtype=torch.bfloat16).repeat(16).view(1, 1, 64)
    key, cache = moved((key, marked(1, 1, 1, 64, dtype=dtype)), backend.device)
    jitkv.write(key, None, cache, None, torch.arange(1, device=key.device))
    assert cache.view(torch.uint8).flatten().tolist() == expected * 16
