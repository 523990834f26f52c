#pragma once

#include "dispatch/operation.hpp"
#include "ops/merge/problem.hpp"

namespace truetile::ops {

// The parts, each with a batch axis.
using MergeProblem = std::vector<AttentionPart>;

struct MergeAttention {
  static constexpr const char* kName = "merge_attention";

  TensorList outs;
  TensorList lses;
  Result out = {{.name = "out", .role = Role::result}};
  Result lse = {{.name = "lse", .role = Role::result}};

  void fields(auto&& visit) {
    visit(outs, {"outs"});
    visit(lses, {"lses"});
    visit(out);
    visit(lse);
  }

  MergeProblem validate();
  void cpu(const MergeProblem& problem) const;
  void gpu(const MergeProblem& problem, gpu::Launches& launches) const;
};

struct MergeAttentionBackward {
  static constexpr const char* kName = "merge_attention_backward";

  TensorList outs;
  TensorList lses;
  Result dout = {{"dout"}};
  Result dlse = {{"dlse"}, false};
  std::span<const AttentionPart> given = {};  // the caller's gradients, if it has any
  std::vector<Result> gradients = {};         // those of the outs, and then those of the LSEs
  std::vector<std::string> names = {};        // theirs

  void fields(auto&& visit) {
    visit(outs, {"outs"});
    visit(lses, {"lses"});
    visit(dout);
    visit(dlse);
    for (Result& gradient : gradients) visit(gradient);
  }

  MergeProblem validate();
  void cpu(const MergeProblem& problem) const;
  void gpu(const MergeProblem& problem, gpu::Launches& launches) const;
};

}  // namespace truetile::ops
