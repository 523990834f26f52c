#include "cpu/panels.hpp"

#include <algorithm>
#include <utility>

namespace truetile::cpu {

void Lanes::clear(std::int64_t dim) { std::fill_n(begin(), dim * kPanelWidth, 0.F); }

void Lanes::read(const TensorView& tensor, RowIndex first, int count, std::int64_t first_column) {
  float* const columns = data() + first_column * kPanelWidth;
  std::fill_n(columns, tensor.shape[3] * kPanelWidth, 0.F);
  for (int lane = 0; lane < count; ++lane, ++first.row) {
    read_row(tensor, first, columns + lane, kPanelWidth);
  }
}

void Lanes::write(const TensorView& tensor, RowIndex first, int count) const {
  for (int lane = 0; lane < count; ++lane, ++first.row) {
    write_row(tensor, first, data() + lane, kPanelWidth);
  }
}

void Carry::rescale(const std::array<double, kPanelWidth>& factors) {
  for (std::size_t i = 0; i < sums_.size(); ++i) sums_[i] *= factors[i % kPanelWidth];
}

void Carry::take(std::span<float> part) {
  sums_.resize(part.size());
  for (std::size_t i = 0; i < sums_.size(); ++i) sums_[i] += std::exchange(part[i], 0.F);
}

void Carry::give_back(std::span<float> part) {
  for (std::size_t i = 0; i < sums_.size(); ++i) part[i] = static_cast<float>(sums_[i] + part[i]);
  sums_.clear();
}

void Block::read(const TensorView& tensor, RowIndex first, int count) {
  gather(tensor, count,
         [&](int row) { return RowIndex{first.batch, first.row + row, first.head}; });
}

void Block::clear_row(int row) { std::fill_n(&values_[row * dim_], dim_, 0.F); }

void Block::multiply(Panel<kBlockRows>& result, const Lanes& lanes, int width) const {
  // Summed in longer runs, the scores can give over twice the error of a BLAS.
  constexpr int kRun = 32;
  Panel<1> ones;
  ones.fill(1);
  for (int first = 0; first < dim_; first += kRun) {
    kernels_.product(result.data(), kernels::round_up(rows_, kProductRows), width,
                     {values_.data() + first, dim_, 1}, lanes.data() + first * kPanelWidth,
                     kernels::min(kRun, dim_ - first), first == 0 ? nullptr : ones.data());
  }
}

void Block::accumulate(Lanes& sums, const Panel<kBlockRows>& weights, int width,
                       const Panel<1>& keep) const {
  kernels_.product(sums.data(), dim_, width, {values_.data(), 1, dim_}, weights.data(), rows_,
                   keep.data());
}

}  // namespace truetile::cpu
