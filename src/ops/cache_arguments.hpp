// Checks that all calls on a paged cache share. A cache is (pages, page_size, ..., dim).
#pragma once

#include "ops/checks.hpp"
#include "plan/paged_problem.hpp"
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

}  // namespace truetile::ops
