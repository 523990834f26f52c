// A validated call of mla_decode(), as the planner and the back ends see it.
#pragma once

#include "mla/latent_cache.hpp"
#include "ops/paged/problem.hpp"

namespace truetile {

struct SparseKeys {
  kernels::LatentCache cache;
  float* maxima = nullptr;  // these two are as in kernels::MlaParams
  bool skips_outside = false;
};

// Causal paged attention with one KV head, dims 576 and 512, and no score options. `q` is q_nope,
// `v` is the first 512 columns of `k`, and the two scales are the same. Tensors have four axes.
struct MlaProblem : PagedProblem {
  TensorView q_pe;
  // Each query is then a request, whose table lists slots. The problem has no `k` or `v`, and may
  // have sinks, or dim 512.
  std::optional<SparseKeys> sparse = {};

  bool has_fp8_cache() const {
    return sparse ? sparse->cache.code_columns > 0 : k.dtype == DType::float8_e4m3fn;
  }
};

}  // namespace truetile

namespace truetile::cpu {

void mla_decode(const MlaProblem& problem, const AttentionOutputs& outputs);

}  // namespace truetile::cpu

namespace truetile::gpu {

void mla_decode(MlaProblem problem, const AttentionOutputs& outputs, Launches& launches);
void list_mla_decode(KernelList& list);

}  // namespace truetile::gpu
