// A few aligned pieces of one size within the device. Such a copy lasts a microsecond or two, much
// of it spent fetching arguments, so this kernel gets finished addresses and nothing else.
#pragma once
#include "copies/launch.gpu.h"

namespace jitkv {

constexpr int kPieceSteps = 2, kPieceBlockBytes = kPieceSteps * kSmallBlockThreads * kVectorBytes;
constexpr int kFewPieces = 16, kMostPieces = lesser(256, kMostArgumentWords / 2);

struct alignas(16) Piece {
  char *src, *dst;
};

template <int kPieces>
struct Pieces {
  Divider blocks_per_piece;
  uint32_t bytes;
  Piece pieces[kPieces];
};

template <int kPieces>
JITKV_KERNEL(kSmallBlockThreads) void pieces_kernel(JITKV_IN_PLACE Pieces<kPieces> arguments) {
  uint32_t index = blockIdx.x;
  const uint32_t block = arguments.blocks_per_piece.split(index);
  const uint32_t offset = block * kPieceBlockBytes + threadIdx.x * kVectorBytes;
  const Piece piece = arguments.pieces[index];
  wait_for_previous_kernel();
  copy_vectors<kPieceSteps, kSmallBlockThreads>(piece.src + offset, piece.dst + offset,
                                                int(arguments.bytes - offset));
}

inline bool suits_pieces_kernel(int64_t count, int64_t bytes) {
  return count <= kMostPieces && bytes % kVectorBytes == 0 && bytes <= 1 << 26;
}

template <int kPieces = kFewPieces, class PieceOf>
Status copy_pieces(Context& context, int64_t count, int64_t bytes, PieceOf piece_of) {
  if constexpr (kPieces < kMostPieces) {
    if (count > kPieces) return copy_pieces<kMostPieces>(context, count, bytes, piece_of);
  }
  const int64_t blocks_per_piece = ceil_div(bytes, kPieceBlockBytes);
  Pieces<kPieces> arguments;
  arguments.blocks_per_piece = Divider::by(blocks_per_piece);
  arguments.bytes = bytes;
  for (int64_t i = 0; i < count; ++i) arguments.pieces[i] = piece_of(i);
  return launch(context, pieces_kernel<kPieces>, count * blocks_per_piece, kSmallBlockThreads,
                arguments);
}

}  // namespace jitkv
