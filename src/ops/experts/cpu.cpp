// Each expert is one product of the CPU's GEMM.
#include <cmath>
#include <list>
#include <numeric>
#include <vector>

#include "cpu/elements.hpp"
#include "ops/experts/problem.hpp"

namespace truetile::cpu {
namespace {

using kernels::Range;
using kernels::RowLayout;

class HostMatrices {
 public:
  // Of zeros.
  TensorView operator()(DType dtype, int64_t rows, int64_t columns) {
    std::vector<char>& bytes =
        memory_.emplace_back(checked_product("the scratch size", {rows, columns, size_of(dtype)}));
    return TensorView::contiguous(bytes.data(), dtype, {rows, columns});
  }

 private:
  std::list<std::vector<char>> memory_;
};

TensorView rows_in(TensorView matrix, Range rows) {
  matrix.data =
      static_cast<char*>(matrix.data) + rows.begin * matrix.strides[0] * size_of(matrix.dtype);
  matrix.shape[0] = rows.size();
  return matrix;
}

TensorView swapped(const TensorView& matrix) {
  return {matrix.data,
          matrix.dtype,
          matrix.device,
          2,
          {matrix.shape[1], matrix.shape[0]},
          {matrix.strides[1], matrix.strides[0]}};
}

void read_whole_row(const TensorView& matrix, int64_t row, std::vector<float>& values) {
  read_row(columns_of(matrix, {0, static_cast<int>(values.size())}), {0, row, 0}, values.data(), 1);
}

void write_whole_row(const TensorView& matrix, int64_t row, const std::vector<float>& values) {
  write_row(columns_of(matrix, {0, static_cast<int>(values.size())}), {0, row, 0}, values.data(),
            1);
}

// Calls `visit(expert, rows)`. Only offsets give rows to kNoExpert.
void for_each_group(const kernels::RowGroups& groups, auto visit) {
  const auto entry = [&](int index) { return static_cast<int>(groups.table[index]); };
  if (groups.layout == RowLayout::ids) {
    for (int first = 0; first < groups.rows; first += groups.pitch) {
      if (entry(first) >= 0)
        visit(entry(first), Range{first, std::min(first + groups.pitch, groups.rows)});
    }
    return;
  }
  for (int expert = 0; expert < groups.experts; ++expert) {
    if (groups.layout == RowLayout::offsets) {
      visit(expert, Range{entry(expert), entry(expert + 1)});
    } else if (groups.layout == RowLayout::counts) {
      visit(expert, Range{expert * groups.pitch, expert * groups.pitch + entry(expert)});
    } else {
      visit(expert,
            Range{expert == 0 ? 0 : round_up(entry(expert - 1), groups.pitch), entry(expert)});
    }
  }
  if (groups.layout != RowLayout::offsets) return;
  visit(kernels::kNoExpert, Range{0, entry(0)});
  visit(kernels::kNoExpert, Range{entry(groups.experts), groups.rows});
}

void multiply_groups(const GroupedMmProblem& problem, const TensorView& out) {
  std::vector<Product> products;
  for_each_group(problem.groups, [&](int expert, Range rows) {
    if (rows.empty()) return;
    Product& product = products.emplace_back(Product{.out = out, .rows = rows});
    if (expert == kernels::kNoExpert) return;  // a sum over nothing
    product.a = problem.a;
    product.b =
        std::visit([&](const auto& b) -> Operand { return matrix_at(b, expert); }, problem.b);
    product.k = problem.k;
    product.sources = problem.sources;
    if (problem.bias) {
      product.bias = rows_in(*problem.bias, {expert, expert + 1});
    }
  });
  multiply(products);
}

}  // namespace

void activate(const TensorView& features, const kernels::Gating& gating, const TensorView& out) {
  std::vector<float> both(features.shape[1]);
  std::vector<float> outputs(out.shape[1]);
  const int distance = gating.up_distance(static_cast<int>(both.size()));
  for (int64_t row = 0; row < out.shape[0]; ++row) {
    read_whole_row(features, row, both);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      outputs[i] = gating.apply(both[i * gating.stride], both[i * gating.stride + distance],
                                [](float x) { return 1 / (1 + std::exp(-x)); });
    }
    write_whole_row(out, row, outputs);
  }
}

void combine(const TensorView& results, const int* rows, const TensorView& weights,
             const TensorView& out) {
  std::vector<float> factors(weights.shape[1]);
  std::vector<float> term(out.shape[1]);
  std::vector<float> sum(out.shape[1]);
  for (int64_t token = 0; token < out.shape[0]; ++token) {
    read_whole_row(weights, token, factors);
    std::ranges::fill(sum, 0);
    for (const float factor : factors) {
      const int row = *rows++;
      if (row == kernels::kNoExpert) continue;
      read_whole_row(results, row, term);
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term[i];
    }
    write_whole_row(out, token, sum);
  }
}

void grouped_mm(const GroupedMmProblem& problem, const TensorView& out) {
  if (out.size() == 0) return;
  if (!problem.gating.exists()) return multiply_groups(problem, out);
  HostMatrices allocate;
  const TensorView features = allocate(DType::float32, problem.groups.rows, problem.n);
  multiply_groups(problem, features);
  activate(features, problem.gating, out);
}

void weight_gradient(const WeightGradientProblem& problem, const TensorView& db) {
  if (db.size() == 0) return;
  std::vector<Product> products;
  for_each_group(problem.groups, [&](int expert, Range rows) {
    if (expert == kernels::kNoExpert) return;
    products.push_back({.a = swapped(rows_in(problem.dout, rows)),
                        .b = swapped(rows_in(problem.a, rows)),
                        .k = rows.size(),
                        .out = matrix_at(db, expert),
                        .rows = {0, static_cast<int>(db.shape[1])}});
  });
  multiply(products);
}

void moe(const MoeProblem& problem, const TensorView& out) {
  if (out.size() == 0) return;
  const int64_t pairs = problem.pairs();
  std::vector<int> offsets(problem.up.groups.experts + 1);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (const int64_t id = id_of(problem.ids, pair); id >= 0) ++offsets[id + 1];
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  std::vector<int> next_rows = offsets;
  std::vector<int> rows(pairs, kernels::kNoExpert);
  std::vector<int> sources(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (const int64_t id = id_of(problem.ids, pair); id >= 0) {
      rows[pair] = next_rows[id]++;
      sources[rows[pair]] = static_cast<int>(pair / problem.choices());
    }
  }

  HostMatrices allocate;
  const auto product_of = [&](GroupedMmProblem product, const TensorView& a, const int* gathered) {
    product.a = a;
    product.sources = gathered;
    product.groups.table = {offsets.data()};
    if (problem.activation_format) {
      const Quantized codes = room_to_quantize(a, *problem.activation_format, std::ref(allocate));
      quantize(a, codes, Rounding::rceil);
      product.a = codes;
    }
    const TensorView result = allocate(a.dtype, pairs, product.columns());
    grouped_mm(product, result);
    return result;
  };
  const TensorView hidden = product_of(problem.up, problem.x, sources.data());
  combine(product_of(problem.down, hidden, nullptr), rows.data(), problem.weights, out);
}

}  // namespace truetile::cpu
