// A validated call of mla_decode(), as the planner and the back ends see it.
#pragma once

#include "ops/paged/problem.hpp"

namespace truetile {

// Causal paged attention with one KV head, dims 576 and 512, and no score options. `q` is q_nope,
// `v` is the first 512 columns of `k`, and the two scales are the same. Tensors have four axes.
struct MlaProblem : PagedProblem {
  TensorView q_pe;
};

}  // namespace truetile

namespace truetile::cpu {

void mla_decode(const MlaProblem& problem, const AttentionOutputs& outputs);

}  // namespace truetile::cpu

namespace truetile::gpu {

void mla_decode(MlaProblem problem, const AttentionOutputs& outputs, Launches& launches);
void list_mla_decode(KernelList& list);

}  // namespace truetile::gpu
