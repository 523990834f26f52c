#include <algorithm>

#include "ops/mask/api.hpp"

namespace truetile::gpu {
namespace {

constexpr int kCheckIntervals = 3;

// Two intervals depend on the tile, and leave whole blocks. The third makes some blocks partial.
kernels::Range check_interval(int matrix, int query, int index, int keys) {
  using kernels::kMaskSide;
  const int tile = query / kMaskSide + matrix;
  if (tile % 3 == 1 && query % 11 == 5) return {};
  if (index == 0) return {tile % 2 * kMaskSide, (tile % 2 + 1) * kMaskSide};
  if (index == 1) return {(tile % 3 + 4) * kMaskSide, keys + 9};
  return {query + matrix - 20, query + query % 37};
}

}  // namespace

CheckMask::CheckMask(CheckCase& check, kernels::MaskSizes sizes, bool intervals)
    : sizes_(sizes), intervals_(intervals) {
  const auto [batch, heads, queries, keys] = sizes;
  starts_ = check.add(DType::int32, {batch, heads, queries, kCheckIntervals});
  ends_ = check.add_like(starts_);
  visible_ = check.add(DType::boolean, {batch, heads, queries, keys});
  elements_ = intervals ? check.add(DType::int32, {batch, heads, kCheckIntervals, queries, 2})
                        : check.add(DType::int32,
                                    {batch, heads, queries, ceil_div(keys, kernels::kWordBits)});
  const auto add_index = [&](int rows, int columns) {
    const auto index = kernels::MaskIndex::sized(rows, columns, intervals ? kCheckIntervals : -1);
    return check.add(DType::int32, {batch, heads, index.words()});
  };
  key_blocks_ = add_index(queries, keys);
  query_blocks_ = add_index(keys, queries);

  char* const base = check.base();
  std::fill_n(visible_.data(base), visible_.view.size(), 0);
  for (int entry = 0; entry < starts_.view.size(); ++entry) {
    const int row = entry / kCheckIntervals;
    const auto [begin, end] =
        check_interval(row / queries, row % queries, entry % kCheckIntervals, keys);
    starts_.data<int>(base)[entry] = begin;
    ends_.data<int>(base)[entry] = end;
    for (int key = std::max(begin, 0); key < std::min(end, keys); ++key)
      visible_.data(base)[int64_t{row} * keys + key] = 1;
  }
  build(base);
}

void CheckMask::build(char* base, Launches* launches) const {
  const auto run = [&](const auto& op) {
    launches != nullptr ? op.gpu(sizes_, *launches) : op.cpu(sizes_);
  };
  const auto result = [&](const CheckCase::Tensor& tensor) {
    return ops::Result{.view = tensor.at(base)};
  };
  intervals_ ? run(ops::PackIntervals{{}, starts_.at(base), ends_.at(base), {}, result(elements_)})
             : run(ops::PackMask{{}, visible_.at(base), result(elements_)});
  run(ops::IndexMask{{}, elements_.at(base), {}, result(key_blocks_), result(query_blocks_)});
}

Mask CheckMask::at(char* base) const {
  return {elements_.at(base), key_blocks_.at(base), query_blocks_.at(base), sizes_.keys};
}

void CheckMask::erase(char* base) const {
  for (const CheckCase::Tensor& part : {elements_, key_blocks_, query_blocks_})
    std::fill_n(part.data<int>(base), part.view.size(), -1);
}

std::string check_masks(Launches& launches) {
  return first_fault(std::array{false, true}, [&](bool intervals) {
    CheckCase check(intervals ? "a mask from intervals" : "a mask from a tensor");
    const CheckMask mask(check, {2, 3, 333, 1101}, intervals);
    mask.erase(check.base());
    return check.run(
        on_gpu(launches), [&](char* base) { mask.build(base, &launches); },
        [&](char* base) { mask.build(base); });
  });
}

}  // namespace truetile::gpu
