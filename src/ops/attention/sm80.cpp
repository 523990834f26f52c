// The portable attention kernels, which run on every GPU from Ampere on.
#include <algorithm>

#include "dispatch/config_source.hpp"
#include "ops/attention/plan.hpp"

namespace truetile::gpu::sm80 {
namespace {

using kernels::Element;
using kernels::sm80::BackwardConfig;
using kernels::sm80::ForwardConfig;
using kernels::sm80::Shape;

struct DkdvTile {
  Shape shape;
  bool in_two_walks = false;
};

struct Tiles {
  Shape forward;
  Shape dq;
  DkdvTile dkdv;
  std::optional<DkdvTile> fused = {};
  int fused_from_keys = 0;  // seen by the average query
};

// As {head_dim, value_dim, warps, strips, block_columns, stages, parts}. Measured on an H100, among
// those that spill on no architecture. The forward tile at 192/128 is that of 192, since two strips
// spill.
// clang-format off
constexpr Tiles kWidestTiles = {.forward = {512, 512, 4, 1, 32, 1, 2}, .dq = {512, 512, 4, 1, 16, 1, 2},
                                .dkdv = {{512, 512, 4, 1, 16, 1, 2}, true}};
constexpr std::array<Tiles, 6> kTiles = {{
    {.forward = {64, 64, 4, 2, 128, 1}, .dq = {64, 64, 4, 2, 48, 2}, .dkdv = {{64, 64, 4, 2, 32, 2}},
     .fused = {{{64, 64, 4, 2, 32, 1}}}, .fused_from_keys = 384},
    {.forward = {128, 128, 4, 2, 48, 1}, .dq = {128, 128, 4, 2, 32, 2}, .dkdv = {{128, 128, 4, 1, 64, 2}},
     .fused = {{{128, 128, 4, 1, 64, 1}}}, .fused_from_keys = 1536},
    {.forward = {192, 128, 4, 1, 96, 1}, .dq = {192, 128, 4, 1, 80, 1}, .dkdv = {{192, 128, 4, 1, 32, 2}}},
    {.forward = {192, 192, 4, 1, 96, 1}, .dq = {192, 192, 4, 1, 64, 1}, .dkdv = {{192, 192, 4, 1, 32, 2}},
     .fused = {{{192, 192, 8, 1, 32, 2}}}, .fused_from_keys = 384},
    {.forward = {256, 256, 4, 1, 64, 1}, .dq = {256, 256, 4, 1, 32, 1}, .dkdv = {{256, 256, 4, 1, 32, 1}, true},
     .fused = {{{256, 256, 8, 1, 64, 1}, true}}, .fused_from_keys = 384},
    kWidestTiles,
}};
// clang-format on

// For sequences that would leave most of a usual tile empty. Many CTAs of one or two warps share an
// SM, and memory bounds them, so they serve on Hopper too.
struct ShortTiles {
  Shape forward;
  Shape backward;
  int most_forward_rows;  // of a typical sequence, on either side
  int most_backward_rows;
};

constexpr std::array<ShortTiles, 6> kShortTiles = {{
    {{64, 64, 1, 1, 16, 1}, {64, 64, 1, 1, 16, 1}, 16, 16},
    {{32, 32, 2, 1, 32, 2}, {64, 64, 2, 1, 32, 1}, 64, 48},
    {{64, 64, 2, 1, 16, 2}, {64, 64, 2, 1, 32, 1}, 32, 48},
    {{64, 64, 1, 2, 32, 1}, {64, 64, 2, 1, 32, 1}, 64, 48},
    {{128, 128, 1, 1, 16, 1}, {128, 128, 1, 1, 16, 1}, 16, 16},
    {{128, 128, 2, 1, 16, 2}, {128, 128, 2, 1, 32, 1}, 48, 32},
}};

// For a mask or a bias. Rows and columns divide a block of the mask, and a warp keeps one strip.
constexpr std::array<Tiles, 4> kMaskedTiles = {{
    {.forward = {64, 64, 4, 1, 128, 1},
     .dq = {64, 64, 4, 1, 64, 2},
     .dkdv = {{64, 64, 4, 1, 64, 2}}},
    {.forward = {128, 128, 4, 1, 64, 1},
     .dq = {128, 128, 4, 1, 64, 1},
     .dkdv = {{128, 128, 4, 1, 32, 1}}},
    {.forward = {256, 256, 4, 1, 32, 1},
     .dq = {256, 256, 4, 1, 32, 1},
     .dkdv = {{256, 256, 4, 1, 32, 1}, true}},
    kWidestTiles,
}};

constexpr std::string_view kMaskedReason = "it takes masks and biases";
constexpr std::string_view kShortReason = "a small tile, for such short sequences";

AttentionVariant attention_variant(const auto& config) {
  return {.element = config.element,
          .head_dim = config.shape.head_dim,
          .value_dim = config.shape.value_dim,
          .dropout = config.dropout,
          .chooses_scores = true,
          .masked = config.masked,
          .dense_bias = config.masked,
          .relative_bias = config.masked};
}

KernelSpec spec_of(const auto& config, const char* name, const char* file, const char* pass) {
  return {
      .name = text("sm80_attention_", name, "_", short_name(config.element), name_of(config.shape),
                   config.masked ? "_masked" : "", config.dropout ? "_dropout" : ""),
      .header = text("attention/sm80_", file, ".cuh"),
      .type = text("sm80::Attention", pass, "<sm80::", pass, "Config", source_of(config), ">"),
      .params = text("sm80::", pass, "Params"),
      .threads = config.shape.threads(),
      .shared_bytes = config.shared_bytes()};
}

class Forward final : public ForwardKernel {
 public:
  explicit Forward(const ForwardConfig& config)
      : ForwardKernel({dispatch::kPortable}, attention_variant(config)), config(config) {}

  KernelSpec spec() const override { return spec_of(config, "forward", "forward", "Forward"); }

  void launch(const AttentionProblem& problem, const AttentionInputs& inputs,
              const AttentionOutputs& outputs, Launches& launches) const override {
    const kernels::sm80::ForwardParams params = {
        rows_of(problem, inputs.q), rows_of(problem, inputs.k), rows_of(problem, inputs.v),
        rows_of(problem, outputs.out)};
    launch_with(params, modifies_scores(problem), {false, config.shape.rows(), 1, false}, problem,
                outputs, launches);
  }

  const ForwardConfig config;
};

class Backward final : public BackwardKernel {
 public:
  explicit Backward(const BackwardConfig& config)
      : BackwardKernel({dispatch::kPortable}, attention_variant(config),
                       {.gives = {config.fused || !config.rows_are_keys, config.rows_are_keys},
                        .tile = {config.rows_are_keys, config.shape.rows(), 1, false},
                        .sums_in_quads = true}),
        config(config) {}

  KernelSpec spec() const override {
    const char* const name = config.rows_are_keys ? "backward_dkdv" : "backward_dq";
    return spec_of(config, config.fused ? "backward_fused" : name, "backward", "Backward");
  }

  void launch(const BackwardCall& call, Launches& launches) const override {
    const auto rows = [&](const Pair& pair) {
      return kernels::sm80::RowPair{rows_of(call.problem, pair.head),
                                    rows_of(call.problem, pair.value)};
    };
    const kernels::sm80::BackwardParams params = {
        rows(call.resident), rows(call.streamed), rows(call.gradients),
        rows_of<float>(call.problem, call.query_sums.value_or(TensorView{}))};
    launch_with(params, call, launches);
  }

  const BackwardConfig config;
};

// With dropout, a warp has registers for one strip.
Shape shape_for(Shape shape, bool dropout) {
  if (dropout && shape.strips > 1) return {shape.head_dim, shape.value_dim, shape.warps, 1, 48, 2};
  return shape;
}

const Forward& forward(const Tiles& tiles, Element element, bool dropout, bool masked = false) {
  return variant_of<Forward>(
      ForwardConfig{element, shape_for(tiles.forward, dropout), dropout, masked});
}

const Backward& dq(const Tiles& tiles, Element element, bool dropout, bool masked = false) {
  return variant_of<Backward>(BackwardConfig{.element = element,
                                             .shape = shape_for(tiles.dq, dropout),
                                             .dropout = dropout,
                                             .masked = masked});
}

const Backward& dkdv(const Tiles& tiles, Element element, bool dropout, bool masked = false) {
  const auto& [shape, in_two_walks] = tiles.dkdv;
  return variant_of<Backward>(
      BackwardConfig{.element = element,
                     .shape = shape_for(shape, dropout),
                     .rows_are_keys = true,
                     .in_two_walks = in_two_walks || (dropout && shape.value_dim > 128),
                     .dropout = dropout,
                     .masked = masked});
}

// Before sm_90 a thread adds one float at a time, and only some later GPUs have Hopper's shared
// memory.
const Backward* fused(const Tiles& tiles, Element element, const dispatch::Target& target) {
  if (!tiles.fused || target.code_arch() < 90) return nullptr;
  const BackwardConfig config = {element, tiles.fused->shape, true, tiles.fused->in_two_walks,
                                 true};
  const bool roomy =
      target.ptx_arch == 0 && (target.arch == 90 || target.arch == 100 || target.arch == 103);
  if (!roomy && config.shared_bytes() > kernels::kPortableSharedBytes) return nullptr;
  return &variant_of<Backward>(config);
}

// Those of the smallest dims that hold the problem's.
const Tiles& tiles_of(const AttentionProblem& problem) {
  const auto all = problem.masking ? std::span<const Tiles>(kMaskedTiles) : kTiles;
  return *std::ranges::find_if(all, [&](const Tiles& tiles) {
    return tiles.forward.head_dim >= problem.shape.head_dim &&
           tiles.forward.value_dim >= problem.shape.value_dim;
  });
}

// Calls `add(element, dropout)` for each variant that the tiles have.
void for_each_variant(const Tiles& tiles, auto add) {
  for (const Element element : kHalves) {
    add(element, false);
    if (tiles.forward.head_dim <= kMostDropoutDim) add(element, true);
  }
}

// Null unless the sequences are short.
const ShortTiles* short_tiles(const AttentionProblem& problem, const Settings& settings,
                              int ShortTiles::* most_rows) {
  if (problem.dropout || settings.two_cta == TwoCta::on) return nullptr;
  if (problem.packed && settings.batch_invariant) return nullptr;
  const kernels::Band band = typical_band(problem);
  const auto* const found = std::ranges::find_if(kShortTiles, [&](const ShortTiles& tiles) {
    return std::max(problem.shape.head_dim, problem.shape.value_dim) <= tiles.forward.head_dim &&
           std::max(band.queries, band.keys) <= tiles.*most_rows;
  });
  return found != kShortTiles.end() ? found : nullptr;
}

const Forward& short_forward(const ShortTiles& tiles, Element element) {
  return variant_of<Forward>(ForwardConfig{element, tiles.forward});
}

const Backward& short_backward(const ShortTiles& tiles, Element element, bool rows_are_keys) {
  return variant_of<Backward>(BackwardConfig{element, tiles.backward, rows_are_keys});
}

void rank_short_backward(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem,
                         bool rows_are_keys) {
  if (const auto* tiles = short_tiles(problem, ranking.settings, &ShortTiles::most_backward_rows))
    ranking.add(short_backward(*tiles, element_of(problem.dtype), rows_are_keys), kShortReason);
}

void rank_masked(auto& ranking, const AttentionProblem& problem, auto kernel_of) {
  ranking.add(
      kernel_of(tiles_of(problem), element_of(problem.dtype), problem.dropout.has_value(), true),
      kMaskedReason);
}

}  // namespace

void rank_masked_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  rank_masked(ranking, problem, forward);
}

void rank_masked_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  rank_masked(ranking, problem, dkdv);
}

void rank_masked_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  rank_masked(ranking, problem, dq);
}

void list_masked(KernelList& list) {
  for (const Tiles& tiles : kMaskedTiles) {
    for_each_variant(tiles, [&](Element element, bool dropout) {
      list.add(forward(tiles, element, dropout, true), dq(tiles, element, dropout, true),
               dkdv(tiles, element, dropout, true));
    });
  }
}

void rank_short_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  if (const auto* tiles = short_tiles(problem, ranking.settings, &ShortTiles::most_forward_rows))
    ranking.add(short_forward(*tiles, element_of(problem.dtype)), kShortReason);
}

void rank_short_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  rank_short_backward(ranking, problem, true);
}

void rank_short_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  rank_short_backward(ranking, problem, false);
}

std::string name_of(const Shape& shape) {
  return text("_d", shape.head_dim, "_v", shape.value_dim, "_", shape.rows(), "x",
              shape.block_columns);
}

void rank_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  ranking.add(forward(tiles_of(problem), element_of(problem.dtype), problem.dropout.has_value()),
              dispatch::kPortableReason);
}

void rank_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  const Tiles& tiles = tiles_of(problem);
  const Element element = element_of(problem.dtype);
  if (!problem.deterministic && !problem.dropout && problem.shape.keys <= kMostFusedKeys &&
      mean_width(typical_band(problem)) >= tiles.fused_from_keys) {
    if (const Backward* const kernel = fused(tiles, element, ranking.target))
      ranking.add(*kernel, dispatch::kPortableReason);
  }
  ranking.add(dkdv(tiles, element, problem.dropout.has_value()), dispatch::kPortableReason);
}

void rank_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  ranking.add(dq(tiles_of(problem), element_of(problem.dtype), problem.dropout.has_value()),
              dispatch::kPortableReason);
}

void list_forward(KernelList& list) {
  for (const Tiles& tiles : kTiles) {
    for_each_variant(
        tiles, [&](Element element, bool dropout) { list.add(forward(tiles, element, dropout)); });
  }
  for (const ShortTiles& tiles : kShortTiles) {
    for (const Element element : kHalves) list.add(short_forward(tiles, element));
  }
}

void list_backward(KernelList& list) {
  for (const Tiles& tiles : kTiles) {
    for_each_variant(tiles, [&](Element element, bool dropout) {
      list.add(dq(tiles, element, dropout), dkdv(tiles, element, dropout));
      if (const Backward* const kernel = fused(tiles, element, list.target))
        list.add(*kernel, kRoundSums);
    });
  }
  for (const ShortTiles& tiles : kShortTiles) {
    for (const Element element : kHalves)
      list.add(short_backward(tiles, element, false), short_backward(tiles, element, true));
  }
}

}  // namespace truetile::gpu::sm80
