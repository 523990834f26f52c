// Validated calls of paged_attention() and append_kv(), as the planner and the back ends see them.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "ops/attention/problem.hpp"
#include "paged/params.hpp"
#include "truetile/tensor.hpp"

namespace truetile {

inline constexpr int kMostSplits = 1024;

// With ragged queries, q and the outputs come with a first axis of size 1, as in a packed batch.
struct PagedProblem {
  // Its shape has q's first two axes, and `most_keys` as keys. `band` and `packed` are not set.
  // ALiBi slopes are looked up by request.
  AttentionProblem attention;
  int64_t requests = 0;  // at most 2^29, and so are all queries times heads
  std::optional<kernels::IndexTable> query_offsets = {};  // not checked
  TensorView q;
  TensorView k;  // (pages, page_size, kv_heads, head_dim), with a last stride of 1
  TensorView v;
  kernels::PageTable table;
  int num_splits = 0;  // up to kMostSplits; 0 leaves it to the back end
  kernels::NewTokenMask mask = {};

  // The rest is for the GPU's planner.
  int split_keys = 0;                                   // the fewest in a fixed split
  std::optional<kernels::IndexTable> key_offsets = {};  // into the only page; not checked
  bool has_table = true;  // these two are about what the caller passed
  bool has_lengths = true;
  bool unrounded = false;  // the output is float32, or has a residual
};

// The keys or the values. `dim` is a multiple of 8, and tokens and kv_heads * dim are at most 2^29.
struct AppendedRows {
  TensorView rows;   // (batch, tokens, kv_heads, dim), with any strides
  TensorView cache;  // (pages, page_size, kv_heads, dim), with a last stride of 1
  kernels::HeadScale scale = {};
};

// The rows have batch 1.
struct AppendProblem {
  AppendedRows k;
  AppendedRows v;
  kernels::IndexTable slots;  // not checked

  int64_t tokens() const { return k.rows.shape[1]; }
  int64_t pages() const { return k.cache.shape[0]; }
  int64_t page_size() const { return k.cache.shape[1]; }
};

}  // namespace truetile

namespace truetile::cpu {

// The lengths, and the ids of the pages that a query needs, must be valid.
void paged_attention(const PagedProblem& problem, const AttentionOutputs& outputs);

// Along the first two axes of a tensor or a cache.
struct TokenIndex {
  int64_t batch;
  int64_t row;
};

// `change` is applied to each head's row before its scale.
void append_token(const AppendedRows& part, int64_t request, TokenIndex from, TokenIndex to,
                  const std::function<void(std::span<float>)>& change = {});

// The slots must be valid. Of two tokens with the same slot, the later one stays.
void append_kv(const AppendProblem& problem);

}  // namespace truetile::cpu

namespace truetile::gpu {

// Every row of the caches starts on a multiple of 16 bytes and is one long, or the pool is empty.
void paged_attention(PagedProblem problem, const AttentionOutputs& outputs, Launches& launches);
void append_kv(const AppendProblem& problem, Launches& launches);

void list_paged_attention(KernelList& list);
void list_quantized_paged_attention(KernelList& list);
void list_append_kv(KernelList& list);

}  // namespace truetile::gpu
