// attention/bias_levels.hpp on the CPU.
#pragma once

#include <vector>

#include "ops/attention/problem.hpp"

namespace truetile::cpu {

// A problem whose biases, if it has any, have their levels. Backward gives the `lse`.
class LeveledProblem : public AttentionProblem {
 public:
  explicit LeveledProblem(const AttentionProblem& problem, const TensorView* lse = nullptr);
  LeveledProblem(const LeveledProblem&) = delete;
  LeveledProblem& operator=(const LeveledProblem&) = delete;

  // The LSE that backward needs. It lives as long as this does.
  TensorView lse_without_levels(const AttentionBackward& tensors);

 private:
  std::vector<float> levels_;  // planes that are shaped like an LSE
  std::vector<float> lse_;
};

}  // namespace truetile::cpu
