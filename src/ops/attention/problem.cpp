#include "ops/attention/problem.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace truetile {

using kernels::Band;
using kernels::Element;
using kernels::Reach;

Reach reach_of(bool causal, Window window) {
  const auto reach = [](std::int64_t bound) {
    const bool bounded = bound != Window::kUnbounded && bound < Reach::kUnbounded;
    return bounded ? static_cast<int>(bound) : Reach::kUnbounded;
  };
  return {reach(window.left), causal ? 0 : reach(window.right)};
}

Band make_band(const AttentionShape& shape, bool causal, Window window) {
  return Band::of(static_cast<int>(shape.queries), static_cast<int>(shape.keys),
                  reach_of(causal, window));
}

Band typical_band(const AttentionProblem& problem) {
  if (!problem.packed) return problem.band;
  return Band::of(problem.packed->typical_queries, problem.packed->typical_keys, problem.reach);
}

std::int64_t visible_pairs(const Band& band) {
  const std::int64_t keys = band.keys;
  // The sum of clamp(t, 0, keys) over all t < end.
  const auto ramp_area = [keys](std::int64_t end) {
    const std::int64_t rising = std::clamp<std::int64_t>(end, 0, keys);
    return rising * (rising - 1) / 2 + std::max<std::int64_t>(end - keys, 0) * keys;
  };
  const auto keys_left_of = [&](std::int64_t offset) {
    return ramp_area(offset + band.queries) - ramp_area(offset);
  };
  return keys_left_of(band.end_offset) - keys_left_of(band.begin_offset);
}

TensorView residual_rows(TensorView residual) {
  std::swap(residual.shape[1], residual.shape[2]);
  std::swap(residual.strides[1], residual.strides[2]);
  return residual;
}

Element element_of(DType dtype) {
  if (dtype == DType::float32) return Element::float32;
  return dtype == DType::float16 ? Element::float16 : Element::bfloat16;
}

DType dtype_of(Element element) {
  if (element == Element::float32) return DType::float32;
  return element == Element::float16 ? DType::float16 : DType::bfloat16;
}

std::string describe_scores(const AttentionProblem& problem) {
  return text(problem.softcap > 0 ? text(", softcap ", problem.softcap) : "",
              problem.slopes.data != nullptr ? ", ALiBi" : "",
              problem.sinks.data != nullptr ? ", sinks" : "");
}

std::string describe(const AttentionProblem& problem) {
  const AttentionShape& shape = problem.shape;
  const std::int64_t diagonal = shape.keys - shape.queries;
  const std::int64_t left = diagonal - problem.band.begin_offset;
  const std::int64_t right = problem.band.end_offset - 1 - diagonal;
  const std::string batch =
      problem.packed ? text("packed batch ", problem.packed->count) : text("batch ", shape.batch);
  std::string description = text("attention, ", problem.dtype, ", ", batch, ", ", shape.queries,
                                 " queries on ", shape.keys, " keys, heads ", shape.heads, "/",
                                 shape.kv_heads, ", dims ", shape.head_dim, "/", shape.value_dim);
  if (right < shape.queries) description += right == 0 ? ", causal" : text(", right bound ", right);
  if (left < shape.keys) description += text(", left bound ", left);
  description += describe_scores(problem);
  if (problem.dropout) description += ", dropout";
  if (problem.deterministic) description += ", deterministic";
  return description;
}

}  // namespace truetile
