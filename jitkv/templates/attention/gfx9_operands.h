// How a cache's layout and format become MFMA operands, for decode and prefill alike.
//
// Both compute S^T = K @ Q^T and O^T = V^T @ P^T, so the cache gives the left operands. A fragment is
// one warp's share of a tile of 16 keys. fetch() loads it from memory straight into the lanes that
// want it, and operand(step) converts the part for one product, which covers 16 dims.
//
// K is read along its dims, in runs of Config::run_bytes. So is V, unless it is transposed or shuffled:
// a lane then reads four keys of one dim at once. ops/attention/amd_configs.py says which it is.
//
// No load has a branch around it, since the compiler could then no longer count the loads in flight. A
// key that the tile lacks is loaded too, and may hold anything: the mask hides its score, and its
// values become zeros here.
#pragma once
#include "arch/hip/mfma.h"
#include "arch/hip/registers.h"
#include "attention/decode/fragments.h"

namespace jitkv {

// One instruction for up to 16 bytes, which need an alignment of no more than 4. They fill `words`, with
// zeros above if they are fewer than 4.
template <int kCount>
JITKV_DEVICE void load_bytes(char* address, uint32_t* words) {
  if constexpr (kCount < 4) {
    *words = at<std::conditional_t<kCount == 2, uint16_t, uint8_t>>(address);
  } else {
    using Words = uint32_t __attribute__((ext_vector_type(kCount / 4)));
    Words loaded;
    __builtin_memcpy(&loaded, __builtin_assume_aligned(address, 4), kCount);
    JITKV_UNROLL
    for (int w = 0; w < kCount / 4; ++w) words[w] = loaded[w];
  }
}

// A key that has no page is looked for in the first.
JITKV_DEVICE Place readable_place(auto tile, uint32_t key) {
  tile.page = greater(int(tile.page), 0);
  return tile.place(key);
}

// Where a dim of the warp's share lies. Those past the head's end repeat its first.
template <int kDims, class Kv>
JITKV_DEVICE char* dim_address(const Kv& kv, Place place, const auto& me, uint32_t dim) {
  const bool exists = kDims <= Kv::head_dim || dim < Kv::head_dim;
  return cache_address(kv.cache, {0, place.token}, me.heads.kv_head(), me.dim_part * kDims + (exists ? dim : 0)) +
         offset_of(place.page, kv.cache.page_stride);
}

// The 4 bytes that go with a key's row.
template <class Kv>
JITKV_DEVICE uint32_t row_scale_word(const Kv& kv, Place place, const auto& me) {
  return at<uint32_t>(CodecOf<Kv>::kHasBlockScales
                          ? me.token_scale_address(kv, {0, place.token}) + offset_of(place.page, kv.cache.page_stride)
                          : me.token_scale_address(kv, {}) + offset_of(place.page, kv.scale.page_stride) +
                                offset_of(place.token, kv.scale.token_stride));
}

// What gives the codes of 16 dims their values, besides the row's scale: int4's zero point, or nvfp4's block scale.
template <class Kv>
struct Codebook {
  using Codec = CodecOf<Kv>;
  uint32_t word = 0;

  JITKV_DEVICE void fetch(const Kv& kv, Place place, const auto& me, uint32_t dim) {
    if constexpr (Codec::kIsInt4) word = row_scale_word(kv, place, me);
    if constexpr (Codec::kIsNvfp4) {
      word = at<uint8_t>(Codec::nvfp4_scale_address(kv.scale, {0, place.token}, me.heads.kv_head(), dim) +
                         offset_of(place.page, kv.scale.blocks.page_stride));
    }
  }

  JITKV_DEVICE float operator()(float code) const {
    if constexpr (Codec::kIsInt4) return code - Int4Scale{word}.zero();
    else if constexpr (Codec::kIsNvfp4) return code * to_floats(Pack<Format::kE4m3fn, 2>{{word}})[0];
    else return code;
  }
};

// Four codes, and for each its Codebook. Either 16-bit format holds their values exactly, but for int4's.
template <class Kv>
struct Codes {
  Pack<kFormatOf<Kv>, 4> pack;
  Codebook<Kv> books[4];

  JITKV_DEVICE Floats<4> floats() const {
    const Floats<4> x = to_floats(pack);
    return {{books[0](x[0]), books[1](x[1]), books[2](x[2]), books[3](x[3])}};
  }

  template <Format To>
  JITKV_DEVICE Operand operand() const {
    if constexpr (kFormatOf<Kv> == To) return __builtin_bit_cast(Operand, pack);
    else return to_operand<To, !CodecOf<Kv>::kIsInt4>(floats());
  }
};

// Keys 4 (lane / 16) to 4 (lane / 16) + 3 are a lane's keys in S, in P and in V.
JITKV_DEVICE uint32_t lane_key(uint32_t lane, int i) { return lane / 16 * 4 + i; }

// The scales that change from key to key, or else ones.
template <class Kv>
struct TokenScales {
  uint32_t own = 0;  // of key (lane % 16)

  JITKV_DEVICE void fetch(const Kv& kv, const auto& tile, const auto& me) {
    if (Kv::has_token_scales) own = row_scale_word(kv, readable_place(tile, me.lane % 16), me);
  }

  JITKV_DEVICE float of_own_key() const { return CodecOf<Kv>::kIsInt4 ? Int4Scale{own}.step() : bits_float(own); }

  JITKV_DEVICE float of_lane_key(uint32_t lane, int i) const {
    return Kv::has_token_scales ? shuffle(of_own_key(), lane_key(lane, i)) : 1.f;
  }
};

// A quarter of kDims dims of key (lane % 16), in for_each_run's order. Dims past the head's are zeros.
template <class Config, class Kv, int kDims>
struct KeyFragment {
  static constexpr Format kFormat = kFormatOf<Kv>;
  static constexpr int kSteps = kDims / 16, kBits = kElementBits<kFormat>;
  uint32_t words[greater(kSteps * kBits / 8, 1)];
  Codebook<Kv> books[kSteps / 4 + 1];  // a run of 4-bit codes is four steps

  JITKV_DEVICE void fetch(const Kv& kv, const auto& tile, const auto& me) {
    const Place place = readable_place(tile, me.lane % 16);
    for_each_run<kFormat, kDims>(me.lane / 16, [&](int step, uint32_t dim, auto dims) {
      constexpr int kCount = decltype(dims)::value * kBits / 8, kRun = lesser<int>(kCount, Config::run_bytes);
      JITKV_UNROLL
      for (int byte = 0; byte < kCount; byte += kRun) {
        load_bytes<kRun>(dim_address<kDims>(kv, place, me, dim + byte * 8 / kBits),
                         words + step * kBits / 8 + byte / 4);
      }
      books[step / 4].fetch(kv, place, me, dim);
    });
  }

  template <Format To>
  JITKV_DEVICE Operand operand(int step, uint32_t lane) const {
    const bool exists = kDims <= Kv::head_dim || dim(step, lane / 16) < Kv::head_dim;
    const Codebook<Kv> book = books[step / 4];
    Codes<Kv> codes = {{}, {book, book, book, book}};
    JITKV_UNROLL
    for (int w = 0; w < codes.pack.kWords; ++w)
      codes.pack.words[w] = exists ? words[step * kBits / 8 + w] >> step * kBits * 4 % 32 : 0;
    return codes.template operand<To>();
  }

  // The first of the four dims that a quarter of the lanes has in a step.
  static JITKV_DEVICE uint32_t dim(int step, uint32_t quarter) {
    uint32_t found = 0;
    for_each_run<kFormat, kDims>(quarter, [&](int first_step, uint32_t first_dim, auto) {
      if (first_step <= step) found = first_dim + 4 * (step - first_step);
    });
    return found;
  }
};

// One dim of the lane's keys for each step. The steps come in groups whose dims are adjacent, so that one
// load serves a key's whole group. Along the keys, a group is one step.
template <class Config, class Kv, int kDims>
struct ValueFragment {
  static constexpr Format kFormat = kFormatOf<Kv>;
  static constexpr int kSteps = kDims / 16, kBits = kElementBits<kFormat>;
  static constexpr bool kIsAlongKeys = Config::is_value_along_keys;
  // For each step; or else for each key, where a group's words begin at its first step.
  std::conditional_t<kIsAlongKeys, uint32_t[kSteps][kBytes<kFormat>], uint32_t[4][kSteps]> words;
  Codebook<Kv> books[kSteps][4];  // at a group's first step

  template <int kStep = 0>
  JITKV_DEVICE void fetch(const Kv& kv, const auto& tile, const auto& me) {
    constexpr int kGroup = group_size(kStep);
    const uint32_t first_dim = dim(kStep, me.lane % 16);
    JITKV_UNROLL
    for (int i = 0; i < (kIsAlongKeys ? 1 : 4); ++i) {
      const Place place = readable_place(tile, lane_key(me.lane, i));
      char* const source = dim_address<kDims>(kv, place, me, first_dim);
      if constexpr (kIsAlongKeys) load_bytes<4 * kBytes<kFormat>>(source, words[kStep]);
      else load_bytes<kGroup * kBits / 8>(source, words[i] + kStep);
      books[kStep][i].fetch(kv, place, me, first_dim);
    }
    if constexpr (kStep + kGroup < kSteps) fetch<kStep + kGroup>(kv, tile, me);
  }

  // The compiler would otherwise take some words apart right after their load, and so wait for it there.
  JITKV_DEVICE void arrive() {
    JITKV_UNROLL
    for (int step = 0; step < kSteps && !kIsAlongKeys; ++step) {
      if (32 * (step % group_size(step)) >= group_size(step) * kBits) continue;
      JITKV_UNROLL
      for (auto& key : words) key[step] = from_here(key[step]);
    }
  }

  JITKV_DEVICE Codes<Kv> codes(int step) const {
    const int first = step - step % group_size(step);
    Pack<kFormat, 4> column;
    if constexpr (kIsAlongKeys) {
      JITKV_UNROLL
      for (int w = 0; w < column.kWords; ++w) column.words[w] = words[step][w];
    } else {
      const int bit = (step - first) * kBits, word = first + bit / 32;
      JITKV_UNROLL
      for (int i = 0; i < 4; ++i) column.fill(i, words[i][word] >> bit % 32 & low_bits(kBits));
    }
    return {column, {books[first][0], books[first][1], books[first][2], books[first][3]}};
  }

  // The dim of a step's row: that of lane % 16 in V^T, and of lane_key() in O^T.
  static JITKV_DEVICE uint32_t dim(int step, uint32_t row) {
    const int group = group_size(step);
    return step / group * group * 16 + row * group + step % group;
  }

  // Where a lane's k-th dim of O lies among its accumulators, as 4 step + i. Each four are adjacent dims.
  static JITKV_HOST_DEVICE constexpr int accumulator_of(int k) {
    const int group = group_size(k / 4), first = k / (4 * group) * group;
    return 4 * (first + k % group) + k % (4 * group) / group;
  }

  // Takes a row of O out of int4's rotation.
  static JITKV_DEVICE void rotate(float (&output)[4 * kSteps]) {
    float x[4 * kSteps];
    JITKV_UNROLL
    for (int k = 0; k < 4 * kSteps; ++k) x[k] = output[accumulator_of(k)];
    hadamard<hadamard_order(kDims), 4 * group_size(0), 4, 16>(x);
    JITKV_UNROLL
    for (int k = 0; k < 4 * kSteps; ++k) output[accumulator_of(k)] = x[k];
  }

 private:
  // The widest groups come first, but rotate() needs equal ones. A loop here would keep the indices from
  // becoming constants in time.
  static JITKV_HOST_DEVICE constexpr int group_size(int step) {
    const int most = kIsFourBit<kFormat> ? kSteps & -kSteps : 1 << (31 - __builtin_clz(step ^ kSteps));
    return kIsAlongKeys ? 1 : lesser<int>(Config::run_bytes * 8 / kBits, most);
  }
};

// In MLA, V is K. A product with the identity turns an operand of K into one of V, so a row is loaded once.
// The dims of O then lie as the query's do.
template <Format F>
JITKV_DEVICE Operand keys_as_values(Operand keys, uint32_t lane) {
  const auto one = [&](int i) { return lane_key(lane, i) == lane % 16 ? 1.f : 0.f; };
  const Accumulator x = mfma_16x16x16<F>(keys, to_operand<F, true>({{one(0), one(1), one(2), one(3)}}), Accumulator{});
  return to_operand<F, true>({{x[0], x[1], x[2], x[3]}});
}

// Clears the keys that a tile lacks from an operand of V.
struct ValueMask {
  Operand kept;

  JITKV_DEVICE ValueMask(uint32_t present, uint32_t lane) {
    const auto pair = [&](int i) {
      const uint32_t bits = present >> lane_key(lane, i);
      return (bits & 1 ? 0xffffu : 0) | (bits & 2 ? 0xffff0000u : 0);
    };
    kept = {{pair(0), pair(2)}};
  }

  JITKV_DEVICE Operand operator()(Operand values) const {
    return {{values.words[0] & kept.words[0], values.words[1] & kept.words[1]}};
  }
};

JITKV_DEVICE Operand query_operand(const auto& query, int step) {
  return {{query.words[2 * step], query.words[2 * step + 1]}};
}

// O^T += V^T @ P^T, for one step's dims of one row.
template <Format F, int kTiles, int kLaneDims>
JITKV_DEVICE void add_product(auto values, auto probabilities, int step, float (&output)[kLaneDims]) {
  float* const own = output + 4 * step;
  const Accumulator sum = mfma<F, kTiles>(values, probabilities, Accumulator{own[0], own[1], own[2], own[3]});
  JITKV_UNROLL
  for (int i = 0; i < 4; ++i) own[i] = sum[i];
}

}  // namespace jitkv
