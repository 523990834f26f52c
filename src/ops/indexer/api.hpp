#pragma once

#include "ops/indexer/problem.hpp"
#include "ops/paged/api.hpp"
#include "truetile/indexer.hpp"

namespace truetile::ops {

// What the two operations of the indexer share.
struct IndexerArguments {
  static constexpr auto kList = gpu::list_indexer;
  static constexpr std::array kCodes = {DType::float8_e4m3fn, DType::uint8};

  IndexerInputs inputs;

  void input_fields(auto& visit) {
    visit(inputs.q, {"q", kCodes});
    visit(inputs.weights, {"weights", kFloat32});
    visit(inputs.k_cache, {"k_cache", kCodes});
    visit(inputs.page_table, {"page_table", kIndices});
    visit(inputs.kv_lens, {"kv_lens", kIndices});
    visit(inputs.k_scales, {"k_scales", kFloat32});
    visit(inputs.cu_seqlens_q, {"cu_seqlens_q", kIndices});
    visit(inputs.starts, {"starts", kIndices});
    visit(inputs.ends, {"ends", kIndices});
  }

  IndexerProblem validate_inputs() const;
  void check_values(const IndexerProblem& problem, const Execution& execution) const;
  static std::string describe(const IndexerProblem& problem);
};

struct SelectKeys : IndexerArguments {
  static constexpr const char* kName = "select_keys";
  static constexpr std::array kSlots = {DType::int32};

  SelectOptions options;
  Result out = {{"out", kSlots, Role::out}};
  Result lens = {{"lens", kSlots, Role::requested}, false};

  void fields(auto&& visit) {
    input_fields(visit);
    visit(options.top_k, {"top_k"});
    visit(options.positions, {"positions"});
    visit(out);
    visit(lens);
  }

  Selection selection() const {
    return {out.argument().view, static_cast<int*>(lens.argument().view.data), options.positions};
  }

  IndexerProblem validate();
  void cpu(const IndexerProblem& problem) const { cpu::select_keys(problem, selection()); }
  void gpu(const IndexerProblem& problem, gpu::Launches& launches) const {
    gpu::select_keys(problem, selection(), launches);
  }
};

// The scores themselves, as DeepGEMM gives them.
struct ScoreKeys : IndexerArguments {
  static constexpr const char* kName = "score_keys";

  WrittenScores scores;

  void fields(auto&& visit) {
    input_fields(visit);
    visit(scores.out, {"scores", kFloat32, Role::updated});
    visit(scores.from_start, {"from_start"});
  }

  IndexerProblem validate() const;
  void cpu(const IndexerProblem& problem) const { cpu::score_keys(problem, scores); }
  void gpu(const IndexerProblem& problem, gpu::Launches& launches) const {
    gpu::score_keys(problem, scores, launches);
  }
};

}  // namespace truetile::ops
