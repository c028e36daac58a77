// How 16 keys of K or V, in any layout and format, become operands of NVIDIA's matrix instructions.
// A warp copies them to shared memory as the cache holds them, with cp.async, and widens them on the
// way to its registers.
//
// `keys` is a tile of a KV source: it has `mask`, place(key) and row(cache, head, key, further keys).
#pragma once
#include "attention/kv_source.h"
#include "attention/runs.h"
#include "attention/sm80_widen.h"

namespace jitkv {

// Whether a vector of dims is followed by the next key's. A tile keeps the cache's order, because a sector
// whose halves land apart is fetched twice.
template <class Operand>
constexpr bool kIsPacked = decltype(decltype(Operand::cache)::dim)::inner > 1;

// Copies kRowBytes of each key, from `first_dim` on, and then zeros up to kPaddedBytes. Target::offset(key,
// byte) must repeat every 8 keys and 128 bytes.
template <class Target, int kRowBytes, int kPaddedBytes, L2 kHint, class Operand>
JITKV_DEVICE void copy_rows(char* target, const Operand& kv, const auto& keys, uint32_t head, uint32_t first_dim,
                            uint32_t lane) {
  constexpr uint32_t kCopy = Operand::copy_bytes, kBits = kElementBits<kFormatOf<Operand>>;
  constexpr uint32_t kRowLanes = kIsPacked<Operand> ? 2
                                                    : greater<uint32_t>((kPaddedBytes > 64   ? 128
                                                                         : kPaddedBytes > 32 ? 64
                                                                                             : 32) /
                                                                            kCopy,
                                                                        2);
  const uint32_t key = kIsPacked<Operand> ? lane % kTileKeys : lane / kRowLanes;
  const uint32_t byte = (kIsPacked<Operand> ? lane / kTileKeys : lane % kRowLanes) * kCopy;
  JITKV_UNROLL
  for (int first = 0; first < (kRowBytes ? kTileKeys : 0); first += kWarpSize / kRowLanes) {
    char* const row = keys.row(kv.cache, head, key, first);
    JITKV_UNROLL
    for (int next = 0; next < kPaddedBytes; next += kRowLanes * kCopy) {
      const auto is_below = [&](uint32_t end) { return next + kRowLanes * kCopy <= end || next + byte < end; };
      if (!is_below(kPaddedBytes)) continue;
      // Spelled so that the constant parts stand out.
      char* const source = kIsPacked<Operand> ? row + dim_offset(kv.cache, first_dim + (byte + next) * 8 / kBits)
                                              : row + (first_dim * kBits / 8 + byte) + next;
      cp_async<kCopy, kHint>(target + Target::offset(key + first % 8, byte + next % 128),
                             Target::offset(first / 8 * 8, next / 128 * 128), source,
                             (keys.mask >> key & 1 << first) && (kRowBytes == kPaddedBytes || is_below(kRowBytes)));
    }
  }
}

// The scales of a tile's keys, if they have any.
template <class Operand, int kDims>
struct TileScales {
  using Codec = CodecOf<Operand>;
  static constexpr int kKeyWords = Codec::kIsNvfp4 ? kDims / kNvfp4Block / 4 : Operand::has_token_scales && kDims;
  alignas(kKeyWords ? 16 : 4) uint32_t words[kKeyWords ? kTileKeys * kKeyWords : 1];

  JITKV_DEVICE void fetch(const Operand& kv, const auto& keys, uint32_t head, uint32_t first_dim, uint32_t lane) {
    const uint32_t key = lane % kTileKeys;
    JITKV_UNROLL
    for (int first = 0; first < kKeyWords; first += 2) {
      const uint32_t word = first + lane / kTileKeys;
      const Place place = keys.place(key);
      char* source;
      if constexpr (Codec::kIsNvfp4) source = Codec::nvfp4_scale_address(kv.scale, place, head, first_dim) + 4 * word;
      else source = Codec::row_scale_address(kv.cache, kv.scale, place, head, first_dim);
      if (int(word) < kKeyWords)
        cp_async<4>(reinterpret_cast<char*>(words + key * kKeyWords + word), 0, source, keys.has(key));
    }
  }

  // What widen() takes.
  JITKV_DEVICE uint32_t of_dims(uint32_t key, uint32_t dim) const {
    if (Codec::kIsNvfp4) return reinterpret_cast<const uint8_t*>(words + key * kKeyWords)[dim / kNvfp4Block];
    return kKeyWords ? words[key] : 0;
  }

  // What a key's widened values still lack, but for kUnit.
  static constexpr float kUnit = Codec::kIsInt4 ? 1 / kInt4Unit : 1.f;
  JITKV_DEVICE float of_key(uint32_t key) const {
    return !Operand::has_token_scales ? 1.f : Codec::kIsInt4 ? Int4Scale{words[key]}.step() : bits_float(words[key]);
  }
};

// kDims dims of a cache whose dims lie in vectors: a row for each key.
template <class Operand, int kDims>
struct alignas(16) RowTile {
  static constexpr Format F = kFormatOf<Operand>;
  static constexpr int kRowBytes = kDims * kElementBits<F> / 8, kVectors = kRowBytes / 16;
  static constexpr int kPitch = kRowBytes <= 32 ? 32 : kRowBytes <= 64 ? 64 : ceil_div(kRowBytes, 128) * 128;
  static_assert(kDims % (kIsFourBit<F> ? 64 : 16) == 0, "the products take whole runs of dims");
  using Scales = TileScales<Operand, kDims>;
  char bytes[kDims ? kTileKeys * kPitch : 16];

  // The swizzles spread each of 2 keys x 64 bytes, 4 keys x 32 and 8 keys x 16 over all banks.
  static JITKV_DEVICE uint32_t offset(uint32_t key, uint32_t byte) {
    if (kIsPacked<Operand>)
      return byte / 16 * (kTileKeys * 16) + (key * 16 ^ ((byte & 16) << 2 | (byte & 32))) + byte % 16;
    constexpr uint32_t kLine = lesser(kPitch, 128);
    const uint32_t swizzle = ((key & 1) << 6 | (key & 2) << 4 | (key & 4) << 2) % kLine;
    return byte / 128 * (kTileKeys * 128) + key * kLine + (byte % 128 ^ swizzle);
  }

  template <L2 kHint>
  JITKV_DEVICE void fetch(const Operand& kv, const auto& keys, uint32_t head, uint32_t first_dim, uint32_t lane) {
    copy_rows<RowTile, kRowBytes, kRowBytes, kHint>(bytes, kv, keys, head, first_dim, lane);
  }

  // Calls visit(first step, first dim, values of key lane / 4, values of the key 8 on) for each of a lane's runs.
  template <Format kTo = kMmaFormat<F>, bool kScaled = false>
  JITKV_DEVICE void for_each_row_run(const Scales& scales, uint32_t lane, auto visit) {
    // All loads come first, since the compiler cannot move one past a visitor's stores.
    uint32_t words[2][greater(kRowBytes / 16, 1)], run_scales[2][greater(kDims / 16, 1)];
    const auto for_each = [&](auto visit_run) {
      for_each_run<F, kDims>(lane % 4, [&](int step, uint32_t dim, auto dims) {
        using Codes = AlignedWords<decltype(dims)::value * kElementBits<F> / 32>;
        visit_run(step, dim, step * kElementBits<F> / 8, Codes{});
      });
    };
    for_each([&](int step, uint32_t dim, int word, auto codes) {
      JITKV_UNROLL
      for (int j = 0; j < 2; ++j) {
        codes = at<decltype(codes)>(bytes + offset(lane / 4 + 8 * j, dim * kElementBits<F> / 8));
        JITKV_UNROLL
        for (int w = 0; 4 * w < sizeof codes; ++w) words[j][word + w] = codes.words[w];
        run_scales[j][step] = scales.of_dims(lane / 4 + 8 * j, dim);
      }
    });
    for_each([&](int step, uint32_t dim, int word, auto codes) {
      constexpr int N = sizeof codes * 8 / kElementBits<F>;
      visit(step, dim, widen<F, kTo, kScaled, N>(&words[0][word], run_scales[0][step]),
            widen<F, kTo, kScaled, N>(&words[1][word], run_scales[1][step]));
    });
  }

  // The dim of a lane's first (k even) or second (k odd) column in step k / 2 of for_each_column_step().
  static JITKV_DEVICE int column(uint32_t lane, int k) {
    if (kIsFourBit<F>) return k / 4 * 32 + lane / 4 * 4 + k % 4;
    return k / 2 * 16 + (kBytes<F> == 1 ? lane / 4 * 2 + k % 2 : lane / 4 + 8 * (k % 2));
  }

  // Calls visit(step, first column, second column) with the transposed values of each 16 dims. Of a column, a
  // lane has the keys 2 t and 2 t + 1, where t = lane % 4, and the two 8 on.
  JITKV_DEVICE void for_each_column_step(const Scales& scales, uint32_t lane, auto visit) {
    JITKV_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const uint32_t vector = v + (v + 1 < kVectors ? lane / 8 % 2 : 0);
      uint32_t m[4];  // keys 0 to 7 of two vectors, then keys 8 to 15
      ldmatrix_x4_trans(m, bytes + offset(lane % 8 + lane / 16 * 8, vector * 16));
      if constexpr (kBytes<F> == 2) {
        visit(v / 2, uint2{m[0], m[2]}, uint2{m[1], m[3]});
      } else {
        JITKV_UNROLL
        for (int h = 0; h < 2 && v + h < kVectors; ++h) {
          constexpr int kColumns = 16 / kElementBits<F>;
          uint32_t early[kColumns], late[kColumns];
          widen_columns(m[h], scales, lane % 4 * 2, 2 * (v + h) + lane / 16, early);
          widen_columns(m[h + 2], scales, lane % 4 * 2 + 8, 2 * (v + h) + lane / 16, late);
          JITKV_UNROLL
          for (int c = 0; c < kColumns; c += 2)
            visit(((v + h) * kColumns + c) / 2, uint2{early[c], late[c]}, uint2{early[c + 1], late[c + 1]});
        }
      }
    }
  }

 private:
  // The transposition moved 16 bits at a time, so `word` has neighbouring dims of `key`, and those of the next key.
  static JITKV_DEVICE void widen_columns(uint32_t word, const Scales& scales, uint32_t key, uint32_t nvfp4_block,
                                         uint32_t* pairs) {
    if constexpr (F == Format::kUint4) {
      const uint32_t offsets = int4_offsets(scales.words[key], scales.words[key + 1]);
      pairs[0] = int4_to_f16x2(word, offsets), pairs[1] = int4_to_f16x2<4>(word, offsets);
      pairs[2] = int4_to_f16x2(word >> 8, offsets), pairs[3] = int4_to_f16x2<4>(word >> 8, offsets);
    } else if constexpr (F == Format::kE2m1) {
      constexpr Format kE4m3 = Format::kE4m3fn, kF16 = Format::kFloat16;
      const uint32_t* const own = scales.words + key * Scales::kKeyWords + nvfp4_block / 4;
      const uint32_t both = cvt_f16x4<kE4m3>(prmt(own[0], own[Scales::kKeyWords], 0x40 + nvfp4_block % 4 * 0x11)).x;
      const uint32_t first = e2m1_to_e4m3<0>(word), second = e2m1_to_e4m3<1>(word);
      const uint2 low = cvt_f16x4<kE4m3>(prmt(first, second, 0x5140)),
                  high = cvt_f16x4<kE4m3>(prmt(first, second, 0x7362));
      pairs[0] = mul_x2<kF16>(low.x, both), pairs[1] = mul_x2<kF16>(low.y, both);
      pairs[2] = mul_x2<kF16>(high.x, both), pairs[3] = mul_x2<kF16>(high.y, both);
    } else {
      const uint2 two = cvt_f16x4<F>(prmt(word, 0, 0x3120));
      pairs[0] = two.x, pairs[1] = two.y;
    }
  }
};

// Keeps each half of a word whose bit is set, of the lowest two.
JITKV_DEVICE uint32_t pair_mask(uint32_t bits) { return (bits & 1 ? 0xffffu : 0) | (bits & 2 ? 0xffff0000u : 0); }

// kDims dims of a V whose keys lie in vectors: a column for each dim.
template <class Operand, int kDims>
struct alignas(16) ColumnTile {
  static constexpr Format F = kFormatOf<Operand>;
  static constexpr uint32_t kColumnBytes = kTileKeys * kBytes<F>;
  static_assert(kDims % 16 == 0 && !kIsFourBit<F>, "the products take 16 dims, of whole bytes");
  using Scales = TileScales<Operand, kDims>;
  // Whether a vector of keys is followed by the next dim's, and a column has two of them.
  static constexpr bool kIsShuffled =
      decltype(decltype(Operand::cache)::token)::inner == 8 && kColumnBytes == 32 && Operand::copy_bytes == 16;
  char bytes[kDims * kColumnBytes];

  // The swizzle spreads 8 dims x 16 bytes over all banks.
  static JITKV_DEVICE uint32_t offset(uint32_t dim, uint32_t byte) {
    if (kIsShuffled) return byte / 16 * (kDims * 16) + dim * 16;
    return dim * kColumnBytes + (kColumnBytes == 32 ? byte ^ (dim & 4) << 2 : byte);
  }

  template <L2 kHint>
  JITKV_DEVICE void fetch(const Operand& kv, const auto& keys, uint32_t head, uint32_t first_dim, uint32_t lane) {
    constexpr uint32_t kCopy = Operand::copy_bytes, kColumnLanes = kColumnBytes / kCopy, kCopyKeys = kCopy / kBytes<F>;
    const uint32_t dim = kIsShuffled ? lane % 16 : lane / kColumnLanes;
    const uint32_t key = (kIsShuffled ? lane / 16 : lane % kColumnLanes) * kCopyKeys;
    char* const source = keys.row(kv.cache, head, key, 0) + dim_offset(kv.cache, first_dim + dim);
    const bool exists = keys.mask >> key & ((1 << kCopyKeys) - 1);
    JITKV_UNROLL
    for (uint32_t next = 0; next < kDims; next += kWarpSize / kColumnLanes) {
      if (next + kWarpSize / kColumnLanes > kDims && next + dim >= kDims) continue;
      cp_async<kCopy, kHint>(bytes + offset(dim + next % 8, key * kBytes<F>), offset(next / 8 * 8, 0),
                             source + dim_offset(kv.cache, next), exists);
    }
  }

  static JITKV_DEVICE int column(uint32_t lane, int k) { return 8 * k + lane / 4; }

  // As RowTile has it. A vector also brings keys that `mask` lacks, which become zeros: 0 x NaN is NaN.
  JITKV_DEVICE void for_each_column_step(uint32_t mask, uint32_t lane, auto visit) {
    const uint32_t early = pair_mask(mask >> lane % 4 * 2), late = pair_mask(mask >> (lane % 4 * 2 + 8));
    uint4 steps[kDims / 16];
    JITKV_UNROLL
    for (int step = 0; step < kDims / 16; ++step) {
      uint4& m = steps[step];
      if constexpr (kBytes<F> == 2) {
        m = ldmatrix_x4(bytes + offset(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16) + offset(16 * step, 0));
      } else {
        char* const own = bytes + offset(16 * step + lane / 4, lane % 4 * 2);
        const auto pair = [&](int byte) { return cvt_f16x4<F>(at<uint16_t>(own + byte)).x; };
        m = {pair(0), pair(8), pair(8 * kColumnBytes), pair(8 * kColumnBytes + 8)};
      }
    }
    JITKV_UNROLL
    for (int step = 0; step < kDims / 16; ++step) {
      const uint4 m = steps[step];
      visit(step, uint2{m.x & early, m.y & late}, uint2{m.z & early, m.w & late});
    }
  }
};

template <class Operand, int kDims>
using CacheTile = std::conditional_t<Operand::is_transposed, ColumnTile<Operand, kDims>, RowTile<Operand, kDims>>;

}  // namespace jitkv
