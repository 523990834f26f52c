// Dense and packed calls with few queries run on the paged kernels, which pack the query heads of a
// KV head into one tile and split the keys. A dense sequence is then a page, and packed ones share
// a page.
#include <algorithm>

#include "base/text.hpp"
#include "ops/paged/plan.hpp"

namespace truetile::gpu {
namespace {

// Compares the two kinds of kernel in steps of 128 rows by 128 keys. A tile takes one more to
// start.
bool paged_is_faster(const AttentionProblem& problem, int sms) {
  constexpr int64_t kSide = 128;
  constexpr double kSlowerWithPages = 1.1;  // where arithmetic bounds it
  constexpr double kMergeSteps = 3;
  const AttentionShape& shape = problem.shape;
  const kernels::Band band = typical_band(problem);
  const int64_t sequences = problem.packed ? problem.packed->count : shape.batch;
  const int64_t rows = band.queries * (shape.heads / shape.kv_heads);
  const auto steps = static_cast<double>(ceil_div(mean_width(band), kSide) + 1);
  const int64_t tiles = sequences * shape.heads * ceil_div<int64_t>(band.queries, kSide);
  const int64_t packed_tiles = sequences * shape.kv_heads * ceil_div(rows, kSide);
  const double paged = static_cast<double>(packed_tiles) / sms * steps *
                       (rows > kernels::kWarpgroupRows ? kSlowerWithPages : 1);
  return paged + kMergeSteps < static_cast<double>(ceil_div<int64_t>(tiles, sms)) * steps;
}

bool has_unrounded(const AttentionOutputs& outputs) {
  return outputs.residual || outputs.out.dtype == DType::float32;
}

int most_rows_log2(const AttentionOutputs& outputs) { return has_unrounded(outputs) ? 26 : 29; }

bool is_countable(const AttentionProblem& problem, const AttentionOutputs& outputs) {
  return outputs.out.size() / problem.shape.value_dim <= int64_t{1} << most_rows_log2(outputs);
}

bool prefers_paged(const AttentionProblem& problem, bool unrounded, const Launches& launches) {
  constexpr int64_t kKeysPerQuery = 8;  // from which queries count as few
  const bool invariant = launches.settings().batch_invariant;
  // A packed batch's lengths say nothing about one sequence's.
  if (invariant && problem.packed) return !unrounded;
  const kernels::Band band = typical_band(problem);
  return kKeysPerQuery * band.queries <= mean_width(band) &&
         (invariant || paged_is_faster(problem, launches.sms()));
}

}  // namespace

bool suits_paged(const AttentionProblem& problem, const AttentionOutputs& outputs,
                 const Launches& launches) {
  const AttentionShape& shape = problem.shape;
  const Settings& settings = launches.settings();
  if (problem.dropout || problem.masking || shape.keys == 0 || settings.two_cta == TwoCta::on)
    return false;
  if (problem.packed && problem.packed->count == 0) return false;
  if (!prefers_paged(problem, has_unrounded(outputs), launches)) return false;
  if (settings.batch_invariant) require_countable(problem, outputs, "batch_invariant");
  return is_countable(problem, outputs);
}

void require_countable(const AttentionProblem& problem, const AttentionOutputs& outputs,
                       const char* cause) {
  if (!is_countable(problem, outputs)) {
    fail<Unsupported>("q has more than 2^", most_rows_log2(outputs), " queries times heads; with ",
                      cause, ", no more are accepted");
  }
}

PagedProblem as_paged(const AttentionProblem& problem, const AttentionInputs& inputs,
                      const AttentionOutputs& outputs) {
  const auto keys = static_cast<int>(problem.shape.keys);
  PagedProblem paged = {.attention = problem,
                        .requests = problem.shape.batch,
                        .q = inputs.q,
                        .k = inputs.k,
                        .v = inputs.v,
                        .table = {.request_stride = problem.packed ? 0 : 1,
                                  .page_size = keys,
                                  .pages = static_cast<int>(problem.shape.batch),
                                  .most_keys = keys},
                        .has_table = false,
                        .has_lengths = problem.packed.has_value(),
                        .unrounded = has_unrounded(outputs)};
  if (const auto& packed = problem.packed) {
    paged.requests = packed->count;
    paged.query_offsets = packed->query_offsets;
    paged.key_offsets = packed->key_offsets;
  }
  return paged;
}

}  // namespace truetile::gpu
