// The small, awkward problems on which sparse attention and its cache writer prove themselves.
#include <numeric>

#include "base/text.hpp"
#include "ops/sparse/formats.hpp"
#include "ops/sparse/plan.hpp"

namespace truetile::gpu {
namespace {

struct StoredAs {
  std::optional<std::string> format;
  int columns;
  int width;
};

StoredAs stored_as(bool fp8, int columns) {
  if (!fp8) return {{}, columns, columns};
  return columns == kernels::kLatentColumns ? StoredAs{"deepseek_v4", columns, 584}
                                            : StoredAs{"deepseek_v3.2", columns, 656};
}

// Tokens whose groups of columns differ in size, and a cache for them.
class TokensAndCache {
 public:
  static constexpr int kPageSize = 12;

  TokensAndCache(CheckCase& check, DType dtype, const StoredAs& stored,
                 const std::vector<int>& slots, int pages)
      : format_(stored.format),
        rows_(check.add(dtype, {1, std::ssize(slots), 1, stored.columns})),
        slots_(check.add(slots)),
        cache_(check.add(format_ ? DType::uint8 : dtype, {pages, kPageSize, stored.width})) {
    for (int64_t first = 0; first < rows_.view.size(); first += 64)
      check.draw(rows_, first, 64, 2 / static_cast<float>(1 + check.random() % 8));
  }

  AppendLatentProblem at(char* base) const {
    const TensorView rows = rows_.at(base);
    return {rows,
            ops::latent_cache({"kv_cache", cache_.at(base)}, format_, {"kv", rows}),
            {slots_.data(base)}};
  }

 private:
  std::optional<std::string> format_;
  CheckCase::Tensor rows_, slots_, cache_;
};

struct SparseCase {
  int heads;
  int top_k;
  std::vector<int> lengths;  // one for each query
  int num_splits;
  float scale;
  int sms;
  bool extras;  // lengths, sinks and maxima
};

std::string check_sparse_case(const Placement& place, DType dtype, const StoredAs& stored,
                              const SparseCase& each, const MlaBackend& backend) {
  constexpr int kPages = 9;
  constexpr int kPool = kPages * TokensAndCache::kPageSize;
  const int64_t queries = std::ssize(each.lengths);
  CheckCase check(text(each.heads, " heads of dim ", stored.columns));
  std::vector<int> written(kPool - 1);  // slot 0 stays NaN
  std::iota(written.begin(), written.end(), 1);
  const TokensAndCache tokens(check, dtype, stored, written, kPages);
  // Whole blocks are listed or not, and others in part. The second query has a bad slot.
  std::vector<int> slots(queries * each.top_k);
  for (int index = 0; int& slot : slots) {
    const int kind = index++ / 80 % 4;
    const bool listed = kind == 0 ? check.random() % 3 > 0 : kind != 2;
    slot = listed ? written[check.random() % written.size()] : -1;
  }
  if (queries > 2) slots[each.top_k + 5] = kPool;
  auto indices = check.add(slots);
  indices.view = TensorView::contiguous(nullptr, DType::int32, {queries, each.top_k});
  const auto q = check.add_random(dtype, {queries, each.heads, stored.columns}, 2);
  const auto lengths = check.add(each.lengths);
  const auto sinks = check.add_ramp(each.heads, 0.1F);
  const auto maxima = check.add(std::vector(queries * each.heads, -kernels::kLargestFloat));
  const auto out = check.add(dtype, {queries, each.heads, kernels::kLatentColumns});
  const auto lse = check.add(DType::float32, {each.heads, queries});
  cpu::append_latent(tokens.at(check.base()));
  check.expect("out", out, {.absolute = 0.02F});
  check.expect("lse", lse, {.absolute = 2e-3F});
  check.expect("maxima", maxima, {.absolute = 2e-3F});

  const auto run = [&](char* base, const MlaBackend& attend) {
    MlaProblem problem = sparse_problem(
        q.at(base), indices.at(base),
        {tokens.at(base).cache, each.extras ? maxima.data<float>(base) : nullptr, each.extras},
        each.scale);
    problem.num_splits = each.num_splits;
    if (each.extras) {
      problem.table.lengths = {lengths.data(base)};
      problem.has_lengths = true;
      problem.attention.sinks = {.data = sinks.data(base), .head_stride = 1};
    }
    attend(problem, sparse_outputs(out.at(base), lse.at(base)), each.sms);
  };
  const MlaBackend on_cpu = [](const MlaProblem& problem, const AttentionOutputs& outputs,
                               int /*sms*/) { cpu::sparse_attention(problem, outputs); };
  return check.run(
      place, [&](char* base) { run(base, backend); }, [&](char* base) { run(base, on_cpu); });
}

}  // namespace

std::string check_sparse(const Placement& place, const MlaVariant& variant,
                         const MlaBackend& backend) {
  const std::vector<SparseCase> cases = {{5, 650, {0, 0, 0, 0, 0}, 0, 0.2F, 4, false},
                                         {70, 333, {333, 0, 31, 290}, 0, -0.1F, 6, true},
                                         {20, 300, {300, 129, 1}, 2, 0.2F, 2, true}};
  return first_fault(variant.sparse_columns, [&](int columns) {
    return first_fault(cases, [&](const SparseCase& each) {
      return check_sparse_case(place, variant.dtype, stored_as(variant.fp8_cache, columns), each,
                               backend);
    });
  });
}

std::string check_append_latent(const Placement& place,
                                const std::function<void(const AppendLatentProblem&)>& backend) {
  const std::vector<std::pair<DType, StoredAs>> cases = {
      {DType::float16, stored_as(false, kernels::kMlaKeyColumns)},
      {DType::bfloat16, stored_as(true, kernels::kMlaKeyColumns)},
      {DType::float32, stored_as(true, kernels::kLatentColumns)},
      {DType::bfloat16, {ops::kIndexerFormat, 64, 68}}};
  return first_fault(cases, [&](const auto& each) {
    CheckCase check(each.second.format.value_or("no format"));
    const TokensAndCache tokens(check, each.first, each.second, {14, -1, 0, 35, 14, 8}, 3);
    return check.run(
        place, [&](char* base) { backend(tokens.at(base)); },
        [&](char* base) { cpu::append_latent(tokens.at(base)); });
  });
}

}  // namespace truetile::gpu
