#include "cuda/gemm_launch.hpp"

#include <algorithm>

#include "cuda/gather.hpp"
#include "ops/attention/problem.hpp"
#include "runtime/tensor_map.hpp"

namespace truetile::cuda {
namespace {

using kernels::BlockMatrix;
using kernels::ceil_div;
using kernels::kStepDepth;
using kernels::round_up;
using kernels::sm90::GemmParams;
using kernels::sm90::kTileFeatures;
using std::int64_t;

constexpr int kRowAlignment = 16;
using Start = runtime::Kernel::Start;

// A matrix as TMA maps take it.
TensorView with_four_axes(const void* data, DType dtype, int64_t rows, int64_t columns,
                          int64_t row_stride) {
  TensorView view = TensorView::contiguous(const_cast<void*>(data), dtype, {1, rows, 1, columns});
  view.strides[1] = row_stride;
  return view;
}

kernels::TensorMap byte_map(const void* data, int64_t rows, int64_t bytes, int64_t row_bytes,
                            int box_rows, int box_bytes) {
  return runtime::tensor_map(with_four_axes(data, DType::uint8, rows, bytes, row_bytes), false,
                             box_rows, box_bytes);
}

class Launcher {
 public:
  Launcher(const ScaledMmProblem& problem, const TensorView& out, int part_steps,
           runtime::Stream& stream)
      : problem_(problem),
        out_(out),
        stream_(stream),
        part_steps_(part_steps),
        padded_k_(round_up<int64_t>(problem.k, kStepDepth)) {
    if (problem.k == 0) return;
    b_ = as_matrix(problem.b, kRowAlignment, stream);
    if (const Quantized* const a = problem.quantized_a()) {
      a_ = as_matrix(*a, kRowAlignment, stream);
    } else {
      const TensorView plain = as_matrix(std::get<TensorView>(problem.a), kRowAlignment, stream);
      a_ = {static_cast<const kernels::u8*>(plain.data), plain.strides[0] * size_of(plain.dtype)};
      a_element_ = element_of(plain.dtype);
    }
  }

  // The widened activations take the place of the folded operands: widening waits for the product.
  void fold_and_multiply(const GemmKernel& kernel) {
    const auto [m, n, k] = std::tie(problem_.m, problem_.n, problem_.k);
    const int blocks = stream_.gpu().multiprocessors();
    const auto panels = [](int64_t rows) {
      return ceil_div<int64_t>(rows, kernels::kFoldPanelRows);
    };
    const int64_t operand_bytes = std::max((m + n) * k, widened_bytes());
    operands_ =
        stream_.scratch(operand_bytes + blocks * sizeof(kernels::u32) + sizeof(kernels::LateRows) +
                        (m + n) * sizeof(float) + (panels(m) + panels(n)) * sizeof(kernels::u32));
    auto* const codes = static_cast<kernels::u8*>(operands_);
    auto* const reports = reinterpret_cast<kernels::u32*>(codes + operand_bytes);
    auto* const late = reinterpret_cast<kernels::LateRows*>(reports + blocks);
    auto* const factors = reinterpret_cast<float*>(late + 1);
    auto* const rows_left = reinterpret_cast<kernels::u32*>(factors + m + n);
    folding_ = {reports, blocks, late};

    const plan::FoldOrder order = plan::fold_order(problem_, kernel.proven.config, kernel.grid);
    GemmParams params = {.fold = {.operands = {{a_, codes, factors, rows_left, static_cast<int>(m)},
                                               {b_, codes + m * k, factors + m,
                                                rows_left + panels(m), static_cast<int>(n)}},
                                  .reports = reports,
                                  .late = late,
                                  .columns = static_cast<int>(k),
                                  .leading_tokens = order.leading_tokens,
                                  .early_rows = order.early_rows}};
    companion(stream_, plan::Helper::fold).launch(stream_, blocks, params.fold, Start::early);

    params.weight_map = byte_map(codes + m * k, n, k, k, kTileFeatures, kStepDepth);
    params.activation_map = byte_map(codes, m, k, k, kernel.proven.config.tokens / 2, kStepDepth);
    multiply(kernel, params);
  }

  void widen_and_multiply(const GemmKernel& kernel) {
    const plan::GemmConfig& config = kernel.proven.config;
    GemmParams params = {.weights = b_,
                         .scale_blocks = static_cast<int>(problem_.b.blocks()),
                         .part_steps = part_steps_};
    widen();  // even of nothing, since the product leaves it to wait for earlier work
    if (problem_.k > 0) {
      params.weight_map = code_map(b_, problem_.n, kTileFeatures);
      params.activation_map =
          runtime::tensor_map(with_four_axes(operands_, DType::bfloat16,
                                             plan::widened_rows(problem_), padded_k_, padded_k_),
                              false, config.tokens / 2, kernels::sm90::kPanelDepth);
    }
    multiply(kernel, params);
  }

  void widen_and_multiply(const Proven<plan::PortableGemmConfig>& proven) {
    const plan::PortableGemmTiling tiling = plan::tiling_of(problem_, proven.config);
    widen();
    kernels::sm80::GemmParams params = {.weights = b_,
                                        .activations = static_cast<kernels::u8*>(operands_),
                                        .two_terms = problem_.terms() == 2,
                                        .columns = static_cast<int>(problem_.k),
                                        .scale_blocks = static_cast<int>(problem_.b.blocks()),
                                        .steps = tiling.steps,
                                        .part_steps = part_steps_,
                                        .token_tiles = tiling.token_tiles,
                                        .feature_tiles = tiling.feature_tiles,
                                        .result = result_of(problem_, out_)};
    proven.kernel.launch(stream_, tiling.blocks(), params, Start::early);
  }

  void multiply_skinny(const GemmKernel& kernel) {
    kernels::sm90::SkinnyParams params = {.weights = b_,
                                          .activations = a_,
                                          .element = a_element_,
                                          .steps = kernel.grid.tiling.steps,
                                          .part_steps = part_steps_,
                                          .scale_blocks = static_cast<int>(problem_.b.blocks()),
                                          .pass_features = kernel.grid.pass_features,
                                          .result = result_of(problem_, out_)};
    if (problem_.k > 0) {
      const int part = kernels::sm90::skinny_part_features(b_.format);
      params.weight_maps[0] = code_map(b_, problem_.n, std::min(params.pass_features, part));
      if (params.pass_features > part)
        params.weight_maps[1] = code_map(b_, problem_.n, params.pass_features - part);
      const int tokens = params.result.tokens;
      params.activation_map = a_.scales != nullptr
                                  ? code_map(a_, tokens, tokens)
                                  : byte_map(a_.data, tokens, problem_.k * size_of(DType::bfloat16),
                                             a_.row_bytes, tokens, 128);
    }
    kernel.proven.kernel.launch(stream_, kernel.grid.blocks, params, Start::early);
  }

 private:
  // A box is one step of `box_rows`.
  kernels::TensorMap code_map(const BlockMatrix& matrix, int64_t rows, int box_rows) const {
    return byte_map(matrix.data, rows, problem_.k / elements_per_byte(matrix.format),
                    matrix.row_bytes, box_rows, kernels::step_bytes(matrix.format));
  }

  int64_t widened_bytes() const {
    return plan::widened_rows(problem_) * padded_k_ * size_of(DType::bfloat16);
  }

  void widen() {
    constexpr int64_t kWarps = kernels::kWidenThreads / kernels::kWarpThreads;
    constexpr int64_t kBlocksPerMultiprocessor = 6;
    if (operands_ == nullptr) operands_ = stream_.scratch(std::max<int64_t>(widened_bytes(), 1));
    kernels::WidenParams params = {.source = a_,
                                   .element = a_element_,
                                   .widened = static_cast<kernels::u16*>(operands_),
                                   .rows = static_cast<int>(problem_.m),
                                   .columns = static_cast<int>(problem_.k),
                                   .interleaved = is_fp4(problem_.b.format),
                                   .folding = folding_};
    const int64_t spans = problem_.m * ceil_div<int64_t>(problem_.k, kernels::kWidenSpan);
    const int64_t blocks = std::clamp<int64_t>(
        ceil_div(spans, kWarps), 1, kBlocksPerMultiprocessor * stream_.gpu().multiprocessors());
    companion(stream_, plan::Helper::widen).launch(stream_, blocks, params, Start::early);
  }

  void multiply(const GemmKernel& kernel, GemmParams& params) {
    const auto& [config, code] = kernel.proven;
    params.tiling = kernel.grid.tiling;
    params.folding = folding_;
    params.result = result_of(problem_, out_);
    const TensorView view =
        with_four_axes(out_.data, out_.dtype, problem_.m, problem_.n, out_.strides[0]);
    // TMA clips a row only to the next 16 bytes.
    const bool whole_vectors = problem_.n * size_of(DType::bfloat16) % kRowAlignment == 0;
    params.result_is_mapped = config.stages_result() &&
                              size_of(out_.dtype) == size_of(DType::bfloat16) &&
                              runtime::tma_can_address(view) && whole_vectors;
    if (params.result_is_mapped) {
      params.result_map =
          runtime::tensor_map(view, false, kernels::sm90::kStagedTokens, kernels::kWarpgroupRows);
    }
    code.launch(stream_, kernel.grid.blocks, params, Start::early,
                config.cluster_size * params.tiling.splits);
  }

  const ScaledMmProblem& problem_;
  const TensorView& out_;
  runtime::Stream& stream_;
  int part_steps_;
  int64_t padded_k_;
  BlockMatrix a_ = {};
  BlockMatrix b_ = {};
  kernels::Element a_element_ = kernels::Element::bfloat16;
  void* operands_ = nullptr;
  kernels::FoldReports folding_;
};

}  // namespace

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

void launch_gemm(const ScaledMmProblem& problem, const TensorView& out, const GemmKernels& kernels,
                 int part_steps, runtime::Stream& stream) {
  Launcher launcher(problem, out, part_steps, stream);
  if (kernels.fp8) launcher.fold_and_multiply(*kernels.fp8);
  if (!kernels.exact) return;
  if (kernels.exact->proven.config.kernel == plan::Gemm::skinny) {
    launcher.multiply_skinny(*kernels.exact);
  } else {
    launcher.widen_and_multiply(*kernels.exact);
  }
}

void launch_gemm(const ScaledMmProblem& problem, const TensorView& out,
                 const Proven<plan::PortableGemmConfig>& kernel, int part_steps,
                 runtime::Stream& stream) {
  Launcher(problem, out, part_steps, stream).widen_and_multiply(kernel);
}

}  // namespace truetile::cuda
