// copy_pages, with every pool and list on the host.
#pragma once
#include "copy/page_checks.h"
#include "copy/pool_checks.h"

namespace jitkv {

template <class Params>
Status run_copy_pages(const Params& p, Context& context) {
  const List given[] = {list_of(p.src_pages), list_of(p.dst_pages)};
  const int64_t pool_pages[] = {p.src_pool_pages, p.dst_pool_pages};
  const Groups groups = groups_of(context);
  JITKV_TRY(check_pages_coincide(context, groups, pool_pages));
  const CheckedPages pages(given, p.count, pool_pages, /*own_lists=*/true);
  if (pages.outside >= 0) return context.fail(Fault::kPage, pages.outside);
  JITKV_TRY(pages.check_independent(context, groups));
  for (Group* group = groups.first; group != groups.end; group = group->next()) {
    copy_pages_on_host(context, group->nest, group->pairs(), group->pair_count, pages.lists, pages.count);
  }
  return Status::kOk;
}

}  // namespace jitkv
