// find_prefixes on the CPU, where attention reads each request's pages by itself: there are no groups.
#pragma once
#include "attention/requests.h"

namespace jitkv {

template <class P>
Status run_find_prefixes(const P& p, Context& context) {
  Status status = Status::kOk;
  for (int request = 0; request < p.requests && status == Status::kOk; ++request)
    read_request(p, request, [&](Fault fault, int64_t value) { status = context.fail(fault, value); });
  memset(p.shared_keys, 0, p.size * sizeof(int32_t));
  return status;
}

}  // namespace jitkv
