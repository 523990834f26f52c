#include "ops/sparse/plan.hpp"

namespace truetile::gpu {
namespace {

const AuxiliaryKernel kAppendLatent({"append_latent", "mla/append.cuh", "AppendLatent",
                                     "AppendLatentParams", kernels::kAppendThreads,
                                     check_on_gpu<check_append_latent, append_latent>});

}  // namespace

void append_latent(const AppendLatentProblem& problem, Launches& launches) {
  const TensorView& rows = problem.rows;
  if (problem.cache.wide == kernels::Element::float32)
    fail<Unsupported>("kv_cache has dtype float32; on a GPU 16-bit and FP8 caches are accepted");
  launch_appending(kAppendLatent,
                   kernels::AppendLatentParams{
                       {problem.slots, problem.cache.pool_slots, problem.cache.page_size.value},
                       problem.cache,
                       static_cast<const char*>(rows.data),
                       rows.strides[1] * size_of(rows.dtype),
                       rows.strides[3] * size_of(rows.dtype),
                       {element_of(rows.dtype), runtime::tma_can_address(rows)}},
                   static_cast<int>(rows.shape[1]), launches);
}

void list_sparse_attention(KernelList& list) {
  sm90::list_sparse(list);
  sm80::list_mla(list, true);
  list_paged_auxiliary(list);
}

void list_append_latent(KernelList& list) { list.add(kAppendLatent); }

}  // namespace truetile::gpu
