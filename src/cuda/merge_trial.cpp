#include "cuda/merge_trial.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/text.hpp"
#include "cpu/elements.hpp"
#include "ops/merge/problem.hpp"

namespace truetile::cuda {
namespace {

using cpu::RowIndex;
using std::int64_t;
using Parts = std::span<const AttentionPart>;

constexpr int64_t kBatch = 2;
constexpr int64_t kQueries = 13;
constexpr int64_t kHeads = 3;
constexpr int64_t kRows = kBatch * kQueries * kHeads;

// The tensors of a trial, in order: the parts, the gradients that arrive, and room for results.
constexpr int kParts = 3;
constexpr int kFirstResult = kParts + 1;
constexpr int kSlots = kFirstResult + kParts;

// Outputs lie in [-1, 1], where two roundings of nearly one value differ by at most this.
constexpr float kBfloat16Step = 0x1p-8F;
constexpr float kFloat16Step = 0x1p-11F;
constexpr float kFloat32Tolerance = 1e-4F;  // for sums of hundreds of products, in any order

struct Layout {
  int64_t columns;
  int64_t column_stride;
};

// 16-byte accesses, with more chunks than a warp has lanes; and single elements, with a ragged
// chunk and an idle lane.
constexpr std::array<Layout, 2> kLayouts = {{{264, 1}, {21, 2}}};

RowIndex row_at(int64_t index) {
  return {index / (kQueries * kHeads), index / kHeads % kQueries, index % kHeads};
}

class MergeTrial {
 public:
  using Call = std::function<void(Parts tensors)>;

  MergeTrial(DType dtype, Layout layout)
      : dtype_(dtype),
        layout_(layout),
        out_bytes_(kernels::round_up<int64_t>(
            kRows * layout.columns * layout.column_stride * size_of(dtype), 16)),
        slot_bytes_(out_bytes_ + kernels::round_up<int64_t>(kRows * sizeof(float), 16)),
        memory_(kSlots * slot_bytes_, static_cast<char>(0xff)) {  // NaN in every dtype
    std::minstd_rand random;
    const auto uniform = [&] { return static_cast<float>(random() >> 15) * 0x1p-15F - 1; };
    const std::vector<AttentionPart> tensors = tensors_at(memory_.data());
    std::vector<float> values(layout.columns);
    for (int slot = 0; slot < kFirstResult; ++slot) {
      for (int64_t row = 0; row < kRows; ++row) {
        // The bits of the row's index make every subset of the parts absent, with NaN for output.
        const bool absent = slot < kParts && (row >> slot & 1) != 0;
        cpu::row_scalar(tensors[slot].lse, row_at(row)) = absent ? -cpu::kInfinity : 3 * uniform();
        std::ranges::generate(values, uniform);
        if (!absent) cpu::write_row(tensors[slot].out, row_at(row), values.data(), 1);
      }
    }
  }

  // Compares the first `results` results.
  std::string run(const Placement& place, const Call& backend, const Call& reference, int results) {
    std::vector<char> theirs = memory_;
    place(theirs, [&](char* base) { backend(tensors_at(base)); });
    const std::vector<AttentionPart> actual = tensors_at(theirs.data());
    const std::vector<AttentionPart> expected = tensors_at(memory_.data());
    reference(expected);
    for (int slot = kFirstResult; slot < kFirstResult + results; ++slot) {
      for (int64_t row = 0; row < kRows; ++row) {
        const std::string fault = difference(actual[slot], expected[slot], row_at(row));
        if (fault.empty()) continue;
        return text("in row ", row, " of result ", slot - kFirstResult, ", ", fault, " (", dtype_,
                    ", ", layout_.columns, " columns)");
      }
    }
    return {};
  }

 private:
  std::vector<AttentionPart> tensors_at(char* base) const {
    std::vector<AttentionPart> tensors(kSlots);
    for (auto& [out, lse] : tensors) {
      out = TensorView::contiguous(base, dtype_, {kBatch, kQueries, kHeads, layout_.columns});
      for (int64_t& stride : out.strides) stride *= layout_.column_stride;
      lse = TensorView::contiguous(base + out_bytes_, DType::float32, {kBatch, kHeads, kQueries});
      base += slot_bytes_;
    }
    return tensors;
  }

  // A row of out, followed by its LSE.
  std::vector<float> read(const AttentionPart& part, RowIndex row) const {
    std::vector<float> values(layout_.columns + 1, cpu::row_scalar(part.lse, row));
    cpu::read_row(part.out, row, values.data(), 1);
    return values;
  }

  std::string difference(const AttentionPart& actual, const AttentionPart& expected,
                         RowIndex row) const {
    const std::vector<float> got = read(actual, row);
    const std::vector<float> wanted = read(expected, row);
    for (int64_t column = 0; column <= layout_.columns; ++column) {
      const bool is_lse = column == layout_.columns;
      const float limit = tolerance(is_lse ? DType::float32 : dtype_);
      if (got[column] == wanted[column] || std::abs(got[column] - wanted[column]) <= limit)
        continue;
      return text(is_lse ? "the LSE" : text("column ", column), " is ", got[column],
                  " where the CPU gives ", wanted[column]);
    }
    return {};
  }

  static float tolerance(DType dtype) {
    if (dtype == DType::float32) return kFloat32Tolerance;
    return dtype == DType::float16 ? kFloat16Step : kBfloat16Step;
  }

  DType dtype_;
  Layout layout_;
  int64_t out_bytes_;
  int64_t slot_bytes_;
  std::vector<char> memory_;
};

std::string first_merge_fault(const Placement& place, const MergeTrial::Call& backend,
                              const MergeTrial::Call& reference, int results) {
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    for (const Layout layout : kLayouts) {
      std::string fault = MergeTrial(dtype, layout).run(place, backend, reference, results);
      if (!fault.empty()) return fault;
    }
  }
  return {};
}

}  // namespace

std::string try_merge(const Placement& place, const MergeBackend& backend) {
  const auto call_of = [](const MergeBackend& merge) {
    return [merge](Parts tensors) { merge(tensors.first(kParts), tensors[kFirstResult]); };
  };
  return first_merge_fault(place, call_of(backend), call_of(cpu::merge_attention), 1);
}

std::string try_merge_backward(const Placement& place, const MergeBackwardBackend& backend) {
  const auto call_of = [](const MergeBackwardBackend& merge) {
    return [merge](Parts tensors) {
      merge(
          {tensors.first(kParts), tensors[kParts].out, tensors[kParts].lse, tensors.last(kParts)});
    };
  };
  return first_merge_fault(place, call_of(backend), call_of(cpu::merge_attention_backward), kParts);
}

}  // namespace truetile::cuda
