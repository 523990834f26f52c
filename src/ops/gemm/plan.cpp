#include "ops/gemm/plan.hpp"

#include <algorithm>

#include "dispatch/copies.hpp"
#include "dispatch/elements.hpp"

namespace truetile::gpu {

const AuxiliaryKernel kWiden({"widen", "gemm/widen.cuh", "Widen", "WidenParams",
                              kernels::kWidenThreads});

kernels::GemmResult result_of(const ScaledMmProblem& problem, const TensorView& out) {
  const Quantized* const a = problem.quantized_a();
  kernels::GemmResult result = {
      .data = out.data,
      .row_stride = out.strides[0],
      .element = element_of(out.dtype),
      .tokens = static_cast<int>(problem.m),
      .features = static_cast<int>(problem.n),
      .alpha = problem.alpha,
      .factors = {problem.device_alpha, a != nullptr ? a->global_scale : nullptr,
                  problem.b.global_scale}};
  if (problem.bias) {
    result.bias = {.data = problem.bias->data,
                   .head_stride = problem.bias->strides[0],
                   .element = element_of(problem.bias->dtype)};
  }
  return result;
}

GemmCall::GemmCall(const ScaledMmProblem& problem, const TensorView& out, Launches& launches)
    : problem(problem),
      out(out),
      launches(launches),
      part_steps(part_depth(out.dtype) / kernels::kStepDepth) {
  if (problem.k == 0) return;
  b = as_matrix(problem.b, kRowAlignment, launches);
  if (const Quantized* const quantized = problem.quantized_a()) {
    a = as_matrix(in_plain_order(*quantized, launches), kRowAlignment, launches);
  } else {
    const TensorView plain = as_matrix(std::get<TensorView>(problem.a), kRowAlignment, launches);
    a = {static_cast<const kernels::u8*>(plain.data), plain.strides[0] * size_of(plain.dtype)};
    a_element = element_of(plain.dtype);
  }
}

void GemmCall::widen(kernels::Order order) {
  constexpr int64_t kWarps = kernels::kWidenThreads / kernels::kWarpThreads;
  constexpr int64_t kCtasPerSm = 6;
  if (operands == nullptr) operands = launches.scratch(std::max<int64_t>(widened_bytes(), 1));
  const kernels::WidenParams params = {.source = a,
                                       .element = a_element,
                                       .widened = static_cast<kernels::u16*>(operands),
                                       .rows = static_cast<int>(problem.m),
                                       .columns = static_cast<int>(problem.k),
                                       .order = order,
                                       .folding = folding,
                                       .sources = sources};
  const int64_t spans = problem.m * ceil_div<int64_t>(problem.k, kernels::kWidenSpan);
  const int64_t ctas = std::clamp<int64_t>(ceil_div(spans, kWarps), 1, kCtasPerSm * launches.sms());
  launches.launch(kWiden, {ctas}, params, "turns the activations into bfloat16");
}

std::string GemmKernel::check(Launches& launches, const Kernel* /*beside*/) const {
  launches.plan_for(2);
  std::vector<GemmCase> all = cases();
  int turn = 0;
  for (GemmCase& each : all) {
    if (each.b == Format::fp8_1x128) each.b = kernels::kFloatScaledFormats[turn++ % 3];
  }
  return check_gemm(on_gpu(launches), all,
                    [&](const ScaledMmProblem& problem, const TensorView& out, int splits) {
                      GemmCall call(problem, out, launches);
                      call.splits = splits;
                      call.draws_tiles = out.dtype == DType::bfloat16;
                      call.part_steps = 2;  // so that some sums have three parts
                      launch(call);
                    });
}

void scaled_mm(const ScaledMmProblem& problem, const TensorView& out, Launches& launches) {
  const auto ranking = launches.rank<GemmKernel>(problem, sm90::rank_gemm, sm80::rank_gemm);
  if (out.size() == 0) return launches.skip(ranking);
  Ranking<GemmKernel> native = {ranking.target, ranking.settings};
  sm100::rank_gemm(native, problem);
  if (const GemmKernel* const kernel = launches.find(native)) {
    GemmCall call(problem, out, launches);
    kernel->launch(call);
    return launches.pass_over(ranking.candidates);
  }
  if (cublas_lt::multiply(problem, out, launches)) return launches.pass_over(ranking.candidates);

  const GemmKernel& exact = launches.choose(ranking);
  Ranking<GemmKernel> fast = {ranking.target, ranking.settings};
  sm90::rank_fp8_gemm(fast, problem, exact);
  const GemmKernel* const fp8 = launches.find(fast);  // without one, the exact route serves alone
  GemmCall call(problem, out, launches);
  if (fp8 != nullptr) fp8->launch(call);
  exact.launch(call);
}

void list_scaled_mm(KernelList& list) {
  sm100::list_gemm(list);
  cublas_lt::list_gemm(list);
  sm90::list_gemm(list);
  sm80::list_gemm(list);
  list.add(kGather, kWiden);
  list_convert_scales(list);
  list_repack(list);
}

}  // namespace truetile::gpu
