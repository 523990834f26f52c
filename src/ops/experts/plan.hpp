// Grouped GEMMs on a GPU: what a family's kernels implement.
#pragma once

#include "ops/experts/problem.hpp"
#include "ops/gemm/plan.hpp"

namespace truetile::gpu {

using kernels::Transposed;

// A product as kernels take it. With plain weights, `a` is plain too, and TMA can address both.
// In a weight gradient, `a` is dout, `b` is the activations, N is their columns and K their rows.
struct GroupedCall {
  explicit GroupedCall(const GroupedMmProblem& problem) : problem(problem) {}

  bool sums_rows() const { return transposed == Transposed::both; }
  int terms() const {
    return problem.quantized_b() != nullptr && data_of(problem.a).dtype == DType::float16 ? 2 : 1;
  }

  // The same with quantised weights, as the dense kernels' helpers take it, with `m` rows of `a`.
  ScaledMmProblem as_dense(int64_t m) const {
    return {.m = m,
            .n = problem.n,
            .k = problem.k,
            .a = problem.a,
            .b = std::get<Quantized>(problem.b)};
  }

  // As (1, rows, 1, columns), and (E, rows, 1, columns) in the order in which they lie.
  TensorView plain_tokens() const;
  TensorView plain_weights() const;

  kernels::GemmResult result(const TensorView& out) const;

  // `weights` are the quantised ones, as the kernel reads them.
  kernels::Groups groups(kernels::BlockShape shape, int tile_features,
                         const kernels::BlockMatrix& weights = {}) const;

  // The most blocks that the table can have. Each has Groups::block_tiles() tiles.
  int64_t most_blocks(kernels::BlockShape shape) const;

  // The steps of `depth` that the tensor cores may sum by themselves.
  int part_steps(const TensorView& out, int depth) const {
    return in_short_parts ? 2 : part_depth(out.dtype) / depth;
  }

  GroupedMmProblem problem;
  Transposed transposed = Transposed::neither;
  kernels::BlockTable* table = nullptr;
  bool in_short_parts = false;  // in a self-check

  // What the fast route's kernel leaves for the exact one.
  kernels::FoldReports folding = {};
  void* operands = nullptr;
};

inline GroupedCall gradient_call(const WeightGradientProblem& problem) {
  GroupedCall call({.n = problem.a.shape[1],
                    .k = problem.groups.rows,
                    .a = problem.dout,
                    .b = problem.a,
                    .groups = problem.groups});
  call.transposed = Transposed::both;
  return call;
}

// Of a contiguous tensor.
inline TensorView as_one_matrix(const TensorView& tensor) {
  const int64_t columns = tensor.shape[tensor.rank - 1];
  return TensorView::contiguous(tensor.data, tensor.dtype, {tensor.size() / columns, columns});
}

// A self-check case. In a weight gradient, `k` is the columns of dout.
struct GroupedCase {
  int rows;  // of the largest expert
  int64_t n;
  int64_t k;
  std::variant<Format, DType> a;
  std::variant<Format, DType> b;
  DType out = DType::bfloat16;
  kernels::RowLayout layout = kernels::RowLayout::offsets;
  bool gathers = false;
  int gate_stride = 0;
  bool swizzled = false;
  bool repacked = false;
  Transposed transposed = Transposed::neither;
  float tolerance = 1e-4F;  // relative to the root mean square of the result
};

class GroupedKernel : public Kernel {
 public:
  using Kernel::Kernel;

  virtual kernels::BlockShape block_shape(const GroupedCall& call) const = 0;

  // Whether its epilogue can apply the call's gating.
  virtual bool gates(const GroupedCall& /*call*/) const { return false; }

  // Once the call's table is written.
  virtual void launch(GroupedCall& call, const TensorView& out, Launches& launches) const = 0;

  virtual std::vector<GroupedCase> cases() const = 0;

  std::string check(Launches& launches, const Kernel* beside) const final;
};

// What every kernel takes, for blocks of up to `height` rows. `like` has its kind of operands.
std::vector<GroupedCase> usual_cases(int height, const GroupedCase& like);

// Say how a back end's results differ from those of the CPU; empty if they do not.
using GroupedBackend = std::function<void(const GroupedCall&, const TensorView& out)>;
std::string check_grouped(const Placement& place, std::span<const GroupedCase> cases,
                          const GroupedBackend& backend);

using RouteBackend = std::function<void(const kernels::RouteParams&)>;
using ActivateBackend =
    std::function<void(const TensorView& features, const kernels::Gating&, const TensorView& out)>;
using CombineBackend = std::function<void(const TensorView& results, const int* rows,
                                          const TensorView& weights, const TensorView& out)>;
std::string check_route(const Placement& place, const RouteBackend& backend);
std::string check_activate(const Placement& place, const ActivateBackend& backend);
std::string check_combine(const Placement& place, const CombineBackend& backend);

// With `sums_rows`, a list gets the kernels of the weights' gradient, and else the others.
namespace sm90 {
void rank_grouped(Ranking<GroupedKernel>& ranking, const GroupedCall& call);

// Adds nothing unless the call asks for the fast route, and that can pay. The device then decides
// whether that kernel or `exact` gives the result.
void rank_fast_grouped(Ranking<GroupedKernel>& ranking, const GroupedCall& call,
                       const GroupedKernel& exact);
void list_grouped(KernelList& list, bool sums_rows);
}  // namespace sm90

namespace sm80 {
void rank_grouped(Ranking<GroupedKernel>& ranking, const GroupedCall& call);
void list_grouped(KernelList& list, bool sums_rows);
}  // namespace sm80

inline std::vector<Transposed> transpositions(bool sums_rows) {
  if (sums_rows) return {Transposed::both};
  return {Transposed::neither, Transposed::weights};
}

}  // namespace truetile::gpu
