#include "cuda/append_kv.hpp"

#include <algorithm>

#include "cuda/cache_trial.hpp"
#include "cuda/enqueue.hpp"
#include "cuda/registry.hpp"
#include "runtime/tensor_map.hpp"

namespace truetile::cuda {
namespace {

void launch_append(const runtime::Kernel& kernel, const AppendProblem& problem,
                   runtime::Stream& stream) {
  constexpr int kBlocksPerMultiprocessor = 16;
  kernels::AppendParams params = {.k = appended_side(problem.k),
                                  .v = appended_side(problem.v),
                                  .slots = problem.slots,
                                  .pool_slots = problem.pages() * problem.page_size(),
                                  .page_size = problem.page_size(),
                                  .kv_heads = static_cast<int>(problem.k.rows.shape[2])};
  const int tokens = static_cast<int>(problem.tokens());
  for (int first = 0; first < tokens; first += kernels::kMostAppendedTokens) {
    params.tokens = {first, std::min(first + kernels::kMostAppendedTokens, tokens)};
    const int blocks =
        std::min(params.tokens.size(), kBlocksPerMultiprocessor * stream.gpu().multiprocessors());
    kernel.launch(stream, blocks, params, runtime::Kernel::Start::early);
  }
}

std::string check_append(const runtime::Kernel& kernel, runtime::Stream& stream) {
  return try_append(on_gpu(stream),
                    [&](const AppendProblem& problem) { launch_append(kernel, problem, stream); });
}

}  // namespace

kernels::AppendedSide appended_side(const AppendedRows& part) {
  const auto& [rows, cache, scale] = part;
  const auto bytes = [](const TensorView& tensor, int axis) {
    return tensor.strides[axis] * size_of(tensor.dtype);
  };
  return {.rows = static_cast<const char*>(rows.data),
          .row_strides = {bytes(rows, 1), bytes(rows, 2), bytes(rows, 3)},
          .format = {element_of(rows.dtype), runtime::tma_can_address(rows)},
          .cache = static_cast<char*>(cache.data),
          .cache_strides = {bytes(cache, 0), bytes(cache, 1), bytes(cache, 2)},
          .cache_element = cache.dtype == DType::float8_e4m3fn ? kernels::Element::float8_e4m3
                                                               : element_of(cache.dtype),
          .row_chunks = kernels::FastDivmod(rows.shape[3] / kernels::kChunkColumns),
          .scale = scale};
}

void append_kv(const AppendProblem& problem, const Execution& execution) {
  if (problem.k.cache.dtype == DType::float32) {
    fail<Unsupported>(
        "k_cache has dtype float32; on a GPU float16, bfloat16 and float8_e4m3fn are accepted");
  }
  if (problem.k.rows.size() == 0) return;
  enqueue(problem.k.rows.device, execution, [&](runtime::Stream& stream) {
    launch_append(proven_helper(stream, plan::Helper::append_kv, check_append), problem, stream);
  });
}

}  // namespace truetile::cuda
