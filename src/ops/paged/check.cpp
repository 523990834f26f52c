// The small, awkward problems on which the kernels of a paged cache prove themselves.
#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "ops/paged/plan.hpp"

namespace truetile::gpu {
namespace {

class PagedCheck {
 public:
  PagedCheck(const PagedVariant& variant, const PagedCase& each, bool latent)
      : case_(each),
        variant_(variant),
        latent_(latent),
        kv_heads_(latent ? 1 : 2),
        check_(text("pages of ", each.page_size)) {
    const bool ragged = !each.offsets.empty();
    const int64_t requests = std::ssize(each.lengths);
    const int64_t first_axis = ragged ? 1 : requests;
    const int64_t queries = ragged ? each.offsets.back() + 2 : each.queries;
    const int64_t heads = kv_heads_ * each.group;
    q_ = check_.add(variant.e4m3_queries ? DType::float8_e4m3fn : variant.dtype,
                    {first_axis, queries, heads, variant.head_dim - each.narrower_by});
    draw(q_, 0, q_.view.size());
    fill_cache();
    offsets_ = check_.add(each.offsets);
    lengths_ = check_.add(each.lengths);
    per_head_ = check_.add_ramp(heads, 0.03F);
    mask_ = check_.add_bytes(DType::boolean, {first_axis, queries, each.masked ? queries : 0});
    for (char& flag : std::span(mask_.data(check_.base()), mask_.view.size())) flag &= 2;
    out_ = check_.add(variant.dtype, {first_axis, queries, heads, v_.view.shape[3]});
    lse_ = check_.add(DType::float32, {first_axis, heads, queries});
  }

  std::string run(const Placement& place, const PagedBackend& backend,
                  const PagedBackend& reference) {
    check_.expect("out", out_, {.absolute = 0.02F});
    check_.expect("lse", lse_,
                  {.absolute = 2e-3F, .of_largest = variant_.e4m3_queries ? kE4m3SumError : 0});
    const auto by = [&](const PagedBackend& attend) {
      return
          [&](char* base) { attend(problem_at(base), {out_.at(base), lse_.at(base)}, case_.sms); };
    };
    return check_.run(place, by(backend), by(reference));
  }

 private:
  // So few bits that scores are exact in any order of summing.
  void draw(const CheckCase::Tensor& tensor, int64_t first, int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(check_.random() % 1024) / 256 - 2;
    check_.write(tensor, values, first);
  }

  void draw_slot(const CheckCase::Tensor& cache, int64_t slot) {
    const auto& strides = cache.view.strides;
    for (int64_t head = 0; head < kv_heads_; ++head)
      draw(cache, slot * strides[1] + head * strides[2], cache.view.shape[3]);
  }

  // Pages are handed out backwards, and the slots that no request uses stay NaN.
  void fill_cache() {
    const int size = case_.page_size;
    table_width_ = ceil_div(std::ranges::max(case_.lengths), size) + 1;
    int pages = 1;
    for (const int length : case_.lengths) pages += ceil_div(length, size);
    const DType dtype = variant_.fp8_cache ? DType::float8_e4m3fn : variant_.dtype;
    k_ = check_.add(dtype, {pages, size, kv_heads_, q_.view.shape[3]});
    v_ = latent_ ? k_ : check_.add(dtype, {pages, size, kv_heads_, variant_.value_dim});
    v_.view.shape[3] = variant_.value_dim - case_.narrower_by;
    std::vector<int> ids(case_.lengths.size() * table_width_, -1);
    for (std::size_t request = 0; request < case_.lengths.size(); ++request) {
      for (int key = 0; key < case_.lengths[request]; ++key) {
        if (key % size == 0) ids[request * table_width_ + key / size] = --pages;
        draw_slot(k_, pages * size + key % size);
        if (!latent_) draw_slot(v_, pages * size + key % size);
      }
    }
    ids_ = check_.add(ids);
  }

  PagedProblem problem_at(char* base) const {
    const auto& q = q_.view.shape;
    const int most_keys = table_width_ * case_.page_size;
    const kernels::HeadTable per_head = {.data = per_head_.data(base), .head_stride = 1};
    PagedProblem problem = {
        .attention = {.shape = {q[0], q[1], most_keys, q[2], kv_heads_, q[3], v_.view.shape[3]},
                      .dtype = variant_.dtype,
                      .scale = case_.sharpness / std::sqrt(static_cast<float>(q[3])),
                      .softcap = variant_.modifies_scores && case_.num_splits == 0 ? 3.F : 0.F,
                      .sinks = case_.reach.right == 0 && !latent_ ? per_head : kernels::HeadTable{},
                      .slopes = variant_.modifies_scores ? per_head : kernels::HeadTable{},
                      .reach = case_.reach},
        .requests = std::ssize(case_.lengths),
        .q = q_.at(base),
        .k = k_.at(base),
        .v = v_.at(base),
        .table = {.ids = {ids_.data(base)},
                  .request_stride = table_width_,
                  .lengths = {lengths_.data(base)},
                  .page_size = case_.page_size,
                  .pages = static_cast<int>(k_.view.shape[0]),
                  .most_keys = most_keys},
        .num_splits = case_.num_splits};
    kernels::InputScales& scales = problem.attention.scales;
    scales = {.k = {30, per_head}, .v = {0.7F}};
    if (latent_) scales.v = scales.k;
    if (variant_.e4m3_queries) scales.q = {12, per_head};
    problem.attention.e4m3 = variant_.e4m3_queries;
    if (!case_.offsets.empty()) problem.query_offsets = {offsets_.data(base)};
    if (case_.masked && variant_.takes_mask) {
      const auto& strides = mask_.view.strides;
      problem.mask = {mask_.data<kernels::u8>(base),
                      {case_.offsets.empty() ? strides[0] : 0, strides[1]},
                      1,
                      static_cast<int>(q[1])};
    }
    return problem;
  }

  const PagedCase& case_;
  PagedVariant variant_;
  bool latent_;
  int64_t kv_heads_;
  CheckCase check_;
  int table_width_ = 0;
  CheckCase::Tensor q_, k_, v_, ids_, offsets_, lengths_, per_head_, mask_, out_, lse_;
};

}  // namespace

std::string check_paged_case(const Placement& place, const PagedVariant& variant,
                             const PagedCase& each, bool latent, const PagedBackend& backend,
                             const PagedBackend& cpu) {
  return PagedCheck(variant, each, latent).run(place, backend, cpu);
}

std::string check_paged(const Placement& place, const PagedVariant& variant,
                        const PagedBackend& backend) {
  const std::vector<PagedCase> cases = {
      // A chunked prefill, a speculative step, decodes, and requests without queries or keys.
      {{1, 92, 96, 96, 97, 98, 99}, {301, 77, 5, 0, 1, 650}, 3, 16, 0, {.right = 0}, 0},
      {{0, 50, 51}, {333, 290}, 5, 3, 16, {.left = 150, .right = 2}, 0, 2, 1, 4, true},
      {{}, {260, 9}, 2, 16, 0, {}, 0, 7, 1, 4, true},
      {{}, {700, 130, 1}, 4, 256, 16, {.left = 500, .right = 0}, 3},
      // Stream-K: many splits of one request, and uneven ones.
      {{}, {1500}, 1, 24, 0, {}, 0, 2, 1, 72},
      {{}, {90, 0, 1300, 300, 7}, 3, 16, 0, {.right = 0}, 0, 1, 1, 16},
      // Stream-K on ragged queries, of which one request has more than a tile, and under a window.
      {{2, 3, 3, 37, 37, 38}, {400, 9, 700, 0, 130}, 4, 16, 0, {.right = 0}, 0, 1, 1, 16},
      {{0, 1, 2, 3, 3, 4}, {200, 9, 77, 0, 130}, 4, 16, 0, {.left = 40, .right = 0}, 0},
      // The static schedule on ragged queries, whose first request has more than it expects.
      {{1, 10, 10, 11, 12, 13}, {250, 9, 77, 0, 130}, 4, 16, 0, {.left = 140, .right = 0}, 0}};
  const auto on_cpu = [](const PagedProblem& problem, const AttentionOutputs& outputs,
                         int /*sms*/) { cpu::paged_attention(problem, outputs); };
  return first_fault(cases, [&](const PagedCase& each) {
    return check_paged_case(place, variant, each, false, backend, on_cpu);
  });
}

std::string check_append(const Placement& place,
                         const std::function<void(const AppendProblem&)>& backend) {
  using enum DType;
  constexpr int kTokens = 37;
  constexpr std::array<std::pair<DType, DType>, 4> kCases = {{{float16, float16},
                                                              {float16, float8_e4m3fn},
                                                              {bfloat16, bfloat16},
                                                              {bfloat16, float8_e4m3fn}}};
  return first_fault(kCases, [&](const auto& each) {
    const auto [dtype, stored] = each;
    CheckCase check(text("a cache of ", stored));
    std::vector<int> listed(kTokens);  // more than a CTA for each, and most share a slot
    for (int& slot : listed) slot = static_cast<int>(check.random() % 15) - 1;
    const auto slots = check.add(listed);
    const auto scales = check.add(std::vector{0.3F, 0.004F, 7.F, 1.F, 90.F});
    const auto k = check.add_random(dtype, {1, kTokens, 5, 240}, 2);
    auto v = check.add_random(dtype, {1, kTokens, 5, 48}, 2);
    v.view.shape[3] = 16;
    v.view.strides[3] = 3;
    const auto k_cache = check.add(stored, {5, 3, 5, 240});
    const auto v_cache = check.add(stored, {5, 3, 5, 16});
    const auto problem_at = [&](char* base) {
      return AppendProblem{
          {k.at(base), k_cache.at(base), {1, {.data = scales.data(base), .head_stride = 1}}},
          {v.at(base), v_cache.at(base), {0.7F}},
          {slots.data(base)}};
    };
    return check.run(
        place, [&](char* base) { backend(problem_at(base)); },
        [&](char* base) { cpu::append_kv(problem_at(base)); });
  });
}

}  // namespace truetile::gpu
