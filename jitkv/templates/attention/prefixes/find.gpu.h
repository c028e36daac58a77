// find_prefixes: groups the requests whose rows of the table start with the same pages.
//
// Each request first chooses a leader and a length. Requests that chose alike form a group, which is
// right whatever the others chose. ops/attention/prefixes.py describes the result.
#pragma once
#include "arch/math.h"
#include "attention/requests.h"
#include "common/gpu.h"

namespace jitkv {

constexpr int kThreads = 256;

struct alignas(16) Choice {
  uint64_t group;  // the leader above the pages, or kAlone
  int first_row, queries;
};
constexpr uint64_t kAlone = ~uint64_t(0);

// The whole pages before a request's queries. One with many queries reads each page many times anyway.
JITKV_DEVICE int pages_to_share(const auto& p, QueryTile queries) {
  if (queries.count == 0 || queries.count > p.most_shared_queries) return 0;
  return greater(queries.position(0), 0) / uint32_t(p.page_size);
}

JITKV_DEVICE bool have_same_page(const auto& p, int first, int second, int column) {
  const int64_t entry = table_entry(p.table, first, column);
  return (entry >= 0) & (entry == table_entry(p.table, second, column));
}

// A guess, by bisection: rows that have parted hardly ever meet again.
JITKV_DEVICE int common_pages(const auto& p, int first, int second, int least, int most) {
  if (most < least || !have_same_page(p, first, second, least - 1)) return 0;
  while (least < most) {
    const int middle = (least + most + 1) / 2;
    if (have_same_page(p, first, second, middle - 1)) least = middle;
    else most = middle - 1;
  }
  return least;
}

// A block for each request. Of the sets of requests that share at least some length with it, it takes
// the one that saves the most reads.
template <class P>
JITKV_KERNEL(kThreads)
void choose_group(P p, FaultSink errors, Choice* choices) {
  constexpr int kBuckets = 128;  // four to an octave of pages
  __shared__ uint32_t counts[kBuckets], least_pages[kBuckets], leaders[kBuckets], is_broken;
  __shared__ unsigned long long best;  // the saving above the bucket
  const int own = blockIdx.x;
  if (threadIdx.x < kBuckets) counts[threadIdx.x] = 0, least_pages[threadIdx.x] = ~0u, leaders[threadIdx.x] = own;
  if (threadIdx.x == 0) best = 0, is_broken = 0;
  wait_for_previous_kernel();
  release_next_kernel();
  const QueryTile queries = read_request(p, own, [&](Fault fault, int64_t value) { report(errors, fault, value); });
  const int least = ceil_div<int>(p.least_shared_keys, p.page_size), most = pages_to_share(p, queries);
  __syncthreads();
  for (int other = threadIdx.x; other < p.requests && most >= least; other += kThreads) {
    const int pages = common_pages(p, own, other, least, lesser(most, pages_to_share(p, read_request(p, other))));
    if (pages == 0 || other == own) continue;
    const uint32_t bucket = (float_bits(pages) - float_bits(1)) >> 21;
    atomicAdd(counts + bucket, 1u), atomicMin(least_pages + bucket, uint32_t(pages)),
        atomicMin(leaders + bucket, uint32_t(other));
  }
  __syncthreads();
  uint32_t others = 0, leader = own;
  const bool is_candidate = threadIdx.x < kBuckets && counts[threadIdx.x];
  for (int bucket = threadIdx.x; is_candidate && bucket < kBuckets; ++bucket)
    others += counts[bucket], leader = lesser(leader, leaders[bucket]);
  if (is_candidate) atomicMax(&best, uint64_t(others) * least_pages[threadIdx.x] * kBuckets + threadIdx.x);
  __syncthreads();
  const uint32_t bucket = best % kBuckets;
  const int pages = best / kBuckets * p.page_size >= p.least_saved_keys ? least_pages[bucket] : 0;
  if (threadIdx.x == bucket) leaders[bucket] = leader;
  __syncthreads();
  for (int column = threadIdx.x; column < pages; column += kThreads) {
    if (!have_same_page(p, own, leaders[bucket], column)) is_broken = 1;
  }
  __syncthreads();
  const uint64_t group = pages && !is_broken ? uint64_t(leaders[bucket]) << 32 | pages : kAlone;
  if (threadIdx.x == 0) choices[own] = {group, queries.first_row, group == kAlone ? 0 : queries.count};
}

// A warp for each request finds its rank when all are sorted by group. A group's first request speaks
// for it, and the others are empty.
template <class P>
JITKV_KERNEL(kThreads)
void list_groups(P p, const Choice* choices) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const int own = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  wait_for_previous_kernel();
  if (own >= p.requests) return;
  const Choice choice = choices[own];
  uint32_t rank = 0, position = 0, group_end = 0, listed = 0, is_later = 0;
#pragma unroll 8
  for (int index = lane; index < p.requests; index += kWarpSize) {
    const Choice other = choices[index];
    const bool is_earlier_member = other.group == choice.group && index < own;
    if (other.group < choice.group || is_earlier_member) ++rank, position += other.queries;
    if (other.group <= choice.group) group_end += other.queries;
    listed += other.queries, is_later |= is_earlier_member;
  }
  const auto total = [&](uint32_t own_part) { return shuffle(sum_through_lane(own_part, lane), kWarpSize - 1); };
  rank = total(rank), position = total(position), group_end = total(group_end), listed = total(listed);
  is_later = ballot(is_later) != 0;
  const auto list = [](char* address) { return reinterpret_cast<int*>(address); };
  if (lane < choice.queries) list(p.query_rows)[position + lane] = choice.first_row + lane;
  // The list's unused end is zeros, so that equal calls give equal results.
  if (const uint32_t spare = own * p.most_shared_queries + lane; lane < p.most_shared_queries && spare >= listed)
    list(p.query_rows)[spare] = 0;
  if (lane) return;
  const int keys = choice.group == kAlone ? 0 : uint32_t(choice.group) * p.page_size;
  list(p.shared_keys)[own] = list(p.group_lengths)[rank] = keys;
  list(p.group_rows)[own] = position;
  list(p.table_rows)[rank] = keys ? choice.group >> 32 : 0;
  list(p.group_starts)[rank] = is_later ? group_end : position;
  if (rank == p.requests - 1) list(p.group_starts)[p.requests] = listed;
}

template <class P>
Status run_find_prefixes(const P& p, Context& context) {
  auto* const choices = static_cast<Choice*>(context.workspace(p.requests * sizeof(Choice)));
  JITKV_TRY(launch(context, choose_group<P>, p.requests, kThreads, p, fault_sink(context), choices));
  return launch(context, list_groups<P>, ceil_div<int64_t>(p.requests, kThreads / kWarpSize), kThreads, p, choices);
}

}  // namespace jitkv
