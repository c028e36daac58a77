// Joins the results over shared prefixes, which lie in the groups' order, to those over each request's own keys.
#pragma once
#include "attention/epilogue.h"

namespace jitkv {

constexpr int kThreads = 256;

// A thread for eight dims of one head.
template <class P>
JITKV_KERNEL(kThreads)
void merge_prefixes(JITKV_GRID_CONSTANT P p) {
  using Out = decltype(P::out);
  using Eight = Pack<Out::format, 8>;
  constexpr uint32_t kHeadThreads = P::head_dim / 8, kRowThreads = P::query_heads * kHeadThreads;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t row = index / kRowThreads, head = index % kRowThreads / kHeadThreads, dim = index % kHeadThreads * 8;
  wait_for_previous_kernel(p.out.address, p);
  release_next_kernel();
  if (row >= p.rows) return;
  const uint32_t listed = at<uint32_t>(p.listed), token = at<uint32_t>(p.query_rows + 4 * row);
  if (row >= listed || token >= p.tokens) return;

  const auto own_address = [&](int i) { return row_address(p.out, token, head, dim + i); };
  const Floats<8> own = to_floats(Eight::template load<Out::access>(own_address));
  Floats<8> values = to_floats(Eight::template load<8>([&](int) { return row_address(p.shared, row, head, dim); }));
  const Denominator first = denominator_at<P>(p.shared_denominators, row, head);
  const Denominator second = denominator_at<P>(p.own_denominators, token, head);
  const float max = fmaxf(first.max, second.max);
  const float shared_weight = first.sum * fast_exp2(first.max - max),
              own_weight = second.sum * fast_exp2(second.max - max);
  const float sum = shared_weight + own_weight, factor = sum == 0 ? 0 : fast_reciprocal(sum);
  JITKV_UNROLL
  for (int i = 0; i < 8; ++i) values[i] = values[i] * (shared_weight * factor) + own[i] * (own_weight * factor);
  to_pack<Out::format>(values).template store<Out::access>(own_address);
  if (dim == 0) store_lse(p, token, head, {max, sum});
}

template <class P>
Status run_merge_prefixes(const P& p, Context& context) {
  return launch(context, merge_prefixes<P>, ceil_div<int64_t>(p.rows * P::query_heads * P::head_dim / 8, kThreads),
                kThreads, p);
}

}  // namespace jitkv
