// Brings a block of keys and values from the cache, in any layout and format, into dense fp32.
#pragma once
#include <vector>

#include "arch/cpu/matmul.h"
#include "attention/params.h"
#include "common/four_bit.cpu.h"

namespace jitkv {

constexpr int kBlockKeys = 64;
using KeyBits = uint64_t;  // a bit for each key of a block
constexpr KeyBits kAllKeys = ~KeyBits(0);

// Calls visit(begin, end) for each run of set bits.
JITKV_DEVICE void for_each_run(KeyBits keys, auto visit) {
  while (keys) {
    const KeyBits carried = keys + (keys & -keys);
    visit(__builtin_ctzll(keys), carried ? __builtin_ctzll(carried) : kBlockKeys);
    keys &= carried;
  }
}

JITKV_DEVICE void prefetch(const char* address, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(address + offset);
}

template <Format F>
void widen(const Bits<F>* codes, int64_t count, float scale, float* values) {
  vectorised([=]<int>() JITKV_INLINE {
    for (int64_t i = 0; i < count; ++i) values[i] = decode<F>(codes[i]) * scale;
  });
}

// Where a request's keys lie: the source of keys that a page table makes.
template <class P>
struct PagedKeys {
  const P& p;
  int request;

  int length() const { return read_request(p, request).length; }

  void locate(int first, int count, Place* places) const {
    const Place start = place_of(first, p.page_size);
    int64_t column = start.page;
    for (uint32_t token = start.token; count > 0; token = 0, ++column) {
      const int64_t page = page_of(p.table, table_entry(p.table, request, column));
      for (; token < p.page_size && count > 0; ++token, --count) *places++ = {page, token};
    }
  }
};

// The source that a list of slots makes, without its negative entries.
template <class P>
class ListedKeys {
 public:
  ListedKeys(const P& p, int request) {
    for (int column = 0, count = read_request(p, request).length; column < count; ++column) {
      if (const int64_t slot = table_entry(p.table, request, column); slot >= 0)
        places_.push_back(place_of(slot, p.page_size));
    }
  }

  int length() const { return places_.size(); }
  void locate(int first, int count, Place* places) const { memcpy(places, &places_[first], count * sizeof(Place)); }

 private:
  std::vector<Place> places_;
};

template <class P>
class KvBlock {
 public:
  explicit KvBlock(const P& p)
      : p_(p), key_dim_(p.key.head_dim + p.rope.head_dim), k_(kBlockKeys, key_dim_),
        k_transposed_(ceil_div(key_dim_, kMostLanes) * kMostLanes, kBlockKeys),
        v_(p.is_latent ? 0 : kBlockKeys, p.value.head_dim), offsets_(greater(key_dim_, p.value.head_dim)),
        gathered_(1, offsets_.size()) {}

  Matrix k_transposed() const { return k_transposed_; }  // [dims, keys]
  Matrix v() const { return p_.is_latent ? k_ : v_; }    // [keys, dims]

  // Reads only `keys` of the block that starts at `first`. The others hold what they held before.
  void load(const auto& source, uint32_t kv_head, int first, KeyBits keys) {
    for_each_run(keys, [&](int begin, int end) {
      Place places[kBlockKeys];
      source.locate(first + begin, end - begin, places);
      load_rows(p_.key, places, end - begin, kv_head, k_.from(begin));
      if (p_.rope.head_dim) load_rows(p_.rope, places, end - begin, kv_head, k_.from(begin, p_.key.head_dim));
      if (!p_.is_latent) load_rows(p_.value, places, end - begin, kv_head, v_.from(begin));
    });
    transpose_k(keys);
  }

 private:
  // A head's rows lie too far apart for the CPU to fetch ahead by itself.
  static constexpr int kRowsAhead = 4;

  // `kv` is a copy, so that no store can change it.
  template <class Operand>
  void load_rows(const Operand kv, const Place* places, int count, uint32_t head, Matrix rows) {
    using Code = Bits<kFormatOf<Operand>>;
    const bool is_dense = kv.cache.dim.inner == 1 && kv.cache.dim.stride == sizeof(Code);
    // Scattered dims lie alike in every row, so the layout is walked only once.
    int64_t* const offsets = offsets_.data();
    if (!is_dense) {
      char* const row = cache_address(kv.cache, places[0], head);
      for_each_cached(kv.cache, places[0], head, 0, kv.head_dim,
                      [=](int64_t dim, char* code) { offsets[dim] = code - row; });
    }
    for (int i = 0; i < count; ++i) {
      char* const row = cache_address(kv.cache, places[i], head);
      Code* const codes = is_dense ? &at<Code>(row) : reinterpret_cast<Code*>(gathered_.data);
      if (!is_dense) {
#pragma GCC unroll 4
        for (int64_t dim = 0; dim < kv.head_dim; ++dim) codes[dim] = at<Code>(row + offsets[dim]);
      } else if (i + kRowsAhead < count) {
        prefetch(cache_address(kv.cache, places[i + kRowsAhead], head), kv.head_dim * sizeof(Code));
      }
      for_each_scale(kv, places[i], head, [&](int64_t begin, int64_t end, float scale) {
        widen<kFormatOf<Operand>>(codes + begin, end - begin, scale, rows[i] + begin);
      });
    }
  }

  // int4 rows stay rotated: the main loop rotates Q and O instead.
  template <class Operand>
    requires kIsFourBit<kFormatOf<Operand>>
  void load_rows(const Operand kv, const Place* places, int count, uint32_t head, Matrix rows) {
    for (int i = 0; i < count; ++i) {
      if (i + kRowsAhead < count) prefetch(cache_address(kv.cache, places[i + kRowsAhead], head), kv.head_dim / 2);
      read_four_bit(kv, places[i], head, CodecOf<Operand>::row_scale(kv.scale, places[i], head), rows[i]);
    }
  }

  void transpose_k(KeyBits keys) {
    vectorised([keys, from = Matrix(k_), to = k_transposed(), dims = key_dim_]<int kLanes>() JITKV_INLINE {
      for (int key = 0; key < kBlockKeys; key += kLanes) {
        if (!(keys >> key & low_bits(kLanes))) continue;
        for (int dim = 0; dim < dims; dim += kLanes) {
          Vector<kLanes> square[kLanes];
          for (int i = 0; i < kLanes; ++i) square[i] = vector_at<kLanes>(from[key + i] + dim);
          transpose(square);
          for (int i = 0; i < kLanes; ++i) vector_at<kLanes>(to[dim + i] + key) = square[i];
        }
      }
    });
  }

  const P& p_;
  const int key_dim_;
  MatrixBuffer k_, k_transposed_, v_;
  // Where a layout scatters a row's dims: their offsets in bytes, and room for their codes.
  std::vector<int64_t> offsets_;
  MatrixBuffer gathered_;
};

}  // namespace jitkv
