// Launchers of the small kernels around the backward passes. 16-bit tensors must be addressable.
#pragma once

#include <optional>

#include "attention/params.hpp"
#include "ops/attention/problem.hpp"
#include "runtime/stream.hpp"

namespace truetile::cuda {

// In scratch. Both are null without queries.
struct Statistics {
  kernels::Statistic* rows = nullptr;  // (batch, heads, queries)
  kernels::u32* counter = nullptr;     // of the query pass

  Statistics() = default;
  Statistics(std::int64_t queries, runtime::Stream& stream);
};

// Also clears the counter and `query_sums`.
void prepare(const AttentionBackward& tensors, Statistics statistics,
             const std::optional<TensorView>& query_sums, runtime::Stream& stream);

void round_sums(const TensorView& sums, bool in_quads, float scale, const TensorView& result,
                runtime::Stream& stream);

// `parts` has a whole number of adjacent heads for each head of `result`.
void add_parts(const TensorView& parts, const TensorView& result, runtime::Stream& stream);

void sink_gradient(const AttentionProblem& problem, Statistics statistics, const TensorView& result,
                   runtime::Stream& stream);

}  // namespace truetile::cuda
