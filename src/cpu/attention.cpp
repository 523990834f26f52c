#include "cpu/attention.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <utility>

namespace truetile::cpu {
namespace {

using kernels::Band;
using kernels::Range;

Range rows(kernels::IndexTable offsets, int64_t first, int64_t end) {
  return {static_cast<int>(offsets[first]), static_cast<int>(offsets[end])};
}

std::vector<Sequence> unpack(const PackedSequences& packed, const Band& all, kernels::Reach reach) {
  std::vector<Sequence> sequences;
  const auto add = [&](int64_t index, Range queries, Range keys) {
    sequences.push_back(
        {index, 0, queries.begin, keys.begin, Band::of(queries.size(), keys.size(), reach)});
  };
  for (int64_t index = 0; index < packed.count; ++index) {
    add(index, rows(packed.query_offsets, index, index + 1),
        rows(packed.key_offsets, index, index + 1));
  }
  const Range queries = rows(packed.query_offsets, 0, packed.count);
  const Range keys = rows(packed.key_offsets, 0, packed.count);
  add(Sequence::kPadding, {0, queries.begin}, {});
  add(Sequence::kPadding, {queries.end, all.queries}, {});
  add(Sequence::kPadding, {}, {0, keys.begin});
  add(Sequence::kPadding, {}, {keys.end, all.keys});
  return sequences;
}

void add_alibi(Panel<kBlockRows>& scores, const Band& band, Range lanes, Range block, float slope) {
  for (int key = 0; key < block.size(); ++key) {
    const int distance = band.position(lanes.begin) - (block.begin + key);
    for (int lane = 0; lane < lanes.size(); ++lane) {
      scores[key * kPanelWidth + lane] -= slope * static_cast<float>(std::abs(distance + lane));
    }
  }
}

void mask(Panel<kBlockRows>& scores, const Band& band, Range lanes, Range block) {
  const Range clear = band.keys_seen_by_all(lanes);
  if (clear.begin <= block.begin && block.end <= clear.end) return;
  for (int lane = 0; lane < lanes.size(); ++lane) {
    const Range visible = band.keys_of(lanes.begin + lane);
    for (int key = block.begin; key < block.end; ++key) {
      if (key < visible.begin || key >= visible.end) {
        scores[(key - block.begin) * kPanelWidth + lane] = -kInfinity;
      }
    }
  }
}

kernels::Runs runs_of(const Sequence& sequence, int64_t head, int row) {
  if (sequence.masking == nullptr) return {};
  return sequence.masking->index(sequence.rows_are_keys)
      .runs_of(static_cast<int>(sequence.batch), static_cast<int>(head), row);
}

void apply_masking(Panel<kBlockRows>& scores, const Sequence& sequence, int head, Range lanes,
                   Range block) {
  using kernels::kWordBits;
  const kernels::Masking& masking = *sequence.masking;
  const auto batch = static_cast<int>(sequence.batch);
  const auto [queries, keys] =
      sequence.rows_are_keys ? std::pair(block, lanes) : std::pair(lanes, block);
  const int query_step = sequence.rows_are_keys ? kPanelWidth : 1;
  const int key_step = sequence.rows_are_keys ? 1 : kPanelWidth;
  const bool partial =
      runs_of(sequence, head, lanes.begin).cover_at(block.begin) == kernels::Cover::partial;
  for (int query = queries.begin; query < queries.end; ++query) {
    const auto score = [&, first = keys.begin, row = query - queries.begin](int key) -> float& {
      return scores[row * query_step + (key - first) * key_step];
    };
    const auto& [dense, relative] = masking.biases;
    const float dense_level = sequence.level(query, head, dense.level_plane);
    const float relative_level = sequence.level(query, head, relative.level_plane);
    for (int key = keys.begin; masking.has_bias() && key < keys.end; ++key) {
      const auto leveled = [&](const kernels::BiasTable& table, float level) {
        return table.data == nullptr
                   ? 0
                   : float_at(table.data, table.index(batch, head, query, key), table.element) -
                         level;
      };
      score(key) += leveled(dense, dense_level) + leveled(relative, relative_level);
    }
    kernels::u32 word = 0;
    for (int key = keys.begin; partial && key < keys.end; ++key) {
      if (key == keys.begin || key % kWordBits == 0)
        word = masking.elements.word(batch, head, query, key & -kWordBits);
      if ((word >> key % kWordBits & 1) == 0) score(key) = -kInfinity;
    }
  }
}

void mask_new_tokens(Panel<kBlockRows>& scores, const Sequence& sequence, Range lanes,
                     Range block) {
  const kernels::NewTokenMask& mask = *sequence.new_tokens;
  const int first_new = sequence.band.position(0);
  for (int lane = 0; lane < lanes.size(); ++lane) {
    const RowIndex query = sequence.query(lanes.begin + lane, 0);
    const kernels::u8* const flags =
        mask.data + query.batch * mask.strides.request + query.row * mask.strides.token;
    for (int key = std::max(block.begin, first_new); key < block.end; ++key) {
      if (flags[(key - first_new) * mask.column_stride] == 0)
        scores[(key - block.begin) * kPanelWidth + lane] = -kInfinity;
    }
  }
}

}  // namespace

std::vector<Sequence> sequences_of(const AttentionProblem& problem) {
  if (problem.packed) return unpack(*problem.packed, problem.band, problem.reach);
  std::vector<Sequence> sequences;
  if (problem.band.queries == 0 && problem.band.keys == 0) return sequences;
  for (int64_t batch = 0; batch < problem.shape.batch; ++batch) {
    sequences.push_back({.index = batch,
                         .batch = batch,
                         .band = problem.band,
                         .masking = problem.masking ? &*problem.masking : nullptr});
  }
  return sequences;
}

std::vector<Sequence> sequences_of(const PagedProblem& problem) {
  const Range all = {0, static_cast<int>(problem.attention.shape.queries)};
  const auto& offsets = problem.query_offsets;
  std::vector<Sequence> sequences;
  const auto add = [&](int64_t index, Range queries, int64_t keys) {
    sequences.push_back(
        {index, offsets ? 0 : index, queries.begin, 0,
         Band::of(queries.size(), static_cast<int>(keys), problem.attention.reach)});
    if (problem.mask.data != nullptr) sequences.back().new_tokens = &problem.mask;
  };
  for (int64_t index = 0; index < problem.requests; ++index) {
    add(index, offsets ? rows(*offsets, index, index + 1) : all, problem.table.lengths[index]);
  }
  if (offsets) {
    const Range used = rows(*offsets, 0, problem.requests);
    add(Sequence::kPadding, {0, used.begin}, 0);
    add(Sequence::kPadding, {used.end, all.end}, 0);
  }
  return sequences;
}

double visible_pairs(std::span<const Sequence> sequences) {
  double pairs = 0;
  for (const Sequence& sequence : sequences) {
    pairs += static_cast<double>(truetile::visible_pairs(sequence.band));
  }
  return pairs;
}

Range next_block(const Sequence& sequence, int64_t head, Range rows, int column) {
  const Range seen = sequence.band.keys_seen_by_any(rows);
  const Range left = {std::max(column, seen.begin), seen.end};
  if (left.empty()) return {};
  if (sequence.masking == nullptr) return part_of(left, left.begin, kBlockRows);
  int first = left.end;
  for (int row = rows.begin; row < rows.end; row += kernels::kMaskSide)
    first = std::min(first, runs_of(sequence, head, row).next_visited(left.begin));
  // It must lie within one block of the mask.
  return part_of(left, first, kBlockRows - first % kBlockRows);
}

bool any_visible(const Sequence& sequence, int64_t head, Range lanes, Range block) {
  const Range seen = sequence.band.keys_seen_by_any(lanes);
  return block.begin < seen.end && seen.begin < block.end &&
         runs_of(sequence, head, lanes.begin).cover_at(block.begin) != kernels::Cover::hidden;
}

void bias_and_mask(Panel<kBlockRows>& scores, const Sequence& sequence, Range lanes, Range block,
                   const kernels::HeadTable& slopes, int64_t head) {
  if (slopes.data != nullptr) {
    add_alibi(scores, sequence.band, lanes, block, lookup(slopes, sequence.index, head));
  }
  if (sequence.masking != nullptr)
    apply_masking(scores, sequence, static_cast<int>(head), lanes, block);
  if (sequence.new_tokens != nullptr) mask_new_tokens(scores, sequence, lanes, block);
  mask(scores, sequence.band, lanes, block);
}

void DropoutFactors::draw(const kernels::DropoutParams& params, int64_t sequence, int64_t head,
                          Range lanes, Range block, bool lanes_are_keys) {
  constexpr int kSpan = kernels::DropoutParams::kSpan;
  const auto [queries, keys] = lanes_are_keys ? std::pair(block, lanes) : std::pair(lanes, block);
  const int query_step = lanes_are_keys ? kPanelWidth : 1;
  const int key_step = lanes_are_keys ? 1 : kPanelWidth;
  const auto spread = [&](int query, int span, kernels::u32 bits) {
    if (query < queries.begin || query >= queries.end) return;
    const int end = std::min((span + 1) * kSpan, keys.end);
    for (int key = std::max(span * kSpan, keys.begin); key < end; ++key) {
      factors_[(query - queries.begin) * query_step + (key - keys.begin) * key_step] =
          static_cast<float>(bits >> key % kSpan & 1) * params.gain;
    }
  };
  rows_ = block.size();
  for (int query = queries.begin / kSpan * kSpan; query < queries.end; ++query) {
    for (int span = keys.begin / kSpan; (query & 8) == 0 && span * kSpan < keys.end; ++span) {
      const kernels::u32 bits = params.kept(*params.seed, sequence, head, query, span);
      spread(query, span, bits);
      spread(query + 8, span, bits >> kSpan);
    }
  }
}

void DropoutFactors::apply(Panel<kBlockRows>& values) const {
  for (int index = 0; index < rows_ * kPanelWidth; ++index) values[index] *= factors_[index];
}

namespace {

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
    const std::span panels(panels_.data(), ceil_div(rows.size(), kPanelWidth));
    for (int first = rows.begin; QueryPanel& panel : panels) {
      start(panel, part_of(rows, first, kPanelWidth));
      first += kPanelWidth;
    }
    const int64_t kv_head = head / (problem_.shape.heads / problem_.shape.kv_heads);
    const auto value_of = [&](const kernels::HeadScale& factor) {
      return sequence.index == Sequence::kPadding ? 1 : lookup(factor, sequence.index, kv_head);
    };
    const float scale =
        problem_.scale * (value_of(problem_.scales.q) * value_of(problem_.scales.k));
    Range block = next_block(sequence, head, rows, 0);
    for (int done = 1; !block.empty();
         block = next_block(sequence, head, rows, block.end), ++done) {
      const auto locate = [&](int row) {
        return inputs_.key(sequence, block.begin + row, kv_head);
      };
      k_.gather(inputs_.k, block.size(), locate);
      v_.gather(inputs_.v, block.size(), locate);
      for (QueryPanel& panel : panels) {
        attend(panel, block, scale);
        if (done % Carry::kAdditions == 0) panel.carry(problem_.shape.value_dim);
      }
    }
    for (QueryPanel& panel : panels) finish(panel, value_of(problem_.scales.v));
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
    if (!any_visible(sequence_, head_, panel.rows, block)) return;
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
    const double head_sink = has_sink ? lookup(problem_.sinks, 0, head_) : -kInfinity;
    for (int lane = 0; lane < panel.rows.size(); ++lane) {
      const double level = sequence_.level(panel.rows.begin + lane, head_);
      const double sink = head_sink - level;
      const double top = std::max<double>(panel.max[lane], sink);
      const double rescale = std::exp(panel.max[lane] - top);
      const double total = panel.sum[lane] * rescale + (sink == top ? 1 : std::exp(sink - top));
      const double normalizer = total == 0 ? 0 : v_scale * rescale / total;
      for (int column = 0; column < problem_.shape.value_dim; ++column) {
        float& value = panel.output[column * kPanelWidth + lane];
        value = static_cast<float>(value * normalizer);
      }
      const RowIndex query = sequence_.query(panel.rows.begin + lane, head_);
      // Adding the level back to a sink that is on top would lose the sink.
      const double base = !inputs_.restores_levels ? top : sink == top ? head_sink : top + level;
      if (outputs_.lse)
        row_scalar(*outputs_.lse, query) = static_cast<float>(base + std::log(total));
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

}  // namespace

void attend(const AttentionProblem& problem, const std::vector<Sequence>& sequences,
            const ForwardInputs& inputs, const AttentionOutputs& outputs) {
  const AttentionShape& shape = problem.shape;
  const double flops = 2 * static_cast<double>(shape.heads * (shape.head_dim + shape.value_dim)) *
                       visible_pairs(sequences);
  for_each_tile<TileWorker>(sequences, shape.heads, flops, problem, inputs, outputs);
}

}  // namespace truetile::cpu
