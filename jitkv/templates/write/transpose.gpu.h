// Stores into caches whose innermost axis is the token, such as AITER's V.
#pragma once
#include "common/kv_operand.gpu.h"
#include "common/transpose.h"

namespace jitkv {

enum class SlotPattern { kAlignedRuns, kRuns, kScattered };

// How the slots of the warp's groups of N lanes lie. A slot of -1 is not written.
template <int N>
JITKV_DEVICE SlotPattern slot_pattern(int64_t slot) {
  const int lane = threadIdx.x % kWarpSize, member = lane % N;
  const int64_t first = shuffle(slot, lane - member);
  const bool follows = first >= 0 && slot == first + member;
  const bool is_aligned = first < 0 ? slot < 0 : follows && first % N == 0;
  if (ballot(!is_aligned) == 0) return SlotPattern::kAlignedRuns;
  return ballot(follows && member == 1) ? SlotPattern::kRuns : SlotPattern::kScattered;
}

// Neighbouring lanes hold the same dims of neighbouring tokens. Each pattern takes the way that
// puts one instruction's stores side by side. Every lane of the warp must come here.
template <class Cache, int N>
JITKV_DEVICE void store_transposed(const Cache& cache, SlotPattern pattern, int64_t slot, uint32_t page_size,
                                   uint32_t head, uint32_t dim, bool has_dim, const Pack<Cache::format, N>& pack) {
  if (pattern == SlotPattern::kRuns) {
    if (slot >= 0 && has_dim) store_cached(cache, place_of(slot, page_size), head, dim, pack);
    return;
  }
  const int lane = threadIdx.x % kWarpSize, member = lane % N;
  const auto tokens = transpose(pack);
  if (pattern == SlotPattern::kAlignedRuns) {
    if (slot < 0 || !has_dim) return;
    char* const target = cache_address(cache, place_of(slot - member, page_size), head, dim + member);
    tokens.template store<N>([&](int) { return target; });
    return;
  }
  JITKV_UNROLL
  for (int i = 0; i < N; ++i) {
    const int64_t other = shuffle(slot, lane - member + i);
    if (other < 0 || !has_dim) continue;
    char* const target = cache_address(cache, place_of(other, page_size), head, dim + member);
    at<Bits<Cache::format>>(target) = tokens.get(i);
  }
}

}  // namespace jitkv
