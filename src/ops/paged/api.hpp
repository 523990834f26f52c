// Paged attention, append_kv, and the checks that all calls on a paged cache share. A cache is
// (pages, page_size, ..., dim).
#pragma once

#include "ops/attention/api.hpp"
#include "ops/paged/problem.hpp"
#include "truetile/paged.hpp"

namespace truetile::ops {

inline constexpr int64_t kMostRows = 1 << 29;

// Checks the pages, the dtype and the device. `first` is the call's first argument.
void require_cache(Argument cache, Argument first);

// Of a cache whose slots an int32 must be able to name.
void require_pool(Argument cache);

// Checks the layout. The stride of an axis of size 1 may be anything, and is replaced by one that
// is aligned too.
TensorView cache_in_place(Argument cache);

void require_few_rows(Argument q, const AttentionShape& shape);

// The keys that a row of the table has room for.
int64_t most_keys(const TensorView& page_ids, const TensorView& cache);

kernels::PageTable page_table(const TensorView& page_ids, const TensorView& kv_lens,
                              int64_t requests, const TensorView& cache, Argument q);

int splits_of(std::optional<int64_t> num_splits);

// Leaves out the table's ids and lengths. With no `page_ids`, a request has one page.
PagedProblem validate_without_table(const TensorView& q, const CacheScale& q_scale,
                                    const PagedCache& cache,
                                    const std::optional<TensorView>& cu_seqlens_q,
                                    const TensorView* page_ids, const PagedOptions& options,
                                    const Result& out);

// Checks of the indices and scales that live on the device, in calls that are valid otherwise. They
// are always made on the CPU, and on a GPU if the settings ask for them.

// The table is on the host. `user` is what needs the keys.
void require_pages(const kernels::PageTable& table, int64_t row, kernels::Range keys,
                   const char* user);

int require_length(const kernels::PageTable& table, int64_t request);

void check_slots(const TensorView& slots, int64_t pool, const Execution& execution);

void check_requests(const PagedProblem& problem, const TensorView& page_table,
                    const TensorView& kv_lens, const std::optional<TensorView>& cu_seqlens_q,
                    const Execution& execution);

void check_scales(const CacheScale& q_scale, const PagedCache& cache, const Execution& execution);

void cache_fields(auto& visit, PagedCache& cache, Role role) {
  visit(cache.k, {"k_cache", kFloatsAndE4m3, role});
  visit(cache.v, {"v_cache", kFloatsAndE4m3, role});
  visit(cache.k_scale, {"k_scale"});
  visit(cache.v_scale, {"v_scale"});
}

struct PagedAttention {
  static constexpr const char* kName = "paged_attention";
  static constexpr auto kList = gpu::list_paged_attention;

  PagedInputs inputs;
  PagedOptions options;
  ForwardResults results = {};
  bool masked = false;  // these two as in AttentionArguments
  bool quantized = false;

  void fields(auto&& visit) {
    visit(inputs.q, {"q", query_dtypes(quantized)});
    if (quantized) visit(inputs.q_scale, {"q_scale"});
    visit(options.attention.sinks, {"sinks"});
    visit(options.attention.alibi_slopes, {"alibi_slopes"});
    cache_fields(visit, inputs.cache, Role::input);
    visit(inputs.page_table, {"page_table", kIndices});
    visit(inputs.kv_lens, {"kv_lens", kIndices});
    visit(inputs.cu_seqlens_q, {"cu_seqlens_q", kIndices});
    if (masked) visit(inputs.mask, {"mask", kBoolean});
    score_fields(visit, options.attention);
    visit(options.num_splits, {"num_splits"});
    visit(results.out);
    visit(results.lse);
  }

  Batching batching() const { return {inputs.cu_seqlens_q.has_value()}; }

  PagedProblem validate();
  void check_values(const PagedProblem& problem, const Execution& execution) const;
  static std::string describe(const PagedProblem& problem);
  void cpu(const PagedProblem& problem) const {
    cpu::paged_attention(problem, results.batched(batching()));
  }
  void gpu(const PagedProblem& problem, gpu::Launches& launches) const {
    gpu::paged_attention(problem, results.batched(batching()), launches);
  }
};

struct MaskedPagedAttention : PagedAttention {
  static constexpr const char* kName = "masked_paged_attention";
  MaskedPagedAttention() { masked = true; }
};

struct QuantizedPagedAttention : MaskedPagedAttention {
  static constexpr const char* kName = "quantized_paged_attention";
  static constexpr auto kList = gpu::list_quantized_paged_attention;
  QuantizedPagedAttention() { quantized = true; }
};

struct AppendKv {
  static constexpr const char* kName = "append_kv";
  static constexpr auto kList = gpu::list_append_kv;

  TensorView k;
  TensorView v;
  PagedCache cache;
  TensorView slots;

  void fields(auto&& visit) {
    visit(k, {"k"});
    visit(v, {"v"});
    cache_fields(visit, cache, Role::updated);
    visit(slots, {"slots", kIndices});
  }

  AppendProblem validate() const;
  void check_values(const AppendProblem& problem, const Execution& execution) const;
  void cpu(const AppendProblem& problem) const { cpu::append_kv(problem); }
  void gpu(const AppendProblem& problem, gpu::Launches& launches) const {
    gpu::append_kv(problem, launches);
  }
};

}  // namespace truetile::ops
