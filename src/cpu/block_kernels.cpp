// Compiled once for each instruction set, with TRUETILE_ISA naming it. It calls nothing inline from
// a header: the linker could pick this file's copy of such a function for every processor.
#include "cpu/block_kernels.hpp"

namespace truetile::cpu::TRUETILE_ISA {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kStrip = 4;  // vectors of a panel row that gemm() keeps in registers
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kStrip = 2;
#else
constexpr int kLanes = 4;
constexpr int kStrip = 2;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4), aligned(4), may_alias));
using Bits = std::uint32_t __attribute__((vector_size(kLanes * 4)));

Floats* vectors(float* panel, std::int64_t row, int column) {
  return reinterpret_cast<Floats*>(panel + row * kPanelWidth + column);
}

const Floats* vectors(const float* panel, std::int64_t row, int column) {
  return reinterpret_cast<const Floats*>(panel + row * kPanelWidth + column);
}

// For x <= 0 or NaN. Results under 1e-30 become 0, which keeps slow subnormals out of the GEMMs.
Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const Floats rounded = x * 1.44269504F + kRounder;
  const Floats power = rounded - kRounder;
  const Floats r = x - power * 0.693359375F + power * 2.12194440e-4F;  // ln 2 in two parts
  Floats series = r * (1.F / 5040) + 1.F / 720;
  series = series * r + 1.F / 120;
  series = series * r + 1.F / 24;
  series = series * r + 1.F / 6;
  series = series * r + 0.5F;
  series = (series * r + 1) * r + 1;
  const auto two_to_power = reinterpret_cast<Floats>((reinterpret_cast<Bits>(rounded) + 127) << 23);
  return x < -69 ? Floats{} : series * two_to_power;
}

Floats tanh(Floats x) {
  const Floats magnitude = x < 0 ? -x : x;
  const Floats decay = exp(-2 * magnitude);
  const Floats far = (1 - decay) / (1 + decay);
  // Near zero that difference cancels, and the Taylor series takes over.
  const Floats square = x * x;
  Floats series = square * (21844.F / 6081075) - 1382.F / 155925;
  series = series * square + 62.F / 2835;
  series = series * square - 17.F / 315;
  series = series * square + 2.F / 15;
  series = series * square - 1.F / 3;
  const Floats signed_far = x < 0 ? -far : far;
  return magnitude < 0.4F ? series * square * x + x : signed_far;
}

void gemm(float* result, int rows, int width, Scalars a, const float* b, int depth,
          const float* keep) {
  for (int column = 0; column < width; column += kStrip * kLanes) {
    for (int row = 0; row < rows; row += kGemmRows) {
      Floats sums[kGemmRows][kStrip] = {};
      const float* scalars = a.data + row * a.row_stride;
      for (int k = 0; k < depth; ++k) {
        const Floats* const strip = vectors(b, k, column);
        for (int i = 0; i < kGemmRows; ++i) {
          const float scalar = scalars[i * a.row_stride + k * a.column_stride];
          for (int j = 0; j < kStrip; ++j) sums[i][j] += scalar * strip[j];
        }
      }
      for (int i = 0; i < kGemmRows; ++i) {
        Floats* const strip = vectors(result, row + i, column);
        for (int j = 0; j < kStrip; ++j) {
          strip[j] =
              keep != nullptr ? strip[j] * vectors(keep, 0, column)[j] + sums[i][j] : sums[i][j];
        }
      }
    }
  }
}

void scale_scores(float* scores, int rows, int width, float scale, float softcap) {
  const float factor = softcap != 0 ? scale / softcap : scale;
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < width; column += kLanes) {
      Floats& score = *vectors(scores, row, column);
      score = softcap != 0 ? softcap * tanh(score * factor) : score * factor;
    }
  }
}

void softmax(float* scores, int rows, int width, SoftmaxRows state) {
  for (int column = 0; column < width; column += kLanes) {
    const Floats previous = *vectors(state.max, 0, column);
    Floats max = previous;
    for (int row = 0; row < rows; ++row) {
      const Floats score = *vectors(scores, row, column);
      max = score > max ? score : max;
    }
    Floats sum = {};
    for (int row = 0; row < rows; ++row) {
      Floats& score = *vectors(scores, row, column);
      score = exp(score - max);
      sum += score;
    }
    const Floats correction = exp(previous - max);
    *vectors(state.max, 0, column) = max;
    *vectors(state.correction, 0, column) = correction;
    *vectors(state.sum, 0, column) = *vectors(state.sum, 0, column) * correction + sum;
  }
}

Floats values_at(PerQuery values, int row, int column) {
  return values.in_lanes ? *vectors(values.data, 0, column) : Floats{} + values.data[row];
}

void scale_gradients(float* gradients, const float* scores, int rows, int width, PerQuery delta,
                     float scale, float softcap) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < width; column += kLanes) {
      const Floats capped = softcap != 0 ? *vectors(scores, row, column) / softcap : Floats{};
      Floats& gradient = *vectors(gradients, row, column);
      gradient = (gradient - values_at(delta, row, column)) * (scale * (1 - capped * capped));
    }
  }
}

void weigh_gradients(float* gradients, float* scores, int rows, int width, PerQuery lse) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < width; column += kLanes) {
      Floats& score = *vectors(scores, row, column);
      const Floats excess = score - values_at(lse, row, column);
      score = exp(excess > 0 ? Floats{} : excess);
      Floats& gradient = *vectors(gradients, row, column);
      gradient = score == 0 ? Floats{} : gradient * score;
    }
  }
}

}  // namespace

extern const BlockKernels kKernels;
const BlockKernels kKernels = {TRUETILE_ISA_NAME, gemm,           scale_scores, softmax,
                               scale_gradients,   weigh_gradients};

}  // namespace truetile::cpu::TRUETILE_ISA
