// Hopper's GEMM kernels, grouped: their tiles, their ranking and their launch.
#include "ops/gemm/sm90.hpp"

#include <algorithm>
#include <utility>

#include "ops/experts/plan.hpp"

namespace truetile::gpu::sm90 {
namespace {

// The host does not know an expert's rows, only their mean. An MMA is as wide as its block needs,
// so two tiles are enough: the narrow one has more stages in flight, for when memory is the limit.
constexpr int kNarrowTokens = 64;
constexpr int kMostNarrowRows = 40;
constexpr int kFewestPairedRows = 1024;  // by_block, whose pairs have blocks of twice the height

constexpr int kPanelBytes = 128;

class HopperGrouped final : public GroupedKernel {
 public:
  explicit HopperGrouped(const GemmConfig& config)
      : GroupedKernel({dispatch::kSm90, config.cluster_size == 2}), config(config) {}

  KernelSpec spec() const override { return gemm_spec(config); }

  kernels::BlockShape block_shape(const GroupedCall& call) const override {
    if (by_block()) return {config.rows() * config.cluster_size, config.granule()};
    return {config.columns / call.terms(), config.granule() / call.terms()};
  }

  // In halves, a tile's gates must share their tile of scales, and so must its ups.
  bool gates(const GroupedCall& call) const override {
    const GroupedMmProblem& problem = call.problem;
    if (call.transposed != Transposed::neither || problem.k == 0) return false;
    const bool in_halves = problem.gating.in_halves();
    if (by_block()) return in_halves && problem.columns() % config.gate_run() == 0;
    return !in_halves || !config.repacked || problem.columns() % (config.rows() / 2) == 0;
  }

  void launch(const GroupedCall& call, const TensorView& out, Launches& launches) const override {
    const int depth = config.kernel == Gemm::plain ? kernels::kPlainDepth : kernels::kStepDepth;
    kernels::sm90::GemmParams params = {
        .result = call.result(out),
        .tiling = {.tile_columns = config.columns / call.terms(),
                   .steps = tiles_over(call.problem.k, depth),
                   .splits = 1,
                   .counter = config.columns > kNarrowTokens ? &call.table->counter : nullptr},
        .part_steps = call.part_steps(out, depth)};
    if (call.problem.k > 0)
      config.kernel == Gemm::plain ? map_plain(call, launches, params)
                                   : map_codes(call, out, launches, params);
    params.groups = call.groups(block_shape(call),
                                by_block() ? config.columns : config.rows() * config.cluster_size,
                                params.weights);
    map_result(call, out, launches, params);
    const int64_t clusters =
        std::min<int64_t>(call.most_blocks(params.groups.shape) * params.groups.block_tiles(),
                          std::max(launches.sms() / config.cluster_size, 1));
    launches.launch(*this, {clusters * config.cluster_size, Start::early, config.cluster_size},
                    params);
  }

  std::vector<GroupedCase> cases() const override {
    GroupedCase like = {.a = DType::bfloat16,
                        .b = config.format,
                        .repacked = config.repacked,
                        .transposed = config.transposed};
    if (config.kernel == Gemm::plain) like.a = like.b = dtype_of(config.element);
    if (config.is_fp8()) {
      like.a = Format::fp8_1x128;
      like.tolerance = kFp8Tolerance;
    }
    std::vector<GroupedCase> cases = usual_cases(config.tokens(), like);
    if (config.transposed != Transposed::neither) return cases;
    for (const int stride : {1, 2}) {
      GroupedCase gated = cases[stride];
      gated.gate_stride = by_block() ? 1 : stride;
      gated.n = by_block() ? 512 : config.repacked && stride == 1 ? 384 : 272;
      gated.out = stride == 1 ? DType::bfloat16 : DType::float16;
      gated.layout = kernels::RowLayout::offsets;
      gated.tolerance *= 4;  // of a product of two sums
      cases.push_back(gated);
    }
    for (GroupedCase& each : cases) {
      if (by_block() && each.b == decltype(each.b){Format::fp8_1x128}) each.b = Format::fp8_128x128;
    }
    return cases;
  }

  const GemmConfig config;

 private:
  bool by_block() const { return config.kernel == Gemm::by_block; }

  // `tokens` has bytes for elements. Two terms of `term_rows` each are always gathered.
  void map_tokens(const GroupedCall& call, const TensorView& tokens, int term_rows,
                  Launches& launches, kernels::sm90::GemmParams& params) const {
    if (call.problem.sources != nullptr || term_rows > 0) {
      params.gathered = {static_cast<const kernels::u8*>(tokens.data), tokens.strides[1],
                         static_cast<int>(tokens.shape[3]), term_rows};
    } else {
      (by_block() ? params.rows : params.columns).whole =
          launches.tensor_map(tokens, false, config.granule(), kPanelBytes);
    }
  }

  // `weights` is (E, N, 1, bytes), and its experts follow each other without a gap.
  void map_weights(const GroupedCall& call, TensorView weights, Launches& launches,
                   kernels::sm90::GemmParams& params) const {
    const int bytes =
        config.kernel == Gemm::plain ? kPanelBytes : kernels::step_bytes(config.format);
    const kernels::Gating& gating = call.problem.gating;
    const int n = static_cast<int>(call.problem.n);
    params.expert_batches = 1;
    if (by_block()) {
      params.columns.whole = launches.tensor_map(weights, false, config.columns / 2, bytes);
    } else if (!gating.exists()) {
      params.rows = operand_maps(weights, config.rows(), 1, bytes, launches);
    } else {
      // A batch is a run of gates, whose second head is their ups.
      const int run = config.gate_run();
      const int64_t row = weights.strides[1];
      params.expert_batches = n / (run * gating.stride);
      weights.shape = {(weights.shape[0] - 1) * params.expert_batches + n / (2 * run), run, 2,
                       weights.shape[3]};
      weights.strides = {row * run * gating.stride, row * gating.stride,
                         row * gating.up_distance(n), 1};
      params.rows.whole = launches.tensor_map(
          weights, false, run, bytes, {.box_heads = 2, .box_batches = config.rows() / (2 * run)});
    }
  }

  void map_plain(const GroupedCall& call, Launches& launches,
                 kernels::sm90::GemmParams& params) const {
    const auto squares_of = [&](const TensorView& view) {
      return launches.tensor_map(view, call.sums_rows(), kernels::kPlainDepth,
                                 kernels::kPlainDepth);
    };
    if (call.transposed == Transposed::neither) {
      map_weights(call, in_bytes(call.plain_weights()), launches, params);
    } else {
      params.rows.whole = squares_of(call.plain_weights());
    }
    if (call.sums_rows()) {
      params.columns.whole = squares_of(call.plain_tokens());
    } else {
      map_tokens(call, in_bytes(call.plain_tokens()), 0, launches, params);
    }
  }

  // Activations are widened before they are gathered, which is k times less work.
  void map_codes(const GroupedCall& call, const TensorView& out, Launches& launches,
                 kernels::sm90::GemmParams& params) const {
    const ScaledMmProblem problem = call.as_dense(data_of(call.problem.a).shape[0]);
    GemmCall dense(problem, out, launches);
    params.weights = dense.b;
    params.scale_blocks = dense.scale_blocks();
    TensorView weights = codes_of(dense, dense.b, problem.n);
    weights.shape[0] = call.problem.groups.experts;
    weights.strides[0] = problem.n * dense.b.row_bytes;
    map_weights(call, weights, launches, params);
    if (config.is_fp8()) {
      params.activations = dense.a;
      params.scale_steps = scale_steps_of(dense);
      map_tokens(call, codes_of(dense, dense.a, problem.m), 0, launches, params);
    } else {
      map_tokens(call, in_bytes(in_bfloat16(dense)),
                 call.terms() > 1 ? static_cast<int>(problem.m) : 0, launches, params);
    }
  }

  void map_result(const GroupedCall& call, const TensorView& out, Launches& launches,
                  kernels::sm90::GemmParams& params) const {
    const TensorView view =
        with_four_axes(out.data, out.dtype, out.shape[0], out.shape[1], out.strides[0]);
    params.result_is_mapped = out.dtype != DType::float32 && runtime::tma_can_address(view);
    if (!params.result_is_mapped) return;
    const bool halved = call.problem.gating.exists() && !by_block();
    params.result_map =
        launches.tensor_map(view, true, by_block() ? kernels::kWarpRows : config.stored_tokens(),
                            kernels::kWarpgroupRows / (halved ? 2 : 1));
  }

  static TensorView in_bytes(TensorView view) {
    const int size = size_of(std::exchange(view.dtype, DType::uint8));
    view.shape[3] *= size;
    for (int axis = 0; axis < 3; ++axis) view.strides[axis] *= size;
    return view;
  }
};

GemmConfig grouped_plain(kernels::Element element, Transposed transposed, bool narrow) {
  return with_most_stages(
      {.kernel = Gemm::plain,
       .columns = narrow && transposed != Transposed::both ? kNarrowTokens : 256,
       .grouped = true,
       .element = element,
       .transposed = transposed});
}

GemmConfig grouped_wide(Format format, bool repacked, bool narrow) {
  const int wide = has_float_scales(format) ? 128 : 256;
  return wide_gemm(format, repacked, narrow ? kNarrowTokens : wide, 2, true);
}

GemmConfig grouped_fp8(bool by_block, bool narrow) {
  return with_most_stages({.kernel = by_block && !narrow ? Gemm::by_block : Gemm::by_column,
                           .format = Format::fp8_1x128,
                           .columns = narrow     ? kNarrowTokens
                                      : by_block ? 256
                                                 : 128,
                           .grouped = true});
}

GemmConfig grouped_config(const GroupedCall& call, bool narrow) {
  const Quantized* const b = call.problem.quantized_b();
  if (b == nullptr)
    return grouped_plain(element_of(data_of(call.problem.b).dtype), call.transposed, narrow);
  if (has_float_scales(b->format) && call.problem.quantized_a() != nullptr)
    return grouped_fp8(b->format != Format::fp8_1x128, narrow);
  return grouped_wide(b->format, b->repacked, narrow);
}

bool has_pair(const GemmConfig& config) {
  return config.columns == kPairedColumns && (config.kernel != Gemm::wide || config.repacked);
}

// Gathered columns cannot be shared.
bool grouped_pair_pays(const GroupedCall& call, const GemmConfig& config) {
  if (config.kernel == Gemm::by_block) return call.problem.expected_rows >= kFewestPairedRows;
  return call.problem.sources == nullptr && call.terms() == 1;
}

}  // namespace

void rank_grouped(Ranking<GroupedKernel>& ranking, const GroupedCall& call) {
  const bool narrow = call.problem.expected_rows * call.terms() <= kMostNarrowRows;
  const GemmConfig best = grouped_config(call, narrow);
  constexpr std::string_view kReason = "the tile that suits an expert's rows";
  if (has_pair(best) && (ranking.settings.two_cta == TwoCta::on || grouped_pair_pays(call, best)))
    ranking.add(variant_of<HopperGrouped>(in_pairs(best)), kReason);
  ranking.add(variant_of<HopperGrouped>(best), kReason);
  if (const GemmConfig other = grouped_config(call, !narrow); other != best)
    ranking.add(variant_of<HopperGrouped>(other), "the other tile");
}

void list_grouped(KernelList& list, bool sums_rows) {
  const auto add = [&](const GemmConfig& config) {
    list.add(variant_of<HopperGrouped>(config));
    if (has_pair(config)) list.add(variant_of<HopperGrouped>(in_pairs(config)));
  };
  for (const bool narrow : {true, false}) {
    for (const kernels::Element element : kHalves) {
      for (const Transposed transposed : transpositions(sums_rows))
        add(grouped_plain(element, transposed, narrow));
    }
    if (sums_rows) continue;
    for (const bool by_block : {false, true}) add(grouped_fp8(by_block, narrow));
    for (const Format format : kKernelFormats) {
      add(grouped_wide(format, false, narrow));
      if (kernels::can_repack(format)) add(grouped_wide(format, true, narrow));
    }
  }
}

}  // namespace truetile::gpu::sm90
