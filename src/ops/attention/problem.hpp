// A validated attention call, as the planner and the back ends see it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attention/params.hpp"
#include "core/schedule.hpp"
#include "dispatch/launches.hpp"
#include "truetile/attention.hpp"

namespace truetile {

// The offsets lie on the tensors' device, and have not been checked.
struct PackedSequences {
  kernels::IndexTable query_offsets;
  kernels::IndexTable key_offsets;
  std::int64_t count = 0;   // at most 2^29
  int typical_queries = 0;  // a guess, for the planner alone
  int typical_keys = 0;
};

// Back ends see a packed batch as a batch of one: its tensors come with a first axis of size 1, and
// `shape` and `band` cover all its rows. ALiBi slopes are looked up by sequence.
struct AttentionProblem {
  AttentionShape shape;
  DType dtype = DType::bfloat16;
  kernels::Band band;
  float scale = 1;
  float softcap = 0;  // 0 is off
  kernels::HeadTable sinks = {};
  kernels::HeadTable slopes = {};
  kernels::Reach reach = {};
  std::optional<PackedSequences> packed = {};
  bool deterministic = false;
  std::optional<kernels::DropoutParams> dropout = {};
};

kernels::Reach reach_of(bool causal, Window window);
kernels::Band make_band(const AttentionShape& shape, bool causal, Window window);

// The band of the only length in a dense batch, or of a typical one in a packed batch.
kernels::Band typical_band(const AttentionProblem& problem);

std::int64_t visible_pairs(const kernels::Band& band);

// A residual, with its axes in the order of the output's.
TensorView residual_rows(TensorView residual);

kernels::Element element_of(DType dtype);
DType dtype_of(kernels::Element element);

std::string describe(const AttentionProblem& problem);

// The part of that about softcap, ALiBi and sinks, each after a comma.
std::string describe_scores(const AttentionProblem& problem);

}  // namespace truetile

namespace truetile::cpu {

// The offsets of a packed batch must be valid.
void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs);

void attention_backward(const AttentionProblem& problem, const AttentionBackward& tensors);

}  // namespace truetile::cpu

namespace truetile::gpu {

void attention_forward(const AttentionProblem& problem, AttentionInputs inputs,
                       const AttentionOutputs& outputs, Launches& launches);
void attention_backward(const AttentionProblem& problem, const AttentionBackward& tensors,
                        Launches& launches);

void list_attention_forward(KernelList& list);
void list_attention_backward(KernelList& list);

}  // namespace truetile::gpu
