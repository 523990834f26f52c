#include "cuda/attention_trial.hpp"

#include <cmath>
#include <limits>
#include <random>

#include "base/floats.hpp"
#include "base/text.hpp"
#include "cpu/attention.hpp"

namespace truetile::cuda {
namespace {

using std::int64_t;
using std::uint16_t;

// Values lie in [-1, 1], so rounding the weights and both results moves an output by under 2^-7 in
// bfloat16. In float16, and for the LSE, the approximate tanh of softcap sets the bound.
constexpr float kBfloat16Tolerance = 1e-2F;
constexpr float kTolerance = 4e-3F;
constexpr float kSoftcap = 5;
constexpr uint16_t kNan = 0xffff;

std::vector<uint16_t> random_values(int64_t count, DType dtype, std::minstd_rand& random) {
  std::vector<uint16_t> values(count);
  for (uint16_t& value : values) {
    const float uniform = static_cast<float>(random() >> 15) * 0x1p-15F - 1;
    value = dtype == DType::float16 ? to_float16(uniform) : to_bfloat16(uniform);
  }
  return values;
}

template <class T, class Widen>
std::string first_difference(const char* name, const std::vector<T>& actual,
                             const std::vector<T>& expected, Widen widen, float tolerance) {
  for (std::size_t index = 0; index < actual.size(); ++index) {
    const float got = widen(actual[index]);
    const float wanted = widen(expected[index]);
    if (got != wanted && !(std::abs(got - wanted) <= tolerance)) {
      return text("element ", index, " of ", name, " is ", got, " where the CPU gives ", wanted);
    }
  }
  return {};
}

}  // namespace

AttentionTrial::AttentionTrial(const AttentionProblem& problem, bool sinks, bool alibi)
    : problem_(problem) {
  const AttentionShape& shape = problem.shape;
  std::minstd_rand random(shape.queries);
  const int64_t kv_rows = shape.batch * shape.keys * shape.kv_heads;
  q_ = random_values(shape.batch * shape.queries * shape.heads * shape.head_dim, problem.dtype,
                     random);
  k_ = random_values(kv_rows * shape.head_dim, problem.dtype, random);
  v_ = random_values(kv_rows * shape.value_dim, problem.dtype, random);
  for (int64_t head = 1; head <= shape.heads; ++head) {
    if (sinks) sinks_.push_back(2 * static_cast<float>(head));
    if (alibi) slopes_.push_back(0.01F * static_cast<float>(head));
  }
}

template <class Place>
AttentionOutputs AttentionTrial::run(const Backend& backend, Results& results, Place place) {
  const AttentionShape& shape = problem_.shape;
  const auto view = [&](std::vector<uint16_t>& values, int64_t rows, int64_t heads, int64_t dim) {
    return TensorView::contiguous(place(values), problem_.dtype, {shape.batch, rows, heads, dim});
  };
  AttentionProblem problem = problem_;
  if (!sinks_.empty()) problem.sinks = {.data = place(sinks_), .head_stride = 1};
  if (!slopes_.empty()) problem.slopes = {.data = place(slopes_), .head_stride = 1};
  const AttentionInputs inputs = {view(q_, shape.queries, shape.heads, shape.head_dim),
                                  view(k_, shape.keys, shape.kv_heads, shape.head_dim),
                                  view(v_, shape.keys, shape.kv_heads, shape.value_dim)};
  const AttentionOutputs outputs = {
      view(results.out, shape.queries, shape.heads, shape.value_dim),
      TensorView::contiguous(place(results.lse), DType::float32,
                             {shape.batch, shape.heads, shape.queries})};
  backend(problem, inputs, outputs);
  return outputs;
}

AttentionTrial::Results AttentionTrial::poisoned_results() const {
  const AttentionShape& shape = problem_.shape;
  const int64_t rows = shape.batch * shape.queries * shape.heads;
  return {std::vector(rows * shape.value_dim, kNan),
          std::vector(rows, std::numeric_limits<float>::quiet_NaN())};
}

std::string AttentionTrial::run_on_gpu(runtime::Stream& stream, const Backend& backend) {
  Results results = poisoned_results();
  const AttentionOutputs outputs =
      run(backend, results, [&](auto& values) { return stream.upload(values); });
  stream.download(outputs.out.data, results.out);
  if (outputs.lse) stream.download(outputs.lse->data, results.lse);
  return judge(results);
}

std::string AttentionTrial::run_on_host(const Backend& backend) {
  Results results = poisoned_results();
  run(backend, results, [](auto& values) { return values.data(); });
  return judge(results);
}

std::string AttentionTrial::judge(const Results& results) {
  Results expected = poisoned_results();
  run(cpu::attention_forward, expected, [](auto& values) { return values.data(); });
  const bool half = problem_.dtype == DType::float16;
  std::string fault =
      first_difference("out", results.out, expected.out, half ? from_float16 : from_bfloat16,
                       half ? kTolerance : kBfloat16Tolerance);
  if (fault.empty()) {
    fault = first_difference("lse", results.lse, expected.lse, std::identity{}, kTolerance);
  }
  return fault.empty() ? fault : text(fault, " (", describe(problem_), ")");
}

std::vector<AttentionTrial> forward_trials(const plan::ForwardConfig& config) {
  const auto problem = [&](const AttentionShape& shape, bool causal, Window window) {
    // Logits with a spread of 3: a few keys dominate each row, so that an error is not averaged
    // out.
    const float scale = 9 / std::sqrt(static_cast<float>(shape.head_dim));
    return AttentionProblem{.shape = shape,
                            .dtype = dtype_of(config.element),
                            .band = make_band(shape, causal, window),
                            .scale = scale,
                            .softcap = config.softcap ? kSoftcap : 0};
  };
  const int dim = config.head_dim;
  const int value_dim = config.value_dim;
  std::vector<AttentionTrial> trials;
  // Unmasked blocks, more of them than stages, and a ragged last one.
  trials.emplace_back(problem({1, 333, 717, 2, 1, dim, value_dim}, false, {}), false, config.alibi);
  // Rows and whole tiles that see nothing, and an odd number of tiles.
  trials.emplace_back(problem({1, 601, 307, 3, 3, dim, value_dim}, true, {}), false, config.alibi);
  // A window that makes warpgroups skip blocks at both ends, with padded dims and sinks.
  trials.emplace_back(problem({2, 397, 529, 4, 2, dim - 8, value_dim - 8}, false, {150, 21}), true,
                      config.alibi);
  return trials;
}

}  // namespace truetile::cuda
