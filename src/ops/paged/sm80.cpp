// The portable kernel for paged attention: its tiles and its launch.
#include <algorithm>

#include "dispatch/config_source.hpp"
#include "ops/paged/plan.hpp"

namespace truetile::gpu::sm80 {
namespace {

using kernels::Element;
using kernels::sm80::PagedConfig;
using kernels::sm80::Shape;

struct PagedTiles {
  Shape usual;
  std::optional<Shape> decode = {};  // where a warp's second strip would only multiply zeros
};

// As {head_dim, value_dim, warps, strips, block_columns, stages}. Measured on an H100, among those
// that spill on no architecture.
constexpr std::array<PagedTiles, 5> kPagedTiles = {{
    {{64, 64, 4, 2, 64, 3}},
    {{128, 128, 4, 2, 32, 4}, {{128, 128, 4, 1, 64, 2}}},
    {{192, 128, 4, 1, 64, 1}},
    {{192, 192, 4, 1, 64, 1}},
    {{256, 256, 4, 1, 64, 1}},
}};

// For many decodes under a short window. A work tile is then all latency, which many CTAs on each
// SM hide, so this one serves on Hopper too. At dim 128 it would lose there.
constexpr Shape kShortPagedTile = {64, 64, 2, 1, 32, 2};
constexpr int kShortCtasAtOnce = 8;

class Paged final : public PagedKernel {
 public:
  explicit Paged(const PagedConfig& config) : PagedKernel({dispatch::kPortable}), config(config) {}

  KernelSpec spec() const override {
    const auto& forward = config.forward;
    return {.name = text("sm80_paged_attention_", short_name(forward.element),
                         config.fp8 ? "_e4m3" : "", name_of(forward.shape)),
            .header = "paged/sm80_attention.cuh",
            .type = text("sm80::PagedAttention<sm80::PagedConfig", source_of(config), ">"),
            .params = "PagedParams",
            .threads = forward.shape.threads(),
            .shared_bytes = forward.shared_bytes()};
  }

  PagedDivision divide(const PagedProblem& problem, int sms) const override {
    const int ctas = config.forward.shape == kShortPagedTile ? kShortCtasAtOnce : kCtasAtOnce;
    return divide_paged(problem, config.tile(), config.tile().rows, true, ctas * sms);
  }

  void launch(const PagedProblem& problem, const AttentionOutputs& outputs,
              const PagedDivision& division, Launches& launches) const override {
    const bool biased = modifies_scores(problem.attention, problem.k_scale.constant);
    launch_and_merge(*this, paged_params(problem, outputs, division, 1, biased, launches), division,
                     launches);
  }

  std::string check(Launches& launches, const Kernel* /*beside*/) const override {
    const Shape& shape = config.forward.shape;
    return first_fault(std::array{false, true}, [&](bool modifies_scores) {
      return check_as({dtype_of(config.forward.element), config.fp8, shape.head_dim,
                       shape.value_dim, modifies_scores},
                      launches);
    });
  }

  const PagedConfig config;
};

const Paged& paged(const Shape& shape, Element element, bool fp8) {
  return variant_of<Paged>(PagedConfig{{element, shape}, fp8});
}

}  // namespace

void rank_short_paged(Ranking<PagedKernel>& ranking, const PagedProblem& problem) {
  const AttentionShape& shape = problem.attention.shape;
  constexpr int64_t kMostKeys = 160;
  constexpr int64_t kFewestTilesPerSm = 5;
  if (problem.num_splits > 0 ||
      std::max(shape.head_dim, shape.value_dim) > kShortPagedTile.head_dim ||
      problem.requests * shape.kv_heads < kFewestTilesPerSm * ranking.target.sms ||
      most_seen_keys(problem) > kMostKeys ||
      !likely_one_tile_each(problem, {kShortPagedTile.rows(), kShortPagedTile.block_columns}))
    return;
  ranking.add(paged(kShortPagedTile, element_of(problem.attention.dtype),
                    problem.k.dtype == DType::float8_e4m3fn),
              "a small tile, for many decodes that see few keys");
}

void rank_paged(Ranking<PagedKernel>& ranking, const PagedProblem& problem) {
  const AttentionShape& shape = problem.attention.shape;
  const PagedTiles& tiles = *std::ranges::find_if(kPagedTiles, [&](const PagedTiles& each) {
    return each.usual.head_dim >= shape.head_dim && each.usual.value_dim >= shape.value_dim;
  });
  // With fixed splits, the other requests must have no say in a request's kernel.
  const int64_t rows = shape.batch * shape.queries * shape.heads / shape.kv_heads;
  const bool decodes =
      tiles.decode && problem.num_splits == 0 && rows <= problem.requests * tiles.decode->rows();
  ranking.add(paged(decodes ? *tiles.decode : tiles.usual, element_of(problem.attention.dtype),
                    problem.k.dtype == DType::float8_e4m3fn),
              dispatch::kPortableReason);
}

void list_paged(KernelList& list, bool fp8) {
  for (const auto& [usual, decode] : kPagedTiles) {
    for (const Element element : kHalves)
      list.add(paged(usual, element, fp8), paged(decode.value_or(usual), element, fp8));
  }
  for (const Element element : kHalves) list.add(paged(kShortPagedTile, element, fp8));
}

}  // namespace truetile::gpu::sm80
