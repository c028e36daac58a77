// Host pools: the GPU reaches pinned ones directly, and pageable ones through a pinned buffer.
#pragma once
#include "copy/page_job.gpu.h"

namespace jitkv {

constexpr int64_t kStagingBytes = 32 << 20;

// Replaces the addresses of the group's host pools by the GPU's, if it can reach all of them.
// A pool counts only if both of its ends are mapped alike.
inline bool map_host_pools(Group& group, const int64_t* pool_pages) {
  if (!group.on_host[kSrc] && !group.on_host[kDst]) return true;
  Scratch<Pair> mapped(group.pair_count);
  memcpy(mapped, group.pairs(), group.pair_count * sizeof(Pair));
  for (int endpoint : {kSrc, kDst}) {
    const int64_t page_reach = group.nest.reach(endpoint);
    for (int64_t i = 0; group.on_host[endpoint] && i < group.pair_count; ++i) {
      const Pair& pair = group.pairs()[i];
      const int64_t reach = (pool_pages[endpoint] - 1) * pair.page_stride[endpoint] + page_reach;
      char* const first = mapped[i].address[endpoint] = mapped_address(pair.address[endpoint]);
      if (!first || mapped_address(pair.address[endpoint] + reach) != first + reach) return false;
    }
  }
  memcpy(group.pairs(), mapped, group.pair_count * sizeof(Pair));
  return true;
}

// The two halves of a staged copy. The buffer holds a page's units densely, in the nest's order.
struct StagedNests {
  Nest device, host;

  StagedNests(const Nest& nest, int host_end) : device(nest), host(nest) {
    int64_t stride = nest.width;
    host.rank = 0;
    host.tile = {1, {0, 0}};
    auto pack = [&](Loop& loop) {
      Loop& host_loop = host.loops[host.rank++] = loop;
      loop.stride[host_end] = host_loop.stride[1 - host_end] = stride;
      stride *= loop.size;
    };
    if (nest.tile.size > 1) pack(device.tile);
    for (int level = 0; level < nest.rank; ++level) pack(device.loops[level]);
  }
};

// The lists are on the host and checked, and the stream is idle. So it is again on return.
inline Status copy_pages_staged(Context& context, Group& group, const PageLists& pages, Share share) {
  if (group.on_host[kSrc] && group.on_host[kDst]) {
    copy_pages_on_host(context, group.nest, group.pairs(), group.pair_count, pages.lists, pages.count);
    return Status::kOk;
  }
  const int host_end = group.on_host[kSrc] ? kSrc : kDst;
  const StagedNests nests(group.nest, host_end);
  const int64_t page_bytes = group.nest.page_bytes(), entry_bytes = page_bytes * group.pair_count;
  const int64_t batch = lesser(greater(kStagingBytes / entry_bytes, 1), pages.count);
  char* const buffer = static_cast<char*>(context.pinned(batch * entry_bytes));

  // The buffer takes the host pool's place for the GPU, and the GPU pool's place for the host.
  Scratch<Pair> device_pairs(group.pair_count), host_pairs(group.pair_count);
  for (int64_t i = 0; i < group.pair_count; ++i) {
    device_pairs[i] = host_pairs[i] = group.pairs()[i];
    device_pairs[i].address[host_end] = host_pairs[i].address[1 - host_end] = buffer + i * page_bytes;
    device_pairs[i].page_stride[host_end] = host_pairs[i].page_stride[1 - host_end] = entry_bytes;
  }
  Scratch<int64_t> buffer_pages(batch);
  for (int64_t i = 0; i < batch; ++i) buffer_pages[i] = i;

  for (int64_t first = 0; first < pages.count; first += batch) {
    PageLists device = pages;
    device.count = lesser(batch, pages.count - first);
    for (List& list : device.lists) list = list.from(first);
    List host[] = {device.lists[kSrc], device.lists[kDst]};
    device.lists[host_end] = host[1 - host_end] = dense_list(buffer_pages);
    device.pool_pages[host_end] = batch;
    auto copy_on_host = [&] {
      copy_pages_on_host(context, nests.host, host_pairs, group.pair_count, host, device.count);
    };
    if (host_end == kSrc) copy_on_host();
    JITKV_TRY(upload_lists(context, device.lists, device.count, kPageListWords, share));
    JITKV_TRY(copy_pages_on_device(context, nests.device, device_pairs, group.pair_count, device, share));
    JITKV_TRY(wait_for_stream(context));
    if (host_end == kDst) copy_on_host();
  }
  return Status::kOk;
}

}  // namespace jitkv
