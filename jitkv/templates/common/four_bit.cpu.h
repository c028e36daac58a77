// Writes and reads whole 4-bit rows, through dense fp32.
#pragma once
#include <string.h>

#include "arch/cpu/vector.h"
#include "common/four_bit.h"
#include "common/kv_operand.cpu.h"

namespace jitkv {

constexpr int kMostFourBitDims = 4096;  // MAX_HEAD_IN_REGISTERS in ops/arguments/kv.py

// x = H x for each block, with the sums of common/hadamard.h. A round pairs neighbours and moves
// their bit of the index to the top, so that every round is the same loop, which vectorises.
inline void hadamard(float* row, int dims) {
  vectorised([=]<int>() JITKV_INLINE {
    const int64_t order = hadamard_order(dims), half = order / 2;
    float spare[kMostFourBitDims];
    for (float* block = row; block < row + dims; block += order) {
      float *from = block, *to = spare;
      for (int bit = 1; bit < order; bit *= 2, std::swap(from, to)) {
        for (int64_t i = 0; i < half; ++i) to[i] = from[2 * i] + from[2 * i + 1];
        for (int64_t i = 0; i < half; ++i) to[half + i] = from[2 * i] - from[2 * i + 1];
      }
      if (from != block) memcpy(block, from, order * sizeof(float));
    }
  });
}

// Integers that order as the floats do, with NaNs outermost, and back. Their minimum vectorises.
JITKV_DEVICE int32_t flip_order(int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

inline Int4Scale encode_int4(float* x, int dims, uint8_t* bytes) {
  const float shrink = 1.f / hadamard_order(dims);
  for (int i = 0; i < dims; ++i) x[i] *= shrink;
  hadamard(x, dims);
  Int4Scale scale;
  vectorised([=, &scale]<int>() JITKV_INLINE {
    int32_t low = INT32_MAX, high = INT32_MIN;
    for (int i = 0; i < dims; ++i) {
      const int32_t y = flip_order(float_bits(x[i]));
      low = lesser(low, y), high = greater(high, y);
    }
    const Int4Encoder encoder(bits_float(flip_order(low)), bits_float(flip_order(high)));
    const float* const __restrict y = x;
    for (int64_t i = 0, end = dims / 2; i < end; ++i)
      bytes[i] = encoder.code(y[2 * i]) | encoder.code(y[2 * i + 1]) << 4;
    scale = encoder.scale();
  });
  return scale;
}

// One block. Returns its scale.
inline uint8_t encode_nvfp4(const float* x, float factor, uint8_t* bytes) {
  int32_t amax = 0;
  for (int i = 0; i < kNvfp4Block; ++i) amax = greater<int32_t>(amax, x[i] == x[i] ? float_bits(fabsf(x[i])) : 0);
  const Nvfp4Encoder encoder(bits_float(amax), factor);
  uint32_t codes[kNvfp4Block];
  for (int i = 0; i < kNvfp4Block; ++i) codes[i] = encoder.code(x[i]);
  for (int i = 0; i < kNvfp4Block / 2; ++i) bytes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
  return encoder.scale();
}

// Writes the row at `source`, whose elements lie `stride` bytes apart, and its scales.
template <class Operand>
void write_four_bit(const Operand& kv, char* source, int64_t stride, Place place, uint32_t head) {
  using RowCodec = Codec<decltype(Operand::cache)>;
  const int dims = kv.head_dim;
  float x[kMostFourBitDims];
  uint8_t bytes[kMostFourBitDims / 2];
  for (int i = 0; i < dims; ++i) x[i] = load_float<decltype(Operand::rows)::format>(source + i * stride);
  if constexpr (RowCodec::kIsInt4) {
    at<Int4Scale>(scale_address(kv.scale, place, head)) = encode_int4(x, dims, bytes);
  } else {
    const float factor = load_scale(kv.scale, place, head);
    for (int dim = 0; dim < dims; dim += kNvfp4Block)
      *RowCodec::nvfp4_scale_address(kv.scale, place, head, dim) = encode_nvfp4(x + dim, factor, bytes + dim / 2);
  }
  for_each_cached(kv.cache, place, head, 0, dims / 2, [&](int64_t i, char* byte) { *byte = bytes[i]; });
}

// What Codec::read gives for each dim of a row, times `scale`.
template <class Operand>
void read_four_bit(const Operand& kv, Place place, uint32_t head, float scale, float* values) {
  using RowCodec = Codec<decltype(Operand::cache)>;
  const int64_t dims = kv.head_dim;
  uint8_t codes[kMostFourBitDims];
  for_each_cached(kv.cache, place, head, 0, dims / 2, [&](int64_t i, char* byte) {
    codes[2 * i] = at<uint8_t>(byte) & 15, codes[2 * i + 1] = at<uint8_t>(byte) >> 4;
  });
  if constexpr (RowCodec::kIsInt4) {
    const float zero = RowCodec::int4_scale(kv.scale, place, head).zero();
    vectorised([=, &codes]<int>() JITKV_INLINE {
      for (int64_t i = 0; i < dims; ++i) values[i] = (decode<Format::kUint4>(codes[i]) - zero) * scale;
    });
  } else {
    float scales[kMostFourBitDims];
    for (int dim = 0; dim < dims; dim += kNvfp4Block) {
      const float block = load_float<Format::kE4m3fn>(RowCodec::nvfp4_scale_address(kv.scale, place, head, dim));
      for (int i = 0; i < kNvfp4Block; ++i) scales[dim + i] = block;
    }
    vectorised([=, &codes, &scales]<int>() JITKV_INLINE {
      for (int64_t i = 0; i < dims; ++i) values[i] = decode<Format::kE2m1>(codes[i]) * scales[i] * scale;
    });
  }
}

}  // namespace jitkv
