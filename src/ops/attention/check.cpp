// The small, awkward problems on which an attention kernel proves itself.
#include <bit>
#include <cmath>

#include "base/text.hpp"
#include "ops/attention/api.hpp"
#include "ops/attention/plan.hpp"

namespace truetile::gpu {
namespace {

// Values lie in [-1, 1], so rounding P and both results moves an output by under 2^-7 in
// bfloat16. In float16, and for the LSE, the approximate tanh of softcap sets the bound.
constexpr float kBfloat16Tolerance = 1e-2F;
constexpr float kTolerance = 4e-3F;
// Relative to a gradient's largest element.
constexpr float kGradientToleranceFactor = 2;
// With logits of spread 3, int8 moves the largest of them by about 0.1.
constexpr float kInt8Tolerance = 0.12F;
constexpr float kSoftcap = 5;
constexpr float kBiasBound = 2;
constexpr float kHugeBias = -0x1p40F;  // which leaves nothing else in an LSE
constexpr double kDropout = 0.15;      // whose gain leaves outputs within the tolerances
constexpr float kLeastNormalHalf = 0x1p-14F;

struct AttentionCase {
  AttentionShape shape;
  bool causal = false;
  Window window = {};
  bool sinks = false;
  bool residual = false;
  bool modified = false;  // with softcap and ALiBi, where a kernel takes them at run time
  std::vector<int> query_offsets = {};  // of a packed batch
  std::vector<int> key_offsets = {};
  std::optional<kernels::MaskSizes> mask = {};
  bool intervals = false;
  std::optional<std::array<int64_t, 4>> bias = {};  // its shape
  DType bias_dtype = DType::float32;
  bool relative_bias = false;
  bool huge_bias = false;  // negative in its first elements, and positive in a few of its last
};

// Between them the cases use every auxiliary kernel that may be launched beside the main one.
std::vector<AttentionCase> attention_cases(int dim, int value_dim) {
  return {
      // Unmasked blocks, more of them than stages, and a ragged last one. Rows are long enough
      // for a self-check to sum them in parts, and to boost their P.
      {.shape = {1, 333, 1101, 2, 1, dim, value_dim}},
      // A window that makes warpgroups skip blocks at both ends, with padded dims and sinks.
      {.shape = {2, 397, 529, 4, 2, dim - 8, value_dim - 8},
       .window = {150, 21},
       .sinks = true,
       .residual = true,
       .modified = true},
      // So few keys that a KV head's query heads are split, unevenly.
      {.shape = {1, 200, 190, 5, 1, dim, value_dim}, .causal = true},
      // Packed: rows and whole tiles that see nothing, odd tile counts, empty sequences and gaps.
      {.shape = {1, 809, 520, 3, 3, dim, value_dim},
       .causal = true,
       .residual = true,
       .modified = true,
       .query_offsets = {3, 604, 604, 605, 800},
       .key_offsets = {0, 307, 311, 316, 517}},
  };
}

// Each layout of stored dS, in several rounds.
std::vector<AttentionCase> stored_ds_cases(int dim, int value_dim) {
  return {
      {.shape = {1, 139, 1101, 3, 3, dim, value_dim}},
      {.shape = {2, 397, 397, 3, 3, dim - 8, value_dim - 8},
       .window = {150, 24},
       .sinks = true,
       .residual = true,
       .modified = true},
      // The first queries see nothing.
      {.shape = {3, 411, 331, 2, 1, dim, value_dim}, .causal = true},
  };
}

// Both forms of a mask, and every way in which scores can share a bias.
std::vector<AttentionCase> masked_cases(int dim, int value_dim) {
  using Bias = std::array<int64_t, 4>;
  return {
      {.shape = {1, 333, 1101, 2, 1, dim, value_dim},
       .mask = {{1, 2, 333, 1101}},
       .bias = Bias{1, 1, 333, 1101}},
      {.shape = {2, 397, 728, 4, 2, dim - 8, value_dim - 8},
       .window = {450, 21},
       .sinks = true,
       .residual = true,
       .modified = true,
       .mask = {{2, 1, 397, 728}},
       .intervals = true,
       .bias = Bias{1, 4, 397, 728},
       .bias_dtype = DType::bfloat16,
       .relative_bias = true},
      {.shape = {1, 200, 190, 5, 1, dim, value_dim},
       .causal = true,
       .mask = {{1, 1, 1, 190}},
       .bias = Bias{1, 1, 1, 190},
       .bias_dtype = DType::float16},
      // Rows that have a level.
      {.shape = {1, 140, 200, 2, 1, dim, value_dim},
       .mask = {{1, 1, 140, 200}},
       .bias = Bias{1, 1, 140, 200},
       .huge_bias = true},
      // Its gradient is summed in parts of the batch.
      {.shape = {5, 70, 72, 1, 1, dim, value_dim}, .bias = Bias{1, 1, 70, 72}},
      {.shape = {2, 70, 130, 1, 1, dim, value_dim}, .bias = Bias{2, 1, 70, 1}},
      {.shape = {1, 70, 130, 3, 3, dim, value_dim},
       .bias = Bias{1, 3, 1, 1},
       .relative_bias = true},
  };
}

// Every query sees every key.
std::vector<AttentionCase> int8_cases(int dim, int value_dim) {
  return {{.shape = {1, 333, 1101, 2, 1, dim, value_dim}},
          {.shape = {2, 397, 261, 4, 2, dim - 8, value_dim - 8}, .sinks = true}};
}

std::vector<AttentionCase> cases_of(const AttentionVariant& variant) {
  const auto cases = variant.keys == kernels::KeyForm::int8 ? int8_cases
                     : variant.masked                       ? masked_cases
                     : variant.reads_ds                     ? stored_ds_cases
                                                            : attention_cases;
  std::vector<AttentionCase> found = cases(variant.head_dim, variant.value_dim);
  if (variant.keys == kernels::KeyForm::e4m3) {
    for (AttentionCase& each : found) {
      each.shape.head_dim &= -16;
      each.shape.value_dim &= -16;
    }
  }
  if (!variant.masked || (variant.dense_bias && variant.relative_bias)) return found;
  for (AttentionCase& each : found) {
    if (!variant.dense_bias) each.bias.reset();
    each.relative_bias = variant.relative_bias;
  }
  // A bias that is the same for all keys is never staged.
  std::erase_if(found, [&](const AttentionCase& each) {
    return variant.dense_bias ? !each.bias || (*each.bias)[3] == 1 : !each.mask;
  });
  return found;
}

AttentionProblem problem_of(const AttentionCase& each, const AttentionVariant& variant) {
  const bool softcap = variant.softcap || (variant.chooses_scores && each.modified);
  return {.shape = each.shape,
          .dtype = dtype_of(variant.element),
          .band = make_band(each.shape, each.causal, each.window),
          // Logits with a spread of 3: a few keys dominate each row, so no error is averaged out.
          .scale = 9 / std::sqrt(static_cast<float>(each.shape.head_dim)),
          .softcap = softcap ? kSoftcap : 0,
          .reach = reach_of(each.causal, each.window),
          .dropout =
              variant.dropout ? std::optional(kernels::DropoutParams::of(kDropout)) : std::nullopt,
          .e4m3 = variant.keys == kernels::KeyForm::e4m3,
          .fast = variant.keys == kernels::KeyForm::int8};
}

class AttentionCheck {
 public:
  AttentionCheck(const AttentionCase& each, const AttentionVariant& variant)
      : case_(each),
        problem_(problem_of(each, variant)),
        alibi_(variant.alibi || (variant.chooses_scores && each.modified)),
        tolerance_(problem_.dtype == DType::float16 ? kTolerance : kBfloat16Tolerance),
        check_(describe(problem_), each.shape.queries) {
    const auto [batch, queries, keys, heads, kv_heads, dim, value_dim] = each.shape;
    q_ = check_.add_random(problem_.input_dtype(), {batch, queries, heads, dim});
    k_ = check_.add_random(problem_.input_dtype(), {batch, keys, kv_heads, dim});
    v_ = check_.add_random(problem_.input_dtype(), {batch, keys, kv_heads, value_dim});
    if (problem_.fast) vary_keys();
    out_ = check_.add(problem_.dtype, {batch, queries, heads, value_dim});
    lse_ = check_.add(DType::float32, {batch, heads, queries});
    residual_ = check_.add(DType::uint8, {batch, heads, each.residual ? queries : 0, value_dim});
    sinks_ = check_.add_ramp(heads, 2);
    slopes_ = check_.add_ramp(heads, 0.01F);
    scales_ = check_.add(std::vector{1.F, 0.6F, 0.9F, 0.5F, 0.8F, 0.7F});
    seed_ = check_.add(std::vector{0x12345678, static_cast<int>(0x87654321)});
    query_offsets_ = check_.add(each.query_offsets);
    key_offsets_ = check_.add(each.key_offsets);
    if (each.mask) mask_.emplace(check_, *each.mask, each.intervals);
    const auto bias = each.bias.value_or(std::array<int64_t, 4>{});
    bias_ = check_.add_random(each.bias_dtype, {bias[0], bias[1], bias[2], bias[3]}, kBiasBound);
    relative_bias_ = check_.add_random(
        DType::float32, {each.relative_bias ? heads : 0, queries + keys - 1}, kBiasBound);
    if (each.huge_bias && (each.bias || each.relative_bias)) {
      const CheckCase::Tensor& table = each.bias ? bias_ : relative_bias_;
      std::vector<float> values(table.view.size());
      std::fill_n(values.begin(), values.size() * 2 / 5, kHugeBias);
      std::fill_n(values.end() - 40, 9, -kHugeBias);
      check_.write(table, values);
    }
  }

  std::string forward(const Placement& place, const ForwardBackend& backend) {
    check_.expect("out", out_, {.absolute = problem_.fast ? kInt8Tolerance : tolerance_});
    check_.expect("lse", lse_,
                  {.absolute = problem_.fast ? 2 * kInt8Tolerance : kTolerance,
                   .of_largest = problem_.e4m3 ? kE4m3SumError : 0});
    check_.ignore(residual_);
    const std::string fault =
        check_.run(place, forward_by(backend), forward_by(cpu::attention_forward));
    return fault.empty() ? check_residual() : fault;
  }

  std::string backward(const Placement& place, Gradients compared, const BackwardBackend& backend) {
    const CheckCase::Tensor dout = check_.add_like(out_);
    const CheckCase::Tensor dlse = check_.add_like(lse_);
    for (const CheckCase::Tensor& incoming : {dout, dlse})
      check_.draw(incoming, 0, incoming.view.size());
    const auto gradient = [&](const char* name, const CheckCase::Tensor& input, bool is_compared) {
      const CheckCase::Tensor result = check_.add_like(input);
      const float tolerance = input.view.dtype == DType::float32 ? kTolerance : tolerance_;
      is_compared
          ? check_.expect(name, result, {.of_largest = kGradientToleranceFactor * tolerance})
          : check_.ignore(result);
      return result;
    };
    const CheckCase::Tensor dq = gradient("dq", q_, compared.dq);
    const CheckCase::Tensor dk = gradient("dk", k_, compared.dk_and_dv);
    const CheckCase::Tensor dv = gradient("dv", v_, compared.dk_and_dv);
    const CheckCase::Tensor dsinks = gradient("dsinks", sinks_, true);
    const auto bias_gradient = [&](const char* name, const CheckCase::Tensor& bias) {
      const CheckCase::Tensor result = check_.add_like(bias);
      check_.expect(name, result, {.of_largest = kGradientToleranceFactor * kBfloat16Tolerance});
      return result;
    };
    const CheckCase::Tensor dbias = bias_gradient("dbias", bias_);
    const CheckCase::Tensor drelative_bias = bias_gradient("drelative_bias", relative_bias_);
    const auto backward_by = [&](const BackwardBackend& pass) {
      return [&, pass](char* base) {
        AttentionGradients gradients = {dq.at(base), dk.at(base), dv.at(base)};
        if (case_.sinks) gradients.dsinks = dsinks.at(base);
        if (compared.biases) {
          gradients.dbias = dbias.at(base);
          gradients.drelative_bias = drelative_bias.at(base);
        }
        pass(problem_at(base), {inputs_at(base), out_.at(base), lse_.at(base), dout.at(base),
                                dlse.at(base), gradients, residual_at(base)});
      };
    };
    forward_by(cpu::attention_forward)(check_.base());
    return check_.run(place, backward_by(backend), backward_by(cpu::attention_backward));
  }

 private:
  // Gives them a mean, and neighbouring groups different scales.
  void vary_keys() {
    std::vector<float> values = CheckCase::values_of(k_, check_.base());
    for (int64_t index = 0; float& value : values) {
      const int64_t key = index++ / k_.view.strides[1];
      value = (key / 2 + key / 160) % 3 == 0 ? value + 3 : value / 2 + 3;
    }
    check_.write(k_, values);
  }

  AttentionProblem problem_at(char* base) const {
    AttentionProblem problem = problem_;
    if (case_.sinks) problem.sinks = {.data = sinks_.data(base), .head_stride = 1};
    if (alibi_) problem.slopes = {.data = slopes_.data(base), .head_stride = 1};
    if (problem.e4m3) {
      const float* const table = scales_.data<float>(base);
      problem.scales = {{4, {table, 1, 1}}, {0.3F, {table + 1, 0, 1}}, {1, {table, 0, 2}}};
    }
    if (problem.dropout) problem.dropout->seed = seed_.data<kernels::u64>(base);
    AttentionInputs inputs = inputs_at(base);
    if (mask_) inputs.mask = mask_->at(base);
    if (case_.bias) inputs.bias = bias_.at(base);
    if (case_.relative_bias) inputs.relative_bias = relative_bias_.at(base);
    problem.masking = ops::masking_of(inputs, problem.shape);
    if (const int count = static_cast<int>(case_.query_offsets.size()) - 1; count > 0) {
      problem.packed = {{query_offsets_.data(base)},
                        {key_offsets_.data(base)},
                        count,
                        problem.band.queries / count,
                        problem.band.keys / count};
    }
    return problem;
  }

  AttentionInputs inputs_at(char* base) const { return {q_.at(base), k_.at(base), v_.at(base)}; }

  std::optional<TensorView> residual_at(char* base) const {
    return case_.residual ? std::optional(residual_.at(base)) : std::nullopt;
  }

  CheckWork forward_by(const ForwardBackend& pass) const {
    return [this, pass](char* base) {
      pass(problem_at(base), inputs_at(base), {out_.at(base), lse_.at(base), residual_at(base)});
    };
  }

  // The CPU's output differs by more than a residual holds. But half of all wrong residuals would
  // round to another output.
  std::string check_residual() {
    const AttentionShape& shape = problem_.shape;
    const kernels::Element element = element_of(problem_.dtype);
    const int half_a_place = 64 << kernels::residual_shift(element);
    const std::vector<float> out = CheckCase::values_of(out_, check_.found());
    const auto* const residual = residual_.data<kernels::u8>(check_.found());
    for (int64_t index = 0; index < residual_.view.size(); ++index) {
      const int64_t row = index / shape.value_dim;
      const int64_t batch = row / (shape.heads * shape.queries);
      const int64_t out_row = (batch * shape.queries + row % shape.queries) * shape.heads +
                              row / shape.queries % shape.heads;
      const float rounded = out[out_row * shape.value_dim + index % shape.value_dim];
      const float whole =
          kernels::with_residual(rounded, kernels::u32{residual[index]} << 24, element);
      if (std::abs(rounded) > kLeastNormalHalf &&
          std::abs(std::bit_cast<int>(whole) - std::bit_cast<int>(rounded)) > half_a_place)
        return text("element ", index, " of residual does not belong to ", rounded, " (",
                    describe(problem_), ")");
    }
    return {};
  }

  const AttentionCase& case_;
  AttentionProblem problem_;
  bool alibi_;
  float tolerance_;
  CheckCase check_;
  CheckCase::Tensor q_, k_, v_, out_, lse_, residual_, sinks_, slopes_, scales_, seed_,
      query_offsets_, key_offsets_, bias_, relative_bias_;
  std::optional<CheckMask> mask_;
};

}  // namespace

std::string check_forward(const Placement& place, const AttentionVariant& variant,
                          const ForwardBackend& backend) {
  return first_fault(cases_of(variant), [&](const AttentionCase& each) {
    return AttentionCheck(each, variant).forward(place, backend);
  });
}

std::string check_backward(const Placement& place, const AttentionVariant& variant,
                           Gradients compared, const BackwardBackend& backend) {
  return first_fault(cases_of(variant), [&](const AttentionCase& each) {
    return AttentionCheck(each, variant).backward(place, compared, backend);
  });
}

}  // namespace truetile::gpu
