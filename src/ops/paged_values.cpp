#include "ops/paged_values.hpp"

#include <cmath>

#include "cpu/elements.hpp"
#include "ops/attention_arguments.hpp"
#include "ops/host_copy.hpp"
#include "ops/packing.hpp"

namespace truetile::ops {
namespace {

using std::int64_t;

void check_request(const kernels::PageTable& table, int64_t request, int64_t queries,
                   kernels::Reach reach) {
  const int64_t length = table.lengths[request];
  if (length < 0 || length > table.most_keys) {
    fail("kv_lens[", request, "] is ", length, "; 0 to ", table.most_keys,
         " is accepted, which is what a row of page_table has room for");
  }
  const auto band = kernels::Band::of(static_cast<int>(queries), static_cast<int>(length), reach);
  require_pages(table, request, band.keys_seen_by_any({0, band.queries}), "a query");
}

}  // namespace

void require_pages(const kernels::PageTable& table, int64_t row, kernels::Range keys,
                   const char* user) {
  if (keys.empty()) return;
  for (int page = keys.begin / table.page_size; page * table.page_size < keys.end; ++page) {
    const int64_t id = table.id(row, page);
    if (id < 0 || id >= table.pages) {
      fail("page_table[", row, ", ", page, "] is ", id, "; ", user, " needs that page, so only ",
           "ids from 0 to below the cache's ", table.pages, " pages are accepted");
    }
  }
}

void check_requests(const PagedProblem& problem, const TensorView& page_table,
                    const TensorView& kv_lens, const std::optional<TensorView>& cu_seqlens_q,
                    const Execution& execution) {
  if (!checks_values(problem.q.device, execution)) return;
  const HostCopy ids(page_table, execution);
  const HostCopy lengths(kv_lens, execution);
  const HostCopy offsets(cu_seqlens_q.value_or(kAbsent), execution);
  const int64_t rows = problem.attention.shape.queries;
  require_rising({"cu_seqlens_q", offsets.view()}, rows);

  kernels::PageTable table = problem.table;
  table.ids.data = ids.view().data;
  table.lengths.data = lengths.view().data;
  const kernels::IndexTable starts = last_axis(offsets.view());
  for (int64_t request = 0; request < problem.requests; ++request) {
    const int64_t queries = cu_seqlens_q ? starts[request + 1] - starts[request] : rows;
    check_request(table, request, queries, problem.attention.reach);
  }
}

void check_slots(const TensorView& slots, const PagedCache& cache, const Execution& execution) {
  if (!checks_values(slots.device, execution)) return;
  const HostCopy copy(slots, execution);
  const kernels::IndexTable table = last_axis(copy.view());
  const int64_t pool = cache.k.shape[0] * cache.k.shape[1];
  for (int64_t token = 0; token < slots.shape[0]; ++token) {
    if (table[token] < -1 || table[token] >= pool) {
      fail("slots[", token, "] is ", table[token], "; slots from 0 to below the cache's ", pool,
           " are accepted, and -1 to skip the token");
    }
  }
}

void check_scale(const char* name, const CacheScale& scale, const Execution& execution) {
  const auto* const tensor = std::get_if<TensorView>(&scale);
  if (tensor == nullptr || !checks_values(tensor->device, execution)) return;
  const HostCopy copy(*tensor, execution);
  const Argument scales = {name, copy.view()};
  const kernels::HeadTable table = head_table(scales, scales);
  const int64_t heads = tensor->size() > 1 ? tensor->shape[tensor->rank - 1] : 1;
  for (int64_t index = 0; index < tensor->size(); ++index) {
    const float value = cpu::lookup(table, index / heads, index % heads);
    if (value > 0 && std::isfinite(value)) continue;
    const std::string request = tensor->rank == 2 ? text(index / heads, ", ") : "";
    fail(name, tensor->size() > 1 ? text("[", request, index % heads, "]") : "", " is ", value,
         "; a positive, finite number is accepted");
  }
}

void check_scales(const PagedCache& cache, const Execution& execution) {
  check_scale("k_scale", cache.k_scale, execution);
  check_scale("v_scale", cache.v_scale, execution);
}

}  // namespace truetile::ops
