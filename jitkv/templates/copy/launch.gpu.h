// The one kernel behind both copies, and how lists reach it.
//
// A job has `lists` with one entry per copy, and each entry makes `items_per_entry` items of work.
// A team of 32 threads does one item at a time; its threads never talk, so the warp size is moot.
// Host lists travel in the kernel's arguments if they fit, and through pinned memory if not.
#pragma once
#include "common/divider.h"
#include "common/gpu.h"
#include "copy/lists.h"
#include "arch/memory.h"

namespace jitkv {

// A Pack moves word by word. Structs assigned whole end up in scratch memory on some chips.
using Vector = Pack<Format::kBits32, 4>;
constexpr int kVectorBytes = sizeof(Vector);

JITKV_DEVICE Vector load_vector(char* address) {
  return Vector::load<4>([=](int) { return address; });
}

JITKV_DEVICE void store_vector(char* address, const Vector& vector) {
  vector.store<4>([=](int) { return address; });
}

constexpr int kTeamThreads = 32;
constexpr int kLoadsInFlight = 8;
// Small blocks spread over the chip; a transfer that may use only a few blocks needs larger ones.
constexpr int kSmallBlockThreads = 128, kFullBlockThreads = 1024;
constexpr int kSmallBlocksAtMost = 1 << 20;
// Large arguments make a launch slower, so short lists get a kernel of their own.
constexpr int kFewArgumentWords = 48;
constexpr int64_t kMaxItems = (int64_t(1) << 31) - 1;

// One thread's part of a dense run that kThreads share: the vectors that start before `bytes`.
template <int kSteps = kLoadsInFlight, int kThreads = kTeamThreads>
JITKV_DEVICE void copy_vectors(char* src, char* dst, int bytes) {
  constexpr int kStride = kThreads * kVectorBytes;
  Vector vectors[kSteps];
  JITKV_UNROLL
  for (int i = 0; i < kSteps; ++i) {
    if (i * kStride < bytes) vectors[i] = load_vector(src + i * kStride);
  }
  JITKV_UNROLL
  for (int i = 0; i < kSteps; ++i) {
    if (i * kStride < bytes) store_vector(dst + i * kStride, vectors[i]);
  }
}

template <class Job, int kWords>
struct Arguments {
  Job job;
  uint32_t items;
  int64_t words[kWords];  // the job's own, then its host lists
};

// In a kernel, a host list's address is an offset into the argument words.
JITKV_DEVICE int64_t entry_of(const List& list, const int64_t* words, uint32_t i) {
  if (!list.on_host) return list[i];
  const uint32_t start = reinterpret_cast<uintptr_t>(list.address);
  return words[(start + i * uint32_t(list.stride)) / 8];
}

template <class Job, int kWords>
JITKV_KERNEL(kFullBlockThreads)
void copy_kernel(JITKV_GRID_CONSTANT Arguments<Job, kWords> arguments) {
  // Neighbouring items go to different blocks when blocks are few, so that all have work.
  const uint32_t teams_per_block = blockDim.x / kTeamThreads, team = threadIdx.x / kTeamThreads;
  const uint32_t first =
      blockDim.x > kSmallBlockThreads ? team * gridDim.x + blockIdx.x : blockIdx.x * teams_per_block + team;
  // The next kernel is never released early: other libraries read old pages before their own wait.
  wait_for_previous_kernel();
  for (uint32_t item = first; item < arguments.items; item += gridDim.x * teams_per_block) {
    arguments.job.copy(arguments.words, item, threadIdx.x % kTeamThreads);
  }
}

JITKV_KERNEL(kFullBlockThreads)
void move_list_kernel(List list, int64_t count, int64_t* entries) {
  constexpr int kSteps = 4;
  const int64_t threads = int64_t(gridDim.x) * blockDim.x;
  wait_for_previous_kernel();
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += kSteps * threads) {
    int64_t values[kSteps];
    JITKV_UNROLL
    for (int step = 0; step < kSteps; ++step) values[step] = list[lesser(i + step * threads, count - 1)];
    JITKV_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (i + step * threads < count) entries[i + step * threads] = values[step];
    }
  }
}

// How much of the chip a copy may take.
struct Share {
  int64_t blocks = 0;  // 0 is all of it
  int threads = kFullBlockThreads;

  static Share of_link(bool to_host) { return {kLinkBlocks, to_host ? kToHostBlockThreads : kFullBlockThreads}; }

  // How many teams a copy should have, if it has the work for them.
  int64_t teams() const {
    constexpr int64_t kBusyTeams = 2048;
    return blocks ? lesser(lesser(blocks, kBusyTeams) * threads / kTeamThreads, kBusyTeams) : kBusyTeams;
  }
};

// A kernel and not a memcpy, which would queue behind other streams' transfers.
inline Status move_list(Context& context, List list, int64_t count, int64_t* entries, Share share) {
  const int64_t most = 2 * kLinkBlocks, wanted = ceil_div(count, kFullBlockThreads);
  const int64_t blocks = lesser(wanted, share.blocks ? lesser(share.blocks, most) : most);
  return launch(context, move_list_kernel, blocks, kFullBlockThreads, list, count, entries);
}

inline int64_t words_of(const List& list, int64_t count) { return !list.on_host ? 0 : list.stride ? count : 1; }

// Moves host lists to the device, unless they fit in `room` words of arguments. A graph would
// outlive the pinned buffer, so under capture they stay, and are spread over several launches.
template <int kLists>
Status upload_lists(Context& context, List (&lists)[kLists], int64_t count, int64_t room, Share share) {
  int64_t words = 0;
  for (const List& list : lists) words += words_of(list, count);
  if (words <= room || is_capturing(context)) return Status::kOk;
  int64_t* const pinned = static_cast<int64_t*>(context.pinned(words * 8));
  int64_t* const uploaded = static_cast<int64_t*>(context.workspace(words * 8));
  int64_t used = 0;
  for (List& list : lists) {
    if (!list.on_host || !list.stride) continue;
    read_list(list, count, pinned + used);
    list = dense_list(uploaded + used, false);
    used += count;
  }
  return move_list(context, dense_list(pinned), used, uploaded, share);
}

// Brings device lists to the host. This waits for the stream.
template <int kLists>
Status download_lists(Context& context, List (&lists)[kLists], int64_t count) {
  for (List& list : lists) {
    if (list.on_host) continue;
    int64_t* const pinned = static_cast<int64_t*>(context.pinned(count * 8));
    JITKV_TRY(move_list(context, list, count, pinned, {1}));
    list = dense_list(pinned);
  }
  return wait_for_stream(context);
}

struct Launch {
  const void* words;  // the job's own
  int64_t word_count, items_per_entry;
  Share share;
};

template <int kWords, class Job>
Status launch_entries(Context& context, const Job& job, const Launch& how, int64_t first, int64_t count) {
  Arguments<Job, kWords> arguments;
  arguments.job = job;
  arguments.items = count * how.items_per_entry;
  int64_t used = how.word_count;
  if (used) memcpy(arguments.words, how.words, used * 8);
  for (List& list : arguments.job.lists) {
    list = list.from(first);
    if (const int64_t words = words_of(list, count)) {
      read_list(list, words, arguments.words + used);
      list = {reinterpret_cast<char*>(used * 8), list.stride ? 8 : 0, 8, true};
      used += words;
    }
  }
  int64_t blocks = ceil_div<int64_t>(arguments.items, kSmallBlockThreads / kTeamThreads);
  const bool capped = how.share.blocks && blocks > how.share.blocks;
  blocks = lesser(capped ? how.share.blocks : blocks, kSmallBlocksAtMost);
  return launch(context, copy_kernel<Job, kWords>, blocks, capped ? how.share.threads : kSmallBlockThreads, arguments);
}

Status launch_job(Context& context, const auto& job, const Launch& how, int64_t count) {
  int64_t fixed_words = how.word_count, words_per_entry = 0;
  for (const List& list : job.lists) (list.stride ? words_per_entry : fixed_words) += list.on_host;
  int64_t batch = kMaxItems / how.items_per_entry;
  if (words_per_entry) batch = lesser(batch, (kMostArgumentWords - fixed_words) / words_per_entry);
  for (int64_t first = 0; first < count; first += batch) {
    const int64_t entries = lesser(batch, count - first);
    JITKV_TRY(fixed_words + entries * words_per_entry <= kFewArgumentWords
                  ? launch_entries<kFewArgumentWords>(context, job, how, first, entries)
                  : launch_entries<kMostArgumentWords>(context, job, how, first, entries));
  }
  return Status::kOk;
}

}  // namespace jitkv
