// MLA decode on a GPU: what a family's kernels implement.
#pragma once

#include "mla/params.hpp"
#include "ops/mla/problem.hpp"
#include "ops/paged/plan.hpp"

namespace truetile::gpu {

// What decides a kernel's self-check cases.
struct MlaVariant {
  DType dtype;
  bool fp8_cache;
  bool any_page_size;
  std::vector<int> sparse_columns = {};  // of the keys that a sparse kernel takes
};

// Whether TMA can fetch the cache's rows eight at a time.
bool loads_by_tma(const MlaProblem& problem);

class MlaKernel : public Kernel {
 public:
  MlaKernel(dispatch::Traits traits, MlaVariant variant, kernels::PagedTile tile, int ctas_per_sm)
      : Kernel(traits), variant_(std::move(variant)), tile_(tile), ctas_per_sm_(ctas_per_sm) {}

  PagedDivision divide(const MlaProblem& problem, int sms) const;

  virtual void launch(const MlaProblem& problem, const AttentionOutputs& outputs,
                      Launches& launches) const = 0;

  std::string check(Launches& launches, const Kernel* beside) const final;

 protected:
  // TMA loads `piece_rows` of the cache at a time through the `map`, unless that is one row.
  void launch_with(const kernels::TensorMap& map, int piece_rows, const MlaProblem& problem,
                   const AttentionOutputs& outputs, Launches& launches) const;

 private:
  MlaVariant variant_;
  kernels::PagedTile tile_;
  int ctas_per_sm_;
};

namespace sm100 {
void rank_mla(Ranking<MlaKernel>& ranking, const MlaProblem& problem);
void list_mla(KernelList& list);
}  // namespace sm100

namespace sm90 {
void rank_mla(Ranking<MlaKernel>& ranking, const MlaProblem& problem);
void list_mla(KernelList& list);
void list_sparse(KernelList& list);
}  // namespace sm90

namespace sm80 {
// This one stands ahead of all other families.
void rank_few_heads(Ranking<MlaKernel>& ranking, const MlaProblem& problem);

void rank_mla(Ranking<MlaKernel>& ranking, const MlaProblem& problem);
void list_mla(KernelList& list, bool sparse);
}  // namespace sm80

// The last argument is the number of SMs to plan for.
using MlaBackend = std::function<void(const MlaProblem&, const AttentionOutputs&, int)>;

// Says how a back end's results differ from those of the CPU; empty if they do not.
std::string check_mla(const Placement& place, const MlaVariant& variant, const MlaBackend& backend);

}  // namespace truetile::gpu
