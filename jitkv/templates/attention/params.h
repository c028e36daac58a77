// The parameters of every attention kernel. ops/attention/launch.py fills them, and the module's
// shell declares them as `struct Params`: each member is a constant or a run-time value, and
// kernels read both alike. Strides are in bytes; common/address.h knows the nested structs.
//
//   tokens, requests, pages, page_size, query_heads, kv_heads
//   table                 [requests, columns] of pages
//   lengths               [requests]: keys, the queries' own included
//   has_lengths           or else every request has `longest` keys
//   is_sparse             whether the table lists slots, and not pages
//   least_queries, most_queries    a request with another number belongs to another launch
//   is_invariant          whether a request's bits may depend on nothing but itself
//   prefixes              only in the two launches of ops/attention/prefixes.py
//   longest               the most keys that a row of the table can name
//   is_ragged             whether requests have any number of queries, or one each
//   starts                [requests + 1]: each request's first row, if ragged
//   query                 [tokens, query_heads, key.head_dim + rope.head_dim]
//   out                   [tokens, query_heads, value.head_dim]
//   lse                   [tokens, query_heads] in fp32, or a null address
//   is_latent             whether V is K, as in MLA
//   key, rope, value      K; the RoPE part that follows the latent in an MLA row; V
//     .head_dim
//     .cache              [pages, page_size, kv_heads, head_dim], in any layout
//     .scale              per tensor, head, page or token; see Codec for the 4-bit formats
//     .has_token_scales   whether the scale can change from one key to the next
//   softmax_scale, softcap    a cap of 0 is none
//   sinks                 [query_heads] logits in fp32, fp16 or bf16, or a null address
//   window, sink_tokens, is_causal, chunk    see mask.h
//   has_tree, tree, tree_stride    [tokens] of 64 bits: the drafts that each query sees
//   config                on a GPU; see traits.h
#pragma once
#include "common/codec.h"

namespace jitkv {

template <class Operand>
using CodecOf = Codec<decltype(Operand::cache)>;

template <class Operand>
constexpr Format kFormatOf = decltype(Operand::cache)::format;

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
// A running maximum starts here, not at -inf, so that no difference of two is NaN.
constexpr float kLowestScore = -3.4028234e38f;

JITKV_DEVICE float sink_logit(const auto& p, int head) {
  char* const address = p.sinks.address + head * p.sinks.stride;
  if (p.sinks.bytes == 4) return load_float<Format::kFloat32>(address) * kLog2E;
  return (p.sinks.is_float16 ? load_float<Format::kFloat16>(address) : load_float<Format::kBfloat16>(address)) * kLog2E;
}

}  // namespace jitkv
