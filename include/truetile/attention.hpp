#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "truetile/execution.hpp"
#include "truetile/mask.hpp"
#include "truetile/plan.hpp"
#include "truetile/tensor.hpp"

namespace truetile {

/// Query i sits at position p = i + keys - queries and sees the keys from p - left to p + right.
struct Window {
  static constexpr std::int64_t kUnbounded = -1;

  std::int64_t left = kUnbounded;
  std::int64_t right = kUnbounded;
};

/// Zeroes each weight with a probability, and divides the others by 1 minus it. The LSE is that
/// without dropout. Equal seeds drop the same weights on every back end.
struct Dropout {
  double probability = 0;               ///< from 0 to below 1
  std::optional<TensorView> seed = {};  ///< one int64 on the device of q; backward needs the same
};

struct AttentionOptions {
  bool causal = false;  ///< sets window.right to 0
  Window window = {};
  std::optional<double> scale = {};             ///< head_dim^-0.5 if empty
  std::optional<double> softcap = {};           ///< s = softcap * tanh(s / softcap); 0 is off
  std::optional<TensorView> sinks = {};         ///< (heads): an extra logit in each denominator
  std::optional<TensorView> alibi_slopes = {};  ///< (heads) or (batch, heads)
  bool deterministic = false;  ///< backward repeats bit for bit, as forward always does
  Dropout dropout = {};        ///< not on a paged cache
  bool fast = false;           ///< attention() may round q and k to 8 bits. It then has no backward
};

struct AttentionShape {
  std::int64_t batch = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  std::int64_t value_dim = 0;
};

/// Sequence i of a packed batch has the rows from offsets[i] to offsets[i + 1]. Rows outside every
/// sequence get output 0, LSE -inf and gradient 0.
struct Packing {
  TensorView cu_seqlens_q;  ///< (sequences + 1), int32 or int64, on the device of q
  TensorView cu_seqlens_k;
  std::optional<std::int64_t> max_seqlen_q = {};  ///< a hint to the planner; any value is safe
  std::optional<std::int64_t> max_seqlen_k = {};
};

/// q is (batch, queries, heads, head_dim), k is (batch, keys, kv_heads, head_dim) and v is
/// (batch, keys, kv_heads, value_dim), with any strides. With `packing`, every tensor of the call
/// lacks the batch axis, and queries and keys count the rows of all sequences.
///
/// q, k and v may all be float8_e4m3fn, and then hold value / scale. Such a call has no mask, bias,
/// dropout or backward, and its output is float16, bfloat16 or float32.
///
/// The mask and the biases serve a dense batch. A key is visible if the mask and the window both
/// allow it. The biases are floats with any strides, and are added after softcap. One below -2^23
/// hides its key, as -inf does.
struct AttentionInputs {
  TensorView q;
  TensorView k;
  TensorView v;
  std::optional<Packing> packing = {};
  std::optional<Mask> mask = {};
  std::optional<TensorView> bias = {};  ///< broadcastable to (batch, heads, queries, keys)
  /// (heads or 1, queries + keys - 1), read at key - query + queries - 1.
  std::optional<TensorView> relative_bias = {};

  /// A float, or a tensor on the device of q: one float, (kv_heads) or (batch, kv_heads).
  std::variant<float, TensorView> q_scale = 1.0F;
  std::variant<float, TensorView> k_scale = 1.0F;
  std::variant<float, TensorView> v_scale = 1.0F;
};

/// out is (batch, queries, heads, value_dim). lse is (batch, heads, queries), contiguous float32.
///
/// Backward is more accurate, most of all in dq, if it knows the output beyond 16 bits. For that,
/// attention() alone can write a float32 `out`, or beside a 16-bit one a `residual`: (batch, heads,
/// queries, value_dim), contiguous uint8.
struct AttentionOutputs {
  TensorView out;
  std::optional<TensorView> lse = {};
  std::optional<TensorView> residual = {};
};

/// Each is shaped and typed like its input, but dsinks is float32. The last three are contiguous.
struct AttentionGradients {
  TensorView dq;
  TensorView dk;
  TensorView dv;
  std::optional<TensorView> dsinks = {};
  std::optional<TensorView> dbias = {};  ///< these two are computed only if they are given
  std::optional<TensorView> drelative_bias = {};
};

/// The tensors of a backward call.
struct AttentionBackward {
  AttentionInputs inputs;
  TensorView out;  ///< as attention() wrote them
  TensorView lse;
  TensorView dout;  ///< the gradients that arrive, typed like q and lse, with any strides
  std::optional<TensorView> dlse = {};
  AttentionGradients gradients;             ///< overwritten
  std::optional<TensorView> residual = {};  ///< as attention() wrote it
};

/// Computes softmax(q k^T) v. On a GPU it only enqueues work. A row that sees no key gets output 0
/// and LSE -inf. Nothing is written if an argument is refused.
void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const AttentionOptions& options = {}, const Execution& execution = {});

/// The gradients of a call to attention() with the same inputs and options.
void attention_backward(const AttentionBackward& tensors, const AttentionOptions& options = {},
                        const Execution& execution = {});

/// Checks the arguments and returns the sizes that the outputs need. Packed inputs have batch 1.
AttentionShape attention_shape(const AttentionInputs& inputs, const AttentionOptions& options = {});

Plan explain_attention(const AttentionInputs& inputs, const AttentionOptions& options = {},
                       const TargetOverride& target = {},
                       const Settings& settings = Settings::from_environment());

Plan explain_attention_backward(const AttentionInputs& inputs, const AttentionOptions& options = {},
                                const TargetOverride& target = {},
                                const Settings& settings = Settings::from_environment());

/// Counts visible (query, key) pairs exactly. Throws if a count does not fit 64 bits.
Cost attention_cost(const AttentionShape& shape, DType dtype, const AttentionOptions& options = {});
Cost attention_backward_cost(const AttentionShape& shape, DType dtype,
                             const AttentionOptions& options = {});

}  // namespace truetile
