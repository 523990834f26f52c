#include "ops/cache_arguments.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/checked.hpp"
#include "ops/attention_arguments.hpp"

namespace truetile::ops {
namespace {

using std::int64_t;

constexpr int64_t kMostPages = std::numeric_limits<int>::max();
constexpr int kRowAlignment = 16;  // in bytes, on a GPU

constexpr const char* kTableAxes = "(requests, max_pages)";

void require_aligned_rows(Argument cache) {
  const auto& [name, view] = cache;
  const int last = view.rank - 1;
  const int elements = kRowAlignment / size_of(view.dtype);
  if (view.shape[last] % elements != 0) {
    fail(name, " has head dim ", view.shape[last], "; on a GPU, multiples of ", elements,
         " are accepted for ", view.dtype);
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % kRowAlignment != 0) {
    fail(name, " has address ", view.data, "; a cache is never copied, so on a GPU a multiple of ",
         kRowAlignment, " is accepted");
  }
  for (int axis = 0; axis < last; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] % elements != 0) {
      fail(name, " has strides ", strides_of(view), "; a cache is never copied, so on a GPU ",
           "multiples of ", elements, " are accepted for all but the last");
    }
  }
}

}  // namespace

void require_cache(Argument cache, Argument first) {
  const auto& [name, view] = cache;
  if (view.shape[0] > kMostPages)
    fail(name, " has ", view.shape[0], " pages; 0 to 2^31 - 1 are accepted");
  if (view.shape[1] < 1 || view.shape[1] > kMostRows) {
    fail(name, " has page size ", view.shape[1], "; 1 to 2^29 is accepted");
  }
  if (view.dtype != first.view.dtype && view.dtype != DType::float8_e4m3fn) {
    fail(name, " has dtype ", view.dtype, "; it must be ", first.view.dtype, ", like ", first.name,
         ", or float8_e4m3fn");
  }
  require_same_device(cache, first);
}

TensorView cache_in_place(Argument cache) {
  TensorView view = cache.view;
  if (view.size() == 0) return view;
  const int last = view.rank - 1;
  if (view.strides[last] != 1) {
    fail(cache.name, " has strides ", strides_of(view),
         "; a cache is never copied, so only a last stride of 1 is accepted");
  }
  if (view.device.is_cuda()) require_aligned_rows(cache);
  for (int axis = 0; axis < last; ++axis) {
    if (view.shape[axis] == 1) view.strides[axis] = view.shape[last];
  }
  return view;
}

Argument scale_argument(const char* name, const CacheScale& scale) {
  const auto* const tensor = std::get_if<TensorView>(&scale);
  return {name, tensor != nullptr ? *tensor : kAbsent};
}

kernels::CacheFactor cache_factor(const char* name, const CacheScale& scale, Argument cache) {
  const auto* const constant = std::get_if<float>(&scale);
  if (constant == nullptr) return {.table = head_table(scale_argument(name, scale), cache)};
  if (!(*constant > 0 && std::isfinite(*constant))) {
    fail(name, " is ", *constant, "; a positive, finite float32 is accepted");
  }
  return {.constant = *constant};
}

void require_few_rows(Argument q, const AttentionShape& shape) {
  const int64_t rows = checked_product("the size of q", {shape.batch, shape.queries, shape.heads});
  if (rows > kMostRows || shape.batch > kMostRows) {
    fail(q.name, " has shape ", shape_of(q.view),
         "; at most 2^29 requests, and 2^29 queries times heads in all, are accepted");
  }
}

int64_t most_keys(const TensorView& page_ids, const TensorView& cache) {
  require_tensor({"page_table", page_ids}, 2, kTableAxes);
  return std::min(std::min(page_ids.shape[1], kMostRows) * cache.shape[1], kMostRows);
}

kernels::PageTable page_table(const TensorView& page_ids, const TensorView& kv_lens,
                              int64_t requests, const TensorView& cache, Argument q) {
  const Argument ids = {"page_table", page_ids};
  const Argument lengths = {"kv_lens", kv_lens};
  require_shape(ids, {requests, page_ids.shape[1]}, kTableAxes);
  require_shape(lengths, {requests}, "(requests,)");
  return {.ids = index_table(ids, q),
          .request_stride = page_ids.strides[0],
          .lengths = index_table(lengths, q),
          .page_size = static_cast<int>(cache.shape[1]),
          .pages = static_cast<int>(cache.shape[0]),
          .most_keys = static_cast<int>(most_keys(page_ids, cache))};
}

int splits_of(std::optional<int64_t> num_splits) {
  if (!num_splits) return 0;
  if (*num_splits < 1 || *num_splits > kMostSplits) {
    fail("num_splits is ", *num_splits, "; 1 to ", kMostSplits, " is accepted, or none");
  }
  return static_cast<int>(*num_splits);
}

}  // namespace truetile::ops
