#pragma once

#include <optional>
#include <span>
#include <variant>

#include "core/schedule.hpp"
#include "ops/quantize/problem.hpp"

namespace truetile {

// No size of a GEMM may exceed this, so that kernels can count rows and columns in an int.
inline constexpr int64_t kMaxGemmSize = int64_t{1} << 30;

using Operand = std::variant<Quantized, TensorView>;

inline const TensorView& data_of(const Operand& operand) {
  const auto* const quantized = std::get_if<Quantized>(&operand);
  return quantized != nullptr ? quantized->data : std::get<TensorView>(operand);
}

// A validated call of scaled_mm(). Operands have rank 2. Any of m, n and k may be 0.
struct ScaledMmProblem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand a;
  Quantized b;
  float alpha = 1;
  const float* device_alpha = nullptr;  // a further factor, if not null
  std::optional<TensorView> bias = {};  // with any stride
  bool fast = false;

  const Quantized* quantized_a() const { return std::get_if<Quantized>(&a); }

  // The exact route turns float16 activations into two terms of bfloat16.
  int terms() const {
    const auto* const plain = std::get_if<TensorView>(&a);
    return plain != nullptr && plain->dtype == DType::float16 ? 2 : 1;
  }
};

}  // namespace truetile

namespace truetile::cpu {

// out[rows] = alpha * a[rows] * b^T + bias. The operands have rank 2, and K may be 0.
struct Product {
  Operand a = {};
  Operand b = {};
  int64_t k = 0;
  double alpha = 1;
  std::optional<TensorView> bias = {};  // (N,) or (1, N)
  TensorView out;
  kernels::Range rows;
  const int* sources = nullptr;  // of each row among those of `a`; null if it is that row
};

void multiply(std::span<const Product> products);

// Some columns of a vector or matrix, in the shape that read_row() and write_row() take.
TensorView columns_of(const TensorView& tensor, kernels::Range columns);

// `out` has a last stride of 1, and may be empty.
void scaled_mm(const ScaledMmProblem& problem, const TensorView& out);

}  // namespace truetile::cpu

namespace truetile::gpu {

void scaled_mm(const ScaledMmProblem& problem, const TensorView& out, Launches& launches);
void list_scaled_mm(KernelList& list);

}  // namespace truetile::gpu
