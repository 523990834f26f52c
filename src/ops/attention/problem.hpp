// A validated attention call, as the planner and the back ends see it.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "attention/backward_params.hpp"
#include "core/schedule.hpp"
#include "dispatch/elements.hpp"
#include "dispatch/launches.hpp"
#include "truetile/attention.hpp"

namespace truetile {

// The offsets lie on the tensors' device, and have not been checked.
struct PackedSequences {
  kernels::IndexTable query_offsets;
  kernels::IndexTable key_offsets;
  int64_t count = 0;        // at most 2^29
  int typical_queries = 0;  // a guess, for the planner alone
  int typical_keys = 0;
};

// Back ends see a packed batch as a batch of one: its tensors come with a first axis of size 1, and
// `shape` and `band` cover all its rows. ALiBi slopes are looked up by sequence.
struct AttentionProblem {
  AttentionShape shape;
  DType dtype = DType::bfloat16;  // of the inputs, or if those are `e4m3`, of the output
  kernels::Band band;
  float scale = 1;
  float softcap = 0;  // 0 is off
  kernels::HeadTable sinks = {};
  kernels::HeadTable slopes = {};
  kernels::Reach reach = {};
  std::optional<PackedSequences> packed = {};
  bool deterministic = false;
  std::optional<kernels::DropoutParams> dropout = {};
  std::optional<kernels::Masking> masking = {};  // if there is a mask or a bias
  kernels::InputScales scales = {};
  bool e4m3 = false;  // q is, and so k and v are too
  bool fast = false;

  DType input_dtype() const { return e4m3 ? DType::float8_e4m3fn : dtype; }
  bool has_bias() const { return masking && masking->has_bias(); }
};

// For the gradient of the dense bias, or of the relative one. It is shaped like the bias.
kernels::BiasLines bias_lines(const AttentionShape& shape, const TensorView& gradient,
                              bool relative);

// Calls `visit(gradient, lines)` for each that is wanted and has elements.
void for_each_bias_gradient(const AttentionShape& shape, const AttentionGradients& gradients,
                            auto visit) {
  for (const bool relative : {false, true}) {
    const auto& gradient = relative ? gradients.drelative_bias : gradients.dbias;
    if (gradient && gradient->size() > 0) visit(*gradient, bias_lines(shape, *gradient, relative));
  }
}

inline kernels::Reach reach_of(bool causal, Window window) {
  const auto reach = [](int64_t bound) {
    const bool bounded = bound != Window::kUnbounded && bound < kernels::Reach::kUnbounded;
    return bounded ? static_cast<int>(bound) : kernels::Reach::kUnbounded;
  };
  return {reach(window.left), causal ? 0 : reach(window.right)};
}

inline kernels::Band make_band(const AttentionShape& shape, bool causal, Window window) {
  return kernels::Band::of(static_cast<int>(shape.queries), static_cast<int>(shape.keys),
                           reach_of(causal, window));
}

// The band of the only length in a dense batch, or of a typical one in a packed batch.
inline kernels::Band typical_band(const AttentionProblem& problem) {
  if (!problem.packed) return problem.band;
  return kernels::Band::of(problem.packed->typical_queries, problem.packed->typical_keys,
                           problem.reach);
}

inline int64_t visible_pairs(const kernels::Band& band) {
  const int64_t keys = band.keys;
  // The sum of clamp(t, 0, keys) over all t < end.
  const auto ramp_area = [keys](int64_t end) {
    const int64_t rising = std::clamp<int64_t>(end, 0, keys);
    return rising * (rising - 1) / 2 + std::max<int64_t>(end - keys, 0) * keys;
  };
  const auto keys_left_of = [&](int64_t offset) {
    return ramp_area(offset + band.queries) - ramp_area(offset);
  };
  return keys_left_of(band.end_offset) - keys_left_of(band.begin_offset);
}

// Turns (batch, heads, rows, columns), as a residual is, into the order of q, or back.
inline TensorView swap_rows_and_heads(TensorView tensor) {
  std::swap(tensor.shape[1], tensor.shape[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  return tensor;
}

std::string describe(const AttentionProblem& problem);

// The part of that about softcap, ALiBi and sinks, each after a comma.
std::string describe_scores(const AttentionProblem& problem);

}  // namespace truetile

namespace truetile::cpu {

// The offsets of a packed batch must be valid.
void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs);

void attention_backward(const AttentionProblem& unleveled, const AttentionBackward& given);

}  // namespace truetile::cpu

namespace truetile::gpu {

void attention_forward(const AttentionProblem& problem, AttentionInputs inputs,
                       const AttentionOutputs& outputs, Launches& launches);
void attention_backward(const AttentionProblem& problem, const AttentionBackward& tensors,
                        Launches& launches);

// These include the kernels of merge_attention.
void list_attention_forward(KernelList& list);
void list_attention(KernelList& list);

void list_quantized_attention(KernelList& list);

// These include the kernels that build masks.
void list_masked_attention(KernelList& list);

}  // namespace truetile::gpu
