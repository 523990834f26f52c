// Validated calls of sparse_attention() and append_latent(). The first is an MlaProblem.
#pragma once

#include "ops/mla/problem.hpp"

namespace truetile {

// `q` is (queries, heads, dim), and `indices` (queries, top_k). No length is given yet.
MlaProblem sparse_problem(const TensorView& q, const TensorView& indices, const SparseKeys& keys,
                          double scale);

// From the caller's `out` and `lse`, to those that back ends take.
AttentionOutputs sparse_outputs(const TensorView& out, const std::optional<TensorView>& lse);

struct AppendLatentProblem {
  TensorView rows;  // (1, tokens, 1, dim), with any strides
  kernels::LatentCache cache;
  kernels::IndexTable slots;  // not checked
};

}  // namespace truetile

namespace truetile::cpu {

void sparse_attention(const MlaProblem& problem, const AttentionOutputs& outputs);

// The slots must be valid. Of two tokens with the same slot, the later one stays.
void append_latent(const AppendLatentProblem& problem);

}  // namespace truetile::cpu

namespace truetile::gpu {

void append_latent(const AppendLatentProblem& problem, Launches& launches);

void list_sparse_attention(KernelList& list);
void list_append_latent(KernelList& list);

}  // namespace truetile::gpu
