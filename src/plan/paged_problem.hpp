// A validated call of paged_attention(), as the planner and the back ends see it.
#pragma once

#include <optional>

#include "common/page_table.hpp"
#include "plan/attention_problem.hpp"

namespace truetile {

inline constexpr int kMostSplits = 1024;

// With ragged queries, q and the outputs come with a first axis of size 1, as in a packed batch.
struct PagedProblem {
  // Its shape has q's first two axes, and `most_keys` as keys. `band` and `packed` are not set.
  // ALiBi slopes are looked up by request.
  AttentionProblem attention;
  std::int64_t requests = 0;  // at most 2^29, and so are all queries times heads
  std::optional<kernels::IndexTable> query_offsets = {};  // not checked
  TensorView q;
  TensorView k;  // (pages, page_size, kv_heads, head_dim), with a last stride of 1
  TensorView v;
  kernels::PageTable table;
  kernels::CacheFactor k_scale = {};
  kernels::CacheFactor v_scale = {};
  int num_splits = 0;  // up to kMostSplits; 0 leaves it to the back end
};

}  // namespace truetile
