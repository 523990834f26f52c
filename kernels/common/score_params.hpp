#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

// The factors that take q.k to a base-2 logit, for the steps that a kernel takes:
//   softcap: s = tanh(s * before_tanh)
//   ALiBi:   s = s * before_bias - slope * |position - key|
//   always:  logit = s * to_log2
struct ScoreParams {
  HeadTable slopes;
  bool softcap = false;
  bool biased = false;  // whether the ALiBi step is taken
  float before_tanh = 0;
  float before_bias = 0;
  float to_log2 = 0;  // positive in forward, so that it commutes with taking the maximum
};

}  // namespace truetile::kernels
