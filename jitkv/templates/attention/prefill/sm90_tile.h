// 16-bit values in shared memory, as wgmma reads them. Any 16 rows are one piece of memory, which one TMA
// box can fill.
#pragma once
#include "arch/cuda/wgmma.h"
#include "attention/sm80_tiles.h"

namespace jitkv {

// wgmma has a mode for each of the usual cache layouts, so TMA can bring a tile as it lies.
enum class TileOrder {
  kRows,      // atoms of 8 rows x 64 dims, side by side
  kPacked,    // blocks of 8 rows x 8 dims, side by side: x-packed K
  kShuffled,  // the same, with each block transposed
  kColumns,   // the 16 rows of each dim: transposed V
};

template <class Operand>
constexpr TileOrder kCacheOrder = !Operand::is_transposed ? (kIsPacked<Operand> ? TileOrder::kPacked : TileOrder::kRows)
                                  : decltype(decltype(Operand::cache)::token)::inner > 1 ? TileOrder::kShuffled
                                                                                         : TileOrder::kColumns;

template <int kRows, int kDims, TileOrder kTileOrder = TileOrder::kRows>
struct alignas(1024) SmemTile {
  static constexpr TileOrder kOrder = kTileOrder;
  static constexpr bool kIsTransposed = kOrder == TileOrder::kShuffled || kOrder == TileOrder::kColumns;
  static constexpr int kSwizzle = kOrder == TileOrder::kRows ? 128 : kOrder == TileOrder::kColumns ? 32 : 0;
  static constexpr int kAtoms = ceil_div(kDims, 64), kVectors = 8 * kAtoms, kGroupBytes = kAtoms * 1024;
  char bytes[kRows / 8 * kGroupBytes];

  // In the order kRows.
  static JITKV_DEVICE uint32_t offset(uint32_t row, uint32_t byte) {
    return row / 8 * kGroupBytes + byte / 128 * 1024 + row % 8 * 128 + (byte % 128 ^ row % 8 * 16);
  }
  JITKV_DEVICE char* vector(uint32_t row, uint32_t index) { return bytes + offset(row, 16 * index); }

  // In a transposed order: one dim of the first or the second 8 of 16 rows.
  static JITKV_DEVICE uint32_t column_offset(uint32_t half, uint32_t dim) {
    return kOrder == TileOrder::kShuffled ? half * kGroupBytes + dim * 16 : dim * 32 + (half ^ dim / 4 % 2) * 16;
  }

  // For Q and K: the dims from 16 k on, of the rows from `first_row` on.
  JITKV_DEVICE uint64_t dims_from(int k, uint32_t first_row = 0) const {
    static_assert(!kIsTransposed, "only V may be transposed");
    const char* const rows = bytes + first_row / 8 * kGroupBytes;
    if constexpr (kOrder == TileOrder::kPacked) return make_smem_desc<128, kGroupBytes, kSwizzle>(rows, k * 256);
    else return make_smem_desc<16, kGroupBytes>(rows, k / 4 * 1024 + k % 4 * 32);
  }

  // For V: all dims of the rows from 16 k on.
  JITKV_DEVICE uint64_t rows_from(int k) const {
    static_assert(kOrder != TileOrder::kPacked, "only K may be x-packed");
    if constexpr (kOrder == TileOrder::kShuffled)
      return make_smem_desc<kGroupBytes, 128, kSwizzle>(bytes, 2 * k * kGroupBytes);
    else if constexpr (kOrder == TileOrder::kColumns)
      return make_smem_desc<16, 256, kSwizzle>(bytes, 2 * k * kGroupBytes);
    else return make_smem_desc<1024, kGroupBytes>(bytes, 2 * k * kGroupBytes);
  }
};

}  // namespace jitkv
