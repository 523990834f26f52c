// The portable kernels of grouped GEMMs. Each has a CTA for every tile that there may be.
#include "ops/gemm/sm80.hpp"

#include "base/text.hpp"
#include "ops/experts/plan.hpp"

namespace truetile::gpu::sm80 {
namespace {

using kernels::sm80::kPlainSide;

class PortableGrouped final : public GroupedKernel {
 public:
  explicit PortableGrouped(const kernels::sm80::GemmConfig& config)
      : GroupedKernel({dispatch::kPortable}), config(config) {}

  KernelSpec spec() const override { return gemm_spec(config); }

  kernels::BlockShape block_shape(const GroupedCall& call) const override {
    return {config.tokens / call.terms(), 8};
  }

  void launch(GroupedCall& call, const TensorView& out, Launches& launches) const override {
    const ScaledMmProblem problem = call.as_dense(out.shape[0]);
    GemmCall dense(problem, out, launches);
    dense.sources = call.problem.sources;
    dense.part_steps = call.part_steps(out, kernels::kStepDepth);
    kernels::sm80::GemmParams params = prepare_gemm(config, dense);
    params.result = call.result(out);
    params.groups = call.groups(block_shape(call), config.features(), params.weights);
    launches.launch(*this, {call.most_blocks(params.groups.shape) * params.groups.block_tiles()},
                    params);
  }

  std::vector<GroupedCase> cases() const override {
    return usual_cases(config.tokens, {.a = DType::bfloat16, .b = config.format});
  }

  const kernels::sm80::GemmConfig config;
};

struct PlainConfig {
  kernels::Element element;
  Transposed transposed;

  bool operator==(const PlainConfig&) const = default;
};

class PortablePlain final : public GroupedKernel {
 public:
  explicit PortablePlain(const PlainConfig& config)
      : GroupedKernel({dispatch::kPortable}), config(config) {}

  KernelSpec spec() const override {
    return {.name = text("sm80_gemm_plain_", plain_format_name(config.element, config.transposed),
                         "_grouped"),
            .header = "gemm/sm80_plain.cuh",
            .type = text("sm80::PlainGemm<Element(", static_cast<int>(config.element),
                         "), Transposed(", static_cast<int>(config.transposed), ")>"),
            .params = "sm80::PlainParams",
            .threads = kernels::sm80::kGemmWarps * kernels::kWarpThreads,
            .shared_bytes = kernels::sm80::kPlainSharedBytes};
  }

  kernels::BlockShape block_shape(const GroupedCall& /*call*/) const override {
    return {kPlainSide, 2 * kernels::kWarpRows};
  }

  void launch(GroupedCall& call, const TensorView& out, Launches& launches) const override {
    const auto strided = [](const TensorView& view) {
      return kernels::Strided<const kernels::u16>{static_cast<const kernels::u16*>(view.data),
                                                  view.strides[0], view.strides[1]};
    };
    const kernels::sm80::PlainParams params = {
        .tokens = strided(call.plain_tokens()),
        .weights = strided(call.plain_weights()),
        .depth = static_cast<int>(call.problem.k),
        .part_steps = call.part_steps(out, kernels::kPlainDepth),
        .result = call.result(out),
        .groups = call.groups(block_shape(call), kPlainSide)};
    launches.launch(*this, {call.most_blocks(params.groups.shape) * params.groups.block_tiles()},
                    params);
  }

  std::vector<GroupedCase> cases() const override {
    const DType dtype = dtype_of(config.element);
    return usual_cases(kPlainSide, {.a = dtype, .b = dtype, .transposed = config.transposed});
  }

  const PlainConfig config;
};

// A tile of 128 tokens has no registers left for its expert.
const GroupedKernel& portable_grouped(Format format, bool narrow) {
  return variant_of<PortableGrouped>(
      kernels::sm80::GemmConfig{kernel_format(format), narrow ? 16 : 64, narrow ? 0 : 2, true});
}

}  // namespace

void rank_grouped(Ranking<GroupedKernel>& ranking, const GroupedCall& call) {
  constexpr int kMostNarrowRows = 24;
  const Quantized* const b = call.problem.quantized_b();
  if (b == nullptr) {
    const PlainConfig config = {element_of(data_of(call.problem.b).dtype), call.transposed};
    return ranking.add(variant_of<PortablePlain>(config), dispatch::kPortableReason);
  }
  const bool narrow = call.problem.expected_rows * call.terms() <= kMostNarrowRows;
  ranking.add(portable_grouped(b->format, narrow), "the portable tile that suits an expert's rows");
  ranking.add(portable_grouped(b->format, !narrow), "the other portable tile");
}

void list_grouped(KernelList& list, bool sums_rows) {
  for (const kernels::Element element : kHalves) {
    for (const Transposed transposed : transpositions(sums_rows))
      list.add(variant_of<PortablePlain>(PlainConfig{element, transposed}));
  }
  if (sums_rows) return;
  for (const Format format : kKernelFormats)
    list.add(portable_grouped(format, true), portable_grouped(format, false));
}

}  // namespace truetile::gpu::sm80
