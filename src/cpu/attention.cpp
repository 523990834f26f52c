#include "cpu/attention.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>

#include "cpu/block_kernels.hpp"
#include "cpu/elements.hpp"
#include "cpu/parallel.hpp"

namespace truetile::cpu {
namespace {

using kernels::Range;
using std::int64_t;

constexpr int kBlockKeys = 64;
constexpr int kMaxDim = 256;
constexpr int kTilePanels = 4;  // query panels that share one conversion of K and V
constexpr int kTileQueries = kTilePanels * kPanelWidth;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <int kRows>
struct alignas(64) Panel : std::array<float, static_cast<std::size_t>(kRows) * kPanelWidth> {};

// Up to kPanelWidth queries of one head, part of the way through their keys.
struct QueryPanel {
  Range rows;
  Panel<kMaxDim> q;
  Panel<kMaxDim> output;
  Panel<1> max;
  Panel<1> sum;
};

// One thread's buffers, and the work on one tile.
class TileWorker {
 public:
  TileWorker(const AttentionProblem& problem, const AttentionInputs& inputs,
             const AttentionOutputs& outputs)
      : problem_(problem),
        inputs_(inputs),
        outputs_(outputs),
        head_dim_(static_cast<int>(problem.shape.head_dim)),
        value_dim_(static_cast<int>(problem.shape.value_dim)) {}

  void run(int64_t batch, int64_t head, Range rows) {
    batch_ = batch;
    head_ = head;
    const std::span panels(panels_.data(), kernels::ceil_div(rows.size(), kPanelWidth));
    for (int first = rows.begin; QueryPanel& panel : panels) {
      start(panel, {first, std::min(first + kPanelWidth, rows.end)});
      first += kPanelWidth;
    }
    const Range keys = problem_.band.keys_seen_by_any(rows);
    for (int first = keys.begin; first < keys.end; first += kBlockKeys) {
      const Range block = {first, std::min(first + kBlockKeys, keys.end)};
      load(block);
      for (QueryPanel& panel : panels) attend(panel, block);
    }
    for (QueryPanel& panel : panels) finish(panel);
  }

 private:
  void start(QueryPanel& panel, Range rows) {
    panel.rows = rows;
    std::fill_n(panel.q.begin(), head_dim_ * kPanelWidth, 0.F);
    std::fill_n(panel.output.begin(), value_dim_ * kPanelWidth, 0.F);
    panel.max.fill(std::numeric_limits<float>::lowest());  // finite, so that -inf - max is no NaN
    panel.sum.fill(0);
    for (int row = rows.begin; row < rows.end; ++row) {
      read_row(inputs_.q, {batch_, row, head_}, &panel.q[row - rows.begin], kPanelWidth);
    }
  }

  void load(Range block) {
    const int64_t kv_head = head_ / (problem_.shape.heads / problem_.shape.kv_heads);
    for (int64_t index = 0; index < block.size(); ++index) {
      const RowIndex row = {batch_, block.begin + index, kv_head};
      read_row(inputs_.k, row, &k_[index * head_dim_], 1);
      read_row(inputs_.v, row, &v_[index * value_dim_], 1);
    }
    // Products take rows in fours.
    const int padding = kernels::round_up(block.size(), kProductRows) - block.size();
    std::fill_n(k_.begin() + static_cast<int64_t>(block.size()) * head_dim_, padding * head_dim_,
                0.F);
  }

  void attend(QueryPanel& panel, Range block) {
    const Range seen = problem_.band.keys_seen_by_any(panel.rows);
    if (seen.end <= block.begin || block.end <= seen.begin) return;
    const int keys = block.size();
    const int width = panel.rows.size();
    kernels_.product(scores_.data(), kernels::round_up(keys, kProductRows), width,
                     {k_.data(), head_dim_, 1}, panel.q.data(), head_dim_, nullptr);
    kernels_.scale_scores(scores_.data(), keys, width, problem_.scale, problem_.softcap);
    if (problem_.slopes.data != nullptr) add_alibi(panel.rows, block);
    mask(panel.rows, block);
    kernels_.softmax(scores_.data(), keys, width,
                     {panel.max.data(), panel.sum.data(), correction_.data()});
    kernels_.product(panel.output.data(), value_dim_, width, {v_.data(), 1, value_dim_},
                     scores_.data(), keys, correction_.data());
  }

  void add_alibi(Range rows, Range block) {
    const float slope = lookup(problem_.slopes, batch_, head_);
    for (int key = 0; key < block.size(); ++key) {
      const int distance = problem_.band.position(rows.begin) - (block.begin + key);
      for (int lane = 0; lane < rows.size(); ++lane) {
        scores_[key * kPanelWidth + lane] -= slope * static_cast<float>(std::abs(distance + lane));
      }
    }
  }

  void mask(Range rows, Range block) {
    const Range clear = problem_.band.keys_seen_by_all(rows);
    if (clear.begin <= block.begin && block.end <= clear.end) return;
    for (int lane = 0; lane < rows.size(); ++lane) {
      const Range visible = problem_.band.keys_of(rows.begin + lane);
      for (int key = block.begin; key < block.end; ++key) {
        if (key < visible.begin || key >= visible.end) {
          scores_[(key - block.begin) * kPanelWidth + lane] = -kInfinity;
        }
      }
    }
  }

  void finish(QueryPanel& panel) {
    const double sink =
        problem_.sinks.data != nullptr ? lookup(problem_.sinks, batch_, head_) : -kInfinity;
    for (int lane = 0; lane < panel.rows.size(); ++lane) {
      const double top = std::max<double>(panel.max[lane], sink);
      const double share = std::exp(panel.max[lane] - top);
      const double total = panel.sum[lane] * share + std::exp(sink - top);
      const double normalizer = total == 0 ? 0 : share / total;
      for (int column = 0; column < value_dim_; ++column) {
        float& value = panel.output[column * kPanelWidth + lane];
        value = static_cast<float>(value * normalizer);
      }
      const int row = panel.rows.begin + lane;
      write_row(outputs_.out, {batch_, row, head_}, &panel.output[lane], kPanelWidth);
      if (outputs_.lse) {
        const int64_t index =
            (batch_ * problem_.shape.heads + head_) * problem_.shape.queries + row;
        static_cast<float*>(outputs_.lse->data)[index] = static_cast<float>(top + std::log(total));
      }
    }
  }

  const BlockKernels& kernels_ = available_kernels().front();
  const AttentionProblem& problem_;
  const AttentionInputs& inputs_;
  const AttentionOutputs& outputs_;
  int head_dim_;
  int value_dim_;
  int64_t batch_ = 0;
  int64_t head_ = 0;
  std::array<QueryPanel, kTilePanels> panels_;
  Panel<kBlockKeys> scores_;
  Panel<1> correction_ = {};
  std::array<float, static_cast<std::size_t>(kBlockKeys) * kMaxDim> k_;
  std::array<float, static_cast<std::size_t>(kBlockKeys) * kMaxDim> v_;
};

}  // namespace

void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs) {
  const AttentionShape& shape = problem.shape;
  if (outputs.out.size() == 0) return;
  const int64_t heads = shape.batch * shape.heads;
  const int64_t tiles = kernels::ceil_div<int64_t>(shape.queries, kTileQueries);
  const double flops = 2 * static_cast<double>(heads * (shape.head_dim + shape.value_dim)) *
                       static_cast<double>(visible_pairs(problem.band));
  run_workers(heads * tiles, flops, [&](TaskQueue& queue) {
    const auto worker = std::make_unique<TileWorker>(problem, inputs, outputs);
    while (const auto task = queue.next()) {
      const int64_t head = *task / tiles;
      const int first_row = static_cast<int>(tiles - 1 - *task % tiles) * kTileQueries;
      worker->run(head / shape.heads, head % shape.heads,
                  problem.band.existing({first_row, first_row + kTileQueries}));
    }
  });
}

}  // namespace truetile::cpu
