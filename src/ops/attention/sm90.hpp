// What the launchers of Hopper's forward and backward kernels share.
#pragma once

#include <limits>

#include "ops/attention/plan.hpp"

namespace truetile::gpu::sm90 {

using kernels::BiasForm;
using kernels::Element;
using kernels::kWarpgroupRows;
using kernels::panel_columns;
using kernels::sm90::cluster_ctas;

inline constexpr int kMedium = 1536;
inline constexpr int kLong = 6144;
inline constexpr int kNever = std::numeric_limits<int>::max();

// With fewer, the idle half of a head's last pair costs more than multicast gains.
inline constexpr int kFewestRowsForPairs = 2048;

inline constexpr std::string_view kNoDropoutWithModifiers =
    "with dropout it takes no softcap, no ALiBi, and forward only a positive scale";

inline kernels::sm90::Output output_of(const AttentionMaps& maps, const TensorView& tensor, int dim,
                                       int staging_columns) {
  return {
      maps.input(tensor, kernels::kWarpRows, kernels::sm90::store_columns(dim, staging_columns)),
      rows_of(maps.problem, tensor)};
}

// A masked kernel either modifies scores, or may have dropout and one bias.
struct MaskedVariant {
  Element element;
  bool modifies_scores = false;
  bool dropout = false;
  BiasForm bias = BiasForm::none;

  static MaskedVariant of(const AttentionProblem& problem) {
    const bool dropout = problem.dropout.has_value();
    return {element_of(problem.dtype),
            gpu::modifies_scores(problem) && !problem.has_bias() && !dropout, dropout,
            bias_form(problem).value_or(BiasForm::none)};
  }

  static void for_each(auto visit) {
    for (const Element element : kHalves) {
      visit(MaskedVariant{element, true});
      for (const BiasForm bias : {BiasForm::none, BiasForm::dense, BiasForm::relative}) {
        for (const bool dropout : {false, true})
          visit(MaskedVariant{element, false, dropout, bias});
      }
    }
  }
};

// Each of these two takes a kernel that may be null.
void rank_masked(auto& ranking, const AttentionProblem& problem, const auto* kernel,
                 std::string_view reason) {
  if (kernel == nullptr) return;
  std::string_view misfit;
  if (!bias_form(problem)) {
    misfit =
        "it takes one bias that varies with the key, without softcap or ALiBi, and with a scale "
        "from 2^-20 to 2^20";
  } else if (problem.dropout && !problem.has_bias() && modifies_scores(problem)) {
    misfit = "with dropout it takes no softcap or ALiBi, and no scale under 2^-60";
  }
  ranking.add(*kernel, reason, misfit);
}

inline void list_masked(KernelList& list, const Kernel* kernel) {
  if (kernel != nullptr) list.add(*kernel);
}

}  // namespace truetile::gpu::sm90
