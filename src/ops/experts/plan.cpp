#include "ops/experts/plan.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "dispatch/copies.hpp"

namespace truetile::gpu {
namespace {

using kernels::BlockShape;
using kernels::kChunkColumns;

void route(kernels::RouteParams params, Launches& launches);
void activate(const TensorView& features, const kernels::Gating& gating, const TensorView& out,
              Launches& launches);
void combine(const TensorView& results, const int* rows, const TensorView& weights,
             const TensorView& out, Launches& launches);

const AuxiliaryKernel kScheduleGroups({"schedule_groups", "experts/route.cuh", "ScheduleGroups",
                                       "ScheduleGroupsParams", kernels::kScheduleThreads});
const AuxiliaryKernel kCountRoutes({"count_routes", "experts/route.cuh", "Route<true>",
                                    "RouteParams", kernels::kScheduleThreads});
const AuxiliaryKernel kRoute({"route", "experts/route.cuh", "Route<false>", "RouteParams",
                              kernels::kScheduleThreads, check_on_gpu<check_route, route>});
const AuxiliaryKernel kActivate({"activate", "experts/rows.cuh", "Activate", "ActivateParams",
                                 kernels::kRowThreads, check_on_gpu<check_activate, activate>});
const AuxiliaryKernel kCombineExperts({"combine_experts", "experts/rows.cuh", "Combine",
                                       "CombineParams", kernels::kRowThreads,
                                       check_on_gpu<check_combine, combine>});

template <class T>
T* scratch_for(int64_t count, Launches& launches) {
  return static_cast<T*>(launches.scratch(std::max<int64_t>(count, 1) * sizeof(T)));
}

// Every CTA reads the counts of all, so there are few.
void route(kernels::RouteParams params, Launches& launches) {
  constexpr int kLeastPairs = 4 * kernels::kScheduleThreads;
  constexpr int kMostCtas = 32;
  params.cta_pairs = std::max(kLeastPairs, ceil_div(params.pairs, kMostCtas));
  const int ctas = ceil_div(params.pairs, params.cta_pairs);
  launches.admit(kRoute);  // whose check proves kCountRoutes too
  if (ctas > 1) {
    params.counts = scratch_for<int>(int64_t{ctas} * params.experts, launches);
    launches.launch(kCountRoutes, {ctas}, params, "counts each expert's rows");
  }
  launches.launch(kRoute, {ctas}, params, "sorts the tokens' choices by expert");
}

void activate(const TensorView& features, const kernels::Gating& gating, const TensorView& out,
              Launches& launches) {
  const kernels::ActivateParams params = {
      .features = static_cast<kernels::u16*>(features.data),
      .outputs = static_cast<kernels::u16*>(out.data),
      .chunks = out.size() / kChunkColumns,
      .row_chunks = static_cast<int>(out.shape[1] / kChunkColumns),
      .element = element_of(out.dtype),
      .gating = gating};
  launches.launch(kActivate, {ceil_div<int64_t>(params.chunks, kernels::kRowThreads)}, params,
                  "applies the activation, which this GEMM kernel cannot");
}

kernels::HeadTable table_of(const TensorView& matrix) {
  return {matrix.data, matrix.strides[0], matrix.strides[1], element_of(matrix.dtype)};
}

void combine(const TensorView& results, const int* rows, const TensorView& weights,
             const TensorView& out, Launches& launches) {
  const int64_t row_bytes = out.strides[0] * size_of(out.dtype);
  const bool aligned = (reinterpret_cast<std::intptr_t>(out.data) | row_bytes) % kRowAlignment == 0;
  const kernels::CombineParams params = {
      .results = static_cast<kernels::u16*>(results.data),
      .rows = rows,
      .weights = table_of(weights),
      .choices = static_cast<int>(weights.shape[1]),
      .chunks = out.size() / kChunkColumns,
      .row_chunks = static_cast<int>(out.shape[1] / kChunkColumns),
      .out = static_cast<char*>(out.data),
      .out_row_bytes = row_bytes,
      .out_format = {element_of(out.dtype), aligned}};
  launches.launch(kCombineExperts, {ceil_div<int64_t>(params.chunks, kernels::kRowThreads)}, params,
                  "weighs each token's results, and adds them");
}

void require_16_bits(const char* name, const Operand& operand) {
  if (data_of(operand).dtype == DType::float32) {
    fail<Unsupported>(name, " has dtype float32; on a GPU, float16 and bfloat16 are accepted");
  }
}

// (E, rows, columns), whose rows are those of `axis`.
TensorView weights_along(const TensorView& weights, int axis) {
  return {weights.data,
          weights.dtype,
          weights.device,
          4,
          {weights.shape[0], weights.shape[axis], 1, weights.shape[3 - axis]},
          {weights.strides[0], weights.strides[axis], 0, weights.strides[3 - axis]}};
}

TensorView as_batch_of_one(const TensorView& matrix) {
  return with_four_axes(matrix.data, matrix.dtype, matrix.shape[0], matrix.shape[1],
                        matrix.strides[0]);
}

// Enough to choose a kernel.
GroupedCall call_of(const GroupedMmProblem& problem) {
  GroupedCall call(problem);
  if (problem.groups.experts == 0) call.problem.k = 0;  // so that no weights are mapped
  if (problem.quantized_b() == nullptr && call.problem.k > 0 &&
      runtime::tma_can_address(weights_along(data_of(problem.b), 2)))
    call.transposed = Transposed::weights;
  return call;
}

const GroupedKernel& choose_grouped(const GroupedCall& call, Launches& launches) {
  return launches.choose(
      launches.rank<GroupedKernel>(call, sm90::rank_grouped, sm80::rank_grouped));
}

void skip_grouped(const GroupedCall& call, Launches& launches) {
  launches.skip(launches.rank<GroupedKernel>(call, sm90::rank_grouped, sm80::rank_grouped));
}

// Beside plain weights, quantised activations take their dtype.
void make_plain_operands(GroupedCall& call, Launches& launches) {
  GroupedMmProblem& problem = call.problem;
  const TensorView weights = data_of(problem.b);
  if (const Quantized* const codes = problem.quantized_a()) {
    const TensorView values = launches.scratch(weights.dtype, {codes->rows(), problem.k});
    dequantize(*codes, values, launches);
    problem.a = values;
  }
  problem.a = as_matrix(data_of(problem.a), kRowAlignment, launches);
  if (call.transposed == Transposed::weights) return;
  const TensorView matrix = as_matrix(weights, kRowAlignment, launches);
  TensorView& b = std::get<TensorView>(problem.b);
  b.data = matrix.data;
  b.strides[b.rank - 1] = 1;
  b.strides[b.rank - 2] = matrix.strides[0];
  if (b.rank == 3) b.strides[0] = problem.n * matrix.strides[0];
}

kernels::TableToWrite table_for(const GroupedKernel& kernel, GroupedCall& call,
                                Launches& launches) {
  static_assert(sizeof(kernels::BlockTable) == sizeof(kernels::RowBlock));
  const BlockShape shape = kernel.block_shape(call);
  call.table = scratch_for<kernels::BlockTable>(1 + call.most_blocks(shape), launches);
  return {call.table, call.sums_rows() ? BlockShape{} : shape};
}

// Once the call's table is written.
void multiply_groups(const GroupedKernel& kernel, GroupedCall call, const TensorView& out,
                     Launches& launches) {
  if (out.size() == 0) return;
  if (call.problem.quantized_b() == nullptr && call.problem.k > 0)
    make_plain_operands(call, launches);
  const kernels::Gating gating = call.problem.gating;
  if (!gating.exists() || kernel.gates(call)) return kernel.launch(call, out, launches);
  const TensorView features = launches.scratch(out.dtype, {out.shape[0], call.problem.n});
  call.problem.gating = {};
  kernel.launch(call, features, launches);
  activate(features, gating, out, launches);
}

void schedule(const GroupedKernel& kernel, GroupedCall& call, Launches& launches) {
  const kernels::ScheduleGroupsParams params = {call.problem.groups,
                                                table_for(kernel, call, launches)};
  launches.launch(kScheduleGroups, {1}, params, "cuts each expert's rows into blocks");
}

void schedule_and_multiply(const GroupedKernel& kernel, GroupedCall call, const TensorView& out,
                           Launches& launches) {
  schedule(kernel, call, launches);
  multiply_groups(kernel, call, out, launches);
}

}  // namespace

TensorView GroupedCall::plain_tokens() const { return as_batch_of_one(data_of(problem.a)); }

TensorView GroupedCall::plain_weights() const {
  if (sums_rows()) return as_batch_of_one(data_of(problem.b));
  return weights_along(data_of(problem.b), transposed == Transposed::weights ? 2 : 1);
}

kernels::GemmResult GroupedCall::result(const TensorView& out) const {
  const auto global_scale = [&](const Quantized* operand) {
    return operand != nullptr && problem.k > 0 ? operand->global_scale : nullptr;
  };
  return {.data = out.data,
          .row_stride = out.strides[0],
          .element = element_of(out.dtype),
          .tokens = static_cast<int>(out.shape[0]),
          .features = static_cast<int>(problem.n),
          .alpha = 1,
          .factors = {nullptr, global_scale(problem.quantized_a()),
                      global_scale(problem.quantized_b())},
          .bias = problem.bias ? table_of(*problem.bias) : kernels::HeadTable{}};
}

kernels::Groups GroupedCall::groups(BlockShape shape, int tile_features,
                                    const kernels::BlockMatrix& weights) const {
  kernels::Groups groups = {.table = table,
                            .shape = shape,
                            .feature_tiles = ceil_div(static_cast<int>(problem.n), tile_features),
                            .sources = problem.sources,
                            .gating = problem.gating};
  if (sums_rows()) {
    groups.matrix_rows = static_cast<int>(data_of(problem.a).shape[1]);
    groups.matrix_tiles = ceil_div(groups.matrix_rows, shape.height);
  } else if (const Quantized* const b = problem.quantized_b()) {
    groups.scale_stride =
        b->scales.shape[1] * (has_float_scales(b->format)
                                  ? weights.float_layout.row_stride * size_of(DType::float32)
                                  : weights.layout.row_bytes);
    groups.factor_stride = b->global_scale_stride;
  }
  return groups;
}

int64_t GroupedCall::most_blocks(BlockShape shape) const {
  const kernels::RowGroups& groups = problem.groups;
  if (sums_rows()) return groups.experts;
  return std::min(groups.segments(), groups.rows) + groups.rows / shape.height;
}

std::string GroupedKernel::check(Launches& launches, const Kernel* /*beside*/) const {
  return check_grouped(on_gpu(launches), cases(), [&](GroupedCall call, const TensorView& out) {
    call.in_short_parts = true;
    schedule_and_multiply(*this, call, out, launches);
  });
}

void grouped_mm(const GroupedMmProblem& problem, const TensorView& out, Launches& launches) {
  require_16_bits("a", problem.a);
  require_16_bits("b", problem.b);
  GroupedCall call = call_of(problem);
  if (out.size() == 0) return skip_grouped(call, launches);
  const GroupedKernel& exact = choose_grouped(call, launches);
  Ranking<GroupedKernel> ranking = {launches.target(), launches.settings()};
  sm90::rank_fast_grouped(ranking, call, exact);
  const GroupedKernel* const fast = launches.find(ranking);
  schedule(exact, call, launches);
  if (fast != nullptr) {
    kernels::BlockTable* const of_exact = call.table;
    schedule(*fast, call, launches);
    fast->launch(call, out, launches);
    call.table = of_exact;
  }
  multiply_groups(exact, call, out, launches);
}

void weight_gradient(const WeightGradientProblem& problem, const TensorView& db,
                     Launches& launches) {
  require_16_bits("dout", problem.dout);
  if (db.size() == 0) return;
  const GroupedCall call = gradient_call(problem);
  schedule_and_multiply(choose_grouped(call, launches), call, as_one_matrix(db), launches);
}

void moe(const MoeProblem& problem, const TensorView& out, Launches& launches) {
  require_16_bits("x", problem.x);
  const std::optional<Format> format = problem.activation_format;
  GroupedCall up = call_of(problem.up);
  GroupedCall down = call_of(problem.down);
  if (out.size() == 0) return skip_grouped(up, launches);
  if (problem.pairs() == 0) return combine({}, nullptr, problem.weights, out, launches);

  const auto allocate = [&](DType dtype, int64_t rows, int64_t columns) {
    return launches.scratch(dtype, {rows, columns});
  };
  const auto operand_of = [&](const TensorView& values) -> Operand {
    return format ? Operand(room_to_quantize(values, *format, allocate)) : values;
  };
  const TensorView hidden = allocate(out.dtype, problem.pairs(), problem.down.k);
  const TensorView results = allocate(out.dtype, problem.pairs(), problem.down.n);
  int* const rows = scratch_for<int>(2 * problem.pairs(), launches);
  int* const sources = rows + problem.pairs();
  up.problem.a = operand_of(problem.x);
  up.problem.sources = sources;
  down.problem.a = operand_of(hidden);
  const GroupedKernel& up_kernel = choose_grouped(up, launches);
  const GroupedKernel& down_kernel = choose_grouped(down, launches);

  const TensorView& ids = problem.ids;
  kernels::RouteParams params = {
      .ids = {ids.data, 1, ids.dtype == DType::int64},
      .token_stride = ids.strides[0],
      .choice_stride = ids.strides[1],
      .choices = static_cast<int>(problem.choices()),
      .pairs = static_cast<int>(problem.pairs()),
      .experts = problem.up.groups.experts,
      .rows = rows,
      .sources = sources,
      .fills_rest = format == Format::nvfp4,  // for its global scale
      .tables = {table_for(up_kernel, up, launches), table_for(down_kernel, down, launches)}};
  route(params, launches);

  const auto run = [&](const GroupedKernel& kernel, const GroupedCall& call,
                       const TensorView& values, const TensorView& result) {
    if (const Quantized* const codes = call.problem.quantized_a())
      quantize(values, *codes, Rounding::rceil, launches);
    multiply_groups(kernel, call, result, launches);
  };
  run(up_kernel, up, problem.x, hidden);
  run(down_kernel, down, hidden, results);
  combine(results, rows, problem.weights, out, launches);
}

void list_grouped_mm(KernelList& list) {
  sm90::list_grouped(list, false);
  sm80::list_grouped(list, false);
  list.add(kScheduleGroups, kWiden);
  list_quantize(list);
}

void list_weight_gradient(KernelList& list) {
  sm90::list_grouped(list, true);
  sm80::list_grouped(list, true);
  list.add(kScheduleGroups, kGather);
}

void list_moe(KernelList& list) {
  list_grouped_mm(list);
  list.add(kCountRoutes, kRoute, kActivate, kCombineExperts);
}

}  // namespace truetile::gpu
