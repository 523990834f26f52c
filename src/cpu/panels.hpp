// A thread holds a tile of rows in the lanes of its panels, and streams blocks of rows past it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "core/schedule.hpp"
#include "cpu/block_kernels.hpp"
#include "cpu/elements.hpp"

namespace truetile::cpu {

inline constexpr int kMaxDim = 576;  // of MLA's keys
inline constexpr int kBlockRows = 64;
inline constexpr int kTilePanels = 4;  // so many share one conversion of a block
inline constexpr int kTileRows = kTilePanels * kPanelWidth;

template <int kRows>
struct alignas(64) Panel : std::array<float, static_cast<std::size_t>(kRows) * kPanelWidth> {};

// Up to `size` of `rows`, from `first` on.
constexpr kernels::Range part_of(kernels::Range rows, int first, int size) {
  return {first, kernels::min(first + size, rows.end)};
}

// Consecutive rows of a tensor, one to a lane.
struct Lanes : Panel<kMaxDim> {
  std::span<float> columns(int64_t dim) { return std::span(*this).first(dim * kPanelWidth); }
  void clear(int64_t dim) { std::fill_n(begin(), dim * kPanelWidth, 0.F); }

  // With a `first_column`, the rows continue those that the lanes hold.
  void read(const TensorView& tensor, RowIndex first, int count, int64_t first_column = 0) {
    float* const columns = data() + first_column * kPanelWidth;
    std::fill_n(columns, tensor.shape[3] * kPanelWidth, 0.F);
    for (int lane = 0; lane < count; ++lane, ++first.row) {
      read_row(tensor, first, columns + lane, kPanelWidth);
    }
  }

  void write(const TensorView& tensor, RowIndex first, int count) const {
    for (int lane = 0; lane < count; ++lane, ++first.row) {
      write_row(tensor, first, data() + lane, kPanelWidth);
    }
  }
};

// The earlier parts of sums too long for float, whose error grows with every addition.
class Carry {
 public:
  static constexpr int kAdditions = 32;  // that a part may take

  bool empty() const { return sums_.empty(); }

  // Multiplies each lane by its factor.
  void rescale(const std::array<double, kPanelWidth>& factors) {
    for (std::size_t i = 0; i < sums_.size(); ++i) sums_[i] *= factors[i % kPanelWidth];
  }

  // Adds these panel rows to the carry, and clears them.
  void take(std::span<float> part) {
    sums_.resize(part.size());
    for (std::size_t i = 0; i < sums_.size(); ++i) sums_[i] += std::exchange(part[i], 0.F);
  }

  // Adds the carry to these panel rows, and empties it.
  void give_back(std::span<float> part) {
    for (std::size_t i = 0; i < sums_.size(); ++i) part[i] = static_cast<float>(sums_[i] + part[i]);
    sums_.clear();
  }

 private:
  std::vector<double> sums_;
};

// Rows of a tensor, one after another.
class Block {
 public:
  void read(const TensorView& tensor, RowIndex first, int count) {
    gather(tensor, count,
           [&](int row) { return RowIndex{first.batch, first.row + row, first.head}; });
  }

  void clear_row(int row) { std::fill_n(&values_[row * dim_], dim_, 0.F); }

  // Reads rows that lie anywhere: row i is at locate(i).
  template <class Locate>
  void gather(const TensorView& tensor, int count, Locate locate) {
    rows_ = count;
    dim_ = static_cast<int>(tensor.shape[3]);
    for (int row = 0; row < count; ++row) read_row(tensor, locate(row), &values_[row * dim_], 1);
    for (int row = count; row % kGemmRows != 0; ++row) clear_row(row);
  }

  // result[row][lane] = the dot product of that row and that lane.
  void multiply(Panel<kBlockRows>& result, const Lanes& lanes, int width) const {
    // Summed in longer runs, the scores can give over twice the error of a BLAS.
    constexpr int kRun = 32;
    Panel<1> ones;
    ones.fill(1);
    for (int first = 0; first < dim_; first += kRun) {
      kernels_.gemm(result.data(), round_up(rows_, kGemmRows), width,
                    {values_.data() + first, dim_, 1}, lanes.data() + first * kPanelWidth,
                    kernels::min(kRun, dim_ - first), first == 0 ? nullptr : ones.data());
    }
  }

  // sums = sums * keep + the rows, weighted for each lane by weights[row][lane].
  void accumulate(Lanes& sums, const Panel<kBlockRows>& weights, int width,
                  const Panel<1>& keep) const {
    kernels_.gemm(sums.data(), dim_, width, {values_.data(), 1, dim_}, weights.data(), rows_,
                  keep.data());
  }

 private:
  const BlockKernels& kernels_ = available_kernels().front();
  int rows_ = 0;
  int dim_ = 0;
  std::array<float, static_cast<std::size_t>(kBlockRows) * kMaxDim> values_;
};

}  // namespace truetile::cpu
