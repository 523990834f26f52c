// Hopper's GEMM kernels, grouped: their tiles, their ranking and their launch.
#include "ops/gemm/sm90.hpp"

#include <algorithm>
#include <utility>

#include "ops/experts/plan.hpp"

namespace truetile::gpu::sm90 {
namespace {

// The host does not know an expert's rows, only their mean. An MMA is as wide as its block needs,
// so few tiles are enough. Narrow ones have more stages in flight, for when memory is the limit.
enum class Width : std::uint8_t { least, narrow, wide };

constexpr int kMostLeastRows = 12;
constexpr int kMostNarrowRows = 40;
constexpr int kFewestFoldedRows = 96;        // below which memory bounds the exact kernel too
constexpr int kMostRowsFromBothEnds = 1024;  // two runs of larger experts overfill the L2 cache

constexpr int kPanelBytes = 128;

const AuxiliaryKernel kGatherRows({"gather_rows", "experts/rows.cuh", "GatherRows",
                                   "GatherRowsParams", kernels::kRowThreads, nullptr,
                                   dispatch::kSm90});

// Of `tokens` in bytes. With many, this pass and TMA take up to a quarter less time than a GEMM
// that gathers them for each of its tiles.
TensorView gather_rows(const TensorView& tokens, const GroupedMmProblem& problem,
                       Launches& launches) {
  const int64_t bytes = tokens.shape[3];
  const TensorView rows = launches.scratch(DType::uint8, {problem.groups.rows, bytes});
  const kernels::GatherRowsParams params = {.source = static_cast<const kernels::u8*>(tokens.data),
                                            .row_bytes = tokens.strides[1],
                                            .sources = problem.sources,
                                            .result = static_cast<kernels::u8*>(rows.data),
                                            .chunks = rows.size() / kRowAlignment,
                                            .row_chunks = static_cast<int>(bytes / kRowAlignment)};
  launches.launch(kGatherRows, {ceil_div<int64_t>(params.chunks, kernels::kRowThreads)}, params,
                  "puts the tokens in the order of their experts");
  return with_four_axes(rows.data, rows.dtype, rows.shape[0], bytes, bytes);
}

class HopperGrouped final : public GroupedKernel {
 public:
  explicit HopperGrouped(const GemmConfig& config)
      : GroupedKernel({dispatch::kSm90, config.cluster_size == 2}), config(config) {}

  KernelSpec spec() const override { return gemm_spec(config); }

  kernels::BlockShape block_shape(const GroupedCall& call) const override {
    if (by_block()) return {config.rows(), kernels::kWarpgroupRows};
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

  void launch(GroupedCall& call, const TensorView& out, Launches& launches) const override {
    const int depth = config.kernel == Gemm::plain ? kernels::kPlainDepth
                                                   : config.stage_steps() * kernels::kStepDepth;
    kernels::sm90::GemmParams params = {.result = call.result(out),
                                        .tiling = {.tile_columns = config.columns / call.terms(),
                                                   .steps = tiles_over(call.problem.k, depth),
                                                   .splits = 1},
                                        .folding = call.folding,
                                        .part_steps = call.part_steps(out, depth)};
    if (call.problem.k > 0)
      config.kernel == Gemm::plain ? map_plain(call, launches, params)
                                   : map_codes(call, out, launches, params);
    params.groups = groups_of(call, params.weights);
    params.from_both_ends =
        !config.is_narrow() && call.problem.expected_rows < kMostRowsFromBothEnds;
    map_result(call, out, launches, params);
    launches.launch(*this, {ctas(call, launches), Start::early, config.cluster_size}, params);
  }

  std::vector<GroupedCase> cases() const override {
    GroupedCase like = {.a = DType::bfloat16,
                        .b = config.format,
                        .repacked = config.repacked,
                        .transposed = config.transposed};
    if (config.kernel == Gemm::plain) like.a = like.b = dtype_of(config.element);
    if (config.is_fp8()) {
      like.a = folds() ? Format::mxfp8 : Format::fp8_1x128;
      like.tolerance = kFp8Tolerance;
    }
    std::vector<GroupedCase> cases = usual_cases(config.tokens(), like);
    if (folds()) {
      cases[1].gathers = false;
      cases[3].k = cases[2].k;  // in shorter rows, one small value is enough for folding to refuse
    }
    if (config.transposed != Transposed::neither || folds()) return cases;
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
  bool folds() const { return config.kernel == Gemm::folding; }

  kernels::Groups groups_of(const GroupedCall& call, const kernels::BlockMatrix& weights) const {
    return call.groups(block_shape(call),
                       by_block() ? config.columns : config.rows() * config.cluster_size, weights);
  }

  int64_t ctas(const GroupedCall& call, const Launches& launches) const {
    const kernels::Groups groups = groups_of(call, {});
    return config.cluster_size *
           std::min<int64_t>(
               call.most_blocks(groups.shape) * groups.block_tiles(),
               std::max(launches.sms() * config.ctas_per_sm() / config.cluster_size, 1));
  }

  // `tokens` has bytes for elements. Two terms of `term_rows` each are always gathered.
  void map_tokens(const GroupedCall& call, const TensorView& tokens, int term_rows,
                  Launches& launches, kernels::sm90::GemmParams& params) const {
    const bool scattered = call.problem.sources != nullptr;
    if ((scattered && config.is_narrow()) || term_rows > 0) {
      params.gathered = {static_cast<const kernels::u8*>(tokens.data), tokens.strides[1],
                         static_cast<int>(tokens.shape[3]), term_rows};
    } else {
      (by_block() ? params.rows : params.columns).whole =
          launches.tensor_map(scattered ? gather_rows(tokens, call.problem, launches) : tokens,
                              false, config.granule(), kPanelBytes);
    }
  }

  // `weights` is (E, N, 1, bytes), and its experts follow each other without a gap.
  void map_weights(const GroupedCall& call, TensorView weights, Launches& launches,
                   kernels::sm90::GemmParams& params) const {
    const int bytes = config.kernel == Gemm::plain
                          ? kPanelBytes
                          : config.stage_steps() * kernels::step_bytes(config.format);
    const kernels::Gating& gating = call.problem.gating;
    const int n = static_cast<int>(call.problem.n);
    using enum kernels::sm90::Lines;
    params.weight_lines = weights.strides[1] % kPanelBytes != 0 ? shared_by_rows
                          : bytes < kPanelBytes                 ? shared_by_steps
                                                                : read_once;
    runtime::Fetch fetch = {.in_pairs_of_lines = config.is_narrow() && !config.by_warps() &&
                                                 params.weight_lines == read_once &&
                                                 weights.strides[1] / kPanelBytes % 2 == 0};
    params.expert_batches = 1;
    if (by_block()) {
      params.columns.whole = launches.tensor_map(weights, false, config.columns / 2, bytes);
    } else if (!gating.exists()) {
      params.rows = operand_maps(weights, config.rows(), 1, bytes, launches, fetch);
    } else {
      // A batch is a run of gates, whose second head is their ups.
      const int run = config.gate_run();
      const int64_t row = weights.strides[1];
      params.expert_batches = n / (run * gating.stride);
      weights.shape = {(weights.shape[0] - 1) * params.expert_batches + n / (2 * run), run, 2,
                       weights.shape[3]};
      weights.strides = {row * run * gating.stride, row * gating.stride,
                         row * gating.up_distance(n), 1};
      fetch.box_heads = 2;
      fetch.box_batches = config.rows() / (2 * run);
      params.rows.whole = launches.tensor_map(weights, false, run, bytes, fetch);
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
  void map_codes(GroupedCall& call, const TensorView& out, Launches& launches,
                 kernels::sm90::GemmParams& params) const {
    const ScaledMmProblem problem = call.as_dense(data_of(call.problem.a).shape[0]);
    GemmCall dense(problem, out, launches);
    dense.folding = call.folding;
    dense.operands = call.operands;
    params.weights = dense.b;
    params.scale_blocks = dense.scale_blocks();
    TensorView weights = codes_of(dense, dense.b, problem.n);
    weights.shape[0] = call.problem.groups.experts;
    weights.strides[0] = problem.n * dense.b.row_bytes;
    map_weights(call, weights, launches, params);
    if (folds()) {
      params.fold = room_to_fold(dense, 0);
      params.folding = call.folding = dense.folding;
      call.operands = dense.operands;
      params.fold.operands[0].as_repacked = true;
      params.fold.judges = static_cast<kernels::u32>(4 * config.warpgroups * ctas(call, launches));
      launch_fold(params.fold, dense);
      map_tokens(call,
                 with_four_axes(dense.operands, DType::uint8, problem.m, problem.k, problem.k), 0,
                 launches, params);
    } else if (config.is_fp8()) {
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

GemmConfig grouped_plain(kernels::Element element, Transposed transposed, Width width) {
  return with_most_stages(
      {.kernel = Gemm::plain,
       .columns = width != Width::wide && transposed != Transposed::both ? 64 : 256,
       .grouped = true,
       .element = element,
       .transposed = transposed});
}

GemmConfig grouped_wide(Format format, bool repacked, Width width) {
  const int narrow = width == Width::least && is_fp4(format) ? 32 : 64;
  const int wide = has_float_scales(format) ? 128 : 256;
  return wide_gemm(format, repacked, width == Width::wide ? wide : narrow, 2, true);
}

GemmConfig grouped_fp8(bool by_block, Width width) {
  const int wide = by_block ? 256 : 128;
  return with_most_stages(
      {.kernel = by_block && width == Width::wide ? Gemm::by_block : Gemm::by_column,
       .format = Format::fp8_1x128,
       .columns = width == Width::wide ? wide : 64,
       .grouped = true});
}

GemmConfig grouped_folding() {
  return with_most_stages({.kernel = Gemm::folding,
                           .format = Format::mxfp4,
                           .repacked = true,
                           .columns = 288,
                           .grouped = true});
}

GemmConfig grouped_config(const GroupedCall& call, Width width) {
  const Quantized* const b = call.problem.quantized_b();
  if (b == nullptr)
    return grouped_plain(element_of(data_of(call.problem.b).dtype), call.transposed, width);
  if (has_float_scales(b->format) && call.problem.quantized_a() != nullptr)
    return grouped_fp8(b->format != Format::fp8_1x128, width);
  return grouped_wide(b->format, b->repacked, width);
}

// Pairs gain 3% with 16-bit weights on an H100, and nothing with quantised ones.
bool has_pair(const GemmConfig& config) {
  return config.kernel == Gemm::plain && config.columns == kPairedColumns;
}

}  // namespace

void rank_grouped(Ranking<GroupedKernel>& ranking, const GroupedCall& call) {
  const int64_t rows = call.problem.expected_rows * call.terms();
  const Width width = rows <= kMostLeastRows    ? Width::least
                      : rows <= kMostNarrowRows ? Width::narrow
                                                : Width::wide;
  const GemmConfig best = grouped_config(call, width);
  constexpr std::string_view kReason = "the tile that suits an expert's rows";
  if (has_pair(best)) ranking.add(variant_of<HopperGrouped>(in_pairs(best)), kReason);
  ranking.add(variant_of<HopperGrouped>(best), kReason);
  const GemmConfig other = grouped_config(call, width == Width::wide ? Width::narrow : Width::wide);
  if (other != best) ranking.add(variant_of<HopperGrouped>(other), "another tile");
}

void rank_fast_grouped(Ranking<GroupedKernel>& ranking, const GroupedCall& call,
                       const GroupedKernel& exact) {
  const GroupedMmProblem& problem = call.problem;
  const Quantized* const b = problem.quantized_b();
  if (!problem.fast || problem.quantized_a() == nullptr || b == nullptr ||
      b->format != Format::mxfp4 || !b->repacked || problem.k == 0 ||
      problem.k > kMostFoldedDepth || problem.expected_rows < kFewestFoldedRows)
    return;
  ranking.add(variant_of<HopperGrouped>(grouped_folding()),
              "fast; folding pays at this size, if the values allow it",
              &exact.traits.family == &dispatch::kSm90
                  ? ""
                  : "it needs one of Hopper's exact kernels behind it");
}

void list_grouped(KernelList& list, bool sums_rows) {
  const auto add = [&](const GemmConfig& config) {
    list.add(variant_of<HopperGrouped>(config));
    if (has_pair(config)) list.add(variant_of<HopperGrouped>(in_pairs(config)));
  };
  for (const Width width : {Width::least, Width::narrow, Width::wide}) {
    for (const kernels::Element element : kHalves) {
      for (const Transposed transposed : transpositions(sums_rows))
        add(grouped_plain(element, transposed, width));
    }
    if (sums_rows) continue;
    for (const bool by_block : {false, true}) add(grouped_fp8(by_block, width));
    for (const Format format : kKernelFormats) {
      add(grouped_wide(format, false, width));
      if (kernels::can_repack(format)) add(grouped_wide(format, true, width));
    }
  }
  if (!sums_rows) list.add(variant_of<HopperGrouped>(grouped_folding()), kFold, kGatherRows);
}

}  // namespace truetile::gpu::sm90
