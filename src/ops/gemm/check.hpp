// The random operands of the self-checks of GEMMs.
#pragma once

#include "ops/gemm/plan.hpp"

namespace truetile::gpu {

// Matrices, one after another.
struct CheckOperand {
  Operand at(char* base) const;
  Operand matrix_at(char* base) const;  // the first

  CheckCase::Tensor data = {};
  CheckCase::Tensor scales = {};
  CheckCase::Tensor global_scales = {};
  std::optional<Format> format = {};
  bool swizzled = false;
  bool repacked = false;
};

// The padding of the scales stays NaN.
class CheckOperands {
 public:
  struct Size {
    int64_t matrices;
    int64_t rows;
    int64_t columns;
  };

  CheckOperands(CheckCase& check, bool swizzled) : check_(check), swizzled_(swizzled) {}

  // Rows differ in size, and so do the later blocks of a row, by `slope` binades each way.
  CheckOperand add(std::variant<Format, DType> type, Size size, int slope = 0,
                   bool repacked = false);

 private:
  std::vector<float> random_rows(Size size, int slope);
  void fill(const CheckOperand& operand, Size size, int slope, float factor = 1);
  CheckOperand add_float_scaled(Format format, Size size, int slope);
  CheckOperand add_block_scaled(Format format, Size size, int slope, bool repacked);

  CheckCase& check_;
  bool swizzled_;
};

}  // namespace truetile::gpu
