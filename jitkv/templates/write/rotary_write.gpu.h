// rotary_write. `lanes` threads take one head of Q, K or V. Each holds `steps` couples of vectors,
// chosen so that both halves of every rotated pair lie in one thread.
//
// With computed scales or MLA's rows, the kernel `uses_writers`, those of `write`. A token's threads
// then fill whole warps: first for Q and K, and from `first_value_row` on for V, in its writer's order.
#pragma once
#include "write/operand_writer.gpu.h"

namespace jitkv {

enum class Role { kQuery, kKey, kValue };

struct Couple {
  uint32_t dims[2];  // where its vectors begin; the head's width or more if there is none
  bool rotates;
};

template <class Params, int kVector>
JITKV_DEVICE Couple couple_at(uint32_t index, uint32_t pairs, uint32_t width) {
  const uint32_t dim = index * kVector;
  if (dim < pairs)
    return Params::neox || kVector > 1 ? Couple{{dim, pairs + dim}, true} : Couple{{2 * dim, 2 * dim + 1}, true};
  const uint32_t half_rest = ceil_div(width - 2 * pairs, 2 * kVector) * kVector;
  if (dim >= pairs + half_rest) return {{width, width}, false};
  return {{pairs + dim, pairs + half_rest + dim}, false};
}

template <class Params, int kVector>
JITKV_DEVICE void rotate(Floats<kVector> (&x)[2], const Floats<kVector>& cosine, const Floats<kVector>& sine) {
  JITKV_UNROLL
  for (int i = 0; i < kVector; ++i) {
    const int first = Params::neox ? i : 2 * i, second = Params::neox ? kVector + i : 2 * i + 1;
    float &a = x[first / kVector][first % kVector], &b = x[second / kVector][second % kVector];
    const float rotated = a * cosine[i] - b * sine[i];
    b = b * cosine[i] + a * sine[i];
    a = rotated;
  }
}

// The cosines or the sines. Where neighbours pair, a couple's vectors lie apart too, so that a warp moves whole
// sectors.
template <int kVector, class Params>
JITKV_DEVICE Floats<kVector> angles_of(const Params& p, int64_t position, uint32_t kind, Couple couple) {
  constexpr int kRun = Params::neox || kVector == 1 ? kVector : kVector / 2;
  Floats<kVector> angles;
  JITKV_UNROLL
  for (int half = 0; half < kVector / kRun; ++half) {
    const auto run = to_floats(load_row<kRun>(p.angles, position, kind, couple.dims[half] / (Params::neox ? 1 : 2)));
    JITKV_UNROLL
    for (int i = 0; i < kRun; ++i) angles[half * kRun + i] = run[i];
  }
  return angles;
}

template <class Norm, int kVector>
JITKV_DEVICE void normalize(const Norm& norm, uint32_t dim, float inverse_rms, Floats<kVector>& x) {
  if constexpr (Norm::present) {
    const auto weight = to_floats(load_row<kVector>(norm, 0, 0, dim));
    JITKV_UNROLL
    for (int i = 0; i < kVector; ++i) x[i] = x[i] * inverse_rms * weight[i];
  }
}

template <class Operand>
JITKV_DEVICE void append(const Operand& kv, Place place, uint32_t head, uint32_t dim, const RowPack<Operand>& pack) {
  store_cached(kv.cache, place, head, dim, to_cache<Operand>(pack, load_scale(kv.scale, place, head)));
}

// `thread` counts from the first that the token has for V.
template <class Params>
JITKV_DEVICE void write_values(const Params& p, int64_t token, uint32_t thread) {
  const auto& own = p.value_writer;
  const uint32_t head = thread / uint32_t(own.lanes), heads = p.heads;
  const RowThread me{token, lesser(head, heads - 1), thread % uint32_t(own.lanes)};
  const int64_t position = load_index(p.positions, token), slot = load_index(p.slots, token);
  WriterOf<decltype(p.value_writer), decltype(own.operand)> writer;
  writer.load(own, own.operand, me, token);
  writer.compute_scale(own.operand);
  writer.store(own, own.operand, me, slot,
               head < heads && in_range(position, p.position_limit) && is_writable(p.slots, slot));
}

// A rotated key goes through shared memory, because its writer shares the dims out in another way.
template <class Params>
struct KeyStage {
  using Key = decltype(Params::key);
  static constexpr int kRowElements = ceil_div<int>(2 * Params::steps * Params::lanes * Key::vector, 16) * 16;
  using Row = Bits<decltype(Key::rows)::format>[kRowElements];
  static constexpr int kThreads = Params::stages_keys && sizeof(Row) / Params::lanes > 128 ? kWarpSize : kBlockThreads;

  static JITKV_DEVICE char* address(uint32_t dim) {
    __shared__ AlignedWords<4> rows[kThreads / Params::lanes][sizeof(Row) / 16];
    return reinterpret_cast<char*>(rows[threadIdx.x / Params::lanes]) + dim * (sizeof(Row) / kRowElements);
  }

  template <Format F, int N>
  static JITKV_DEVICE void put(uint32_t dim, const Pack<F, N>& pack) {
    pack.template store<N>([&](int) { return address(dim); });
  }

  // Every lane of the warp must come here.
  static JITKV_DEVICE void write(const Params& p, RowThread me, int64_t slot, bool is_written) {
    const auto& own = p.key_writer;
    using Operand = decltype(own.operand);
    constexpr int kAccess = lesser<int>(Operand::vector, 16 / kBytes<decltype(Key::rows)::format>);
    WriterOf<decltype(p.key_writer), Operand> writer;
    sync_warp();
    JITKV_UNROLL
    for (int step = 0; step < Operand::steps; ++step) {
      const uint32_t dim = me.dim(own, step, Operand::vector), first = dim < own.operand.head_dim ? dim : 0;
      writer.packs[step] = RowPack<Operand>::template load<kAccess>([&](int i) { return address(first + i); });
    }
    writer.compute_scale(own.operand);
    writer.store(own, own.operand, me, slot, is_written);
  }
};

template <class Params>
JITKV_HOST_DEVICE uint32_t rows_of_token(const Params& p) {
  if constexpr (Params::uses_writers) return p.rows;
  else return uint32_t(p.query_heads) + uint32_t(p.heads) * (1 + p.value.present);
}

template <class Params>
JITKV_KERNEL(kBlockThreads)
void rotary_write_kernel(Params p, FaultSink errors, int64_t first_token) {
  constexpr int kVector = decltype(p.key)::vector, kLanes = Params::lanes, kSteps = Params::steps;
  constexpr Format kFormat = decltype(p.query)::format;
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x, lane = index % kLanes;
  const uint32_t query_heads = p.query_heads, heads = p.heads;
  const uint32_t rows = rows_of_token(p), row = index / kLanes % rows;
  const Role role = row < query_heads ? Role::kQuery : row < query_heads + heads ? Role::kKey : Role::kValue;
  const uint32_t head = role == Role::kQuery ? row : (row - query_heads) % heads;
  const uint32_t width = role != Role::kValue ? p.key.head_dim : Params::uses_writers ? 0 : p.value.head_dim;
  const uint32_t pairs = role == Role::kValue ? 0 : p.pairs;
  const int64_t own_token = first_token + index / kLanes / rows;
  const int64_t token = lesser(own_token, p.tokens - 1);  // whole warps must reach the shuffles

  // 1. Load. The first blocks spend the wait on cold inputs.
  char* const inputs[] = {p.positions.address + token * p.positions.stride,
                          role == Role::kQuery ? row_address(p.query, token, head)
                          : role == Role::kKey ? row_address(p.key.rows, token, head)
                                               : p.slots.address + token * p.slots.stride};
  if (lane == 0 && blockIdx.x < kEarlyBlocks) prefetch(inputs[0]), prefetch(inputs[1]);
  wait_for_previous_kernel(uintptr_t(inputs[0]) | uintptr_t(inputs[1]));
  if (p.releases_early) release_next_kernel();
  if constexpr (Params::uses_writers) {
    if (own_token != token) return;
    if (row >= p.first_value_row) return write_values(p, token, (row - p.first_value_row) * kLanes + lane);
  }
  const int64_t position = load_index(p.positions, token), slot = load_index(p.slots, token);
  Couple couples[kSteps];
  Pack<kFormat, kVector> packs[kSteps][2];
  JITKV_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    couples[step] = couple_at<Params, kVector>(step * kLanes + lane, pairs, width);
    JITKV_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t dim = couples[step].dims[half];
      if (dim >= width || own_token != token) continue;
      packs[step][half] = role == Role::kQuery ? load_row<kVector>(p.query, token, head, dim)
                          : role == Role::kKey ? load_row<kVector>(p.key.rows, token, head, dim)
                                               : load_row<kVector>(p.value.rows, token, head, dim);
    }
  }

  if (p.releases_early) release_next_kernel();  // again, so that no load sinks behind the position's test

  // 2. The head's mean square.
  float inverse_rms = 1.f;
  if constexpr (decltype(p.query_norm)::present || decltype(p.key_norm)::present) {
    float squares = 0;
    JITKV_UNROLL
    for (int vector = 0; vector < 2 * kSteps; ++vector) {
      const auto x = to_floats(packs[vector / 2][vector % 2]);
      JITKV_UNROLL
      for (int i = 0; i < kVector; ++i) squares += x[i] * x[i];
    }
    inverse_rms = 1.f / sqrtf(sum_over_lanes<kLanes>(squares) / p.key.head_dim + p.eps);
  }
  if (own_token != token) return;
  const bool reports = row + lane == 0;
  if (!in_range(position, p.position_limit)) {
    if (reports) report(errors, Fault::kPosition, position);
    return;
  }
  const bool is_written = is_writable(p.slots, slot);
  const Place place = place_of(slot, p.page_size);

  JITKV_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    // 3. Normalise and rotate.
    const Couple couple = couples[step];
    if (role != Role::kValue) {
      Floats<kVector> x[2] = {to_floats(packs[step][0]), to_floats(packs[step][1])};
      JITKV_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (couple.dims[half] >= width) continue;
        if (role == Role::kQuery) normalize(p.query_norm, couple.dims[half], inverse_rms, x[half]);
        else normalize(p.key_norm, couple.dims[half], inverse_rms, x[half]);
      }
      if (couple.rotates) {
        rotate<Params>(x, angles_of<kVector>(p, position, 0, couple), angles_of<kVector>(p, position, 1, couple));
      }
      packs[step][0] = to_pack<kFormat>(x[0]);
      packs[step][1] = to_pack<kFormat>(x[1]);
    }

    // 4. Store.
    JITKV_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t dim = couple.dims[half];
      const auto& pack = packs[step][half];
      if (dim >= width) continue;
      if (role == Role::kQuery) store_row(p.query, token, head, dim, pack);
      if (role == Role::kKey && p.key_out.present) store_row(p.key_out, token, head, dim, pack);
      if constexpr (Params::stages_keys) {
        if (role == Role::kKey) KeyStage<Params>::put(dim, pack);
      } else {
        if (role == Role::kKey && is_written) append(p.key, place, head, dim, pack);
        if (role == Role::kValue && is_written) append(p.value, place, head, dim, pack);
      }
    }
  }
  if constexpr (Params::stages_keys) {
    if (ballot(role == Role::kKey))
      KeyStage<Params>::write(p, {token, head, lane}, slot, role == Role::kKey && is_written);
  }
  if (reports) report_if_past_end(p.slots, slot, errors);
}

template <class Params>
Status run_rotary_write(const Params& p, Context& context) {
  const int64_t rows = rows_of_token(p);
  const int block = spread_block(p.tokens * rows * p.lanes, KeyStage<Params>::kThreads);
  return launch_over_tokens(context, rotary_write_kernel<Params>, p, p.tokens, rows * p.lanes, block);
}

}  // namespace jitkv
