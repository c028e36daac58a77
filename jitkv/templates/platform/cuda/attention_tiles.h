// The tile loop on NVIDIA. Each wave keeps its own ring of tiles in shared memory, filled by
// cp.async, so waves never wait for each other's loads. Products are mma.m16n8k16.
#pragma once
#include "attention/fragments.h"
#include "platform/async_copy.h"

namespace jitkv {

// c += a * b, where `first` and `second` hold a's rows 0-7 and 8-15.
template <Format F>
JITKV_DEVICE void multiply_add(float& c0, float& c1, float& c2, float& c3, uint2 first,
                               uint2 second, uint32_t b0, uint32_t b1) {
#define JITKV_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                          \
      : "r"(first.x), "r"(second.x), "r"(first.y), "r"(second.y), "r"(b0), "r"(b1))
  if constexpr (F == Format::kFloat16) JITKV_MMA("f16");
  else JITKV_MMA("bf16");
#undef JITKV_MMA
}

JITKV_DEVICE uint32_t transpose_8x8(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four 8-bit values as two pairs of fp16.
template <Format F>
JITKV_DEVICE uint2 widen(uint32_t four) {
  const uint2 high_bytes = {__byte_perm(four, 0, 0x1404), __byte_perm(four, 0, 0x3424)};
  if constexpr (F == Format::kE5m2) {
    return high_bytes;
  } else if constexpr (F == Format::kE4m3fn && JITKV_SM >= 89) {
    uint2 pairs;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; "
        "cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(four));
    return pairs;
  } else if constexpr (F == Format::kE4m3fn) {
    // The fields, moved into an fp16, are 256 times too small. Only a NaN's carry into bit 14.
    const auto convert = [](uint32_t pair) {
      const uint32_t fields = pair >> 1 & 0x3f803f80;
      pair = (pair & 0x80008000) | fields | ((fields + 0x00800080) & 0x40004000);
      asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
      return pair;
    };
    return {convert(high_bytes.x), convert(high_bytes.y)};
  } else {
    const auto halves = to_pack<Format::kFloat16>(to_floats(Pack<F, 4>{{four}}));
    return {halves.words[0], halves.words[1]};
  }
}

// kWidth dims of a tile's tokens in shared memory.
template <Format F, int kWidth>
struct alignas(16) Panel {
  static constexpr int kRowBytes = kWidth * kBytes<F>, kVectors = kRowBytes / 16;
  static constexpr int kPitch = kRowBytes <= 32 ? kRowBytes : ceil_div(kRowBytes, 128) * 128;
  char bytes[kWidth ? kTileTokens * kPitch : 16];

  // The swizzle spreads both 2 tokens x 64 bytes (keys) and 8 tokens x 16 (values) over all banks.
  static JITKV_DEVICE uint32_t offset(uint32_t token, uint32_t byte) {
    if (kPitch <= 32) return token * kPitch + byte;
    const uint32_t swizzle = (token & 1) << 6 | (token & 6) << 3;
    return byte / 128 * (kTileTokens * 128) + token * 128 + (byte % 128 ^ swizzle);
  }

  JITKV_DEVICE char* find(uint32_t token, uint32_t byte) { return bytes + offset(token, byte); }

  template <class Cache>
  JITKV_DEVICE void fetch(const Cache& cache, const Tile& tile, const Role& role) {
    constexpr uint32_t kRowLanes = kVectors > 4   ? 8
                                   : kVectors > 2 ? 4
                                                  : 2,
                       kStep = kWaveSize / kRowLanes;
    JITKV_UNROLL
    for (int first = 0; first < (kWidth ? kTileTokens : 0); first += kStep) {
      const uint32_t token = first + role.lane / kRowLanes, vector = role.lane % kRowLanes;
      // Within a page the rows lie a constant apart, which saves most of the address arithmetic.
      const bool is_even = kTileRuns == 1 && cache.token.inner == 1;
      char* const row =
          cache_address(cache, tile.place(is_even ? token - first : token), role.unit.kv_head()) +
          (role.slice * kRowBytes + vector * 16) + (is_even ? first * cache.token.stride : 0);
      JITKV_UNROLL
      for (int v = 0; v < kVectors; v += kRowLanes) {
        if (kVectors % kRowLanes && v + vector >= kVectors) continue;
        // Spelled so that the constant part stands out: the swizzle repeats every 8 tokens.
        char* const target = find(token - first + first % 8, vector * 16);
        const uint32_t further = offset(first / 8 * 8, v * 16);
        const bool exists = tile.mask >> (token - first) & (1 << first);
        if (kHeadUnits == 1) stream_16_async(target, further, row + v * 16, exists);
        else copy_16_async(target + further, row + v * 16, exists);
      }
    }
  }

  // products[2n + j][i] += token (lane / 4 + 8i) . row (8n + 2 (lane % 4) + j)
  // query(n, step) gives the right operand.
  template <int kLaneRows, class GetQuery>
  JITKV_DEVICE void multiply_keys(GetQuery query, uint32_t lane, float (&products)[kLaneRows][2]) {
    for_each_run<F, kWidth>(lane % 4, [&](int step, uint32_t dim, auto dims) {
      constexpr int kSteps = decltype(dims)::value / 4;
      using Run = AlignedWords<kSteps * kBytes<F>>;
      const Run first = at<Run>(find(lane / 4, dim * kBytes<F>));
      const Run second = at<Run>(find(lane / 4 + 8, dim * kBytes<F>));
      const auto operand = [](const Run& run, int s) {
        if constexpr (kBytes<F> == 1) return widen<F>(run.words[s]);
        else return uint2{run.words[2 * s], run.words[2 * s + 1]};
      };
      JITKV_UNROLL
      for (int s = 0; s < kSteps; ++s) {
        const uint2 a = operand(first, s), b = operand(second, s);
        JITKV_UNROLL
        for (int n = 0; n < kLaneRows / 2; ++n) {
          const uint2 words = query(n, step + s);
          multiply_add<kOperand<F>>(products[2 * n][0], products[2 * n + 1][0], products[2 * n][1],
                                    products[2 * n + 1][1], a, b, words.x, words.y);
        }
      }
    });
  }

  // Calls visit(step, first, second) with the transposed values of each 16 dims.
  template <class Visit>
  JITKV_DEVICE void for_each_value_step(uint32_t lane, Visit visit) {
    JITKV_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const uint32_t token = lane % 8 + lane / 16 * 8,
                     vector = v + (v + 1 < kVectors ? lane / 8 % 2 : 0);
      uint32_t m[4];  // tokens 0-7 of two vectors, then tokens 8-15
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                   : "r"(shared_address(find(token, vector * 16)))
                   : "memory");
      if constexpr (kBytes<F> == 2) {
        visit(v / 2, uint2{m[0], m[2]}, uint2{m[1], m[3]});
      } else {
        // The transposition moved pairs of bytes: a word is 2 tokens x 2 dims.
        JITKV_UNROLL
        for (int h = 0; h < 2 && v + h < kVectors; ++h) {
          const uint2 early = widen<F>(__byte_perm(m[h], 0, 0x3120));
          const uint2 late = widen<F>(__byte_perm(m[h + 2], 0, 0x3120));
          visit(v + h, uint2{early.x, late.x}, uint2{early.y, late.y});
        }
      }
    }
  }
};

class Tiles {
 public:
  static constexpr int kFragments = kRows / 8, kLookahead = Tiling::stages - 1;
  static constexpr int kLaneRows = 2 * kFragments, kLaneTokens = 2, kLaneDims = kSliceValues / 8;
  static constexpr int kTokenLanes = 8, kTokenLaneStride = 4;
  static constexpr Format kWeights = kOperand<kFormatOf<Value>>;

  struct Memory {
    struct alignas(128) Stage {
      Panel<kFormatOf<Key>, kSliceKeys> keys;
      Panel<kFormatOf<Value>, Params::is_latent ? 0 : kSliceValues> values;
      Panel<kFormatOf<Tail>, kSliceTail> tail;
      float scales[2][Key::has_token_scales || Value::has_token_scales ? kTileTokens : 1];
      uint32_t mask;
    } stages[Tiling::stages];
  };

  // With 32 rows the registers cannot hold the query, so the ways share it here.
  static constexpr bool kParksQuery = kRows == 32;
  static constexpr int kKeySteps = kSliceKeys / 16;
  struct Common {
    uint2 query[kParksQuery ? kUnits * kSlices * kFragments * kKeySteps : 1][kWaveSize];
  };

  JITKV_DEVICE int row(int j) const { return j / 2 * 8 + role_.lane % 4 * 2 + j % 2; }
  JITKV_DEVICE int token(int i) const { return role_.lane / 4 + 8 * i; }
  JITKV_DEVICE int dim(int k) const {
    const int within = kBytes<kFormatOf<Value>> == 1 ? role_.lane / 4 * 2 + k % 2 : token(k % 2);
    return k / 2 * 16 + within;
  }

  JITKV_DEVICE Tiles(const Params& p, const Role& role, Queries pass, Memory& memory,
                     Common& common)
      : p_(p), role_(role), memory_(memory), common_(common) {
    JITKV_UNROLL
    for (int n = 0; n < kFragments; ++n) {
      const int row = 8 * n + role.lane / 4;
      query_[n].load(p, role, pass, row, role.lane % 4, role.slice * kSliceKeys);
      query_tail_[n].load(p, role, pass, row, role.lane % 4, Key::width + role.slice * kSliceTail);
    }
  }

  JITKV_DEVICE void prepare_query() {
    JITKV_UNROLL
    for (int n = 0; n < kFragments; ++n) {
      const float factor = query_[n].prepare<1>(), tail_factor = query_tail_[n].prepare<1>();
      JITKV_UNROLL
      for (int j = 2 * n; j < 2 * n + 2; ++j) {
        factors_[j] = is_shifted<Key>() ? shuffle(factor, row(j) % 8 * 4) : 1.f;
        tail_factors_[j] = is_shifted<Tail>() ? shuffle(tail_factor, row(j) % 8 * 4) : 1.f;
      }
      if (!kParksQuery || role_.way) continue;
      JITKV_UNROLL
      for (int step = 0; step < kKeySteps; ++step) parked(n, step) = operand(query_[n], step);
    }
    if (kParksQuery && kWays > 1) __syncthreads();
  }

  JITKV_DEVICE void fetch(TileCursor& cursor, int step) {
    if (step < cursor.count()) {
      const Tile tile = cursor.tile(step);
      auto& stage = memory_.stages[filling_];
      sync_wave();  // every lane has finished with the stage's last tile
      stage.keys.fetch(p_.key.cache, tile, role_);
      stage.tail.fetch(p_.tail.cache, tile, role_);
      stage.values.fetch(p_.value.cache, tile, role_);
      if constexpr (Key::has_token_scales || Value::has_token_scales) {
        const uint32_t token = role_.lane % kTileTokens, side = role_.lane / kTileTokens;
        const Place place = tile.place(token);
        char* const source = side ? token_scale_address(p_.value, place, role_)
                                  : token_scale_address(p_.key, place, role_);
        const bool wanted = side ? Value::has_token_scales : Key::has_token_scales;
        copy_4_async(&stage.scales[side][token], source, wanted && tile.has(token));
      }
      if (role_.lane == 0) stage.mask = tile.mask;
    }
    commit_copies();
    filling_ = filling_ == kLookahead ? 0 : filling_ + 1;
  }

  // Waits for the oldest tile, which the calls below then read, and returns its mask.
  JITKV_DEVICE uint32_t await() {
    await_copies<kLookahead>();
    sync_wave();
    return oldest().mask;
  }

  JITKV_DEVICE void multiply_keys(float (&products)[kLaneRows][kLaneTokens]) {
    float body[kLaneRows][kLaneTokens] = {}, tail[kLaneRows][kLaneTokens] = {};
    const auto query = [&](int n, int step) {
      return kParksQuery ? parked(n, step) : operand(query_[n], step);
    };
    oldest().keys.multiply_keys(query, role_.lane, body);
    oldest().tail.multiply_keys([&](int n, int step) { return operand(query_tail_[n], step); },
                                role_.lane, tail);
    JITKV_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      const float scale = Key::has_token_scales ? oldest().scales[0][token(i)] : 1.f;
      JITKV_UNROLL
      for (int j = 0; j < kLaneRows; ++j) {
        products[j][i] = body[j][i] * factors_[j] * scale;
        if (kSliceTail)
          products[j][i] += tail[j][i] * tail_factors_[j] * (Tail::has_token_scales ? scale : 1.f);
      }
    }
  }

  JITKV_DEVICE float value_scale(int i) { return oldest().scales[1][token(i)]; }

  // Leaves the weights as they were rounded.
  JITKV_DEVICE void add_values(float (&weights)[kLaneRows][kLaneTokens],
                               float (&sums)[kLaneRows][kLaneDims]) {
    uint32_t b[kFragments][kLaneTokens];
    JITKV_UNROLL
    for (int n = 0; n < kFragments; ++n) {
      JITKV_UNROLL
      for (int i = 0; i < kLaneTokens; ++i) {
        const uint32_t pair = Hardware<kWeights>::encode(weights[2 * n][i], weights[2 * n + 1][i]);
        Hardware<kWeights>::decode(pair, weights[2 * n][i], weights[2 * n + 1][i]);
        b[n][i] = transpose_8x8(pair);
      }
    }
    const auto add = [&](int step, uint2 first, uint2 second) {
      JITKV_UNROLL
      for (int n = 0; n < kFragments; ++n) {
        multiply_add<kWeights>(sums[2 * n][2 * step], sums[2 * n + 1][2 * step],
                               sums[2 * n][2 * step + 1], sums[2 * n + 1][2 * step + 1], first,
                               second, b[n][0], b[n][1]);
      }
    };
    if constexpr (Params::is_latent) oldest().keys.for_each_value_step(role_.lane, add);
    else oldest().values.for_each_value_step(role_.lane, add);
  }

 private:
  template <class Side>
  static JITKV_DEVICE constexpr bool is_shifted() {
    return Side::width > 0 && kOperand<kFormatOf<Side>> != Query::format;
  }

  template <class Fragment>
  static JITKV_DEVICE uint2 operand(const Fragment& query, int step) {
    return {query.words[2 * step], query.words[2 * step + 1]};
  }

  JITKV_DEVICE uint2& parked(int n, int step) {
    return common_.query[(role_.peer(0) * kFragments + n) * kKeySteps + step][role_.lane];
  }

  // The stage that the next fetch will refill.
  JITKV_DEVICE Memory::Stage& oldest() { return memory_.stages[filling_]; }

  const Params& p_;
  const Role& role_;
  Memory& memory_;
  Common& common_;
  uint32_t filling_ = 0;
  QueryFragment<kFormatOf<Key>, kSliceKeys> query_[kFragments];
  QueryFragment<kFormatOf<Tail>, kSliceTail> query_tail_[kFragments];
  float factors_[kLaneRows], tail_factors_[kLaneRows];
};

}  // namespace jitkv
