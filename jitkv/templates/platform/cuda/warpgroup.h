// SM90's warpgroup products, on operands in swizzled blocks of 64 rows x 128 bytes.
#pragma once
#include "platform/async_copy.h"

namespace jitkv {

constexpr int kGroupThreads = 128;

struct alignas(1024) SwizzledBlock {
  char bytes[64 * 128];

  JITKV_DEVICE char* vector(uint32_t row, uint32_t index) {
    return bytes + row * 128 + (index ^ row % 8) * 16;
  }
};

// Names the operand that starts `offset` bytes into `blocks`: groups of 8 rows lie 1,024 bytes
// apart, and a transposed one continues in the next block.
JITKV_DEVICE uint64_t describe(const SwizzledBlock* blocks, uint32_t offset) {
  constexpr uint32_t kNextBlock = sizeof(SwizzledBlock) / 16, kNextGroup = 1024 / 16;
  constexpr uint32_t kSwizzle128 = 1 << 30;
  // Grouped so that each product's operand costs one addition.
  const uint32_t low = shared_address(blocks) % (1 << 18) / 16 + (offset / 16 + (kNextBlock << 16));
  return uint64_t(kSwizzle128 | kNextGroup) << 32 | low;
}

// Between a thread's writes to shared memory and the barrier before products read them.
JITKV_DEVICE void publish_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// One of a block's two warpgroups goes on after a signal, and the other waits for it. The number is
// a barrier's, from 1 to 15.
JITKV_DEVICE void signal(uint32_t number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(2 * kGroupThreads) : "memory");
}
JITKV_DEVICE void await_signal(uint32_t number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(2 * kGroupThreads) : "memory");
}

// Runs issue(), which starts products into `sums`, then meanwhile(), and waits for the products.
template <int N, class Issue, class Meanwhile>
JITKV_DEVICE void run_products(float (&sums)[N], Issue issue, Meanwhile meanwhile) {
  const auto pin = [&] {  // keeps the compiler from moving its own uses of the sums past this point
    JITKV_UNROLL
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
  };
  pin();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  meanwhile();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin();
}

#define JITKV_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define JITKV_SUMS_16(i) \
  JITKV_SUMS_4(i), JITKV_SUMS_4(i + 4), JITKV_SUMS_4(i + 8), JITKV_SUMS_4(i + 12)
#define JITKV_SUMS_32(i) JITKV_SUMS_16(i), JITKV_SUMS_16(i + 16)
#define JITKV_TEN(tens)                                                                   \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens \
  "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define JITKV_THIRTY JITKV_TEN() JITKV_TEN(1) JITKV_TEN(2)

// sums[64, 64] (+)= a[64, 16] * transposed(b[64, 16])
template <Format F>
JITKV_DEVICE void multiply_transposed(float (&sums)[32], uint64_t a, uint64_t b, bool accumulates) {
#define JITKV_PRODUCT(type)                                                         \
  asm volatile(                                                                     \
      "{.reg .pred keep; setp.ne.u32 keep, %34, 0; "                                \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" JITKV_THIRTY \
      "%30, %31}, %32, %33, keep, 1, 1, 0, 0;}"                                     \
      : JITKV_SUMS_32(0)                                                            \
      : "l"(a), "l"(b), "r"(uint32_t(accumulates)))
  if constexpr (F == Format::kFloat16) JITKV_PRODUCT("f16");
  else JITKV_PRODUCT("bf16");
#undef JITKV_PRODUCT
}

// sums[64, 256] += a[64, 16] * b[16, 256], with `a` in registers.
template <Format F>
JITKV_DEVICE void multiply_add(float (&sums)[128], uint4 a, uint64_t b) {
#define JITKV_PRODUCT(type) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" JITKV_THIRTY \
               JITKV_TEN(3) JITKV_TEN(4) JITKV_TEN(5) JITKV_TEN(6) JITKV_TEN(7) JITKV_TEN(8)  \
               JITKV_TEN(9) JITKV_TEN(10) JITKV_TEN(11)                                       \
               "%120, %121, %122, %123, %124, %125, %126, %127}, "                            \
               "{%128, %129, %130, %131}, %132, 1, 1, 1, 1;"                                  \
               : JITKV_SUMS_32(0), JITKV_SUMS_32(32), JITKV_SUMS_32(64), JITKV_SUMS_32(96)    \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
  if constexpr (F == Format::kFloat16) JITKV_PRODUCT("f16");
  else JITKV_PRODUCT("bf16");
#undef JITKV_PRODUCT
}

}  // namespace jitkv
