#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/elements.hpp"
#include "cpu/parallel.hpp"
#include "ops/merge/problem.hpp"

namespace truetile::cpu {
namespace {

using std::size_t;

// Moving an element takes about as long as this many FLOPs of a GEMM.
constexpr double kMergeFlopsPerElement = 32;

// One thread's buffers, and the work on one row.
class RowMerger {
 public:
  explicit RowMerger(std::span<const AttentionPart> parts)
      : parts_(parts),
        weights_(parts.size()),
        dweights_(parts.size()),
        values_(parts.front().out.shape[3]),
        sums_(values_.size()),
        dout_(values_.size()) {}

  void forward(RowIndex row, const AttentionPart& merged) {
    row_scalar(merged.lse, row) = weigh(row);
    std::ranges::fill(sums_, 0);
    for (size_t part = 0; part < parts_.size(); ++part) {
      if (absent(part, row)) continue;
      read_row(parts_[part].out, row, values_.data(), 1);
      for (size_t column = 0; column < values_.size(); ++column) {
        sums_[column] += weights_[part] * values_[column];
      }
    }
    std::ranges::transform(sums_, values_.begin(),
                           [](double sum) { return static_cast<float>(sum); });
    write_row(merged.out, row, values_.data(), 1);
  }

  void backward(RowIndex row, const MergeBackward& tensors) {
    weigh(row);
    read_row(tensors.dout, row, dout_.data(), 1);
    double delta = tensors.dlse ? -row_scalar(*tensors.dlse, row) : 0;
    for (size_t part = 0; part < parts_.size(); ++part) {
      if (absent(part, row)) continue;
      read_row(parts_[part].out, row, values_.data(), 1);
      dweights_[part] = std::inner_product(values_.begin(), values_.end(), dout_.begin(), 0.0);
      delta += weights_[part] * dweights_[part];
    }
    for (size_t part = 0; part < parts_.size(); ++part) {
      const bool present = !absent(part, row);
      const auto weighted = [&](double gradient) {
        return present ? static_cast<float>(weights_[part] * gradient) : 0;
      };
      std::ranges::transform(dout_, values_.begin(), weighted);
      write_row(tensors.gradients[part].out, row, values_.data(), 1);
      row_scalar(tensors.gradients[part].lse, row) = weighted(dweights_[part] - delta);
    }
  }

 private:
  bool absent(size_t part, RowIndex row) const {
    return row_scalar(parts_[part].lse, row) == -kInfinity;
  }

  // Sets the weights to the softmax of the row's LSEs, and returns the merged LSE.
  float weigh(RowIndex row) {
    double max = std::numeric_limits<float>::lowest();  // finite, so that -inf - max is no NaN
    for (const AttentionPart& part : parts_) max = std::max<double>(max, row_scalar(part.lse, row));
    double sum = 0;
    for (size_t part = 0; part < parts_.size(); ++part) {
      sum += weights_[part] = std::exp(row_scalar(parts_[part].lse, row) - max);
    }
    for (double& weight : weights_) weight = sum == 0 ? 0 : weight / sum;
    return static_cast<float>(max + std::log(sum));
  }

  std::span<const AttentionPart> parts_;
  std::vector<double> weights_;
  std::vector<double> dweights_;
  std::vector<float> values_;
  std::vector<double> sums_;
  std::vector<float> dout_;
};

template <class Step>
void for_each_row(std::span<const AttentionPart> parts, Step step) {
  const TensorView& out = parts.front().out;
  const int64_t queries = out.shape[1];
  const double elements = static_cast<double>(out.size()) * static_cast<double>(parts.size());
  run_workers(out.shape[0] * queries, kMergeFlopsPerElement * elements, [&](TaskQueue& queue) {
    RowMerger merger(parts);
    while (const auto task = queue.next()) {
      for (int64_t head = 0; head < out.shape[2]; ++head) {
        step(merger, {*task / queries, *task % queries, head});
      }
    }
  });
}

}  // namespace

void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged) {
  for_each_row(parts, [&](RowMerger& merger, RowIndex row) { merger.forward(row, merged); });
}

void merge_attention_backward(const MergeBackward& tensors) {
  for_each_row(tensors.parts,
               [&](RowMerger& merger, RowIndex row) { merger.backward(row, tensors); });
}

}  // namespace truetile::cpu
