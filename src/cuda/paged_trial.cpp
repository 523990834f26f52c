#include "cuda/paged_trial.hpp"

#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "cuda/arena.hpp"
#include "ops/mla/problem.hpp"
#include "truetile/mla.hpp"

namespace truetile::cuda {
namespace {

using std::int64_t;

struct Batch {
  std::vector<int> offsets;  // of ragged queries; if empty, each request has `queries`
  std::vector<int> lengths;
  int group;
  int page_size;
  int narrower_by;  // than the kernel's dims
  kernels::Reach reach;
  int num_splits;
  int queries = 2;
  float sharpness = 1;      // a factor of the scale
  int multiprocessors = 4;  // so few that each takes several items
};

class PagedTrial {
 public:
  // A latent cache has one head, whose values are the first columns of its keys.
  PagedTrial(const PagedTrialShape& shape, const Batch& batch, bool latent = false)
      : batch_(batch), shape_(shape), latent_(latent), kv_heads_(latent ? 1 : 2) {
    const bool ragged = !batch.offsets.empty();
    const int64_t requests = std::ssize(batch.lengths);
    const int64_t first_axis = ragged ? 1 : requests;
    const int64_t queries = ragged ? batch.offsets.back() + 2 : batch.queries;
    const int64_t heads = kv_heads_ * batch.group;
    q_ = arena_.add_random(shape.dtype, first_axis, queries, heads,
                           shape.head_dim - batch.narrower_by);
    fill_cache();
    offsets_ = arena_.add(ragged ? batch.offsets : std::vector{0});
    lengths_ = arena_.add(batch.lengths);
    std::vector<float> per_head(heads);
    for (int64_t head = 0; head < heads; ++head)
      per_head[head] = 0.03F * static_cast<float>(head + 1);
    per_head_ = arena_.add(per_head);
    out_ = arena_.add(shape.dtype, {first_axis, queries, heads, v_.view.shape[3]});
    lse_ = arena_.add(DType::float32, {first_axis, heads, queries});
  }

  std::string run(const Placement& place, const PagedBackend& backend,
                  const PagedBackend& reference) {
    std::vector<char> theirs = arena_.memory;
    place(theirs, [&](char* base) {
      backend(problem_at(base), {out_.at(base), lse_.at(base)}, batch_.multiprocessors);
    });
    char* const ours = arena_.memory.data();
    reference(problem_at(ours), {out_.at(ours), lse_.at(ours)}, 0);
    return compare("out", out_, theirs, 0.02F) + compare("lse", lse_, theirs, 2e-3F);
  }

 private:
  // Pages are handed out backwards, and the slots that no request uses stay NaN.
  void fill_cache() {
    const int size = batch_.page_size;
    table_width_ = kernels::ceil_div(std::ranges::max(batch_.lengths), size) + 1;
    int pages = 1;
    for (const int length : batch_.lengths) pages += kernels::ceil_div(length, size);
    const DType dtype = shape_.fp8_cache ? DType::float8_e4m3fn : shape_.dtype;
    k_ = arena_.add(dtype, {pages, size, kv_heads_, q_.view.shape[3]});
    v_ = latent_ ? k_ : arena_.add(dtype, {pages, size, kv_heads_, shape_.value_dim});
    v_.view.shape[3] = shape_.value_dim - batch_.narrower_by;
    std::vector<int> ids(batch_.lengths.size() * table_width_, -1);
    for (std::size_t request = 0; request < batch_.lengths.size(); ++request) {
      for (int key = 0; key < batch_.lengths[request]; ++key) {
        if (key % size == 0) ids[request * table_width_ + key / size] = --pages;
        arena_.draw(k_, pages, key % size);
        if (!latent_) arena_.draw(v_, pages, key % size);
      }
    }
    ids_ = arena_.add(ids);
  }

  PagedProblem problem_at(char* base) const {
    const auto& q = q_.view.shape;
    const int most_keys = table_width_ * batch_.page_size;
    const kernels::HeadTable per_head = {.data = per_head_.at(base).data, .head_stride = 1};
    PagedProblem problem = {
        .attention = {.shape = {q[0], q[1], most_keys, q[2], kv_heads_, q[3], v_.view.shape[3]},
                      .dtype = shape_.dtype,
                      .scale = batch_.sharpness / std::sqrt(static_cast<float>(q[3])),
                      .softcap = shape_.modifies_scores && batch_.num_splits == 0 ? 3.F : 0.F,
                      .sinks =
                          batch_.reach.right == 0 && !latent_ ? per_head : kernels::HeadTable{},
                      .slopes = shape_.modifies_scores ? per_head : kernels::HeadTable{},
                      .reach = batch_.reach},
        .requests = std::ssize(batch_.lengths),
        .q = q_.at(base),
        .k = k_.at(base),
        .v = v_.at(base),
        .table = {.ids = {ids_.at(base).data},
                  .request_stride = table_width_,
                  .lengths = {lengths_.at(base).data},
                  .page_size = batch_.page_size,
                  .pages = static_cast<int>(k_.view.shape[0]),
                  .most_keys = most_keys},
        .k_scale = {30, per_head},
        .v_scale = {0.7F},
        .num_splits = batch_.num_splits};
    if (latent_) problem.v_scale = problem.k_scale;
    if (!batch_.offsets.empty()) problem.query_offsets = {offsets_.at(base).data};
    return problem;
  }

  std::string compare(const char* name, const Arena::Tensor& tensor, std::vector<char>& theirs,
                      float tolerance) {
    const auto read = [&](std::vector<char>& memory) {
      std::vector<float> values(tensor.view.size());
      cpu::read_row(TensorView::contiguous(tensor.at(memory.data()).data, tensor.view.dtype,
                                           {1, 1, 1, tensor.view.size()}),
                    {0, 0, 0}, values.data(), 1);
      return values;
    };
    const std::vector<float> got = read(theirs);
    const std::vector<float> wanted = read(arena_.memory);
    const auto [first, second] = std::ranges::mismatch(
        got, wanted, [&](float a, float b) { return a == b || std::abs(a - b) <= tolerance; });
    if (first == got.end()) return {};
    return text(name, " element ", first - got.begin(), " is ", *first, " where the CPU gives ",
                *second, " (pages of ", batch_.page_size, "). ");
  }

  Batch batch_;
  PagedTrialShape shape_;
  bool latent_;
  int64_t kv_heads_;
  Arena arena_;
  int table_width_ = 0;
  Arena::Tensor q_, k_, v_, ids_, offsets_, lengths_, per_head_, out_, lse_;
};

}  // namespace

std::string try_paged(const Placement& place, const PagedTrialShape& shape,
                      const PagedBackend& backend) {
  const std::vector<Batch> batches = {
      // A chunked prefill, a speculative step, decodes, and requests without queries or keys.
      {{1, 92, 96, 96, 97, 98, 99}, {301, 77, 5, 0, 1, 650}, 3, 16, 0, {.right = 0}, 0},
      {{0, 50, 51}, {333, 290}, 5, 3, 16, {.left = 150, .right = 2}, 0},
      {{}, {700, 130, 1}, 4, 256, 16, {.left = 500, .right = 0}, 3},
      // Shares: many splits of one request, and uneven ones.
      {{}, {1500}, 1, 24, 0, {}, 0, 2, 1, 72},
      {{}, {90, 0, 1300, 300, 7}, 3, 16, 0, {.right = 0}, 0, 1, 1, 16}};
  for (const Batch& batch : batches) {
    std::string fault =
        PagedTrial(shape, batch).run(place, backend, on_any_machine(cpu::paged_attention));
    if (!fault.empty()) return fault;
  }
  return {};
}

std::string try_mla(const Placement& place, const MlaTrialShape& shape, const MlaBackend& backend) {
  const auto with_two_queries = [](const MlaBackend& decode) {
    return [&decode](const PagedProblem& whole, const AttentionOutputs& outputs,
                     int multiprocessors) {
      MlaProblem problem = {whole, whole.q};
      problem.q.shape[3] = kMlaLatentDim;
      problem.q_pe.shape[3] = kMlaRopeDim;
      problem.q_pe.data = static_cast<char*>(whole.q.data) + kMlaLatentDim * size_of(whole.q.dtype);
      decode(problem, outputs, multiprocessors);
    };
  };
  // With the factor of 170, scores reach the hundreds, where a scale applied in 16 bits shows.
  constexpr kernels::Reach kCausal = {.right = 0};
  const std::vector<Batch> batches = {
      {{}, {70, 0, 650, 1, 129}, 40, 64, 0, kCausal, 0, 3, 170, 12},
      {{}, {333, 290}, 5, shape.any_page_size ? 3 : 8, 0, kCausal, 5, 2, 1},
      {{}, {500}, 130, 24, 0, kCausal, 0, 1, -2, 72}};
  const PagedTrialShape dims = {shape.dtype, shape.fp8_cache, kMlaLatentDim + kMlaRopeDim,
                                kMlaLatentDim, false};
  const MlaBackend reference = on_any_machine(cpu::mla_decode);
  for (const Batch& batch : batches) {
    std::string fault = PagedTrial(dims, batch, true)
                            .run(place, with_two_queries(backend), with_two_queries(reference));
    if (!fault.empty()) return fault;
  }
  return {};
}

}  // namespace truetile::cuda
