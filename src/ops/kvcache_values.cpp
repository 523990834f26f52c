#include <list>

#include "base/text.hpp"
#include "ops/host_copy.hpp"
#include "ops/kvcache_arguments.hpp"
#include "ops/packing.hpp"
#include "ops/paged_values.hpp"

namespace truetile::ops {
namespace {

using kernels::CacheRequests;
using kernels::CacheStep;

[[noreturn]] void refuse(const CacheRequests& requests, int request, CacheStep::Fault fault) {
  const auto entry = [&](const char* name, const kernels::IndexTable& table, std::int64_t value) {
    return text(name, table.data != nullptr ? text("[", request, "]") : "", " is ", value);
  };
  const std::int64_t added = requests.appended.end(request) - requests.appended.begin(request);
  const std::string length =
      entry("cache_seqlens", requests.table.lengths, requests.length_of(request));
  if (fault == CacheStep::Fault::row) {
    fail(entry("cache_batch_idx", requests.row_indices, requests.row_of(request)),
         "; rows from 0 to below ", requests.rows, " are accepted");
  }
  if (fault == CacheStep::Fault::length) {
    fail(length, "; 0 to ", requests.table.most_keys - added,
         " is accepted, since the request has ", "room for ", requests.table.most_keys,
         " keys and gets ", added, " new ones");
  }
  if (fault == CacheStep::Fault::left_pad) {
    fail(entry("cache_leftpad", requests.left_pads, requests.left_pads[request]), "; 0 to the ",
         requests.length_of(request) + added, " keys of the request is accepted");
  }
  fail(requests.starts.data != nullptr
           ? entry("rotary_seqlens", requests.starts, requests.starts[request])
           : length,
       "; the request's positions start there, and only those of rotary_cos, 0 to below ",
       requests.positions, ", are accepted");
}

}  // namespace

void check_steps(const KvCacheProblem& problem, const KvCacheInputs& inputs,
                 const Execution& execution) {
  if (!checks_values(inputs.q.device, execution)) return;
  const StepIndices indices(inputs);
  CacheRequests requests = problem.requests;
  std::list<HostCopy> copies;
  const auto fetch = [&](Argument tensor, kernels::IndexTable& table) -> Argument {
    const TensorView& view = copies.emplace_back(tensor.view, execution).view();
    if (table.data != nullptr) table.data = view.data;
    return {tensor.name, view};
  };
  fetch(indices.lengths, requests.table.lengths);
  fetch(indices.page_table, requests.table.ids);
  fetch(indices.rows, requests.row_indices);
  fetch(indices.left_pads, requests.left_pads);
  fetch(indices.starts, requests.starts);
  require_rising(fetch(indices.query_offsets, requests.queries.offsets), requests.queries.tokens);
  require_rising(fetch(indices.new_offsets, requests.appended.offsets), requests.appended.tokens);

  for (int request = 0; request < problem.paged.requests; ++request) {
    const CacheStep step = requests.step_of(request);
    if (step.fault != CacheStep::Fault::none) refuse(requests, request, step.fault);
    if (!inputs.page_table) continue;
    const auto band =
        kernels::Band::of(step.queries.size(), step.keys.size(), problem.paged.attention.reach);
    const kernels::Range seen = band.keys_seen_by_any({0, band.queries});
    require_pages(requests.table, step.row,
                  {step.keys.begin + seen.begin, step.keys.begin + seen.end}, "a query");
    require_pages(requests.table, step.row, {step.first_new_key(), step.keys.end}, "a new token");
  }
}

}  // namespace truetile::ops
