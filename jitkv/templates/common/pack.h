// A few elements in registers, moved with wide accesses and converted by the chip where it can.
#pragma once
#include "common/convert.h"

namespace jitkv {

template <int kWords>
struct alignas(4 * kWords) AlignedWords {
  uint32_t words[kWords];
};

// N elements of format F. Indices must be constants after unrolling, or it leaves the registers.
template <Format F, int N>
struct Pack {
  static constexpr int kBits = kElementBits<F>, kWords = (N * kBits + 31) / 32;
  uint32_t words[kWords] = {};

  // kCount neighbours from element i, at most 32 bits.
  template <int kCount = 1>
  JITKV_DEVICE uint32_t get(int i) const {
    return words[i * kBits / 32] >> (i * kBits % 32) & (~0u >> (32 - kCount * kBits));
  }

  // The place must still hold zeros.
  JITKV_DEVICE void fill(int i, uint32_t bits) { words[i * kBits / 32] |= bits << (i * kBits % 32); }

  // Reads in accesses of kAccess elements; address_of(i) is the address of element i.
  template <int kAccess, class AddressOf>
  static JITKV_DEVICE Pack load(AddressOf address_of) {
    static_assert(N % kAccess == 0, "a pack is whole accesses");
    static_assert(kAccess * kBits >= 8, "an access is whole bytes");
    constexpr int kAccessWords = kAccess * kBits / 32;
    Pack pack;
    JITKV_UNROLL
    for (int i = 0; i < N; i += kAccess) {
      if constexpr (kAccessWords > 0) {
        const auto piece = at<AlignedWords<kAccessWords>>(address_of(i));
        JITKV_UNROLL
        for (int w = 0; w < kAccessWords; ++w) pack.words[i * kBits / 32 + w] = piece.words[w];
      } else {
        pack.fill(i, at<Narrow<kAccess>>(address_of(i)));
      }
    }
    return pack;
  }

  template <int kAccess, class AddressOf>
  JITKV_DEVICE void store(AddressOf address_of) const {
    static_assert(N % kAccess == 0, "a pack is whole accesses");
    constexpr int kAccessWords = kAccess * kBits / 32;
    JITKV_UNROLL
    for (int i = 0; i < N; i += kAccess) {
      if constexpr (kAccessWords > 0) {
        AlignedWords<kAccessWords> piece;
        JITKV_UNROLL
        for (int w = 0; w < kAccessWords; ++w) piece.words[w] = words[i * kBits / 32 + w];
        at<AlignedWords<kAccessWords>>(address_of(i)) = piece;
      } else {
        at<Narrow<kAccess>>(address_of(i)) = get<kAccess>(i);
      }
    }
  }

 private:
  template <int kAccess>
  using Narrow = std::conditional_t<kAccess * kBits == 16, uint16_t, uint8_t>;
};

template <int N>
struct Floats {
  float values[N];
  JITKV_DEVICE float& operator[](int i) { return values[i]; }
  JITKV_DEVICE float operator[](int i) const { return values[i]; }
};

template <Format F, int N>
JITKV_DEVICE Floats<N> to_floats(const Pack<F, N>& pack) {
  Floats<N> x;
  if constexpr (Hardware<F>::kConverts && N % 2 == 0) {
    JITKV_UNROLL
    for (int i = 0; i < N; i += 2) Hardware<F>::decode(pack.template get<2>(i), x[i], x[i + 1]);
  } else {
    JITKV_UNROLL
    for (int i = 0; i < N; ++i) x[i] = decode<F>(pack.get(i));
  }
  return x;
}

template <Format F, int N>
JITKV_DEVICE Pack<F, N> to_pack(const Floats<N>& x) {
  Pack<F, N> pack;
  if constexpr (Hardware<F>::kConverts && N % 2 == 0) {
    JITKV_UNROLL
    for (int i = 0; i < N; i += 2) pack.fill(i, Hardware<F>::encode(x[i], x[i + 1]));
  } else {
    JITKV_UNROLL
    for (int i = 0; i < N; ++i) pack.fill(i, encode<F>(x[i]));
  }
  return pack;
}

}  // namespace jitkv
