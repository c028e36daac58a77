// The element formats, as in jitkv/formats.py.
#pragma once
#include <stdint.h>

#include <type_traits>

namespace jitkv {

// clang-format off
enum class Format {
  kFloat32, kFloat16, kBfloat16, kE4m3fn, kE4m3fnuz, kE5m2, kInt8,
  kBits8, kBits16, kBits32,  // any type of that width, in a plain copy
  kUint4, kE2m1,             // two to a byte, the even element in the low half
};
// clang-format on

template <Format F>
constexpr bool kIsFourBit = F == Format::kUint4 || F == Format::kE2m1;

// Of the smallest unit that has an address: an element, or two of 4 bits.
template <Format F>
constexpr int kBytes = F == Format::kFloat32 || F == Format::kBits32                             ? 4
                       : F == Format::kFloat16 || F == Format::kBfloat16 || F == Format::kBits16 ? 2
                                                                                                 : 1;

template <Format F>
constexpr int kElementBits = kIsFourBit<F> ? 4 : 8 * kBytes<F>;

template <Format F>
using Bits = std::conditional_t<kBytes<F> == 4, uint32_t, std::conditional_t<kBytes<F> == 2, uint16_t, uint8_t>>;

// The largest finite value of a format of 8 bits or more.
template <Format F>
constexpr float kLargest = F == Format::kFloat32    ? 0x1.fffffep127f
                           : F == Format::kBfloat16 ? 0x1.fep127f
                           : F == Format::kFloat16  ? 65504.f
                           : F == Format::kE4m3fn   ? 448.f
                           : F == Format::kE4m3fnuz ? 240.f
                           : F == Format::kE5m2     ? 57344.f
                                                    : 127.f;

// A platform specialises this for each format that its chip converts, two values at a time:
//   static uint32_t encode(float low, float high);
//   static void decode(uint32_t pair, float& low, float& high);
// The bytes are those of the software in convert.h, saturation and NaN included.
template <Format F>
struct Hardware {
  static constexpr bool kConverts = false;
};

}  // namespace jitkv
