// One pass over tiles of queries finds dq, and one over tiles of keys finds dk and dv. That
// computes the scores twice, but each sum then belongs to one thread and has a fixed order. The
// gradient of a bias takes one more pass.
//
// `out` and `lse` may come from more keys than the call has, so delta is taken from `out` alone.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "cpu/attention.hpp"
#include "ops/attention/cpu_bias_levels.hpp"

namespace truetile::cpu {
namespace {

using kernels::Range;

// What the gradient of softmax needs of each query: dS = exp(S - lse) * (dP - delta).
class QueryTerms {
 public:
  // Replaces an LSE of -inf, so that the query has a P of 0 for every key.
  static constexpr float kBlind = kInfinity;

  // The padding lets a vector start at the last query.
  explicit QueryTerms(const AttentionShape& shape)
      : shape_(shape),
        lse_(shape.batch * shape.queries * shape.heads + kPanelWidth, kBlind),
        delta_(lse_.size()) {}

  // Consecutive rows are adjacent.
  float* lse(RowIndex query) { return &lse_[offset(query)]; }
  float* delta(RowIndex query) { return &delta_[offset(query)]; }

 private:
  int64_t offset(RowIndex query) const {
    return (query.batch * shape_.heads + query.head) * shape_.queries + query.row;
  }

  AttentionShape shape_;
  std::vector<float> lse_;
  std::vector<float> delta_;
};

class TermWorker {
 public:
  TermWorker(const AttentionBackward& tensors, QueryTerms& terms)
      : tensors_(tensors), terms_(terms) {}

  void run(const Sequence& sequence, int64_t head, Range rows) {
    if (sequence.index == Sequence::kPadding) return;
    std::array<float, kMaxDim> out;
    std::array<float, kMaxDim> dout;
    for (int row = rows.begin; row < rows.end; ++row) {
      const RowIndex query = sequence.query(row, head);
      const float lse = row_scalar(tensors_.lse, query);
      if (lse == -kInfinity) continue;
      read_row(tensors_.out, query, out.data(), 1);
      if (tensors_.residual)
        add_residual(*tensors_.residual, query, tensors_.out.dtype, out.data());
      read_row(tensors_.dout, query, dout.data(), 1);
      const double dlse = tensors_.dlse ? row_scalar(*tensors_.dlse, query) : 0;
      *terms_.lse(query) = lse;
      *terms_.delta(query) = static_cast<float>(
          std::inner_product(out.data(), out.data() + tensors_.out.shape[3], dout.data(), -dlse));
    }
  }

 private:
  const AttentionBackward& tensors_;
  QueryTerms& terms_;
};

// The two passes mirror each other: S is the product of the two sides' `for_scores`, and dP that of
// their `for_values`.
template <class Rows>
struct Operands {
  Rows for_scores;  // q or k
  Rows for_values;  // dout or v
};

struct GradientPanel {
  Range rows;
  Operands<Lanes> operands;
  Operands<Lanes> gradients;
  Operands<Carry> earlier;
  int blocks;  // in the gradients
};

enum class Pass : std::uint8_t { queries, keys, bias };

// Where the pass for a bias adds dS.
struct BiasSums {
  double* data = nullptr;
  int64_t origin = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;
};

// One thread's buffers, and the work on one tile. The pass over keys takes transposed sequences and
// KV heads.
template <Pass kPass>
class GradientWorker {
 public:
  GradientWorker(const AttentionProblem& problem, const AttentionBackward& tensors,
                 QueryTerms& terms)
      : problem_(problem), tensors_(tensors), terms_(terms) {
    ones_.fill(1);
  }

  void run(const Sequence& sequence, int64_t head, Range rows, BiasSums bias_sums = {}) {
    sequence_ = sequence;
    bias_sums_ = bias_sums;
    const std::span panels(panels_.data(), ceil_div(rows.size(), kPanelWidth));
    for (int first = rows.begin; GradientPanel& panel : panels) {
      start(panel, part_of(rows, first, kPanelWidth), head);
      first += kPanelWidth;
    }
    const int64_t group = problem_.shape.heads / problem_.shape.kv_heads;
    if constexpr (kOverKeys) {
      for (int64_t member = 0; member < group; ++member) {
        sweep(panels, rows, head * group + member, head * group + member);
      }
    } else {
      sweep(panels, rows, head / group, head);
    }
    if constexpr (kPass == Pass::bias) return;
    for (GradientPanel& panel : panels) finish(panel, head);
  }

 private:
  static constexpr bool kOverKeys = kPass == Pass::keys;

  template <class Rows>
  void read(Operands<Rows>& operands, bool keys, RowIndex first, int count) const {
    operands.for_scores.read(keys ? tensors_.inputs.k : tensors_.inputs.q, first, count);
    operands.for_values.read(keys ? tensors_.inputs.v : tensors_.dout, first, count);
  }

  void start(GradientPanel& panel, Range rows, int64_t head) {
    panel.rows = rows;
    panel.blocks = 0;
    read(panel.operands, kOverKeys, sequence_.query(rows.begin, head), rows.size());
    panel.gradients.for_scores.clear(problem_.shape.head_dim);
    if constexpr (kOverKeys) panel.gradients.for_values.clear(problem_.shape.value_dim);
  }

  void sweep(std::span<GradientPanel> panels, Range rows, int64_t block_head, int64_t query_head) {
    for (Range block = next_block(sequence_, query_head, rows, 0); !block.empty();
         block = next_block(sequence_, query_head, rows, block.end)) {
      const RowIndex first = sequence_.key(block.begin, block_head);
      read(block_, !kOverKeys, first, block.size());
      if constexpr (kOverKeys) clear_blind_queries(first, block.size());
      for (GradientPanel& panel : panels) accumulate(panel, block, query_head);
    }
  }

  // Their P is 0, but 0 * NaN is not.
  void clear_blind_queries(RowIndex first, int count) {
    for (int row = 0; row < count; ++row) {
      if (terms_.lse(first)[row] != QueryTerms::kBlind) continue;
      block_.for_scores.clear_row(row);
      block_.for_values.clear_row(row);
    }
  }

  void accumulate(GradientPanel& panel, Range block, int64_t query_head) {
    if (!any_visible(sequence_, query_head, panel.rows, block)) return;
    const int rows = block.size();
    const int width = panel.rows.size();
    const RowIndex query = kOverKeys ? sequence_.key(block.begin, query_head)
                                     : sequence_.query(panel.rows.begin, query_head);
    block_.for_scores.multiply(scores_, panel.operands.for_scores, width);
    block_.for_values.multiply(dscores_, panel.operands.for_values, width);
    if (problem_.dropout) {
      dropout_.draw(*problem_.dropout, sequence_.index, query_head, panel.rows, block, kOverKeys);
      dropout_.apply(dscores_);
    }
    kernels_.scale_scores(scores_.data(), rows, width, problem_.scale, problem_.softcap);
    // A bias is added after the scale and softcap.
    kernels_.scale_gradients(
        dscores_.data(), scores_.data(), rows, width, {terms_.delta(query), !kOverKeys},
        kPass == Pass::bias ? 1 : problem_.scale, kPass == Pass::bias ? 0 : problem_.softcap);
    bias_and_mask(scores_, sequence_, panel.rows, block, problem_.slopes, query_head);
    kernels_.weigh_gradients(dscores_.data(), scores_.data(), rows, width,
                             {terms_.lse(query), !kOverKeys});
    if constexpr (kPass == Pass::bias) return add_to_bias(panel.rows, block);
    block_.for_scores.accumulate(panel.gradients.for_scores, dscores_, width, ones_);
    if constexpr (kOverKeys) {
      if (problem_.dropout) dropout_.apply(scores_);
      block_.for_values.accumulate(panel.gradients.for_values, scores_, width, ones_);
    }
    if (++panel.blocks == Carry::kAdditions) carry(panel);
  }

  void add_to_bias(Range queries, Range keys) const {
    const auto [data, origin, query_stride, key_stride] = bias_sums_;
    for (int key = keys.begin; key < keys.end; ++key) {
      for (int query = queries.begin; query < queries.end; ++query) {
        data[origin + query * query_stride + key * key_stride] +=
            dscores_[(key - keys.begin) * kPanelWidth + query - queries.begin];
      }
    }
  }

  void carry(GradientPanel& panel) const {
    panel.earlier.for_scores.take(panel.gradients.for_scores.columns(problem_.shape.head_dim));
    if constexpr (kOverKeys) {
      panel.earlier.for_values.take(panel.gradients.for_values.columns(problem_.shape.value_dim));
    }
    panel.blocks = 0;
  }

  void finish(GradientPanel& panel, int64_t head) const {
    panel.earlier.for_scores.give_back(panel.gradients.for_scores);
    panel.earlier.for_values.give_back(panel.gradients.for_values);
    const AttentionGradients& results = tensors_.gradients;
    const RowIndex first = sequence_.query(panel.rows.begin, head);
    panel.gradients.for_scores.write(kOverKeys ? results.dk : results.dq, first, panel.rows.size());
    if constexpr (kOverKeys) panel.gradients.for_values.write(results.dv, first, panel.rows.size());
  }

  const BlockKernels& kernels_ = available_kernels().front();
  const AttentionProblem& problem_;
  const AttentionBackward& tensors_;
  QueryTerms& terms_;
  Sequence sequence_;
  BiasSums bias_sums_;
  Operands<Block> block_;
  std::array<GradientPanel, kTilePanels> panels_;
  Panel<kBlockRows> scores_;
  Panel<kBlockRows> dscores_;
  DropoutFactors dropout_;
  Panel<1> ones_;
};

// A task is one matrix of the gradient, or one tile of its rows where queries share no element.
void bias_gradient(const AttentionProblem& problem, const AttentionBackward& tensors,
                   QueryTerms& terms, const TensorView& result, const kernels::BiasLines& lines,
                   double flops) {
  using enum kernels::BiasLines::Sharing;
  const bool by_rows = lines.sharing == none || lines.sharing == keys;
  const int64_t key_stride = lines.sharing == keys || lines.sharing == all ? 0 : 1;
  const int64_t query_stride = by_rows                      ? lines.elements() / lines.queries
                               : lines.sharing == diagonals ? -1
                                                            : 0;
  const int64_t parts = by_rows ? ceil_div(lines.queries, kTileRows) : 1;
  const std::vector<Sequence> sequences = sequences_of(problem);
  run_workers(lines.matrices() * parts, flops, [&](TaskQueue& queue) {
    const auto worker = std::make_unique<GradientWorker<Pass::bias>>(problem, tensors, terms);
    while (const auto task = queue.next()) {
      const int64_t matrix = *task / parts;
      const Range rows = part_of({0, lines.queries}, static_cast<int>(*task % parts) * kTileRows,
                                 by_rows ? kTileRows : lines.queries);
      const int64_t skipped = rows.begin * query_stride;
      std::vector<double> sums(by_rows ? rows.size() * query_stride : lines.elements());
      const int64_t origin = lines.sharing == diagonals ? lines.queries - 1 : -skipped;
      const Range batches = lines.batches_of(matrix);
      const Range heads = lines.heads_of(matrix);
      for (int batch = batches.begin; batch < batches.end; ++batch) {
        for (int head = heads.begin; head < heads.end; ++head) {
          for (int first = rows.begin; first < rows.end; first += kTileRows)
            worker->run(sequences[batch], head, part_of(rows, first, kTileRows),
                        {sums.data(), origin, query_stride, key_stride});
        }
      }
      const std::vector<float> floats(sums.begin(), sums.end());
      void* const first = static_cast<char*>(result.data) +
                          (matrix * lines.elements() + skipped) * size_of(result.dtype);
      write_row(TensorView::contiguous(first, result.dtype, {1, 1, 1, std::ssize(floats)}), {},
                floats.data(), 1);
    }
  });
}

float sink_gradient(const AttentionProblem& problem, const TensorView& lse, QueryTerms& terms,
                    int64_t head) {
  const double sink = lookup(problem.sinks, 0, head);
  double sum = 0;
  for (int64_t row = 0; row < problem.shape.queries; ++row) {
    for (int64_t batch = 0; batch < problem.shape.batch; ++batch) {
      const RowIndex query = {batch, row, head};
      if (*terms.lse(query) == QueryTerms::kBlind) continue;
      sum -= std::exp(std::min(sink - row_scalar(lse, query), 0.0)) * *terms.delta(query);
    }
  }
  return static_cast<float>(sum);
}

}  // namespace

void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs) {
  if (outputs.out.size() == 0) return;
  const LeveledProblem leveled(problem);
  attend(leveled, sequences_of(leveled), {inputs.q, inputs.k, inputs.v}, outputs);
}

void attention_backward(const AttentionProblem& unleveled, const AttentionBackward& given) {
  LeveledProblem problem(unleveled, &given.lse);
  AttentionBackward tensors = given;
  tensors.lse = problem.lse_without_levels(given);
  const AttentionShape& shape = problem.shape;
  std::vector<Sequence> sequences = sequences_of(problem);
  const double pass_flops = 4 * visible_pairs(sequences) * static_cast<double>(shape.heads) *
                            static_cast<double>(shape.head_dim + shape.value_dim);
  QueryTerms terms(shape);
  for_each_tile<TermWorker>(sequences, shape.heads, 2 * static_cast<double>(tensors.out.size()),
                            tensors, terms);
  for_each_tile<GradientWorker<Pass::queries>>(sequences, shape.heads, pass_flops, problem, tensors,
                                               terms);
  for (Sequence& sequence : sequences) sequence = sequence.transposed();
  for_each_tile<GradientWorker<Pass::keys>>(sequences, shape.kv_heads, pass_flops, problem, tensors,
                                            terms);
  for_each_bias_gradient(shape, tensors.gradients,
                         [&](const TensorView& result, const auto& lines) {
                           bias_gradient(problem, tensors, terms, result, lines, pass_flops);
                         });
  if (const auto& dsinks = tensors.gradients.dsinks) {
    for (int64_t head = 0; head < shape.heads; ++head) {
      static_cast<float*>(dsinks->data)[head] = sink_gradient(problem, given.lse, terms, head);
    }
  }
}

}  // namespace truetile::cpu
