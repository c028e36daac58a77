// batched_copy. A power of two of teams share each task, and take its chunks in turn.
#pragma once
#include "copy/segments.gpu.h"

namespace jitkv {

constexpr int kStepBytes = kTeamThreads * kVectorBytes;
constexpr int kChunkBytes = kLoadsInFlight * kStepBytes;
constexpr int kSizes = 2;

// By value: a choice between two elements becomes an index, which takes their array out of the registers.
JITKV_DEVICE uint32_t either(bool is_first, uint32_t first, uint32_t second) { return is_first ? first : second; }

// The 16 bytes that start `skew` bytes into two neighbouring vectors.
JITKV_DEVICE Vector realign(const Vector& low, const Vector& high, uint32_t skew) {
  uint32_t words[8];
  JITKV_UNROLL
  for (int i = 0; i < 8; ++i) words[i] = i < 4 ? low.words[i % 4] : high.words[i % 4];
  JITKV_UNROLL
  for (int i = 0; i < 6; ++i) words[i] = either(skew & 8, words[i + 2], words[i]);
  JITKV_UNROLL
  for (int i = 0; i < 5; ++i) words[i] = either(skew & 4, words[i + 1], words[i]);
  Vector vector;
  JITKV_UNROLL
  for (int i = 0; i < 4; ++i) vector.words[i] = (uint64_t(words[i + 1]) << 32 | words[i]) >> skew % 4 * 8;
  return vector;
}

JITKV_DEVICE void copy_skewed(char* src, char* dst, int bytes, uint32_t skew) {
  constexpr int kSteps = kLoadsInFlight / 2;
  _Pragma("unroll 1") for (src -= skew; bytes > 0; bytes -= kSteps * kStepBytes) {
    Vector low[kSteps], high[kSteps];
    JITKV_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      if (i * kStepBytes >= bytes) continue;
      low[i] = load_vector(src + i * kStepBytes);
      high[i] = load_vector(src + i * kStepBytes + kVectorBytes);
    }
    JITKV_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      if (i * kStepBytes < bytes) store_vector(dst + i * kStepBytes, realign(low[i], high[i], skew));
    }
    src += kSteps * kStepBytes;
    dst += kSteps * kStepBytes;
  }
}

struct TaskJob {
  List lists[3];  // by Endpoint, then kSizes
  uint32_t team_shift;

  JITKV_DEVICE void copy(const int64_t* words, uint32_t item, uint32_t lane) const {
    const uint32_t task = item >> team_shift, team = item - (task << team_shift);
    const int64_t from = entry_of(lists[kSrc], words, task), to = entry_of(lists[kDst], words, task);
    const int64_t size = entry_of(lists[kSizes], words, task);
    char *const src = reinterpret_cast<char*>(from), *const dst = reinterpret_cast<char*>(to);

    // 1. The body is whole vectors of the target. A skewed source is read a vector wider, so it
    //    leaves more to the ends. Nothing outside the task is read.
    const uint32_t skew = (from - to) & (kVectorBytes - 1), to_boundary = -to & (kVectorBytes - 1);
    const int head = to_boundary + (to_boundary < skew ? kVectorBytes : 0);
    const int overread = skew ? kVectorBytes - skew : 0;
    const int64_t body = greater(size - head - overread, 0) & -kVectorBytes;

    // 2. Chunks shrink until every team has one.
    const int64_t steps = (body + (int64_t(kStepBytes) << team_shift) - 1) / kStepBytes >> team_shift;
    const int chunk = int(lesser(steps, kLoadsInFlight)) * kStepBytes;
    for (int64_t start = int64_t(team) * chunk; start < body; start += int64_t(chunk) << team_shift) {
      const int64_t offset = head + start + lane * kVectorBytes;
      const int bytes = int(lesser(body - start, chunk)) - int(lane) * kVectorBytes;
      if (skew) copy_skewed(src + offset, dst + offset, bytes, skew);
      else copy_vectors(src + offset, dst + offset, bytes);
    }

    // 3. The ends have under 32 bytes each.
    if (team == 0 && body != size) {
      const int64_t tail = head + body + lane;
      if (int(lane) < head && int64_t(lane) < size) dst[lane] = src[lane];
      if (tail < size) dst[tail] = src[tail];
    }
  }
};

inline uint32_t shift_to_reach(int64_t number) {
  uint32_t shift = 0;
  while (int64_t(1) << shift < number && shift < 24) ++shift;
  return shift;
}

// A team per chunk of the mean task; more if that leaves the chip idle and chunks can shrink.
inline uint32_t team_shift_for(int64_t count, int64_t mean_bytes, int64_t busy_teams) {
  const int64_t spread = lesser(ceil_div(busy_teams, count), ceil_div(mean_bytes, kStepBytes));
  return shift_to_reach(greater(ceil_div(mean_bytes, kChunkBytes), spread));
}

inline Status launch_tasks(Context& context, TaskJob job, int64_t count, Share share) {
  JITKV_TRY(upload_lists(context, job.lists, count, kMostArgumentWords, share));
  return launch_job(context, job, {nullptr, 0, int64_t(1) << job.team_shift, share}, count);
}

// Cuts tasks far above the mean into segments, since every task gets the same number of teams.
inline Status launch_in_segments(Context& context, TaskJob job, int64_t count, int64_t total_bytes,
                                 int64_t segment_bytes, Share share) {
  const int64_t most = count + total_bytes / segment_bytes;
  Scratch<int64_t> src(most), dst(most), sizes(most);
  int64_t segments = 0;
  for (int64_t task = 0; task < count; ++task) {
    const int64_t size = job.lists[kSizes][task];
    for (int64_t done = 0; done < size; done += segment_bytes, ++segments) {
      src[segments] = job.lists[kSrc][task] + done;
      dst[segments] = job.lists[kDst][task] + done;
      sizes[segments] = lesser(size - done, segment_bytes);
    }
  }
  job = {{dense_list(src), dense_list(dst), dense_list(sizes)}, job.team_shift};
  return launch_tasks(context, job, segments, share);
}

inline bool are_aligned_on_host(List addresses, int64_t count) {
  int64_t bits = !addresses.on_host;
  for (int64_t i = 0; addresses.on_host && i < count; ++i) bits |= addresses[i];
  return bits % kVectorBytes == 0;
}

// Puts the device's own address in place of each one in registered host memory. A list that was
// given on the device comes here only in debug mode; it must be right without that, so is refused.
inline Status map_addresses(Context& context, const char* name, bool was_on_host, List& addresses, List sizes,
                            int64_t count, Scratch<int64_t>& mapped) {
  if (!addresses.on_host) return Status::kOk;
  mapped.allocate(count);
  for (int64_t i = 0; i < count; ++i) {
    char* const given = reinterpret_cast<char*>(addresses[i]);
    const int64_t size = sizes.on_host ? sizes[i] : 1;
    char* const first = size > 0 && is_pinned(given) ? mapped_address(given) : given;
    mapped[i] = reinterpret_cast<int64_t>(first);
    if (first == given) continue;
    if (!was_on_host) {
      return context.fail(Status::kValueError,
                          "%s: expected the device's addresses in a list on the device, got the "
                          "host's address %p of registered memory; pass the list on the host",
                          name, given);
    }
    if (!first || mapped_address(given + size - 1) != first + size - 1) {
      return context.fail(Status::kValueError, "%s: expected a task within one registered range, got %lld bytes at %p",
                          name, static_cast<long long>(size), given);
    }
  }
  addresses = dense_list(mapped);
  return Status::kOk;
}

template <class Params>
Status run_batched_copy(const Params& p, Context& context) {
  TaskJob job{{list_of(p.src), list_of(p.dst), list_of(p.sizes)}, 0};
  if (p.debug && !is_capturing(context)) JITKV_TRY(download_lists(context, job.lists, p.count));
  List &src = job.lists[kSrc], &dst = job.lists[kDst], &sizes = job.lists[kSizes];
  auto starts_pinned = [](List list) { return list.on_host && is_pinned(reinterpret_cast<char*>(list[0])); };
  Share share{p.max_blocks};
  if (!share.blocks && starts_pinned(src)) share = Share::of_link(false);
  if (!share.blocks && starts_pinned(dst)) share = Share::of_link(true);
  Scratch<int64_t> mapped_src, mapped_dst;
  if constexpr (kRegisteredMemoryMoves) {
    JITKV_TRY(map_addresses(context, "src_addresses", p.src.on_host, src, sizes, p.count, mapped_src));
    JITKV_TRY(map_addresses(context, "dst_addresses", p.dst.on_host, dst, sizes, p.count, mapped_dst));
  }
  if (!sizes.on_host) {
    job.team_shift = shift_to_reach(ceil_div(share.teams(), p.count));
    return launch_tasks(context, job, p.count, share);
  }

  SizeSummary summary;
  JITKV_TRY(summarise_sizes(context, sizes, p.count, summary));
  if (summary.total == 0) return Status::kOk;
  const bool has_one_size = summary.total / p.count == summary.largest;
  if (!share.blocks && has_one_size && suits_segments_kernel(p.count, summary.largest) &&
      are_aligned_on_host(src, p.count) && are_aligned_on_host(dst, p.count)) {
    return copy_segments(context, p.count, summary.largest, [&](int64_t i) {
      return Segment{reinterpret_cast<char*>(src[i]), reinterpret_cast<char*>(dst[i])};
    });
  }
  job.team_shift = team_shift_for(p.count, ceil_div(summary.total, p.count), share.teams());
  const int64_t segment_bytes = int64_t(4 * kChunkBytes) << job.team_shift;
  if (summary.largest > segment_bytes && src.on_host && dst.on_host) {
    return launch_in_segments(context, job, p.count, summary.total, segment_bytes, share);
  }
  return launch_tasks(context, job, p.count, share);
}

}  // namespace jitkv
