// batched_copy on the host. Every task is cut into the same number of shares.
#pragma once
#include "copy/pages.h"

namespace jitkv {

template <class Params>
Status run_batched_copy(const Params& p, Context& context) {
  const List src = list_of(p.src), dst = list_of(p.dst), sizes = list_of(p.sizes);
  SizeSummary summary;
  JITKV_TRY(summarise_sizes(context, sizes, p.count, summary));
  const int64_t mean = summary.total / p.count + 1;
  const int64_t shares = ceil_div(mean, 8 * kCopyBytesPerThread);
  context.parallel_for(p.count * shares, kCopyBytesPerThread / mean, [&](int64_t item) {
    const int64_t task = item / shares, share_bytes = ceil_div(sizes[task], shares);
    const int64_t first = item % shares * share_bytes;
    if (const int64_t bytes = lesser(share_bytes, sizes[task] - first); bytes > 0) {
      memmove(reinterpret_cast<char*>(dst[task]) + first, reinterpret_cast<char*>(src[task]) + first, bytes);
    }
  });
  return Status::kOk;
}

}  // namespace jitkv
