// A validated attention call, as the planner and the back ends see it.
#pragma once

#include <cstdint>
#include <string>

#include "common/band.hpp"
#include "truetile/attention.hpp"

namespace truetile {

struct AttentionProblem {
  AttentionShape shape;
  DType dtype = DType::bfloat16;
  kernels::Band band;
  float scale = 1;
  float softcap = 0;  // 0 is off
  kernels::HeadTable sinks = {};
  kernels::HeadTable slopes = {};
};

kernels::Band make_band(const AttentionShape& shape, bool causal, Window window);

std::int64_t visible_pairs(const kernels::Band& band);

kernels::Element element_of(DType dtype);
DType dtype_of(kernels::Element element);

std::string describe(const AttentionProblem& problem);

}  // namespace truetile
