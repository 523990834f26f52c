// The small, awkward problems on which the merge kernels prove themselves.
#include <cmath>

#include "base/text.hpp"
#include "dispatch/self_check.hpp"
#include "ops/merge/problem.hpp"

namespace truetile::gpu {
namespace {

using MergeCall = std::function<void(std::span<const AttentionPart> tensors)>;

constexpr int64_t kBatch = 2;
constexpr int64_t kQueries = 13;
constexpr int64_t kHeads = 3;
constexpr int64_t kRows = kBatch * kQueries * kHeads;

// The tensors of a case, in order: the parts, the gradients that arrive, and room for results.
constexpr int kParts = 3;
constexpr int kFirstResult = kParts + 1;
constexpr int kSlots = kFirstResult + kParts;

// Outputs lie in [-1, 1], where two roundings of nearly one value differ by at most this.
constexpr float kBfloat16Step = 0x1p-8F;
constexpr float kFloat16Step = 0x1p-11F;
constexpr float kFloat32Tolerance = 1e-4F;  // for sums of hundreds of products, in any order

struct MergeCase {
  DType dtype;
  int64_t columns;
  int64_t column_stride;
  float tolerance;
};

// 16-byte accesses, with more chunks than a warp has lanes; and single elements, with a ragged
// chunk and an idle lane.
constexpr std::array<MergeCase, 6> kMergeCases = {{
    {DType::bfloat16, 264, 1, kBfloat16Step},
    {DType::bfloat16, 21, 2, kBfloat16Step},
    {DType::float16, 264, 1, kFloat16Step},
    {DType::float16, 21, 2, kFloat16Step},
    {DType::float32, 264, 1, kFloat32Tolerance},
    {DType::float32, 21, 2, kFloat32Tolerance},
}};

std::string check_merge_case(const Placement& place, const MergeCase& each,
                             const MergeCall& backend, const MergeCall& cpu) {
  CheckCase check(text(each.dtype, ", ", each.columns, " columns"));
  const int64_t row_size = each.columns * each.column_stride;
  std::array<std::pair<CheckCase::Tensor, CheckCase::Tensor>, kSlots> slots;
  for (int slot = 0; slot < kSlots; ++slot) {
    auto& [out, lse] = slots[slot];
    out = check.add(each.dtype, {kBatch, kQueries, kHeads, row_size});
    lse = check.add(DType::float32, {kBatch, kHeads, kQueries});
    if (slot >= kFirstResult) {
      check.expect("out", out, {.absolute = each.tolerance});
      check.expect("lse", lse, {.absolute = kFloat32Tolerance});
      continue;
    }
    check.draw(lse, 0, kRows, 3);
    for (int64_t row = 0; row < kRows; ++row) {
      // The bits of the row's index make every subset of the parts absent, with NaN for output.
      if (slot < kParts && (row >> slot & 1) != 0) {
        const int64_t batch = row / (kQueries * kHeads);
        const int64_t place = (batch * kHeads + row % kHeads) * kQueries + row / kHeads % kQueries;
        lse.data<float>(check.base())[place] = -INFINITY;
      } else {
        check.draw(out, row * row_size, row_size);
      }
    }
  }
  const auto by = [&](const MergeCall& call) {
    return [&](char* base) {
      std::array<AttentionPart, kSlots> tensors;
      for (int slot = 0; slot < kSlots; ++slot) {
        tensors[slot] = {slots[slot].first.at(base), slots[slot].second.at(base)};
        tensors[slot].out.shape[3] = each.columns;
        tensors[slot].out.strides[3] = each.column_stride;
      }
      call(tensors);
    };
  };
  return check.run(place, by(backend), by(cpu));
}

}  // namespace

std::string check_merge(const Placement& place, const MergeBackend& backend) {
  const auto call_of = [](const MergeBackend& merge) {
    return [merge](auto tensors) { merge(tensors.first(kParts), tensors[kFirstResult]); };
  };
  return first_fault(kMergeCases, [&](const MergeCase& each) {
    return check_merge_case(place, each, call_of(backend), call_of(cpu::merge_attention));
  });
}

std::string check_merge_backward(const Placement& place, const MergeBackwardBackend& backend) {
  const auto call_of = [](const MergeBackwardBackend& merge) {
    return [merge](auto tensors) {
      merge(
          {tensors.first(kParts), tensors[kParts].out, tensors[kParts].lse, tensors.last(kParts)});
    };
  };
  return first_fault(kMergeCases, [&](const MergeCase& each) {
    return check_merge_case(place, each, call_of(backend), call_of(cpu::merge_attention_backward));
  });
}

}  // namespace truetile::gpu
