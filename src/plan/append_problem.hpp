// A validated call of append_kv(), as the back ends see it.
#pragma once

#include "common/page_table.hpp"
#include "truetile/tensor.hpp"

namespace truetile {

// The keys or the values. `dim` is a multiple of 8, and tokens and kv_heads * dim are at most 2^29.
struct AppendedRows {
  TensorView rows;   // (batch, tokens, kv_heads, dim), with any strides
  TensorView cache;  // (pages, page_size, kv_heads, dim), with a last stride of 1
  kernels::CacheFactor scale = {};
};

// The rows have batch 1.
struct AppendProblem {
  AppendedRows k;
  AppendedRows v;
  kernels::IndexTable slots;  // not checked

  std::int64_t tokens() const { return k.rows.shape[1]; }
  std::int64_t pages() const { return k.cache.shape[0]; }
  std::int64_t page_size() const { return k.cache.shape[1]; }
};

}  // namespace truetile
