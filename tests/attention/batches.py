"""Makes attention calls in which everything that must not be read is NaN or out of range."""

from dataclasses import dataclass

import torch

from jitkv import reference
from jitkv.formats import dtype_name
from jitkv.reference.formats import LARGEST, bits, pack_ds_mla
from tests.oracle import moved

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, FNUZ, E5M2 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2
DS_MLA, INT4, NVFP4 = "fp8_ds_mla", "int4", "nvfp4"
EVICTED = (-1, 0, 1 << 30)


def _x_packed(key, value):
    key = key.unflatten(3, (-1, 16 // key.itemsize)).permute(0, 2, 3, 1, 4)
    return key.contiguous(), value.permute(0, 2, 3, 1).contiguous()


def _shuffled(key, value):
    shuffled = value.unflatten(1, (-1, 16 // value.itemsize)).permute(0, 3, 1, 4, 2)
    return _x_packed(key, value)[0], shuffled.contiguous()


def _four_bytes_apart(*both):
    """As where each row is followed by its scale."""
    wide = [torch.nn.functional.pad(rows.view(torch.uint8), (0, 4)) for rows in both]
    return [rows[..., :-4].view(narrow.dtype) for rows, narrow in zip(wide, both, strict=True)]


# From K and V as [pages, page_size, heads, width].
ARRANGE = {
    "BNHD": lambda key, value: (key, value),
    "BHD": lambda key, value: (key[:, 0], value[:, 0]),
    "B2HND": lambda *both: (torch.stack(both, 1).transpose(2, 3).contiguous(), None),
    "BHN(2D)": lambda *both: (torch.cat(both, -1).transpose(1, 2).contiguous(), None),
    "BHDNd,BHDN": _x_packed,
    "BHDNd,BHNDn": _shuffled,
    "BNHD,BNHD": _four_bytes_apart,
}


@dataclass(frozen=True)
class Model:
    heads: int = 8
    kv_heads: int = 2
    width: int = 64
    value_width: int | None = None
    page_size: int = 16
    dtype: torch.dtype = BF16
    cache: torch.dtype | str | tuple | None = None  # one format, or K's and V's
    # Of K and V: "tensor", "head", "page" or "token". A 4-bit format always has its own scales, and
    # for nvfp4 "tensor" adds a factor.
    scales: tuple = (None, None)
    layout: str = "BNHD"  # "BND" for MLA

    def call(self, lengths, queries=None, op="decode", **options):
        """The op's name, its positional arguments and its keywords."""
        table, is_read = _table(lengths, queries or [1] * len(lengths), self.page_size, options)
        tokens = sum(queries) if queries else len(lengths)
        query = torch.randn(tokens, self.heads, self.width).to(self.dtype)
        indices = table, torch.tensor(lengths, dtype=torch.int32)
        if queries:
            options["query_starts"] = torch.tensor([0, *queries]).cumsum(0)
        formats = self.cache if isinstance(self.cache, tuple) else (self.cache or self.dtype,) * 2
        key, key_scale, key_factor = self._side(is_read, self.width, formats[0], self.scales[0])
        if self.layout == "BND":
            options |= {"latent_size": self.value_width, "scale": key_scale}
            options["cache_dtype"] = DS_MLA if self.cache == DS_MLA else None
            return "decode_mla", [query, key[:, :, 0], *indices, self.width**-0.5], options
        width = self.value_width or self.width
        value, value_scale, value_factor = self._side(is_read, width, formats[1], self.scales[1])
        if formats[0] != formats[1] or formats[0] in (INT4, NVFP4):
            key, value = key.view(torch.uint8), value.view(torch.uint8)
            options |= {"key_factor": key_factor, "value_factor": value_factor}
            options["cache_dtype"] = ",".join(map(dtype_name, formats))
        options |= {"layout": self.layout, "key_scale": key_scale, "value_scale": value_scale}
        return op, [query, *ARRANGE[self.layout](key, value), *indices], options

    def _side(self, is_read, width, dtype, kind):
        """The pages, their scale and their factor."""
        values, scale = torch.randn(*is_read.shape, self.kv_heads, width), None
        if dtype in (INT4, NVFP4):
            return _four_bit(values, is_read, dtype, has_factor=kind == "tensor")
        if kind:
            per_page = (len(is_read), 1, self.kv_heads)
            shapes = {"tensor": (1,), "head": (self.kv_heads,), "page": per_page}
            scale = 2 ** -(1 + 3 * torch.rand(shapes.get(kind, values.shape[:3])))
        if dtype == DS_MLA:
            stored = pack_ds_mla(values * 2 ** -(torch.arange(width) // 128 % 3.0))
        elif dtype in LARGEST:
            stored = reference.quantize(values, dtype, None if scale is None else scale[..., None])
        else:
            stored = values.to(dtype)
        stored.view(torch.uint8)[~is_read] = 0x80 if dtype == FNUZ else 0xFF
        if kind in ("page", "token"):
            scale[~(is_read if kind == "token" else is_read.any(1))] = torch.nan
        return stored, scale, None


def _four_bit(values, is_read, dtype, has_factor):
    # Rows of several sizes, with a dim that stands out and so moves int4's zero point about.
    values[..., 0] *= 4
    values *= 2 ** -(2 * torch.rand(*values.shape[:3], 1))
    factor = 2 ** -(1 + 3 * torch.rand(1)) if has_factor and dtype == NVFP4 else None
    if dtype == INT4:
        stored, scale = reference.pack_int4(values)
    else:
        stored, scale = reference.pack_nvfp4(values, factor)
    bits(scale)[~is_read] = -1 if dtype == INT4 else 0xFF
    return stored, scale, factor


def _table(lengths, queries, page_size, options):
    """A table of shuffled pages, and for each slot whether some query sees it."""
    columns = max(-(-max(lengths) // page_size), 1) + 1
    position = torch.arange(columns * page_size)
    length, count = torch.tensor(lengths)[:, None], torch.tensor(queries)[:, None]
    is_near = position > length - count - options.get("window", 1 << 40)
    if chunk := options.get("chunk"):
        in_chunk = position >= (length - count).clamp(min=0) // chunk * chunk
    is_seen = (in_chunk if chunk else True) & (
        (position < length) & (count > 0) & (is_near | (position < options.get("sink_tokens", 0)))
    )
    is_seen = is_seen.view(len(lengths), columns, page_size)
    is_used = is_seen.any(2)
    table = torch.tensor(EVICTED, dtype=torch.int32)[torch.randint(3, is_used.shape)]
    table[is_used] = torch.randperm(int(is_used.sum()), dtype=torch.int32) + 1
    scale, offset = options.get("page_scale", 1), options.get("page_offset", 0)
    is_read = torch.zeros((int(is_used.sum()) + 1) * scale + offset, page_size, dtype=torch.bool)
    is_read[table[is_used].long() * scale + offset] = is_seen[is_used]
    return table, is_read


def run(backend, op, args, options):
    """The op's output and log-sum-exp, on the CPU."""
    args, options = moved((args, options), backend.device)
    meta_args, meta_options = moved_to_meta(args, options)
    out = torch.full_like(
        getattr(torch.ops.jitkv, op)(*meta_args, **meta_options), 7, device=backend.device
    )
    lse = torch.full(out.shape[:2], 7.0, device=backend.device)
    getattr(torch.ops.jitkv, f"{op}_into")(out, lse, *args, **options)
    return out.cpu(), lse.cpu()


def moved_to_meta(args, options):
    def move(value):
        return value.to("meta") if isinstance(value, torch.Tensor) else value

    return map(move, args), {name: move(value) for name, value in options.items()}


def assert_close(out, expected, least_step=2e-6, steps=1.5):
    """Within about one rounding step of each row's largest value."""
    assert out.shape == expected.shape
    step = max(torch.finfo(out.dtype).eps, least_step)
    excess = (out.double() - expected).abs() - steps * step * expected.abs().amax(-1, keepdim=True)
    wrong = (~(excess <= 0)).any(-1).nonzero()
    assert not len(wrong), f"{len(wrong)} wrong rows, from {wrong[:4].tolist()}, by {excess.max()}"


def check(backend, op, args, options):
    """Compares a call with the float64 reference, and returns its output and log-sum-exp."""
    out, lse = run(backend, op, args, options)
    expected, expected_lse = getattr(reference, f"{op}_float64")(*args, **options)
    # The prefill kernels round int4's rotated values to bf16, whatever the query's dtype.
    is_coarse = (
        op == "attend" and backend.name != "cpu" and INT4 in (options.get("cache_dtype") or "")
    )
    # They also round each value times its page's or token's scale, which costs up to a step more.
    scales = (options.get(f"{part}_scale") for part in ("key", "value"))
    rounds_twice = op == "attend" and any(one is not None and one.ndim == 3 for one in scales)
    steps = 2.5 if rounds_twice and backend.name != "cpu" and not is_coarse else 1.5
    assert_close(out, expected, 2**-6 if is_coarse else 2e-6, steps)
    tolerance = max(torch.finfo(out.dtype).eps, 2**-6 if is_coarse else 1e-5)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-6, atol=tolerance)
    return out, lse
