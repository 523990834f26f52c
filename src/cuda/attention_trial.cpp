#include "cuda/attention_trial.hpp"

#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "attention/params.hpp"
#include "base/floats.hpp"
#include "base/text.hpp"
#include "ops/attention/problem.hpp"

namespace truetile::cuda {
namespace {

using std::int64_t;
using std::uint16_t;

// Values lie in [-1, 1], so rounding the weights and both results moves an output by under 2^-7 in
// bfloat16. In float16, and for the LSE, the approximate tanh of softcap sets the bound.
constexpr float kBfloat16Tolerance = 1e-2F;
constexpr float kTolerance = 4e-3F;
// Relative to a gradient's largest element.
constexpr float kGradientToleranceFactor = 2;
constexpr float kSoftcap = 5;
constexpr double kDropout = 0.15;  // whose gain leaves outputs within the tolerances
constexpr float kLeastNormalHalf = 0x1p-14F;
constexpr uint16_t kNan = 0xffff;
constexpr float kFloatNan = std::numeric_limits<float>::quiet_NaN();

float uniform(std::minstd_rand& random) {
  return static_cast<float>(random() >> 15) * 0x1p-15F - 1;
}

std::vector<uint16_t> random_values(int64_t count, DType dtype, std::minstd_rand& random) {
  std::vector<uint16_t> values(count);
  for (uint16_t& value : values) {
    value = dtype == DType::float16 ? to_float16(uniform(random)) : to_bfloat16(uniform(random));
  }
  return values;
}

// Keeps the first difference that it finds.
class Comparison {
 public:
  Comparison(DType dtype, bool relative) : half_(dtype == DType::float16), relative_(relative) {}

  template <class T>
  void add(const char* name, const std::vector<T>& actual, const std::vector<T>& expected) {
    float tolerance = half_ || std::is_same_v<T, float> ? kTolerance : kBfloat16Tolerance;
    if (relative_) {
      float largest = 0;
      for (const T value : expected) largest = std::max(largest, std::abs(widen(value)));
      tolerance *= kGradientToleranceFactor * largest;
    }
    for (std::size_t index = 0; index < actual.size() && fault_.empty(); ++index) {
      const float got = widen(actual[index]);
      const float wanted = widen(expected[index]);
      if (got != wanted && !(std::abs(got - wanted) <= tolerance)) {
        fault_ =
            text("element ", index, " of ", name, " is ", got, " where the CPU gives ", wanted);
      }
    }
  }

  const std::string& fault() const { return fault_; }

 private:
  static float widen(float value) { return value; }
  float widen(uint16_t bits) const { return half_ ? from_float16(bits) : from_bfloat16(bits); }

  bool half_;
  bool relative_;
  std::string fault_;
};

// Between them the trials use every helper kernel that may be launched beside the one on trial.
std::vector<AttentionTrial> trials_for(kernels::Element element, int dim, int value_dim,
                                       bool softcap, bool alibi, bool dropout) {
  const auto problem = [&](const AttentionShape& shape, bool causal, Window window) {
    // Logits with a spread of 3: a few keys dominate each row, so that no error is averaged out.
    const float scale = 9 / std::sqrt(static_cast<float>(shape.head_dim));
    return AttentionProblem{
        .shape = shape,
        .dtype = dtype_of(element),
        .band = make_band(shape, causal, window),
        .scale = scale,
        .softcap = softcap ? kSoftcap : 0,
        .reach = reach_of(causal, window),
        .dropout = dropout ? std::optional(kernels::DropoutParams::of(kDropout)) : std::nullopt};
  };
  return {
      // Unmasked blocks, more of them than stages, and a ragged last one. Rows are long enough
      // for a self-check to sum them in parts, and to boost their weights.
      {problem({1, 333, 1101, 2, 1, dim, value_dim}, false, {}), {.alibi = alibi}},
      // A window that makes warpgroups skip blocks at both ends, with padded dims and sinks.
      {problem({2, 397, 529, 4, 2, dim - 8, value_dim - 8}, false, {150, 21}),
       {.sinks = true, .alibi = alibi, .residual = true}},
      // So few keys that a KV head's query heads are split, unevenly.
      {problem({1, 200, 190, 5, 1, dim, value_dim}, true, {}), {.alibi = alibi}},
      // Packed: rows and whole tiles that see nothing, odd tile counts, empty sequences and gaps.
      {problem({1, 809, 520, 3, 3, dim, value_dim}, true, {}),
       {.alibi = alibi,
        .residual = true,
        .query_offsets = {3, 604, 604, 605, 800},
        .key_offsets = {0, 307, 311, 316, 517}}},
  };
}

// A portable kernel chooses softcap and ALiBi at run time, so every other trial has them.
std::vector<AttentionTrial> trials_for(const auto& portable) {
  const auto with = [&](bool modified) {
    return trials_for(portable.element, portable.shape.head_dim, portable.shape.value_dim, modified,
                      modified, portable.dropout);
  };
  std::vector<AttentionTrial> trials = with(false);
  std::vector<AttentionTrial> modified = with(true);
  for (std::size_t i = 1; i < trials.size(); i += 2) trials[i] = std::move(modified[i]);
  return trials;
}

}  // namespace

// The trial's tensors, on a stream's GPU or else on the host.
class AttentionTrial::Call {
 public:
  Call(AttentionTrial& trial, runtime::Stream* stream) : stream_(stream), problem(trial.problem_) {
    if (!trial.sinks_.empty()) problem.sinks = {.data = place(trial.sinks_), .head_stride = 1};
    if (!trial.slopes_.empty()) problem.slopes = {.data = place(trial.slopes_), .head_stride = 1};
    if (problem.dropout) problem.dropout->seed = place(trial.seed_);
    if (Extras& extras = trial.extras_; !extras.query_offsets.empty()) {
      const int count = static_cast<int>(extras.query_offsets.size()) - 1;
      problem.packed = {{place(extras.query_offsets)},
                        {place(extras.key_offsets)},
                        count,
                        problem.band.queries / count,
                        problem.band.keys / count};
    }
    inputs = {like_q(trial.q_), like_k(trial.k_), like_v(trial.v_)};
  }

  TensorView like_q(Halves& values) {
    return view(values, shape().queries, shape().heads, shape().head_dim);
  }
  TensorView like_k(Halves& values) {
    return view(values, shape().keys, shape().kv_heads, shape().head_dim);
  }
  TensorView like_v(Halves& values) {
    return view(values, shape().keys, shape().kv_heads, shape().value_dim);
  }
  TensorView like_out(Halves& values) {
    return view(values, shape().queries, shape().heads, shape().value_dim);
  }

  TensorView like_lse(Floats& values) {
    return TensorView::contiguous(place(values), DType::float32,
                                  {shape().batch, shape().heads, shape().queries});
  }

  std::optional<TensorView> like_residual(Bytes& values) {
    if (values.empty()) return {};
    return TensorView::contiguous(
        place(values), DType::uint8,
        {shape().batch, shape().heads, shape().queries, shape().value_dim});
  }

  TensorView like_sinks(Floats& values) {
    return TensorView::contiguous(place(values), DType::float32, {shape().heads});
  }

  template <class T>
  void fetch(const TensorView& tensor, std::vector<T>& values) {
    if (stream_ != nullptr) stream_->download(tensor.data, values);
  }

 private:
  const AttentionShape& shape() const { return problem.shape; }

  template <class T>
  T* place(std::vector<T>& values) {
    return stream_ != nullptr ? stream_->upload(values) : values.data();
  }

  TensorView view(Halves& values, int64_t rows, int64_t heads, int64_t dim) {
    return TensorView::contiguous(place(values), problem.dtype, {shape().batch, rows, heads, dim});
  }

  runtime::Stream* stream_;

 public:
  AttentionProblem problem;
  AttentionInputs inputs;
};

AttentionTrial::AttentionTrial(const AttentionProblem& problem, Extras extras)
    : problem_(problem), extras_(std::move(extras)) {
  const AttentionShape& shape = problem.shape;
  std::minstd_rand random(shape.queries);
  const int64_t rows = shape.batch * shape.queries * shape.heads;
  const int64_t kv_rows = shape.batch * shape.keys * shape.kv_heads;
  q_ = random_values(rows * shape.head_dim, problem.dtype, random);
  k_ = random_values(kv_rows * shape.head_dim, problem.dtype, random);
  v_ = random_values(kv_rows * shape.value_dim, problem.dtype, random);
  dout_ = random_values(rows * shape.value_dim, problem.dtype, random);
  for (int64_t row = 0; row < rows; ++row) dlse_.push_back(uniform(random));
  for (int64_t head = 1; head <= shape.heads; ++head) {
    if (extras_.sinks) sinks_.push_back(2 * static_cast<float>(head));
    if (extras_.alibi) slopes_.push_back(0.01F * static_cast<float>(head));
  }
}

AttentionTrial::Results AttentionTrial::run_forward(runtime::Stream* stream,
                                                    const Forward& backend) {
  Results results = {Halves(dout_.size(), kNan), Floats(dlse_.size(), kFloatNan),
                     Bytes(extras_.residual ? dout_.size() : 0)};
  Call call(*this, stream);
  const TensorView out = call.like_out(results.out);
  const TensorView lse = call.like_lse(results.lse);
  const auto residual = call.like_residual(results.residual);
  backend(call.problem, call.inputs, {out, lse, residual});
  if (residual) call.fetch(*residual, results.residual);
  call.fetch(out, results.out);
  call.fetch(lse, results.lse);
  return results;
}

AttentionTrial::Gradients AttentionTrial::run_backward(runtime::Stream* stream, Results& results,
                                                       const Backward& backend) {
  Gradients found = {Halves(q_.size(), kNan), Halves(k_.size(), kNan), Halves(v_.size(), kNan),
                     Floats(sinks_.size(), kFloatNan)};
  Call call(*this, stream);
  AttentionGradients gradients = {call.like_q(found.dq), call.like_k(found.dk),
                                  call.like_v(found.dv)};
  if (extras_.sinks) gradients.dsinks = call.like_sinks(found.dsinks);
  backend(call.problem, {call.inputs, call.like_out(results.out), call.like_lse(results.lse),
                         call.like_out(dout_), call.like_lse(dlse_), gradients,
                         call.like_residual(results.residual)});
  call.fetch(gradients.dq, found.dq);
  call.fetch(gradients.dk, found.dk);
  call.fetch(gradients.dv, found.dv);
  if (gradients.dsinks) call.fetch(*gradients.dsinks, found.dsinks);
  return found;
}

std::string AttentionTrial::check_forward(runtime::Stream* stream, const Forward& backend) {
  const Results actual = run_forward(stream, backend);
  const Results expected = run_forward(nullptr, cpu::attention_forward);
  Comparison comparison(problem_.dtype, false);
  comparison.add("out", actual.out, expected.out);
  comparison.add("lse", actual.lse, expected.lse);
  return in_context(comparison.fault().empty() ? check_residual(actual) : comparison.fault());
}

std::string AttentionTrial::check_backward(runtime::Stream* stream, Compared compared,
                                           const Backward& backend) {
  Results results = run_forward(nullptr, cpu::attention_forward);
  const Gradients actual = run_backward(stream, results, backend);
  const Gradients expected = run_backward(nullptr, results, cpu::attention_backward);
  Comparison comparison(problem_.dtype, true);
  if (compared.dq) comparison.add("dq", actual.dq, expected.dq);
  if (compared.dk_and_dv) {
    comparison.add("dk", actual.dk, expected.dk);
    comparison.add("dv", actual.dv, expected.dv);
  }
  comparison.add("dsinks", actual.dsinks, expected.dsinks);
  return in_context(comparison.fault());
}

// The CPU's output differs by more than a residual holds. But half of all wrong residuals would
// round to another output.
std::string AttentionTrial::check_residual(const Results& results) const {
  const AttentionShape& shape = problem_.shape;
  const kernels::Element element = element_of(problem_.dtype);
  const int half_a_place = 64 << kernels::residual_shift(element);
  for (int64_t index = 0; index < std::ssize(results.residual); ++index) {
    const int64_t row = index / shape.value_dim;
    const int64_t batch = row / (shape.heads * shape.queries);
    const int64_t out_row = (batch * shape.queries + row % shape.queries) * shape.heads +
                            row / shape.queries % shape.heads;
    const uint16_t bits = results.out[out_row * shape.value_dim + index % shape.value_dim];
    const float rounded =
        problem_.dtype == DType::float16 ? from_float16(bits) : from_bfloat16(bits);
    const float whole =
        kernels::with_residual(rounded, kernels::u32{results.residual[index]} << 24, element);
    if (std::abs(rounded) > kLeastNormalHalf &&
        std::abs(std::bit_cast<int>(whole) - std::bit_cast<int>(rounded)) > half_a_place)
      return text("element ", index, " of residual does not belong to ", rounded);
  }
  return {};
}

std::string AttentionTrial::in_context(const std::string& fault) const {
  return fault.empty() ? fault : text(fault, " (", describe(problem_), ")");
}

std::vector<AttentionTrial> forward_trials(const plan::ForwardKernel& kernel) {
  if (const auto* const tuned = std::get_if<plan::ForwardConfig>(&kernel))
    return trials_for(tuned->element, tuned->head_dim, tuned->value_dim, tuned->softcap,
                      tuned->alibi, tuned->dropout);
  return trials_for(std::get<kernels::sm80::ForwardConfig>(kernel));
}

std::vector<AttentionTrial> backward_trials(const plan::BackwardKernel& kernel) {
  if (const auto* const tuned = std::get_if<plan::BackwardConfig>(&kernel))
    return trials_for(tuned->element, tuned->head_dim, tuned->value_dim, tuned->modifies_scores,
                      tuned->modifies_scores, tuned->dropout);
  return trials_for(std::get<kernels::sm80::BackwardConfig>(kernel));
}

}  // namespace truetile::cuda
