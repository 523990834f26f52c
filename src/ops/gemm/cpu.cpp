// A task is one tile of the output. Rows of a lie in the lanes and rows of b stream past them, so
// weights are decoded a short run at a time and never transposed.
#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "cpu/panels.hpp"
#include "cpu/parallel.hpp"
#include "ops/gemm/problem.hpp"

namespace truetile::cpu {
namespace {

using kernels::Range;

constexpr int kTileColumns = 256;
constexpr int kLowestExponent = std::numeric_limits<float>::min_exponent - 1;

// Each run of K is summed on its own before it joins the total, which keeps long sums accurate.
constexpr int kRun = 256;
static_assert(kRun <= kMaxDim);

void read_run(const Operand& operand, int64_t row, Range run, float* values) {
  if (const auto* const quantized = std::get_if<Quantized>(&operand))
    return dequantize_row(*quantized, row, run.begin, run.size(), values);
  read_row(columns_of(std::get<TensorView>(operand), run), {0, row, 0}, values, 1);
}

void read_lanes(const Product& product, Range rows, Range run, Lanes& lanes) {
  lanes.clear(run.size());
  std::array<float, kRun> values;
  for (int lane = 0; lane < rows.size(); ++lane) {
    const int row = rows.begin + lane;
    read_run(product.a, product.sources != nullptr ? product.sources[row] : row, run,
             values.data());
    for (int k = 0; k < run.size(); ++k) lanes[k * kPanelWidth + lane] = values[k];
  }
}

// In double, since the product of two global scales can leave float's range.
double output_factor(const Product& product) {
  double factor = product.alpha;
  for (const Operand* operand : {&product.a, &product.b}) {
    const auto* const quantized = std::get_if<Quantized>(operand);
    if (quantized != nullptr && quantized->global_scale != nullptr)
      factor *= *quantized->global_scale;
  }
  return factor;
}

class Worker {
 public:
  Worker() { ones_.fill(1); }

  void compute(const Product& product, Range rows, Range columns) {
    product_ = &product;
    factor_ = output_factor(product);
    shrink_ = std::ldexp(1.F, std::clamp(std::ilogb(factor_), kLowestExponent, 0));
    add_up(sums_, rows, columns, 1);
    // A sum can overflow although a small factor would bring it back into range. Shrinking the
    // weights for every sum would make others underflow.
    if (shrink_ < 1 && !all_finite(rows, columns)) add_up(shrunk_sums_, rows, columns, shrink_);
    write(rows, columns);
  }

 private:
  using Sums = Panel<kTileColumns>;
  using TileSums = std::array<Sums, kTilePanels>;

  static float at(const TileSums& sums, int row, int column) {
    return sums[row / kPanelWidth][column * kPanelWidth + row % kPanelWidth];
  }

  void add_up(TileSums& sums, Range rows, Range columns, float weight_factor) {
    const int panels = ceil_div(rows.size(), kPanelWidth);
    for (int panel = 0; panel < panels; ++panel) sums[panel].fill(0);
    const Range depth = {0, static_cast<int>(product_->k)};
    for (int first = 0; first < depth.end; first += kRun) {
      const Range run = part_of(depth, first, kRun);
      read_weights(columns, run, weight_factor);
      for (int panel = 0; panel < panels; ++panel) {
        accumulate(sums[panel], part_of(rows, rows.begin + panel * kPanelWidth, kPanelWidth),
                   columns.size(), run);
        if (run.end % (Carry::kAdditions * kRun) == 0) earlier_[panel].take(sums[panel]);
      }
    }
    for (int panel = 0; panel < panels; ++panel) earlier_[panel].give_back(sums[panel]);
  }

  void read_weights(Range columns, Range run, float factor) {
    for (int column = 0; column < columns.size(); ++column) {
      const std::span weights(&weights_[column * kRun], run.size());
      read_run(product_->b, columns.begin + column, run, weights.data());
      if (factor == 1) continue;
      for (float& weight : weights) weight *= factor;
    }
  }

  // Stale weights past the last column only reach sums that are never written.
  void accumulate(Sums& sums, Range rows, int columns, Range run) {
    read_lanes(*product_, rows, run, lanes_);
    kernels_.gemm(sums.data(), round_up(columns, kGemmRows), rows.size(),
                  {weights_.data(), kRun, 1}, lanes_.data(), run.size(), ones_.data());
  }

  bool all_finite(Range rows, Range columns) const {
    const auto is_finite = [](float sum) { return std::isfinite(sum); };
    const int count = columns.size() * kPanelWidth;
    for (const Sums& sums : std::span(sums_).first(ceil_div(rows.size(), kPanelWidth))) {
      // Unlike all_of, this is vectorised.
      if (std::count_if(sums.begin(), sums.begin() + count, is_finite) != count) return false;
    }
    return true;
  }

  double sum(int row, int column) const {
    const float plain = at(sums_, row, column);
    if (shrink_ == 1 || std::isfinite(plain)) return plain;
    return double{at(shrunk_sums_, row, column)} / shrink_;
  }

  void write(Range rows, Range columns) const {
    std::array<float, kTileColumns> bias = {};
    if (const auto& given = product_->bias)
      read_row(columns_of(*given, columns), {}, bias.data(), 1);
    const TensorView out = columns_of(product_->out, columns);
    std::array<float, kTileColumns> results;
    for (int row = 0; row < rows.size(); ++row) {
      for (int column = 0; column < columns.size(); ++column)
        results[column] = static_cast<float>(sum(row, column) * factor_ + bias[column]);
      write_row(out, {0, rows.begin + row, 0}, results.data(), 1);
    }
  }

  TileSums sums_;
  TileSums shrunk_sums_;
  std::array<Carry, kTilePanels> earlier_;
  Lanes lanes_;
  Panel<1> ones_;
  std::array<float, static_cast<std::size_t>(kTileColumns) * kRun> weights_ = {};
  const BlockKernels& kernels_ = available_kernels().front();
  const Product* product_ = nullptr;
  double factor_ = 1;
  float shrink_ = 1;
};

int64_t column_tiles(const Product& product) {
  return ceil_div<int64_t>(product.out.shape[1], kTileColumns);
}

}  // namespace

TensorView columns_of(const TensorView& tensor, Range columns) {
  const int64_t stride = tensor.strides[tensor.rank - 1];
  return {static_cast<char*>(tensor.data) + columns.begin * stride * size_of(tensor.dtype),
          tensor.dtype,
          tensor.device,
          4,
          {1, tensor.rank == 2 ? tensor.shape[0] : 1, 1, columns.size()},
          {0, tensor.strides[0], 0, stride}};
}

void multiply(std::span<const Product> products) {
  std::vector<int64_t> starts = {0};  // of each product's tiles
  double flops = 0;
  for (const Product& product : products) {
    const int rows = product.rows.size();
    starts.push_back(starts.back() + ceil_div(rows, kTileRows) * column_tiles(product));
    // Few rows cost about as much as a full panel of them.
    flops += 2. * std::max(rows, kPanelWidth) * product.out.shape[1] * product.k;
  }
  if (starts.back() == 0) return;
  run_workers(starts.back(), flops, [&](TaskQueue& queue) {
    const auto worker = std::make_unique<Worker>();
    while (const auto task = queue.next()) {
      const auto index = std::ranges::upper_bound(starts, *task) - starts.begin() - 1;
      const Product& product = products[index];
      const int64_t row_tile = (*task - starts[index]) / column_tiles(product);
      const int64_t column_tile = (*task - starts[index]) % column_tiles(product);
      worker->compute(product,
                      part_of(product.rows, product.rows.begin + row_tile * kTileRows, kTileRows),
                      part_of({0, static_cast<int>(product.out.shape[1])},
                              column_tile * kTileColumns, kTileColumns));
    }
  });
}

void scaled_mm(const ScaledMmProblem& problem, const TensorView& out) {
  if (out.size() == 0) return;
  const double further = problem.device_alpha != nullptr ? *problem.device_alpha : 1;
  multiply(std::array{Product{.a = problem.a,
                              .b = problem.b,
                              .k = problem.k,
                              .alpha = problem.alpha * further,
                              .bias = problem.bias,
                              .out = out,
                              .rows = {0, static_cast<int>(problem.m)}}});
}

}  // namespace truetile::cpu
