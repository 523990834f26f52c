#include "cuda/cache_trial.hpp"

#include "base/text.hpp"
#include "cuda/arena.hpp"
#include "ops/kvcache/problem.hpp"
#include "ops/paged/problem.hpp"

namespace truetile::cuda {
namespace {

// Ragged tokens on a paged FP8 cache with left padding, or else a dense batch on rows of 16 bits.
std::string try_step_in_layout(const Placement& place, const CacheStepBackend& backend,
                               bool paged) {
  constexpr int kRequests = 3;
  constexpr int kMostKeys = 24;
  const DType dtype = paged ? DType::float16 : DType::bfloat16;
  const DType stored = paged ? DType::float8_e4m3fn : dtype;
  const int batch = paged ? 1 : kRequests;
  const int page_size = paged ? 8 : kMostKeys;
  Arena arena;
  const auto q = arena.add_random(dtype, batch, 9, 6, 64);
  const auto k = arena.add_random(dtype, batch, 7, 2, 64);
  const auto v = arena.add_random(dtype, batch, 7, 2, 48);
  const auto angles = arena.add_random(dtype, 1, 1, 1, 32 * 49);
  const auto k_cache = arena.add(stored, {9, page_size, 2, 64});
  const auto v_cache = arena.add(stored, {9, page_size, 2, 48});
  const auto ids = arena.add(std::vector{4, 0, 8, 1, 7, 2, 6, 3, 5});
  const auto rows = arena.add(std::vector{2, 0, 1});
  const auto lengths = arena.add(std::vector{5, 17, 0});
  const auto left_pads = arena.add(std::vector{2, 9, 0});
  const auto offsets = arena.add(std::vector{1, 6, 6, 7});
  const auto indices = arena.add(DType::int32, {kRequests, kMostKeys + 1});
  const auto rotated = arena.add(dtype, {q.view.size()});

  const auto run = [&](char* base, const CacheStepBackend& step) {
    const auto if_paged = [&](const Arena::Tensor& tensor) {
      return kernels::IndexTable{paged ? tensor.at(base).data : nullptr};
    };
    const auto table_from = [&](int column) {
      const char* const first = static_cast<char*>(angles.at(base).data);
      return kernels::HeadTable{first + column * size_of(DType::bfloat16), 49, 1,
                                element_of(dtype)};
    };
    step(
        {.paged = {.requests = kRequests, .q = q.at(base)},
         .requests = {.table = {if_paged(ids), 3, {lengths.at(base).data}, page_size, 9, kMostKeys},
                      .rows = kRequests,
                      .row_indices = {rows.at(base).data},
                      .left_pads = if_paged(left_pads),
                      .queries = {if_paged(offsets), 9},
                      .appended = {if_paged(offsets), 7},
                      .positions = 32,
                      .queries_advance = paged},
         .seen = {.width = kMostKeys,
                  .page_size = paged ? 1 : page_size,
                  .ids_per_page = paged ? page_size : 1,
                  .ids_per_slot = paged ? 1 : 0},
         .rotation = {table_from(0), table_from(25), 24, paged},
         .k = {k.at(base), k_cache.at(base), {0.3F}},
         .v = {v.at(base), v_cache.at(base), {0.7F}}},
        {static_cast<int*>(indices.at(base).data), rotated.at(base).data});
  };
  std::vector<char> theirs = arena.memory;
  place(theirs, [&](char* base) { run(base, backend); });
  run(arena.memory.data(), cpu::step_cache);
  return theirs == arena.memory
             ? ""
             : text("a step on a cache of ", stored, " differs from the CPU's. ");
}

}  // namespace

std::string try_append(const Placement& place,
                       const std::function<void(const AppendProblem&)>& backend) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for (const DType stored : {dtype, DType::float8_e4m3fn}) {
      Arena arena;
      const auto slots = arena.add(std::vector{14, -1, 0, 7, 8});
      const auto scales = arena.add(std::vector{0.3F, 0.004F, 7.F, 1.F, 90.F});
      const auto k = arena.add_random(dtype, 1, 5, 5, 240);
      auto v = arena.add_random(dtype, 1, 5, 5, 48);
      v.view.shape[3] = 16;
      v.view.strides[3] = 3;
      const auto k_cache = arena.add(stored, {5, 3, 5, 240});
      const auto v_cache = arena.add(stored, {5, 3, 5, 16});
      const auto problem_at = [&](char* base) {
        return AppendProblem{
            {k.at(base), k_cache.at(base), {1, {.data = scales.at(base).data, .head_stride = 1}}},
            {v.at(base), v_cache.at(base), {0.7F}},
            {slots.at(base).data}};
      };
      std::vector<char> theirs = arena.memory;
      place(theirs, [&](char* base) { backend(problem_at(base)); });
      cpu::append_kv(problem_at(arena.memory.data()));
      if (theirs != arena.memory) return text("a cache of ", stored, " differs from the CPU's");
    }
  }
  return {};
}

std::string try_cache_step(const Placement& place, const CacheStepBackend& backend) {
  return try_step_in_layout(place, backend, false) + try_step_in_layout(place, backend, true);
}

}  // namespace truetile::cuda
