// The portable kernel for paged attention: its tiles and its launch.
#include <algorithm>

#include "dispatch/config_source.hpp"
#include "ops/paged/plan.hpp"

namespace truetile::gpu::sm80 {
namespace {

using kernels::Element;
using kernels::sm80::DecodeConfig;
using kernels::sm80::PagedConfig;
using kernels::sm80::Shape;

struct PagedTiles {
  Shape usual;
  std::optional<Shape> decode = {};  // where a warp's second strip would only multiply zeros
};

// As {head_dim, value_dim, warps, strips, block_columns, stages, parts}. Measured on an H100, among
// those that spill on no architecture.
constexpr std::array<PagedTiles, 6> kPagedTiles = {{
    {{64, 64, 4, 2, 64, 3}},
    {{128, 128, 4, 2, 32, 4}, {{128, 128, 4, 1, 64, 2}}},
    {{192, 128, 4, 1, 64, 1}},
    {{192, 192, 4, 1, 64, 1}},
    {{256, 256, 4, 1, 64, 1}},
    {{512, 512, 4, 1, 32, 1, 2}},
}};

// As {element, fp8, dim, strips, warps, stages, ctas_per_sm}. Measured on an H200. The first that
// fits a call serves it, or the next of its kind if that lets more work tiles run at once. Where a
// thread needs over 128 registers, three warps still let four CTAs share an SM.
constexpr auto kDecodeTiles = std::to_array<DecodeConfig>({
    {{}, false, 64, 1, 4, 3, 4},
    {{}, false, 64, 1, 2, 3, 8},
    {{}, false, 64, 2, 3, 3, 4},
    {{}, false, 128, 1, 4, 3, 2},
    {{}, false, 128, 1, 2, 3, 4},
    {{}, true, 64, 1, 4, 3, 4},
    {{}, true, 128, 1, 3, 3, 4},
});

// The splits of each request under the static schedule, or 0 if that does not suit the problem. It
// suits requests that are short or equally long. An SM's cp.async moves at most 36 GB/s on an H200,
// so all SMs need about the same load, and enough warps.
int static_splits(const PagedProblem& problem, const DecodeConfig& config, int sms) {
  constexpr int64_t kMostTiles = 1 << 20;
  constexpr int64_t kMostRaggedRequests = 1024;  // each worker checks all their offsets
  constexpr int64_t kMostSplits = 128;           // which the merge reads in one round trip
  constexpr int64_t kFewestSplitKeys = 128;
  const int64_t tiles = problem.requests * problem.attention.shape.kv_heads;
  const int64_t keys = most_seen_keys(problem);
  if (problem.num_splits > 0 || problem.key_offsets || tiles == 0 || tiles > kMostTiles ||
      (problem.query_offsets && problem.requests > kMostRaggedRequests) ||
      !likely_one_tile_each(problem, config.tile()))
    return 0;
  if (keys <= kMostShortKeys) return 1;
  if (problem.has_lengths && problem.requests > 1) return 0;

  const int warps_per_sm = config.dim == 64 ? 12 : 8;
  const int64_t ctas_per_sm =
      config.fp8 ? config.ctas_per_sm : ceil_div(warps_per_sm, config.warps);
  const int64_t most = std::min(keys / kFewestSplitKeys, kMostSplits);
  if (tiles * most <= ctas_per_sm * sms) return static_cast<int>(most);
  const int64_t splits = std::max<int64_t>(ctas_per_sm * sms / tiles, 1);
  const bool level = 10 * tiles * splits >=
                     9 * std::max(round_up<int64_t>(tiles * splits, sms), ctas_per_sm * sms);
  return level ? static_cast<int>(splits) : 0;
}

// What the two kinds of kernel share.
class PortablePaged : public PagedKernel {
 public:
  PortablePaged(const PagedVariant& variant, bool reads_e4m3_queries)
      : PagedKernel({dispatch::kPortable}),
        variant_(variant),
        reads_e4m3_queries_(reads_e4m3_queries) {}

  void launch(const PagedProblem& problem, const AttentionOutputs& outputs,
              const PagedDivision& division, Launches& launches) const final {
    const bool biased = modifies_scores(problem);
    const PagedProblem read = reads_e4m3_queries_ ? problem : with_wide_queries(problem, launches);
    launch_and_merge(*this, paged_params(read, outputs, division, 1, biased, launches), division,
                     launches);
  }

  std::string check(Launches& launches, const Kernel* /*beside*/) const final {
    return first_fault(std::array{false, true}, [&](bool modifies_scores) {
      PagedVariant variant = variant_;
      variant.modifies_scores = variant.takes_mask = modifies_scores;
      variant.e4m3_queries = modifies_scores && reads_e4m3_queries_;
      return check_as(variant, launches);
    });
  }

 private:
  PagedVariant variant_;
  bool reads_e4m3_queries_;
};

class Decode final : public PortablePaged {
 public:
  explicit Decode(const DecodeConfig& config)
      : PortablePaged({dtype_of(config.element), config.fp8, config.dim, config.dim}, config.fp8),
        config(config) {}

  KernelSpec spec() const override {
    return {
        .name = text("sm80_paged_decode_", short_name(config.element), config.fp8 ? "_e4m3" : "",
                     "_d", config.dim, "_", config.tile().rows, "x", config.tile().block_keys),
        .header = "paged/sm80_decode.cuh",
        .type = text("sm80::PagedDecode<sm80::DecodeConfig", source_of(config), ">"),
        .params = "PagedParams",
        .threads = config.warps * kernels::kWarpThreads,
        .shared_bytes = config.shared_bytes(),
        .ctas_per_sm = config.ctas_per_sm};
  }

  PagedDivision divide(const PagedProblem& problem, int sms) const override {
    if (const int splits = static_splits(problem, config, sms); splits > 0)
      return divide_statically(problem, config.tile(), splits);
    return divide_paged(problem, config.tile(), config.tile().rows, true, config.ctas_per_sm * sms);
  }

  const DecodeConfig config;
};

const Decode& decode(DecodeConfig config, Element element) {
  config.element = element;
  return variant_of<Decode>(config);
}

class Paged final : public PortablePaged {
 public:
  explicit Paged(const PagedConfig& config)
      : PortablePaged({dtype_of(config.forward.element), config.fp8, config.forward.shape.head_dim,
                       config.forward.shape.value_dim},
                      false),
        config(config) {}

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
    return divide_paged(problem, config.tile(), config.tile().rows, true, kCtasAtOnce * sms);
  }

  const PagedConfig config;
};

const Paged& paged(const Shape& shape, Element element, bool fp8) {
  return variant_of<Paged>(PagedConfig{{element, shape}, fp8});
}

}  // namespace

void rank_decode(Ranking<PagedKernel>& ranking, const PagedProblem& problem) {
  const AttentionShape& shape = problem.attention.shape;
  const bool fp8 = problem.k.dtype == DType::float8_e4m3fn;
  const int64_t tiles = problem.requests * shape.kv_heads;
  const auto workers = [&](const DecodeConfig* config) {
    return config->ctas_per_sm * ranking.target.sms;
  };
  const auto* best = std::ranges::find_if(kDecodeTiles, [&](const DecodeConfig& config) {
    return config.fp8 == fp8 && config.dim >= std::max(shape.head_dim, shape.value_dim) &&
           likely_one_tile_each(problem, config.tile());
  });
  if (problem.num_splits > 0 || best == kDecodeTiles.end()) return;
  // Its CTAs spread over all SMs, and long ones would hold those that are to stay free.
  if (ranking.settings.sm_margin > 0 && most_seen_keys(problem) > kMostShortKeys) return;
  if (const auto* const next = best + 1; tiles > workers(best) && next != kDecodeTiles.end() &&
                                         next->dim == best->dim && next->strips == best->strips)
    best = next;

  // Widening bounds the other kernels at dim 64, and with many requests. A long prefill among the
  // decodes would take far longer here, so there must be no room for one.
  const bool only_decodes = !problem.query_offsets || shape.queries <= problem.requests;
  const bool widens_faster = fp8 && only_decodes && (best->dim == 64 || tiles > workers(best));
  if (widens_faster || static_splits(problem, *best, ranking.target.sms) > 0)
    ranking.add(decode(*best, element_of(problem.attention.dtype)),
                "decodes, whose keys its warps divide");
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
  for (const DecodeConfig& config : kDecodeTiles) {
    if (config.fp8 == fp8)
      list.add(decode(config, Element::bfloat16), decode(config, Element::float16));
  }
}

}  // namespace truetile::gpu::sm80
