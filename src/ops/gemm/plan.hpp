// The block-scaled GEMM on a GPU: what a family's kernels implement, and what they share.
#pragma once

#include "dispatch/elements.hpp"
#include "dispatch/self_check.hpp"
#include "gemm/params.hpp"
#include "ops/gemm/problem.hpp"

namespace truetile::gpu {

// Up to this many take no scratch in proportion to the weights.
inline constexpr int64_t kMostTokensWithoutScratch = 128;

// The most of K that the tensor cores may sum by themselves, since they truncate as they add.
constexpr int part_depth(DType result) {
  if (result == DType::float32) return 2048;
  return result == DType::float16 ? 16384 : 32768;
}

inline constexpr int kRowAlignment = 16;

// One kernel serves all three formats with float32 scales, whose layout is an argument.
inline Format kernel_format(Format format) {
  return has_float_scales(format) ? Format::fp8_1x128 : format;
}

inline constexpr std::array kKernelFormats = {Format::mxfp8, Format::mxfp8_e5m2, Format::mxfp4,
                                              Format::nvfp4, Format::fp8_1x128};

inline std::string_view kernel_format_name(Format format) {
  return has_float_scales(format) ? "fp8" : name_of(format);
}

inline std::string plain_format_name(kernels::Element element, kernels::Transposed transposed) {
  constexpr std::array kSuffixes = {"", "_transposed", "_weight_gradient"};
  return std::string(short_name(element)) + kSuffixes[static_cast<std::size_t>(transposed)];
}

// A matrix as TMA maps take it.
inline TensorView with_four_axes(const void* data, DType dtype, int64_t rows, int64_t columns,
                                 int64_t row_stride) {
  TensorView view = TensorView::contiguous(const_cast<void*>(data), dtype, {1, rows, 1, columns});
  view.strides[1] = row_stride;
  return view;
}

extern const AuxiliaryKernel kWiden;

kernels::GemmResult result_of(const ScaledMmProblem& problem, const TensorView& out);

// What the launches of one call share. Operands are copied if their rows are not aligned.
struct GemmCall {
  GemmCall(const ScaledMmProblem& problem, const TensorView& out, Launches& launches);

  // The scales that kernels read of a row: with float32 ones, one a step.
  int scale_blocks() const {
    return static_cast<int>(ceil_div<int64_t>(problem.k, block_size(problem.b.format)));
  }

  // Float16 activations become two terms.
  int64_t widened_rows() const { return problem.m * problem.terms(); }
  int64_t padded_k() const { return round_up<int64_t>(problem.k, kernels::kStepDepth); }
  int64_t widened_bytes() const { return widened_rows() * padded_k() * size_of(DType::bfloat16); }

  // Launches the kernel that writes the activations to `operands` as bfloat16.
  void widen(kernels::Order order);

  const ScaledMmProblem& problem;
  const TensorView& out;
  Launches& launches;
  int part_steps;
  int splits = 0;            // of K, where a self-check sets them
  bool draws_tiles = false;  // however few, in a self-check
  kernels::BlockMatrix a = {};
  kernels::BlockMatrix b = {};
  kernels::Element a_element = kernels::Element::bfloat16;
  void* operands = nullptr;  // in scratch
  kernels::FoldReports folding = {};
  const int* sources = nullptr;  // of the rows to widen, if they are gathered
};

// A self-check case.
struct GemmCase {
  int64_t m;
  int64_t n;
  int64_t k;
  std::variant<Format, DType> a;
  Format b;
  bool swizzled;
  DType out;
  int splits = 1;
  int steepness = 1;  // blocks of `a` lie this many binades above or below the rest, against `b`'s
  std::optional<DType> bias = DType::float16;
  float tolerance = 1e-4F;  // relative to the root mean square of the result
  bool writes = true;       // the FP8 kernel must not if the operands fold badly
  bool repacked = false;    // the weights
};

// The format that activations take in place of `a`, beside weights of format `b`.
inline Format paired(Format a, Format b) {
  if (has_float_scales(b)) return a == Format::mxfp4 ? Format::fp8_rowwise : Format::fp8_1x128;
  return b == Format::nvfp4 ? b : a;
}

using GemmBackend = std::function<void(const ScaledMmProblem&, const TensorView& out, int splits)>;

// Says how a back end's results differ from those of the CPU; empty if they do not.
std::string check_gemm(const Placement& place, std::span<const GemmCase> cases,
                       const GemmBackend& backend);

class GemmKernel : public Kernel {
 public:
  using Kernel::Kernel;

  virtual void launch(GemmCall& call) const = 0;

  // Between them they take every format of activations, both layouts and every way of writing.
  // Weights in fp8_1x128 stand for the three formats with float32 scales, in turn.
  virtual std::vector<GemmCase> cases() const = 0;

  std::string check(Launches& launches, const Kernel* beside) const final;
};

namespace sm100 {
// These stand ahead of cuBLASLt.
void rank_gemm(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem);
void list_gemm(KernelList& list);
}  // namespace sm100

namespace sm90 {
void rank_gemm(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem);
void list_gemm(KernelList& list);

// Adds nothing unless the call asks for the fast route, and that can pay. The operands are then
// folded first, and the device decides whether the FP8 kernel or `exact` writes the result.
void rank_fp8_gemm(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem,
                   const GemmKernel& exact);
}  // namespace sm90

namespace sm80 {
void rank_gemm(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem);
void list_gemm(KernelList& list);
}  // namespace sm80

namespace cublas_lt {
// Returns whether it served. If not, `out` is as it was.
bool multiply(const ScaledMmProblem& problem, const TensorView& out, Launches& launches);
void list_gemm(KernelList& list);

// The same on any GPU, for tests; returns why it did not serve. Without `block_scales` there is no
// self-check, and each tensor has a scale of 1, which GPUs take from sm_89 on.
std::string force(const ScaledMmProblem& problem, const TensorView& out, bool block_scales,
                  Launches& launches);
}  // namespace cublas_lt

}  // namespace truetile::gpu
