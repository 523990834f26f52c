#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "cpu/attention.hpp"
#include "cpu/dropout.hpp"
#include "cpu/mask.hpp"
#include "cpu/sequences.hpp"

namespace truetile::cpu {
namespace {

using kernels::Range;
using std::int64_t;

// With a table, k and v are paged caches.
struct ForwardInputs {
  const TensorView& q;
  const TensorView& k;
  const TensorView& v;
  const kernels::PageTable* table = nullptr;
  kernels::CacheFactor k_scale = {};
  kernels::CacheFactor v_scale = {};
  const TensorView* q_tail = nullptr;  // further columns of q

  RowIndex key(const Sequence& sequence, int row, int64_t kv_head) const {
    if (table == nullptr) return sequence.key(row, kv_head);
    return {table->id(sequence.index, row / table->page_size), row % table->page_size, kv_head};
  }
};

// Up to kPanelWidth queries of one head, part of the way through their keys.
struct QueryPanel {
  Range rows;
  Lanes q;
  Lanes output;
  Panel<1> max;
  Panel<1> sum;
  Carry earlier_output;  // these two are relative to earlier_max
  Carry earlier_sum;
  Panel<1> earlier_max;

  void carry(int64_t value_dim) {
    if (!earlier_sum.empty()) {
      std::array<double, kPanelWidth> factors;
      std::ranges::transform(earlier_max, max, factors.begin(),
                             [](double earlier, double now) { return std::exp(earlier - now); });
      earlier_output.rescale(factors);
      earlier_sum.rescale(factors);
    }
    earlier_output.take(output.columns(value_dim));
    earlier_sum.take(sum);
    earlier_max = max;
  }

  void join_parts(int64_t value_dim) {
    if (earlier_sum.empty()) return;
    carry(value_dim);
    earlier_output.give_back(output);
    earlier_sum.give_back(sum);
  }
};

// One thread's buffers, and the work on one tile.
class TileWorker {
 public:
  TileWorker(const AttentionProblem& problem, const ForwardInputs& inputs,
             const AttentionOutputs& outputs)
      : problem_(problem), inputs_(inputs), outputs_(outputs) {}

  void run(const Sequence& sequence, int64_t head, Range rows) {
    sequence_ = sequence;
    head_ = head;
    const std::span panels(panels_.data(), kernels::ceil_div(rows.size(), kPanelWidth));
    for (int first = rows.begin; QueryPanel& panel : panels) {
      start(panel, part_of(rows, first, kPanelWidth));
      first += kPanelWidth;
    }
    const int64_t kv_head = head / (problem_.shape.heads / problem_.shape.kv_heads);
    const auto value_of = [&](const kernels::CacheFactor& factor) {
      return sequence.index == Sequence::kPadding ? 1 : lookup(factor, sequence.index, kv_head);
    };
    const float scale = problem_.scale * value_of(inputs_.k_scale);
    const Range keys = sequence.band.keys_seen_by_any(rows);
    for (int first = keys.begin; first < keys.end; first += kBlockRows) {
      const Range block = part_of(keys, first, kBlockRows);
      const auto locate = [&](int row) { return inputs_.key(sequence, first + row, kv_head); };
      k_.gather(inputs_.k, block.size(), locate);
      v_.gather(inputs_.v, block.size(), locate);
      for (QueryPanel& panel : panels) {
        attend(panel, block, scale);
        if ((block.end - keys.begin) % (Carry::kAdditions * kBlockRows) == 0) {
          panel.carry(problem_.shape.value_dim);
        }
      }
    }
    for (QueryPanel& panel : panels) finish(panel, value_of(inputs_.v_scale));
  }

 private:
  void start(QueryPanel& panel, Range rows) {
    panel.rows = rows;
    const RowIndex first = sequence_.query(rows.begin, head_);
    panel.q.read(inputs_.q, first, rows.size());
    if (inputs_.q_tail != nullptr) {
      panel.q.read(*inputs_.q_tail, first, rows.size(), inputs_.q.shape[3]);
    }
    panel.output.clear(problem_.shape.value_dim);
    panel.max.fill(std::numeric_limits<float>::lowest());  // finite, so that -inf - max is no NaN
    panel.sum.fill(0);
  }

  void attend(QueryPanel& panel, Range block, float scale) {
    if (!any_visible(sequence_, panel.rows, block)) return;
    const int width = panel.rows.size();
    k_.multiply(scores_, panel.q, width);
    kernels_.scale_scores(scores_.data(), block.size(), width, scale, problem_.softcap);
    bias_and_mask(scores_, sequence_, panel.rows, block, problem_.slopes, head_);
    kernels_.softmax(scores_.data(), block.size(), width,
                     {panel.max.data(), panel.sum.data(), correction_.data()});
    if (problem_.dropout) {
      dropout_.draw(*problem_.dropout, sequence_.index, head_, panel.rows, block, false);
      dropout_.apply(scores_);
    }
    v_.accumulate(panel.output, scores_, width, correction_);
  }

  void finish(QueryPanel& panel, float v_scale) {
    panel.join_parts(problem_.shape.value_dim);
    const bool has_sink = problem_.sinks.data != nullptr && sequence_.index != Sequence::kPadding;
    const double sink = has_sink ? lookup(problem_.sinks, 0, head_) : -kInfinity;
    for (int lane = 0; lane < panel.rows.size(); ++lane) {
      const double top = std::max<double>(panel.max[lane], sink);
      const double share = std::exp(panel.max[lane] - top);
      const double total = panel.sum[lane] * share + (sink == top ? 1 : std::exp(sink - top));
      const double normalizer = total == 0 ? 0 : v_scale * share / total;
      for (int column = 0; column < problem_.shape.value_dim; ++column) {
        float& value = panel.output[column * kPanelWidth + lane];
        value = static_cast<float>(value * normalizer);
      }
      const RowIndex query = sequence_.query(panel.rows.begin + lane, head_);
      if (outputs_.lse)
        row_scalar(*outputs_.lse, query) = static_cast<float>(top + std::log(total));
      if (outputs_.residual)
        write_residual(*outputs_.residual, query, problem_.dtype, &panel.output[lane], kPanelWidth);
    }
    panel.output.write(outputs_.out, sequence_.query(panel.rows.begin, head_), panel.rows.size());
  }

  const BlockKernels& kernels_ = available_kernels().front();
  const AttentionProblem& problem_;
  const ForwardInputs& inputs_;
  const AttentionOutputs& outputs_;
  Sequence sequence_;
  int64_t head_ = 0;
  Block k_;
  Block v_;
  std::array<QueryPanel, kTilePanels> panels_;
  Panel<kBlockRows> scores_;
  DropoutFactors dropout_;
  Panel<1> correction_ = {};
};

void attend(const AttentionProblem& problem, const std::vector<Sequence>& sequences,
            const ForwardInputs& inputs, const AttentionOutputs& outputs) {
  const AttentionShape& shape = problem.shape;
  const double flops = 2 * static_cast<double>(shape.heads * (shape.head_dim + shape.value_dim)) *
                       visible_pairs(sequences);
  for_each_tile<TileWorker>(sequences, shape.heads, flops, problem, inputs, outputs);
}

// Keeps one index of `axis`, and swaps the axes of the queries and the heads.
TensorView heads_as_queries(TensorView view, int axis, int64_t query) {
  view.data = static_cast<char*>(view.data) + query * view.strides[axis] * size_of(view.dtype);
  view.shape[axis] = 1;
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

}  // namespace

void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs) {
  if (outputs.out.size() == 0) return;
  attend(problem, sequences_of(problem), {inputs.q, inputs.k, inputs.v}, outputs);
}

void paged_attention(const PagedProblem& problem, const AttentionOutputs& outputs) {
  if (outputs.out.size() == 0) return;
  attend(problem.attention, sequences_of(problem),
         {problem.q, problem.k, problem.v, &problem.table, problem.k_scale, problem.v_scale},
         outputs);
}

// The heads of a query see the same keys. Taken as the unmasked queries of one head, they fill the
// lanes, and share each conversion of a block.
void mla_decode(const MlaProblem& problem, const AttentionOutputs& outputs) {
  if (outputs.out.size() == 0) return;
  const AttentionShape& shape = problem.attention.shape;
  AttentionProblem one_head = problem.attention;
  one_head.shape.queries = shape.heads;
  one_head.shape.heads = 1;
  std::vector<Sequence> sequences = sequences_of(problem);
  for (int64_t query = 0; query < shape.queries; ++query) {
    for (Sequence& sequence : sequences) {
      const int64_t keys = problem.table.lengths[sequence.index] - (shape.queries - 1 - query);
      sequence.band = kernels::Band::of(static_cast<int>(shape.heads),
                                        static_cast<int>(std::max<int64_t>(keys, 0)), {});
    }
    const TensorView q_nope = heads_as_queries(problem.q, 1, query);
    const TensorView q_pe = heads_as_queries(problem.q_pe, 1, query);
    AttentionOutputs results = {heads_as_queries(outputs.out, 1, query)};
    if (outputs.lse) results.lse = heads_as_queries(*outputs.lse, 2, query);
    attend(one_head, sequences,
           {q_nope, problem.k, problem.v, &problem.table, problem.k_scale, problem.v_scale, &q_pe},
           results);
  }
}

}  // namespace truetile::cpu
