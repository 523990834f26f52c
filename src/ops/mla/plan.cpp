#include "ops/mla/plan.hpp"

#include <algorithm>
#include <limits>

#include "dispatch/copies.hpp"
#include "ops/sparse/plan.hpp"
#include "truetile/mla.hpp"

namespace truetile::gpu {

bool loads_by_tma(const MlaProblem& problem) {
  constexpr int64_t kStrideLimit = int64_t{1} << 39;  // TMA's, in 16-bit elements
  const auto fits = [&](int axis) {
    return problem.k.strides[axis] >= 0 && problem.k.strides[axis] < kStrideLimit;
  };
  return problem.table.pages > 0 && problem.table.page_size % kernels::kFewestTmaRows == 0 &&
         fits(0) && fits(1);
}

PagedDivision MlaKernel::divide(const MlaProblem& problem, int sms) const {
  return divide_paged(problem, tile_, std::numeric_limits<int>::max(), false, ctas_per_sm_ * sms);
}

void MlaKernel::launch_with(const kernels::TensorMap& map, int piece_rows,
                            const MlaProblem& problem, const AttentionOutputs& outputs,
                            Launches& launches) const {
  const PagedDivision division = divide(problem, launches.sms());
  kernels::CacheSide cache = side_of(problem.k, problem.attention.scales.k);
  cache.map = map;
  const kernels::QueryRows q_nope = query_rows(problem, problem.q, launches);
  const kernels::QueryRows q_pe = problem.attention.shape.head_dim > kMlaLatentDim
                                      ? query_rows(problem, problem.q_pe, launches)
                                      : q_nope;
  kernels::MlaParams params = {schedule_paged(problem, outputs, division, piece_rows, launches),
                               cache,
                               q_nope,
                               q_pe,
                               problem.attention.scale,
                               modifies_scores(problem.attention)};
  if (problem.sparse) {
    params.lse_strides = {1, 0, problem.requests};
    params.latent = problem.sparse->cache;
    params.skips_outside = problem.sparse->skips_outside;
    params.maxima = problem.sparse->maxima;
  }
  launch_and_merge(*this, params, division, launches);
}

std::string check_mla(const Placement& place, const MlaVariant& variant,
                      const MlaBackend& backend) {
  const auto with_two_queries = [](const MlaBackend& decode) {
    return [&decode](const PagedProblem& whole, const AttentionOutputs& outputs, int sms) {
      MlaProblem problem = {whole, whole.q};
      problem.q.shape[3] = kMlaLatentDim;
      problem.q_pe.shape[3] = kMlaRopeDim;
      problem.q_pe.data = static_cast<char*>(whole.q.data) + kMlaLatentDim * size_of(whole.q.dtype);
      decode(problem, outputs, sms);
    };
  };
  // With the factor of 170, scores reach the hundreds, where a scale applied in 16 bits shows.
  constexpr kernels::Reach kCausal = {.right = 0};
  const std::vector<PagedCase> cases = {
      {{}, {70, 0, 650, 1, 129}, 40, 64, 0, kCausal, 0, 3, 170, 12},
      {{}, {333, 290}, 5, variant.any_page_size ? 3 : 8, 0, kCausal, 5, 2, 1},
      {{0, 2, 2, 3, 6}, {200, 7, 90, 2}, 24, 16, 0, kCausal, 0},
      {{}, {500}, 130, 24, 0, kCausal, 0, 1, -2, 72}};
  const PagedVariant dims = {variant.dtype, variant.fp8_cache, kMlaLatentDim + kMlaRopeDim,
                             kMlaLatentDim, false};
  const MlaBackend on_cpu = [](const MlaProblem& problem, const AttentionOutputs& outputs,
                               int /*sms*/) { cpu::mla_decode(problem, outputs); };
  return first_fault(cases, [&](const PagedCase& each) {
    return check_paged_case(place, dims, each, true, with_two_queries(backend),
                            with_two_queries(on_cpu));
  });
}

std::string MlaKernel::check(Launches& launches, const Kernel* /*beside*/) const {
  const auto check = variant_.sparse_columns.empty() ? check_mla : check_sparse;
  return check(on_gpu(launches), variant_,
               [&](const MlaProblem& problem, const AttentionOutputs& outputs, int sms) {
                 launches.plan_for(sms);
                 launch(problem, outputs, launches);
               });
}

void mla_decode(MlaProblem problem, const AttentionOutputs& outputs, Launches& launches) {
  // A list's query cannot tell a decode from a prefill, whose splits would take gigabytes.
  if (problem.sparse && launches.settings().batch_invariant)
    problem.num_splits = std::max(problem.num_splits, 1);
  fix_splits(problem, launches.settings());
  require_16_bits(problem.attention);
  const auto ranking = launches.rank<MlaKernel>(problem, sm80::rank_few_heads, sm100::rank_mla,
                                                sm90::rank_mla, sm80::rank_mla);
  if (outputs.out.size() == 0) return launches.skip(ranking);
  require_writable("out", outputs.out);
  launches.choose(ranking).launch(problem, outputs, launches);
}

void list_mla_decode(KernelList& list) {
  sm100::list_mla(list);
  sm90::list_mla(list);
  sm80::list_mla(list, false);
  list_paged_auxiliary(list);
}

}  // namespace truetile::gpu
