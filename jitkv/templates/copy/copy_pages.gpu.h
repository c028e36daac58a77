// copy_pages, with a pool or a list on a GPU.
#pragma once
#include "copy/page_checks.h"
#include "copy/pool_checks.h"
#include "copy/staging.gpu.h"

namespace jitkv {

Share share_of(const auto& p, const Group& group) {
  if (p.max_blocks || !(group.on_host[kSrc] || group.on_host[kDst])) return {p.max_blocks};
  Share share = Share::of_link(!group.on_host[kSrc]);
  if (!has_dense_pages(group.nest)) share.blocks *= 2;  // for the index arithmetic
  return share;
}

Status copy_groups(const auto& p, Context& context, PageLists pages, const bool* staged) {
  if (pages.count == 0) return Status::kOk;
  const Groups groups = groups_of(context);
  // Staged groups go first, while the stream is idle and the lists are on the host.
  int index = 0, direct = 0;
  for (Group* group = groups.first; group != groups.end; group = group->next()) {
    if (!staged[index++]) ++direct;
    else JITKV_TRY(copy_pages_staged(context, *group, pages, share_of(p, *group)));
  }
  if (!direct) return Status::kOk;
  JITKV_TRY(upload_lists(context, pages.lists, pages.count, kPageListWords, {p.max_blocks}));
  index = 0;
  for (Group* group = groups.first; group != groups.end; group = group->next()) {
    if (staged[index++]) continue;
    JITKV_TRY(
        copy_pages_on_device(context, group->nest, group->pairs(), group->pair_count, pages, share_of(p, *group)));
  }
  return Status::kOk;
}

template <class Params>
Status run_copy_pages(const Params& p, Context& context) {
  PageLists pages{{list_of(p.src_pages), list_of(p.dst_pages)}, p.count, {p.src_pool_pages, p.dst_pool_pages}};
  const Groups groups = groups_of(context);
  JITKV_TRY(check_pages_coincide(context, groups, pages.pool_pages));

  // 1. Find the pageable pools. Whether memory is pinned can change between calls.
  Scratch<bool> staged(p.groups);
  bool any_staged = false;
  int index = 0;
  for (Group* group = groups.first; group != groups.end; group = group->next()) {
    any_staged |= staged[index++] = !map_host_pools(*group, pages.pool_pages);
    if (group->on_host[kSrc] || group->on_host[kDst]) context.uses_host_tensors = true;
  }
  if (any_staged && is_capturing(context)) {
    return context.fail(Status::kValueError,
                        "expected pinned host tensors while a graph is captured, got pageable "
                        "memory; allocate them with jitkv.pinned_empty");
  }
  if (any_staged || (p.debug && !is_capturing(context))) {
    JITKV_TRY(download_lists(context, pages.lists, pages.count));
  }
  if (!pages.lists[kSrc].on_host || !pages.lists[kDst].on_host) {
    return copy_groups(p, context, pages, staged);
  }

  // 2. Check host lists. A page past the end is noted, as a kernel would, and the rest are copied.
  const CheckedPages checked(pages.lists, pages.count, pages.pool_pages, /*own_lists=*/any_staged);
  JITKV_TRY(checked.check_independent(context, groups));
  if (checked.outside >= 0) {
    const FaultSink errors = fault_sink(context);
    *errors.note = {checked.outside, errors.op, Fault::kPage};
  }
  pages.count = checked.count;
  for (int endpoint : {kSrc, kDst}) pages.lists[endpoint] = checked.lists[endpoint];
  return copy_groups(p, context, pages, staged);
}

}  // namespace jitkv
