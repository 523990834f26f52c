// Checks of the indices and scales that live on the device, in calls that are valid otherwise. They
// are always made on the CPU, and on a GPU if the settings ask for them.
#pragma once

#include "plan/paged_problem.hpp"
#include "truetile/paged.hpp"

namespace truetile::ops {

// The table is on the host. `user` is what needs the keys.
void require_pages(const kernels::PageTable& table, std::int64_t row, kernels::Range keys,
                   const char* user);

void check_requests(const PagedProblem& problem, const TensorView& page_table,
                    const TensorView& kv_lens, const std::optional<TensorView>& cu_seqlens_q,
                    const Execution& execution);

void check_slots(const TensorView& slots, const PagedCache& cache, const Execution& execution);

void check_scale(const char* name, const CacheScale& scale, const Execution& execution);
void check_scales(const PagedCache& cache, const Execution& execution);

}  // namespace truetile::ops
