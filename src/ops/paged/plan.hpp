// Attention over a paged cache on a GPU: what a family's kernels implement, and what they share
// with those of MLA.
#pragma once

#include "ops/attention/plan.hpp"
#include "ops/paged/problem.hpp"

namespace truetile::gpu {

// How a call is divided, as far as its shapes decide that.
struct PagedDivision {
  kernels::PagedTile tile;
  int most_split_rows;  // requests with more rows for a KV head are exempt from fixed splits
  int workers;
  int teams;  // 0 for the dynamic scheduler
  int team_size;
  bool never_splits;      // with stream-K
  int static_splits = 0;  // of each request; 0 unless the schedule is static
  int abreast = 1;        // in the merge

  // The most rows that split requests can have, whatever the lengths.
  int64_t merged_rows;
  int64_t partial_rows;

  void* workspace = nullptr;  // of workspace_bytes(); if null, the launch allocates it
};

int64_t workspace_bytes(const PagedProblem& problem, const PagedDivision& division);

inline constexpr int64_t kMostShortKeys = 320;  // in a request that is not worth splitting

// Offsets are on the GPU, so these two go by the number of queries. A wrong guess costs only time.
int64_t most_seen_keys(const PagedProblem& problem);
bool likely_one_tile_each(const PagedProblem& problem, kernels::PagedTile tile);

// Where bits must not depend on the batch, chooses splits from the heads alone.
void fix_splits(PagedProblem& problem, const Settings& settings);

// Fixed splits apply to requests of up to `decode_rows` rows for a KV head. A batch takes stream-K
// unless it is large, or `bound_by_memory` and long with more requests than teams: SMs then differ
// in speed. `ctas` run at once.
PagedDivision divide_paged(const PagedProblem& problem, kernels::PagedTile tile, int decode_rows,
                           bool bound_by_memory, int ctas);

// The same for the static schedule, with so many splits of each request.
PagedDivision divide_statically(const PagedProblem& problem, kernels::PagedTile tile, int splits);

// What decides a kernel's self-check cases.
struct PagedVariant {
  DType dtype;
  bool fp8_cache;
  int head_dim;
  int value_dim;
  bool modifies_scores;  // with softcap and ALiBi
  bool takes_mask = false;
  bool e4m3_queries = false;
};

// Whether the kernel must take the ALiBi step, in which the mask is applied too.
inline bool modifies_scores(const PagedProblem& problem) {
  return problem.mask.data != nullptr || modifies_scores(problem.attention);
}

class PagedKernel : public Kernel {
 public:
  using Kernel::Kernel;

  virtual PagedDivision divide(const PagedProblem& problem, int sms) const = 0;
  virtual void launch(const PagedProblem& problem, const AttentionOutputs& outputs,
                      const PagedDivision& division, Launches& launches) const = 0;

 protected:
  std::string check_as(const PagedVariant& variant, Launches& launches) const;
};

namespace sm90 {
void rank_paged(Ranking<PagedKernel>& ranking, const PagedProblem& problem);
void list_paged(KernelList& list, bool fp8);
void list_paged_for_e4m3_queries(KernelList& list);
}  // namespace sm90

namespace sm80 {
// This one stands ahead of all other families.
void rank_decode(Ranking<PagedKernel>& ranking, const PagedProblem& problem);

void rank_paged(Ranking<PagedKernel>& ranking, const PagedProblem& problem);
void list_paged(KernelList& list, bool fp8);

// Of four warps, where an SM has the shared memory. Elsewhere they run one after the other.
inline constexpr int kCtasAtOnce = 2;
}  // namespace sm80

// Whether a dense or packed call is better served by these kernels, and how they see it. The inputs
// must be addressable.
bool suits_paged(const AttentionProblem& problem, const AttentionOutputs& outputs,
                 const Launches& launches);
PagedProblem as_paged(const AttentionProblem& problem, const AttentionInputs& inputs,
                      const AttentionOutputs& outputs);

// Throws if such a call, which `cause` makes necessary, has too many rows.
void require_countable(const AttentionProblem& problem, const AttentionOutputs& outputs,
                       const char* cause);

// Refuses what cannot be served, and launches nothing. Null if there is nothing to compute.
const PagedKernel* choose_paged(const PagedProblem& problem, const AttentionOutputs& outputs,
                                Launches& launches);

// Without its map.
kernels::CacheSide side_of(const TensorView& cache, const kernels::HeadScale& scale);

// Of `q` or a tensor like it, which is copied if its rows are not aligned.
kernels::QueryRows query_rows(const PagedProblem& problem, const TensorView& q, Launches& launches);

// For a kernel that cannot read e4m3 queries. Others stay as they are.
PagedProblem with_wide_queries(PagedProblem problem, Launches& launches);

// Launches the scheduler, unless the call takes stream-K, and returns what the main kernel must
// know.
kernels::PagedBaseParams schedule_paged(const PagedProblem& problem,
                                        const AttentionOutputs& outputs,
                                        const PagedDivision& division, int piece_rows,
                                        Launches& launches);

// The same, with all else that paged attention must know but the maps of the caches.
kernels::PagedParams paged_params(const PagedProblem& problem, const AttentionOutputs& outputs,
                                  const PagedDivision& division, int piece_rows, bool biased,
                                  Launches& launches);

void merge_splits(const kernels::PagedResults& results, const PagedDivision& division,
                  Launches& launches);

template <class Params>
void launch_and_merge(const Kernel& kernel, const Params& params, const PagedDivision& division,
                      Launches& launches) {
  launches.launch(kernel, {int64_t{division.workers} * division.tile.ctas()}, params);
  merge_splits(params.results, division, launches);
}

// Those for a cache of one width, and what they launch around them.
void list_paged(KernelList& list, bool fp8);

// What any kernel on a paged cache may launch around itself.
void list_paged_auxiliary(KernelList& list);

// Every row of the cache starts on a multiple of 16 bytes, or the pool is empty.
kernels::AppendedSide appended_side(const AppendedRows& part);

// For a kernel on paged/destinations.cuh.
template <class Params>
void launch_appending(const Kernel& kernel, Params params, int tokens, Launches& launches) {
  for (int first = 0; first < tokens; first += kernels::kMostAppendedTokens) {
    params.tokens = {first, std::min(first + kernels::kMostAppendedTokens, tokens)};
    params.cta_tokens =
        std::min(ceil_div(params.tokens.size(), kernels::kAppendCtasPerSm * launches.sms()),
                 kernels::kMostCtaTokens);
    launches.launch(kernel, {ceil_div(params.tokens.size(), params.cta_tokens)}, params);
  }
}

// A self-check case.
struct PagedCase {
  std::vector<int> offsets;  // of ragged queries; if empty, each request has `queries`
  std::vector<int> lengths;
  int group;
  int page_size;
  int narrower_by;  // than the kernel's dims
  kernels::Reach reach;
  int num_splits;
  int queries = 2;
  float sharpness = 1;  // a factor of the scale
  int sms = 4;          // so few that each takes several work tiles
  bool masked = false;  // where the kernel takes a mask
};

// The last argument is the number of SMs to plan for.
using PagedBackend = std::function<void(const PagedProblem&, const AttentionOutputs&, int)>;

// Each says how a back end's results differ from those of the CPU; empty if they do not. A
// `latent` cache has one head, whose values are the first columns of its keys.
std::string check_paged_case(const Placement& place, const PagedVariant& variant,
                             const PagedCase& each, bool latent, const PagedBackend& backend,
                             const PagedBackend& cpu);
std::string check_paged(const Placement& place, const PagedVariant& variant,
                        const PagedBackend& backend);
std::string check_append(const Placement& place,
                         const std::function<void(const AppendProblem&)>& backend);

}  // namespace truetile::gpu
