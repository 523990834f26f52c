#include "ops/experts/api.hpp"

#include <algorithm>
#include <numbers>

#include "base/text.hpp"
#include "dispatch/host_copy.hpp"
#include "ops/attention/api.hpp"
#include "ops/quantize/api.hpp"

namespace truetile::ops {
namespace {

using kernels::RowLayout;

// So that kernels can count in an int: two terms of every row, and the rows of all weights.
constexpr int64_t kMostGroupedRows = int64_t{1} << 29;
constexpr int64_t kMostExpertColumns = int64_t{1} << 24;
constexpr int64_t kMostWeightRows = int64_t{1} << 30;

constexpr std::array<std::string_view, 3> kActivationNames = {"swiglu", "geglu", "gpt_oss"};

kernels::Gating gating_of(Activation activation) {
  // With z = sqrt(2 / pi) (g + 0.044715 g^3), GELU's (1 + tanh z) / 2 is the sigmoid of 2 z.
  constexpr float kGelu = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  if (activation == Activation::swiglu) return {.stride = 1};
  if (activation == Activation::geglu)
    return {.stride = 1, .linear = kGelu, .cubic = kGelu * 0.044715F};
  return {.stride = 2, .linear = 1.702F, .limit = 7, .offset = 1};
}

struct NamedOperand {
  const char* name;
  Operand value;
  Shape shape;

  Argument argument() const { return {name, data_of(value)}; }
  std::optional<Format> format() const {
    const auto* const quantized = std::get_if<Quantized>(&value);
    return quantized != nullptr ? std::optional(quantized->format) : std::nullopt;
  }
};

NamedOperand validate_plain(Argument tensor, int rank, const char* axes) {
  require_tensor(tensor, rank, axes);
  require_floats(tensor.name, tensor.view.dtype);
  return {tensor.name, tensor.view, Shape(shape_of(tensor.view))};
}

NamedOperand validate_operand(const char* name, const GemmOperand& operand, PartNames parts,
                              int rank, const char* axes) {
  if (const auto* const plain = std::get_if<TensorView>(&operand))
    return validate_plain({name, *plain}, rank, axes);
  const auto [quantized, values] = validate(std::get<BlockScaled>(operand), parts);
  if (values.rank != rank) fail(name, " has shape ", values.span(), "; ", axes, " is accepted");
  return {name, quantized, values};
}

void require_grouped_rows(const char* name, const Shape& shape, int64_t rows) {
  if (rows > kMostGroupedRows)
    fail(name, " has shape ", shape.span(), "; up to 2^29 rows are accepted");
}

void require_weight_sizes(const char* name, const Shape& shape, int depth_unit) {
  const auto [experts, n, k] = std::tie(shape.sizes[0], shape.sizes[1], shape.sizes[2]);
  if (std::max({experts, n, k}) > kMostExpertColumns || experts * n > kMostWeightRows) {
    fail(name, " has shape ", shape.span(),
         "; sizes up to 2^24, and 2^30 rows in all, are accepted");
  }
  if (n % kernels::kChunkColumns != 0 || k % depth_unit != 0) {
    fail(name, " has shape ", shape.span(), "; a multiple of 8 rows, each of a multiple of ",
         depth_unit, " values, is accepted");
  }
}

// The activations enter in `format`, if they have one, which errors call `quantized_by`.
GroupedMmProblem validate_product(const NamedOperand& a, std::optional<Format> format,
                                  const char* quantized_by, const NamedOperand& b, Argument bias,
                                  bool has_bias) {
  require_same_device(b.argument(), a.argument());
  if (const std::optional<Format> of_b = b.format(); format && of_b)
    require_partners(quantized_by, *format, b.name, *of_b);
  if (!a.format() && !b.format()) require_same_dtype(b.argument(), a.argument());
  const auto depth_unit = [](std::optional<Format> each) {
    return !each ? 8 : is_fp4(*each) ? 32 : 16;
  };
  require_weight_sizes(b.name, b.shape, std::max(depth_unit(format), depth_unit(b.format())));
  GroupedMmProblem problem = {.n = b.shape.sizes[1],
                              .k = b.shape.sizes[2],
                              .a = a.value,
                              .b = b.value,
                              .groups = {.experts = static_cast<int>(b.shape.sizes[0])}};
  if (!has_bias) return problem;
  require_tensor(bias, 2, "(E, N)");
  require_shape(bias, {problem.groups.experts, problem.n}, "(E, N)");
  require_floats(bias.name, bias.view.dtype);
  require_same_device(bias, a.argument());
  problem.bias = bias.view;
  return problem;
}

void set_rows(GroupedMmProblem& problem, int64_t rows) {
  problem.groups.rows = static_cast<int>(rows);
  problem.expected_rows = rows / std::max(problem.groups.experts, 1);
}

GroupedMmProblem validate_grouped(const GemmOperand& left, const GemmOperand& right,
                                  const std::optional<TensorView>& bias) {
  const NamedOperand a = validate_operand("a", left, kPartsOfA, 2, "(rows, K)");
  const NamedOperand b = validate_operand("b", right, kPartsOfB, 3, "(E, N, K)");
  const int64_t rows = a.shape.sizes[0];
  if (a.shape.sizes[1] != b.shape.sizes[2]) {
    fail("a has shape ", a.shape.span(), "; (rows, K) = (", rows, ", ", b.shape.sizes[2],
         ") is accepted, since b has shape ", b.shape.span());
  }
  require_grouped_rows("a", a.shape, rows);
  GroupedMmProblem problem =
      validate_product(a, a.format(), "a", b, optional_argument("bias", bias), bias.has_value());
  set_rows(problem, rows);
  return problem;
}

kernels::IndexTable validate_table(Argument table, int64_t size, const char* axes, Argument like) {
  require_tensor(table, 1, axes);
  require_shape(table, {size}, axes);
  return index_table(table, like);
}

void check_offsets(const TensorView& offsets, int64_t rows, const Execution& execution) {
  if (checks_values(offsets.device, execution))
    require_rising({"offsets", HostCopy(offsets, execution).view()}, rows);
}

}  // namespace

GroupedMmProblem GroupedMm::validate() {
  GroupedMmProblem problem = validate_grouped(inputs.a, inputs.b, options.bias);
  problem.fast = options.fast;
  const Argument a = {"a", data_of(problem.a)};
  problem.groups.table =
      validate_table({"offsets", inputs.offsets}, problem.groups.experts + 1, "(E + 1,)", a);
  const DType usual = problem.quantized_a() != nullptr ? DType::bfloat16 : a.view.dtype;
  const DType dtype = out.view ? out.view->dtype : out_dtype.value_or(usual);
  out.expect({{problem.groups.rows, problem.n}, "(rows, N)", dtype}, a);
  require_floats("out", dtype);
  if (out.view) require_whole_rows(out.argument());
  return problem;
}

void GroupedMm::check_values(const GroupedMmProblem& problem, const Execution& execution) const {
  check_offsets(inputs.offsets, problem.groups.rows, execution);
}

std::string GroupedMm::describe(const GroupedMmProblem& problem) {
  return text("grouped_mm, ", describe_operand(problem.a), " by ", describe_operand(problem.b),
              ", ", problem.groups.rows, " rows, E ", problem.groups.experts, ", N ", problem.n,
              ", K ", problem.k, problem.bias ? ", bias" : "");
}

RowLayout parse_padded_layout(std::string_view name) {
  if (name == "counts") return RowLayout::counts;
  if (name == "ends") return RowLayout::ends;
  if (name == "ids") return RowLayout::ids;
  fail("layout is '", name, "'; 'counts', 'ends' and 'ids' are accepted");
}

GroupedMmProblem PaddedGroupedMm::validate() const {
  GroupedMmProblem problem = validate_grouped(a, b, {});
  kernels::RowGroups& groups = problem.groups;
  const Argument like = {"a", data_of(problem.a)};
  const int64_t step = pitch.value_or(1);
  const bool counts = layout == RowLayout::counts;
  if (step < (counts ? 0 : 1) || step > kMostGroupedRows ||
      (counts && step * groups.experts != groups.rows)) {
    fail("pitch is ", step, "; ", counts ? "the rows of an expert in a" : "1 to 2^29",
         " is accepted");
  }
  groups.layout = layout;
  groups.pitch = static_cast<int>(step);
  const bool by_row = layout == RowLayout::ids;
  groups.table = validate_table({table_name(), table}, by_row ? groups.rows : groups.experts,
                                by_row ? "(M,)" : "(G,)", like);
  problem.expected_rows = expected_rows.value_or(problem.expected_rows);
  require_tensor({"d", d}, 2, "(M, N)");
  require_layout({"d", d}, {{groups.rows, problem.n}, "(M, N)", d.dtype}, like);
  require_floats("d", d.dtype);
  require_whole_rows({"d", d});
  return problem;
}

void PaddedGroupedMm::check_values(const GroupedMmProblem& problem,
                                   const Execution& execution) const {
  if (!checks_values(table.device, execution)) return;
  const kernels::RowGroups& groups = problem.groups;
  const HostCopy copy(table, execution);
  const kernels::IndexTable entries = last_axis(copy.view());
  const auto require = [&](int64_t index, int64_t least, int64_t most) {
    if (entries[index] < least || entries[index] > most)
      fail(table_name(), "[", index, "] is ", entries[index], "; ", least, " to ", most,
           " is accepted");
  };
  for (int64_t index = 0; index < table.shape[0]; ++index) {
    if (layout == RowLayout::counts) {
      require(index, 0, groups.pitch);
    } else if (layout == RowLayout::ends) {
      require(index, index == 0 ? 0 : entries[index - 1], groups.rows);
    } else if (const int64_t first = index - index % groups.pitch; index == first) {
      require(index, kernels::kNoExpert, groups.experts - 1);
    } else if (entries[index] != kernels::kNoExpert && entries[index] != entries[first]) {
      fail(table_name(), "[", index, "] is ", entries[index], "; -1 and ", entries[first],
           " are accepted, since every expert starts on a multiple of ", groups.pitch);
    }
  }
}

WeightGradientProblem GroupedMmWeightGradient::validate() {
  const NamedOperand gradient = validate_plain({"dout", dout}, 2, "(rows, N)");
  const int64_t rows = dout.shape[0];
  require_tensor({"a", a}, 2, "(rows, K)");
  require_layout({"a", a}, {{rows, a.shape[1]}, "(rows, K)"}, gradient.argument());
  require_grouped_rows("dout", gradient.shape, rows);
  require_tensor({"offsets", offsets}, 1, "(E + 1,)");
  const int64_t experts = std::max<int64_t>(offsets.shape[0] - 1, 0);
  const Shape shape = {experts, dout.shape[1], a.shape[1]};
  require_weight_sizes("db", shape, kernels::kChunkColumns);
  const DType dtype = db.view ? db.view->dtype : out_dtype.value_or(a.dtype);
  db.expect({shape, "(E, N, K)", dtype, true}, gradient.argument());
  require_floats("db", dtype);
  return {dout,
          a,
          {.table = validate_table({"offsets", offsets}, experts + 1, "(E + 1,)", {"dout", dout}),
           .experts = static_cast<int>(experts),
           .rows = static_cast<int>(rows)}};
}

void GroupedMmWeightGradient::check_values(const WeightGradientProblem& problem,
                                           const Execution& execution) const {
  check_offsets(offsets, problem.groups.rows, execution);
}

std::string GroupedMmWeightGradient::describe(const WeightGradientProblem& problem) {
  return text("grouped_mm's weight gradient, ", problem.a.dtype, ", ", problem.groups.rows,
              " rows, E ", problem.groups.experts, ", N ", problem.dout.shape[1], ", K ",
              problem.a.shape[1]);
}

MoeProblem Moe::validate() {
  const NamedOperand x = validate_plain({"x", inputs.x}, 2, "(T, D)");
  const NamedOperand up = validate_operand("up", inputs.up, kPartsOfUp, 3, "(E, 2 I, D)");
  const NamedOperand down = validate_operand("down", inputs.down, kPartsOfDown, 3, "(E, D, I)");
  const auto [tokens, width] = std::tie(inputs.x.shape[0], inputs.x.shape[1]);
  const auto [experts, features] = std::tie(up.shape.sizes[0], up.shape.sizes[1]);
  if (up.shape.sizes[2] != width || features % 2 != 0) {
    fail("up has shape ", up.shape.span(), "; (E, 2 I, D) with D = ", width,
         " is accepted, since x has shape ", x.shape.span());
  }
  if (const Shape wanted = {experts, width, features / 2};
      !std::ranges::equal(down.shape.span(), wanted.span())) {
    fail("down has shape ", down.shape.span(), "; (E, D, I) = ", wanted.span(),
         " is accepted, since up has shape ", up.shape.span());
  }
  if (experts > kernels::kMostRoutedExperts) {
    fail("up has shape ", up.shape.span(), "; up to ", kernels::kMostRoutedExperts,
         " experts are accepted");
  }
  const std::optional<Format> format = options.activation_format;
  name_of(options.activation);
  if (format && name_of(*format) == name_of(Format::fp8_128x128)) {
    fail(
        "activation_format is fp8_128x128, whose scales span tokens; fp8_1x128 and fp8_rowwise "
        "are accepted");
  }

  const Argument ids = {"expert_ids", inputs.expert_ids};
  const Argument weights = {"expert_weights", inputs.expert_weights};
  require_tensor(ids, 2, "(T, k)");
  const Shape pairs = {tokens, ids.view.shape[1]};
  require_shape(ids, pairs, "(T, k)");
  index_table(ids, x.argument());
  require_grouped_rows(ids.name, pairs, std::max({tokens, pairs.sizes[1], ids.view.size()}));
  require_tensor(weights, 2, "(T, k)");
  require_layout(weights, {pairs, "(T, k)", weights.view.dtype}, x.argument());
  require_floats(weights.name, weights.view.dtype);

  const auto product = [&](const NamedOperand& b, const char* name,
                           const std::optional<TensorView>& bias) {
    GroupedMmProblem problem = validate_product(x, format, "activation_format", b,
                                                optional_argument(name, bias), bias.has_value());
    set_rows(problem, ids.view.size());
    return problem;
  };
  MoeProblem problem = {inputs.x,
                        product(up, "up_bias", options.up_bias),
                        product(down, "down_bias", options.down_bias),
                        ids.view,
                        weights.view,
                        format};
  problem.up.gating = gating_of(options.activation);
  out.expect({x.shape, "(T, D)"}, x.argument());
  if (out.view) require_whole_rows(out.argument());
  return problem;
}

void Moe::check_values(const MoeProblem& problem, const Execution& execution) {
  if (!checks_values(problem.x.device, execution)) return;
  const HostCopy copy(problem.ids, execution);
  const int experts = problem.up.groups.experts;
  for (int64_t pair = 0; pair < problem.pairs(); ++pair) {
    if (const int64_t id = id_of(copy.view(), pair); id < kernels::kNoExpert || id >= experts) {
      fail("expert_ids[", pair / problem.choices(), ", ", pair % problem.choices(), "] is ", id,
           "; -1 to ", experts - 1, " is accepted");
    }
  }
}

std::string Moe::describe(const MoeProblem& problem) const {
  return text("moe, ", problem.x.dtype, problem.activation_format ? " as " : "",
              problem.activation_format ? name_of(*problem.activation_format) : "", " by ",
              describe_operand(problem.up.b), ", ", problem.tokens(), " tokens, ",
              problem.choices(), " of ", problem.up.groups.experts, " experts, D ", problem.up.k,
              ", I ", problem.down.k, ", ", name_of(options.activation));
}

}  // namespace truetile::ops

namespace truetile {
namespace {

constexpr const char* kActivationsAccepted = "; 'swiglu', 'geglu' and 'gpt_oss' are accepted";

}  // namespace

std::string_view name_of(Activation activation) {
  const auto index = static_cast<std::size_t>(activation);
  if (index >= ops::kActivationNames.size()) fail("activation is ", index, kActivationsAccepted);
  return ops::kActivationNames[index];
}

Activation parse_activation(std::string_view name) {
  const auto* const found = std::ranges::find(ops::kActivationNames, name);
  if (found == ops::kActivationNames.end())
    fail("activation is '", name, "'", kActivationsAccepted);
  return static_cast<Activation>(found - ops::kActivationNames.begin());
}

void grouped_mm(const GroupedMmInputs& inputs, const TensorView& out,
                const GroupedMmOptions& options, const Execution& execution) {
  ops::GroupedMm op = {inputs, options};
  op.out.view = out;
  dispatch::run(op, execution);
}

void grouped_mm_weight_gradient(const TensorView& dout, const TensorView& a,
                                const TensorView& offsets, const TensorView& db,
                                const Execution& execution) {
  ops::GroupedMmWeightGradient op = {dout, a, offsets};
  op.db.view = db;
  dispatch::run(op, execution);
}

void moe(const MoeInputs& inputs, const TensorView& out, const MoeOptions& options,
         const Execution& execution) {
  ops::Moe op = {inputs, options};
  op.out.view = out;
  dispatch::run(op, execution);
}

Plan explain_grouped_mm(const GroupedMmInputs& inputs, const GroupedMmOptions& options,
                        const TargetOverride& target, const Settings& settings) {
  return dispatch::explain(ops::GroupedMm{inputs, options}, target, settings);
}

Plan explain_moe(const MoeInputs& inputs, const MoeOptions& options, const TargetOverride& target,
                 const Settings& settings) {
  return dispatch::explain(ops::Moe{inputs, options}, target, settings);
}

}  // namespace truetile
