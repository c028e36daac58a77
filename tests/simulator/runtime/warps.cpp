// What the lanes of an NVIDIA warp do together. One lane does the work for all.
#include "fragments.h"

namespace simulator {
namespace {

template <class Act>
void meet_lanes(const char* instruction, uint32_t mask, void* operands, Act act) {
  if (!(mask >> position().lane & 1)) fail(kLaunchFailure, "%s's mask %#x leaves out its own lane", instruction, mask);
  meet({instruction, mask, operands}, act);
}

struct Matrices {
  uint32_t* words;
  uint32_t row;
};

// Calls move(half of a register, element in shared memory) for each element of the 8 x 8 matrices.
template <class Move>
void for_each_element(const Meeting& warp, int count, bool transposes, const char* instruction, Move move) {
  for (int matrix = 0; matrix < count; ++matrix)
    for (int row = 0; row < 8; ++row) {
      auto* const elements = (uint16_t*)shared_at(warp.of<Matrices>(8 * matrix + row).row, 16, 16, instruction);
      for (int column = 0; column < 8; ++column) {
        const int place = transposes ? 8 * column + row : 8 * row + column;
        move(((uint16_t*)&warp.of<Matrices>(place / 2).words[matrix])[place % 2], elements[column]);
      }
    }
}

}  // namespace

void sync_warp(uint32_t mask) {
  meet_lanes("__syncwarp", mask, nullptr, [](const Meeting&) {});
}

uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane) {
  struct Operands {
    uint64_t value, result;
    int source;
  } own{value, ~0ull, source_lane};
  meet_lanes("a shuffle", mask, &own, [](const Meeting& warp) {
    for (int lane = 0; lane < kWarpLanes; ++lane)
      if (warp.has(lane) && warp.has(warp.of<Operands>(lane).source))
        warp.of<Operands>(lane).result = warp.of<Operands>(warp.of<Operands>(lane).source).value;
  });
  return own.result;
}

uint32_t reduce(uint32_t mask, uint32_t value, uint32_t (*join)(uint32_t, uint32_t)) {
  meet_lanes("a vote or reduction", mask, &value, [&](const Meeting& warp) {
    for (int lane = position().lane + 1; lane < kWarpLanes; ++lane)
      if (warp.has(lane)) value = join(value, warp.of<uint32_t>(lane));
    for (int lane = 0; lane < kWarpLanes; ++lane)
      if (warp.has(lane)) warp.of<uint32_t>(lane) = value;
  });
  return value;
}

void mma_m16n8k16(Half type, float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  struct Operands {
    float* c;
    const uint32_t *a, *b;
  } own{c, a, b};
  meet_whole_warp("mma", &own, [&](const Meeting& warp) {
    const float* const values = values_of(type);
    uint16_t left[16][kDepth];
    float right[kDepth][8], sums[16][8];
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      const Operands& given = warp.of<Operands>(lane);
      place_a_fragment(left, lane, given.a);
      for (int i = 0; i < 4; ++i) {
        right[i / 2 * 8 + lane % 4 * 2 + i % 2][lane / 4] = values[((const uint16_t*)given.b)[i]];
        sums[accumulator_row(lane, i)][accumulator_column(lane, i)] = given.c[i];
      }
    }
    for (int row = 0; row < 16; ++row)
      for (int k = 0; k < kDepth; ++k)
        for (int column = 0; column < 8; ++column) sums[row][column] += values[left[row][k]] * right[k][column];
    for (int lane = 0; lane < kWarpLanes; ++lane)
      for (int i = 0; i < 4; ++i)
        warp.of<Operands>(lane).c[i] = sums[accumulator_row(lane, i)][accumulator_column(lane, i)];
  });
}

void ldmatrix(uint32_t* matrices, int count, bool transposes, uint32_t row) {
  Matrices own{matrices, row};
  meet_whole_warp("ldmatrix", &own, [&](const Meeting& warp) {
    for_each_element(warp, count, transposes, "ldmatrix", [](uint16_t& half, uint16_t element) { half = element; });
  });
}

void stmatrix(uint32_t* matrices, int count, bool transposes, uint32_t row) {
  Matrices own{matrices, row};
  meet_whole_warp("stmatrix", &own, [&](const Meeting& warp) {
    for_each_element(warp, count, transposes, "stmatrix",
                     [](uint16_t half, uint16_t& element) { element = half, note_store(&element, sizeof element); });
  });
}

uint32_t movmatrix(uint32_t pair) {
  meet_whole_warp("movmatrix", &pair, [](const Meeting& warp) {
    const auto element = [&](int row, int column) -> uint16_t& {
      return (&warp.of<uint16_t>(4 * row + column / 2))[column % 2];
    };
    for (int row = 0; row < 8; ++row)
      for (int column = 0; column < row; ++column) std::swap(element(row, column), element(column, row));
  });
  return pair;
}

}  // namespace simulator
