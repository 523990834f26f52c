// The small, awkward problems on which the kernels of a paged cache prove themselves.
#pragma once

#include <functional>
#include <string>

#include "cuda/placement.hpp"
#include "ops/mla/problem.hpp"

namespace truetile::cuda {

struct PagedTrialShape {
  DType dtype;
  bool fp8_cache;
  int head_dim;
  int value_dim;
  bool modifies_scores;  // with softcap and ALiBi
};

struct MlaTrialShape {
  DType dtype;
  bool fp8_cache;
  bool any_page_size;
};

// The last argument is the number of multiprocessors to plan for.
using MlaBackend = std::function<void(const MlaProblem&, const AttentionOutputs&, int)>;
using PagedBackend = std::function<void(const PagedProblem&, const AttentionOutputs&, int)>;

// Such a back end, from one that does not care.
auto on_any_machine(auto backend) {
  return [backend](const auto& problem, const AttentionOutputs& outputs, int /*multiprocessors*/) {
    backend(problem, outputs);
  };
}

// Each says how the back end's results differ from those of the CPU; empty if they do not.
std::string try_paged(const Placement& place, const PagedTrialShape& shape,
                      const PagedBackend& backend);
std::string try_mla(const Placement& place, const MlaTrialShape& shape, const MlaBackend& backend);

}  // namespace truetile::cuda
