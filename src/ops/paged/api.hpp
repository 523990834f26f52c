// Checks that all calls on a paged cache share. A cache is (pages, page_size, ..., dim).
#pragma once

#include "base/checks.hpp"
#include "ops/paged/problem.hpp"
#include "truetile/paged.hpp"

namespace truetile::ops {

inline constexpr std::int64_t kMostRows = 1 << 29;

// Checks the pages, the dtype and the device. `first` is the call's first argument.
void require_cache(Argument cache, Argument first);

// Checks the layout. The stride of an axis of size 1 may be anything, and is replaced by one that
// is aligned too.
TensorView cache_in_place(Argument cache);

// Absent if the scale is a float.
Argument scale_argument(const char* name, const CacheScale& scale);

// If the scale is a tensor, its shape has been checked.
kernels::CacheFactor cache_factor(const char* name, const CacheScale& scale, Argument cache);

void require_few_rows(Argument q, const AttentionShape& shape);

// The keys that a row of the table has room for.
std::int64_t most_keys(const TensorView& page_ids, const TensorView& cache);

kernels::PageTable page_table(const TensorView& page_ids, const TensorView& kv_lens,
                              std::int64_t requests, const TensorView& cache, Argument q);

int splits_of(std::optional<std::int64_t> num_splits);

// Leaves out the table's ids and lengths. With no `page_ids`, a request has one page.
PagedProblem validate_without_table(const TensorView& q, const PagedCache& cache,
                                    const std::optional<TensorView>& cu_seqlens_q,
                                    const TensorView* page_ids, const PagedOptions& options);

PagedProblem validate(const PagedInputs& inputs, const PagedOptions& options);

// Returns the outputs as back ends take them.
AttentionOutputs validate(const AttentionOutputs& outputs, const AttentionShape& shape,
                          const PagedInputs& inputs, const PagedOptions& options);

AppendProblem validate_append(const TensorView& k, const TensorView& v, const PagedCache& cache,
                              const TensorView& slots);

// `read` is every other tensor of the call.
void require_writable_caches(Argument k_cache, Argument v_cache, std::span<const Argument> read);

// Checks of the indices and scales that live on the device, in calls that are valid otherwise. They
// are always made on the CPU, and on a GPU if the settings ask for them.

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
