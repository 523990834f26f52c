#pragma once

#include "ops/mla/problem.hpp"
#include "ops/paged/api.hpp"
#include "truetile/mla.hpp"

namespace truetile::ops {

double required_scale(const MlaOptions& options);

struct MlaDecode {
  static constexpr const char* kName = "mla_decode";
  static constexpr auto kList = gpu::list_mla_decode;

  MlaInputs inputs;
  MlaOptions options;
  ForwardResults results = {};
  bool packed = false;  // an op of its own has the offsets, so that exported programs keep theirs

  void fields(auto&& visit) {
    visit(inputs.q_nope, {"q_nope"});
    visit(inputs.q_pe, {"q_pe"});
    visit(inputs.kv_cache, {"kv_cache", kFloatsAndE4m3});
    visit(inputs.page_table, {"page_table", kIndices});
    visit(inputs.kv_lens, {"kv_lens", kIndices});
    if (packed) visit(inputs.cu_seqlens_q, {"cu_seqlens_q", kIndices});
    visit(inputs.kv_scale, {"kv_scale"});
    visit(options.scale, {.name = "scale", .accepted = "a float"});
    visit(options.num_splits, {"num_splits"});
    visit(results.out);
    visit(results.lse);
  }

  // As back ends take them, which is with an axis for the queries.
  AttentionOutputs outputs() const;

  MlaProblem validate();
  void check_values(const MlaProblem& problem, const Execution& execution) const;
  static std::string describe(const MlaProblem& problem);
  void cpu(const MlaProblem& problem) const { cpu::mla_decode(problem, outputs()); }
  void gpu(const MlaProblem& problem, gpu::Launches& launches) const {
    gpu::mla_decode(problem, outputs(), launches);
  }
};

struct PackedMlaDecode : MlaDecode {
  static constexpr const char* kName = "packed_mla_decode";
  PackedMlaDecode() { packed = true; }
};

}  // namespace truetile::ops
