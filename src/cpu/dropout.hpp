#pragma once

#include "cpu/panels.hpp"
#include "plan/attention_problem.hpp"

namespace truetile::cpu {

// What dropout multiplies a block's weights by.
class DropoutFactors {
 public:
  void draw(const kernels::DropoutParams& params, std::int64_t sequence, std::int64_t head,
            kernels::Range lanes, kernels::Range block, bool lanes_are_keys);
  void apply(Panel<kBlockRows>& values) const;

 private:
  Panel<kBlockRows> factors_ = {};
  int rows_ = 0;
};

}  // namespace truetile::cpu
