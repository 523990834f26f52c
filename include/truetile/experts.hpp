#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "truetile/block_scaled.hpp"
#include "truetile/execution.hpp"
#include "truetile/plan.hpp"
#include "truetile/tensor.hpp"

namespace truetile {

/// Quantised, float16 or bfloat16; on the CPU also float32. Two quantised operands pair as in
/// scaled_mm(), and two plain ones have one dtype.
using GemmOperand = std::variant<BlockScaled, TensorView>;

/// N is a multiple of 8. So is K, but of 16 with a quantised operand and of 32 with FP4.
struct GroupedMmInputs {
  GemmOperand a;       ///< (rows, K), sorted by expert
  GemmOperand b;       ///< (E, N, K)
  TensorView offsets;  ///< (E + 1,), int32 or int64: expert e has rows offsets[e] to offsets[e + 1]
};

struct GroupedMmOptions {
  std::optional<TensorView> bias = {};  ///< (E, N): float32, float16 or bfloat16
  bool fast = false;                    ///< as in scaled_mm(), for repacked MXFP4 weights
};

/// out[rows of e] = a[rows of e] * b[e]^T + bias[e], summed in float32. Rows outside every expert
/// get 0. `out` is (rows, N): float32, float16 or bfloat16, with a last stride of 1. On a GPU, this
/// function and those below only enqueue work.
void grouped_mm(const GroupedMmInputs& inputs, const TensorView& out,
                const GroupedMmOptions& options = {}, const Execution& execution = {});

/// db[e] = dout[rows of e]^T * a[rows of e], which is the gradient of grouped_mm()'s weights.
/// `dout` and `a` have one dtype, and `db` is contiguous. The gradient of `a` is grouped_mm() of
/// `dout` and a transposed view of `b`.
void grouped_mm_weight_gradient(const TensorView& dout, const TensorView& a,
                                const TensorView& offsets, const TensorView& db,
                                const Execution& execution = {});

/// The first two take the gate from the first half of the features; `geglu` has the tanh form of
/// GELU. `gpt_oss` has gates and linear parts in turn, and clamps both as that model does.
enum class Activation : std::uint8_t { swiglu, geglu, gpt_oss };

std::string_view name_of(Activation activation);
Activation parse_activation(std::string_view name);

/// D and I are each a K, and an N, of grouped_mm().
struct MoeInputs {
  TensorView x;               ///< (T, D): float16 or bfloat16; on the CPU also float32
  GemmOperand up;             ///< (E, 2 I, D)
  GemmOperand down;           ///< (E, D, I)
  TensorView expert_ids;      ///< (T, k), int32 or int64; -1 is skipped
  TensorView expert_weights;  ///< (T, k): float32, float16 or bfloat16
};

struct MoeOptions {
  std::optional<TensorView> up_bias = {};    ///< (E, 2 I)
  std::optional<TensorView> down_bias = {};  ///< (E, D)
  Activation activation = Activation::swiglu;
  std::optional<Format> activation_format = {};  ///< quantises the input of both products
};

/// out = the sum over a token's experts of weight * (down(act(up(x) + up_bias)) + down_bias), in
/// the order of its choices. `out` has the shape and dtype of `x`, and a last stride of 1.
void moe(const MoeInputs& inputs, const TensorView& out, const MoeOptions& options = {},
         const Execution& execution = {});

Plan explain_grouped_mm(const GroupedMmInputs& inputs, const GroupedMmOptions& options = {},
                        const TargetOverride& target = {},
                        const Settings& settings = Settings::from_environment());

Plan explain_moe(const MoeInputs& inputs, const MoeOptions& options = {},
                 const TargetOverride& target = {},
                 const Settings& settings = Settings::from_environment());

}  // namespace truetile
