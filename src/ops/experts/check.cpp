// How the kernels of experts prove themselves.
#include "ops/gemm/check.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/text.hpp"
#include "ops/experts/plan.hpp"

namespace truetile::gpu {
namespace {

using kernels::RowLayout;

constexpr float kHalfUlp = 0x1p-7F;  // twice that of bfloat16

TensorView with_axes_swapped(TensorView view) {
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

// Of its four experts, one has no rows and one has a single row. Some rows belong to none.
class GroupedCheck {
 public:
  explicit GroupedCheck(const GroupedCase& each)
      : case_(each), check_(text("experts of ", each.rows, " rows, N ", each.n, ", K ", each.k)) {
    table_ = check_.add(lay_out_rows());
    const int tokens = each.gathers ? kTokens : groups_.rows;
    CheckOperands operands(check_, each.swizzled);
    a_ = operands.add(each.a, {1, tokens, each.k});
    if (sums_rows()) {
      b_ = operands.add(each.b, {1, tokens, each.n});
    } else if (each.transposed == Transposed::weights) {
      b_ = operands.add(each.b, {kExperts, each.k, each.n});
    } else {
      b_ = operands.add(each.b, {kExperts, each.n, each.k}, 0, each.repacked);
    }
    bias_ = check_.add_random(DType::float16, {kExperts, each.n});
    std::vector<int> sources(groups_.rows);
    for (int& source : sources) source = static_cast<int>(check_.random() % kTokens);
    sources_ = check_.add(sources);
    out_ = sums_rows()
               ? check_.add(each.out, {kExperts, each.k, each.n})
               : check_.add(each.out, {groups_.rows, each.n / (each.gate_stride > 0 ? 2 : 1)});
    check_.expect(
        "out", out_,
        {.of_element = each.out == DType::float32 ? 0 : kHalfUlp, .of_rms = each.tolerance});
  }

  std::string run(const Placement& place, const GroupedBackend& backend) {
    return check_.run(
        place, [&](char* base) { backend(call_at(base), as_one_matrix(out_.at(base))); },
        [&](char* base) {
          sums_rows() ? cpu::weight_gradient(gradient_at(base), out_.at(base))
                      : cpu::grouped_mm(call_at(base).problem, out_.at(base));
        });
  }

 private:
  static constexpr int kExperts = 4;
  static constexpr int kTokens = 37;
  static constexpr int kPitch = 16;

  bool sums_rows() const { return case_.transposed == Transposed::both; }

  std::vector<int> lay_out_rows() {
    std::vector<int> counts = {case_.rows / 3, 0, case_.rows, 1};
    const int pitch = case_.layout == RowLayout::offsets ? 1 : kPitch;
    groups_ = {.layout = case_.layout, .experts = kExperts, .rows = 0, .pitch = pitch};
    if (case_.layout == RowLayout::counts) {
      groups_.pitch = case_.rows + 3;
      groups_.rows = kExperts * groups_.pitch;
      return counts;
    }
    std::vector<int> table;
    if (case_.layout == RowLayout::offsets) table.push_back(groups_.rows = 3);
    for (int expert = 0; expert < kExperts; ++expert) {
      if (case_.layout == RowLayout::ids) {
        table.resize(groups_.rows + round_up(counts[expert], pitch), expert);
      } else {
        table.push_back(groups_.rows + counts[expert]);
      }
      groups_.rows += round_up(counts[expert], pitch);
    }
    groups_.rows += 5;
    if (case_.layout == RowLayout::ids) table.resize(groups_.rows, kernels::kNoExpert);
    return table;
  }

  kernels::RowGroups groups_at(char* base) const {
    kernels::RowGroups groups = groups_;
    groups.table = {table_.data(base)};
    return groups;
  }

  WeightGradientProblem gradient_at(char* base) const {
    return {data_of(a_.matrix_at(base)), data_of(b_.matrix_at(base)), groups_at(base)};
  }

  GroupedCall call_at(char* base) const {
    if (sums_rows()) return gradient_call(gradient_at(base));
    GroupedCall call({.n = case_.n,
                      .k = case_.k,
                      .a = a_.matrix_at(base),
                      .b = b_.at(base),
                      .bias = bias_.at(base),
                      .groups = groups_at(base),
                      .sources = case_.gathers ? sources_.data<int>(base) : nullptr,
                      .gating = {case_.gate_stride, 0.1F, 1e-4F, 30, 1}});
    call.transposed = case_.transposed;
    if (call.transposed == Transposed::weights)
      call.problem.b = with_axes_swapped(data_of(call.problem.b));
    return call;
  }

  const GroupedCase& case_;
  CheckCase check_;
  kernels::RowGroups groups_;
  CheckOperand a_;
  CheckOperand b_;
  CheckCase::Tensor table_;
  CheckCase::Tensor bias_;
  CheckCase::Tensor sources_;
  CheckCase::Tensor out_;
};

// The order of an expert's rows is free, so this says whether `rows` is one of the right answers.
std::string fault_in_routes(std::span<const int> ids, int experts, int choices, const int* rows,
                            const int* sources) {
  std::vector<int> sorted;
  std::ranges::copy_if(ids, std::back_inserter(sorted),
                       [&](int id) { return id >= 0 && id < experts; });
  std::ranges::sort(sorted);
  for (int pair = 0; pair < std::ssize(ids); ++pair) {
    const int row = rows[pair];
    const int id = ids[pair];
    const bool routed = id >= 0 && id < experts;
    const bool right = routed ? row >= 0 && row < std::ssize(sorted) &&
                                    std::exchange(sorted[row], -1) == id &&
                                    sources[row] == pair / choices
                              : row == (id == kernels::kNoExpert ? id : kernels::kBadExpert);
    if (!right || (pair >= std::ssize(sorted) && sources[pair] != 0))
      return text("pair ", pair, " of ", ids.size(), ", of expert ", id, ", has row ", row);
  }
  return {};
}

// The table of an expert's rows without a bound on their height: a block for each that has some.
std::string fault_in_blocks(std::span<const int> ids, int experts, kernels::BlockTable& table) {
  kernels::u32 count = 0;
  for (int expert = 0, first = 0; expert < experts; ++expert) {
    const int end = first + static_cast<int>(std::ranges::count(ids, expert));
    if (end == first) continue;
    const kernels::RowBlock& block = table.blocks()[count++];
    if (block.expert != expert || block.run.begin != std::exchange(first, end) ||
        block.run.end != end)
      return text("expert ", expert, " has rows ", block.run.begin, " to ", block.run.end);
  }
  return table.count == count && table.drawn == 0 ? "" : text("there are ", table.count, " blocks");
}

}  // namespace

std::vector<GroupedCase> usual_cases(int height, const GroupedCase& like) {
  std::vector<GroupedCase> cases(4, like);
  const auto set = [&](int index, int rows, int64_t n, int64_t k, DType out, RowLayout layout) {
    GroupedCase& each = cases[index];
    each.rows = rows;
    each.n = n;
    each.k = k;
    each.out = out;
    if (like.transposed != Transposed::both) each.layout = layout;
  };
  set(0, height + 45, 392, 672, DType::bfloat16, RowLayout::offsets);
  set(1, height - 3, 136, 416, DType::float32, RowLayout::counts);
  set(2, height * 5 / 8, 24, 160, DType::float16, RowLayout::ends);
  set(3, kernels::kRowsInRun + height + 9, 8, 32, DType::bfloat16, RowLayout::ids);
  cases[1].gathers = like.transposed != Transposed::both;

  const auto* const b = std::get_if<Format>(&like.b);
  if (b == nullptr) return cases;
  if (has_float_scales(*b)) {
    cases[0].b = Format::fp8_128x128;
    cases[2].b = Format::fp8_rowwise;
  } else {
    cases[0].swizzled = true;
  }
  if (std::holds_alternative<DType>(like.a)) {
    cases[2].a = DType::float16;
    // With float32 scales, Hopper leaves two quantised operands to its FP8 kernels.
    if (!has_float_scales(*b)) cases[3].a = paired(Format::mxfp8, *b);
  }
  return cases;
}

std::string check_grouped(const Placement& place, std::span<const GroupedCase> cases,
                          const GroupedBackend& backend) {
  return first_fault(
      cases, [&](const GroupedCase& each) { return GroupedCheck(each).run(place, backend); });
}

std::string check_route(const Placement& place, const RouteBackend& backend) {
  constexpr int kChoices = 3;
  return first_fault(std::array{std::pair(11, 7), std::pair(1701, 600)}, [&](const auto& each) {
    const int pairs = each.first * kChoices;
    const int experts = each.second;
    CheckCase check(text(pairs, " pairs"));
    std::vector<int> ids(pairs);
    for (int& id : ids) id = static_cast<int>(check.random() % (experts + 3)) - 2;
    const CheckCase::Tensor given = check.add(ids);
    const CheckCase::Tensor rows = check.add(DType::int32, {pairs});
    const CheckCase::Tensor sources = check.add(DType::int32, {pairs});
    const CheckCase::Tensor table =
        check.add(DType::uint8, {1 + experts, sizeof(kernels::RowBlock)});
    for (const CheckCase::Tensor& result : {rows, sources, table}) check.ignore(result);
    const auto route = [&](char* base) {
      backend({.ids = {given.data(base)},
               .token_stride = kChoices,
               .choice_stride = 1,
               .choices = kChoices,
               .pairs = pairs,
               .experts = experts,
               .rows = rows.data<int>(base),
               .sources = sources.data<int>(base),
               .tables = {{}, {table.data<kernels::BlockTable>(base), {pairs}}}});
    };
    const std::string stray = check.run(place, route, [](char*) {});
    return stray +
           fault_in_routes(ids, experts, kChoices, rows.data<int>(check.found()),
                           sources.data<int>(check.found())) +
           fault_in_blocks(ids, experts, *table.data<kernels::BlockTable>(check.found()));
  });
}

std::string check_activate(const Placement& place, const ActivateBackend& backend) {
  return first_fault(std::array{DType::float16, DType::bfloat16}, [&](DType dtype) {
    const kernels::Gating gating = {dtype == DType::float16 ? 1 : 2, 1.5F, 0.1F, 3, 1};
    CheckCase check(text(dtype));
    const CheckCase::Tensor features = check.add_random(dtype, {70, 80}, 4);
    const CheckCase::Tensor out = check.add(dtype, {70, 40});
    check.expect("out", out, {.absolute = 1e-6F, .of_element = kHalfUlp});
    return check.run(
        place, [&](char* base) { backend(features.at(base), gating, out.at(base)); },
        [&](char* base) { cpu::activate(features.at(base), gating, out.at(base)); });
  });
}

std::string check_combine(const Placement& place, const CombineBackend& backend) {
  constexpr int64_t kTokens = 60;
  constexpr int64_t kChoices = 6;
  return first_fault(std::array{DType::float16, DType::bfloat16}, [&](DType dtype) {
    CheckCase check(text(dtype));
    std::vector<int> order(kTokens * kChoices);
    std::iota(order.begin(), order.end(), kernels::kNoExpert);
    std::ranges::shuffle(order, check.random);
    const CheckCase::Tensor rows = check.add(order);
    const CheckCase::Tensor results = check.add_random(dtype, {kTokens * kChoices, 40});
    const CheckCase::Tensor weights = check.add_random(DType::float32, {kTokens, kChoices});
    const CheckCase::Tensor out = check.add(dtype, {kTokens, dtype == DType::float16 ? 41 : 48});
    check.expect("out", out, {.absolute = 1e-6F, .of_element = kHalfUlp});
    const auto with = [&](const CombineBackend& each) -> CheckWork {
      return [&, each](char* base) {
        TensorView columns = out.at(base);
        columns.shape[1] = results.view.shape[1];
        each(results.at(base), rows.data<int>(base), weights.at(base), columns);
      };
    };
    return check.run(place, with(backend), with(cpu::combine));
  });
}

}  // namespace truetile::gpu
