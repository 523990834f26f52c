// The small, awkward problems on which the indexer's kernels prove themselves. Their numbers are
// small integers, so scores are exact in any order of summing, and many are equal.
#include <algorithm>

#include "base/text.hpp"
#include "ops/indexer/plan.hpp"

namespace truetile::gpu {
namespace {

struct IndexerCase {
  std::vector<int> offsets;
  std::vector<int> lengths;
  int page_size;
  int fewer_heads;
  int dim;
  int top_k;
  bool has_starts;
};

std::string check_indexer_case(const Placement& place, int most_heads, const IndexerCase& each,
                               const IndexerBackend& backend) {
  constexpr int kPages = 7;
  CheckCase check(text("pages of ", each.page_size));
  const auto add_integers = [&](DType dtype, CheckCase::Shape shape, int lowest, int count) {
    const CheckCase::Tensor tensor = check.add(dtype, shape);
    std::vector<float> values(tensor.view.size());
    for (float& value : values)
      value = static_cast<float>(lowest + static_cast<int>(check.random() % count));
    check.write(tensor, values);
    return tensor;
  };
  const auto add_indices = [&](int size, int count) {
    std::vector<int> values(size);
    for (int& value : values) value = static_cast<int>(check.random() % count);
    return check.add(values);
  };
  const int requests = static_cast<int>(each.lengths.size());
  const int queries = each.offsets.back() + 1;
  const int heads = most_heads - each.fewer_heads;
  const int width = ceil_div(std::ranges::max(each.lengths), each.page_size);
  const auto q = add_integers(DType::float8_e4m3fn, {queries, heads, each.dim}, -2, 5);
  const auto weights = add_integers(DType::float32, {queries, heads}, -3, 7);
  const auto k = add_integers(DType::float8_e4m3fn, {kPages, each.page_size, each.dim}, -2, 5);
  const auto scales = add_integers(DType::float32, {kPages, each.page_size}, 1, 3);
  const auto ids = add_indices(requests * width, kPages);
  ids.data<int>(check.base())[width + 1] = kPages;
  const auto starts = add_indices(queries, 300);
  const auto offsets = check.add(each.offsets);
  const auto lengths = check.add(each.lengths);
  const auto out = check.add(DType::int32, {queries, each.top_k});
  const auto lens = check.add(DType::int32, {queries});
  const auto scores = check.add(DType::float32, {queries, 700});
  check.expect("scores", scores, {.absolute = 0.5F});

  const auto run = [&](char* base, const IndexerBackend& index) {
    const kernels::QueryKeys seen = {.table = {{ids.data(base)},
                                               width,
                                               {lengths.data(base)},
                                               each.page_size,
                                               kPages,
                                               width * each.page_size},
                                     .offsets = {offsets.data(base)},
                                     .requests = requests,
                                     .starts = {each.has_starts ? starts.data(base) : nullptr}};
    index({q.at(base), weights.at(base), k.at(base), scales.at(base), seen},
          {out.at(base), lens.data<int>(base), each.has_starts},
          {scores.at(base), each.has_starts});
  };
  const IndexerBackend on_cpu = [](const IndexerProblem& problem, const Selection& selection,
                                   const WrittenScores& written) {
    cpu::select_keys(problem, selection);
    cpu::score_keys(problem, written);
  };
  return check.run(
      place, [&](char* base) { run(base, backend); }, [&](char* base) { run(base, on_cpu); });
}

}  // namespace

std::string check_indexer(const Placement& place, const IndexerVariant& variant,
                          const IndexerBackend& backend) {
  const std::vector<IndexerCase> cases = {
      {{0, 2, 3, 3, 18, 19}, {5000, 400, 9, 210, -1}, 64, 0, 128, 200, false},
      {{1, 38, 41}, {650, 900}, variant.any_page_size ? 21 : 24, 25, 48, 33, true}};
  return first_fault(cases, [&](const IndexerCase& each) {
    return check_indexer_case(place, variant.heads, each, backend);
  });
}

}  // namespace truetile::gpu
