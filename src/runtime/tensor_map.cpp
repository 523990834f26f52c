#include "runtime/tensor_map.hpp"

#include <array>

#include "runtime/driver.hpp"

namespace truetile::runtime {
namespace {

constexpr int kAlignment = 16;
constexpr std::int64_t kStrideLimitBytes = std::int64_t{1} << 40;

constexpr int kUint8Elements = 0;
constexpr int kUint16Elements = 1;
constexpr int kFloat32Elements = 7;
constexpr int kNoInterleave = 0;
constexpr int kSwizzle64 = 2;
constexpr int kSwizzle128 = 3;
constexpr int kPromoteTo128Bytes = 2;
constexpr int kPromoteTo256Bytes = 3;
constexpr int kFillWithZero = 0;

int element_type(DType dtype) {
  if (dtype == DType::float32) return kFloat32Elements;
  return size_of(dtype) == 1 ? kUint8Elements : kUint16Elements;
}

// The stride of an axis of size 1 is never used, and may be anything.
std::int64_t stride_bytes(const TensorView& tensor, int axis) {
  return tensor.shape[axis] == 1 ? kAlignment : tensor.strides[axis] * size_of(tensor.dtype);
}

}  // namespace

bool tma_can_address(const TensorView& tensor) {
  for (int axis = 0; axis < 3; ++axis) {
    const std::int64_t stride = stride_bytes(tensor, axis);
    if (stride < 0 || stride >= kStrideLimitBytes || stride % kAlignment != 0) return false;
  }
  return tensor.strides[3] == 1 && reinterpret_cast<std::uintptr_t>(tensor.data) % kAlignment == 0;
}

// The sliding view starts kSlidingRows rows before the tensor. That cannot be the map's address,
// which must be readable: TMA fetches it in place of elements that are out of bounds. So the fifth
// axis makes the step back, with a stride whose product with kSlidingRows wraps round 2^64.
kernels::TensorMap tensor_map(int arch, const TensorView& tensor, bool sliding, int box_rows,
                              int box_columns, Fetch fetch) {
  constexpr std::uint64_t kRows = kernels::kSlidingRows;
  constexpr std::uint64_t kWrappingStride = (std::uint64_t{1} << 63) / kRows * 2;
  const auto size = [&](int axis) { return static_cast<std::uint64_t>(tensor.shape[axis]); };
  const auto stride = [&](int axis) {
    return static_cast<std::uint64_t>(stride_bytes(tensor, axis));
  };
  const std::array sizes = {size(3), sliding ? kRows : size(1), size(2),
                            sliding ? size(1) + 1 : size(0), kRows + 1};
  const std::array strides = {stride(1), stride(2), stride(sliding ? 1 : 0),
                              sliding ? -stride(1) % kWrappingStride : 0};
  const std::array box = {static_cast<std::uint32_t>(box_columns),
                          static_cast<std::uint32_t>(box_rows),
                          static_cast<std::uint32_t>(fetch.box_heads),
                          static_cast<std::uint32_t>(fetch.box_batches), 1U};
  const std::array steps = {1U, 1U, 1U, 1U, 1U};
  kernels::TensorMap map;
  driver().encode_tensor_map(&map, element_type(tensor.dtype), sizes.size(), tensor.data,
                             sizes.data(), strides.data(), box.data(), steps.data(), kNoInterleave,
                             box_columns * size_of(tensor.dtype) == 128 ? kSwizzle128 : kSwizzle64,
                             fetch.in_pairs_of_lines ? kPromoteTo256Bytes : kPromoteTo128Bytes,
                             kFillWithZero);
  // The driver may set bit 85 for a view that overlaps itself, as the fifth axis makes all of
  // these. Blackwell is reported to fault now and then if under 128 KiB of memory lies behind such
  // a map.
  if (arch >= 100) map.opaque[1] &= ~(std::uint64_t{1} << (85 - 64));
  return map;
}

}  // namespace truetile::runtime
