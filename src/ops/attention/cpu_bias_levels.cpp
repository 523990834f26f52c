#include "ops/attention/cpu_bias_levels.hpp"

#include <algorithm>

#include "attention/bias_levels.hpp"
#include "cpu/attention.hpp"

namespace truetile::cpu {
namespace {

using kernels::BiasRow;

struct LevelWorker {
  LevelWorker(const kernels::Masking& masking, const TensorView* lse)
      : masking(masking), lse(lse) {}

  void run(const Sequence& sequence, int64_t head, kernels::Range rows) const {
    const auto read = [](const kernels::BiasTable& table, int64_t index) {
      return float_at(table.data, index, table.element);
    };
    for (int query = rows.begin; query < rows.end; ++query) {
      if (lse != nullptr && !BiasRow::may_have_level(row_scalar(*lse, sequence.query(query, head))))
        continue;
      const BiasRow row = {masking, sequence.band, static_cast<int>(sequence.batch),
                           static_cast<int>(head), query};
      row.set_level(row.largest<1>(0, false, read), read);
    }
  }

  const kernels::Masking& masking;
  const TensorView* lse;
};

}  // namespace

LeveledProblem::LeveledProblem(const AttentionProblem& problem, const TensorView* lse)
    : AttentionProblem(problem) {
  if (!masking || !has_bias()) return;
  const int64_t rows = shape.batch * shape.heads * shape.queries;
  levels_.resize(rows * kernels::add_level_planes(*masking, rows));
  masking->levels = {levels_.data(), shape.heads * shape.queries, shape.queries};
  const std::vector<Sequence> sequences = sequences_of(*this);
  const double most_work = static_cast<double>(shape.heads) * visible_pairs(sequences);
  for_each_tile<LevelWorker>(sequences, shape.heads, most_work, *masking, lse);
}

TensorView LeveledProblem::lse_without_levels(const AttentionBackward& tensors) {
  if (std::ranges::none_of(levels_, std::identity())) return tensors.lse;
  lse_.resize(tensors.lse.size());
  std::vector<float> out(tensors.out.size());
  const TensorView lse = TensorView::contiguous(lse_.data(), DType::float32,
                                                {shape.batch, shape.heads, shape.queries});
  const AttentionInputs& inputs = tensors.inputs;
  attend(*this, sequences_of(*this),
         {.q = inputs.q, .k = inputs.k, .v = inputs.v, .restores_levels = false},
         {TensorView::contiguous(out.data(), DType::float32,
                                 {shape.batch, shape.queries, shape.heads, shape.value_dim}),
          lse});
  for (int64_t index = 0; index < std::ssize(lse_); ++index) {
    const int64_t matrix = index / shape.queries;
    const RowIndex query = {matrix / shape.heads, index % shape.queries, matrix % shape.heads};
    lse_[index] =
        kernels::lse_without_level(row_scalar(tensors.lse, query), levels_[index], lse_[index]);
  }
  return lse;
}

}  // namespace truetile::cpu
