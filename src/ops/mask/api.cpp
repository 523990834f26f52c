#include "ops/mask/api.hpp"

#include <algorithm>

#include "base/integers.hpp"
#include "base/text.hpp"

namespace truetile::ops {
namespace {

using kernels::MaskSizes;

constexpr const char* kBitAxes = "(batch, heads, queries, words)";
constexpr const char* kIntervalAxes = "(batch, heads, intervals, queries, 2)";
constexpr const char* kIndexAxes = "(batch, heads, words)";

int checked_size(const char* name, int64_t size, const char* of) {
  if (size < 0 || size > kernels::Reach::kUnbounded)
    fail(name, " has ", size, " ", of, "; 0 to 2^29 are accepted");
  return static_cast<int>(size);
}

MaskSizes sizes_of(Argument tensor, int query_axis, std::optional<int64_t> keys) {
  const auto& [name, view] = tensor;
  if (!keys) fail("keys is None; an integer is accepted");
  return {checked_size(name, view.shape[0], "sequences"),
          checked_size(name, view.shape[1], "heads"),
          checked_size(name, view.shape[query_axis], "queries"),
          checked_size("the mask", *keys, "keys")};
}

bool holds_intervals(const TensorView& elements) { return elements.rank == 5; }

Shape shape_of_bits(const MaskSizes& sizes) {
  return {sizes.batch, sizes.heads, sizes.queries, ceil_div(sizes.keys, kernels::kWordBits)};
}

Shape shape_of_intervals(const MaskSizes& sizes, int64_t intervals) {
  return {sizes.batch, sizes.heads, intervals, sizes.queries, 2};
}

void require_adjacent_integers(Argument part) {
  const auto& [name, view] = part;
  require_dtype(part, DType::int32);
  if (view.size() > 0 && view.shape[view.rank - 1] > 1 && view.strides[view.rank - 1] != 1)
    fail(name, " has strides ", strides_of(view), "; a last stride of 1 is accepted");
}

MaskSizes validate_elements(Argument elements, std::optional<int64_t> keys) {
  const bool intervals = holds_intervals(elements.view);
  const char* const axes = intervals ? kIntervalAxes : kBitAxes;
  require_tensor(elements, intervals ? 5 : 4, axes);
  const MaskSizes sizes = sizes_of(elements, intervals ? 3 : 2, keys);
  require_shape(elements,
                intervals
                    ? shape_of_intervals(
                          sizes, checked_size(elements.name, elements.view.shape[2], "intervals"))
                    : shape_of_bits(sizes),
                axes);
  require_adjacent_integers(elements);
  return sizes;
}

// Without its address.
kernels::MaskIndex index_for(const TensorView& elements, const MaskSizes& sizes,
                             bool rows_are_keys) {
  const int64_t intervals = holds_intervals(elements) ? elements.shape[2] : -1;
  return rows_are_keys ? kernels::MaskIndex::sized(sizes.keys, sizes.queries, intervals)
                       : kernels::MaskIndex::sized(sizes.queries, sizes.keys, intervals);
}

Shape shape_of_index(const TensorView& elements, const MaskSizes& sizes, bool rows_are_keys) {
  return {sizes.batch, sizes.heads, index_for(elements, sizes, rows_are_keys).words()};
}

kernels::MaskIndex index_in(const TensorView& words, const TensorView& elements,
                            const MaskSizes& sizes, bool rows_are_keys) {
  kernels::MaskIndex index = index_for(elements, sizes, rows_are_keys);
  index.data = static_cast<int*>(words.data);
  index.batch_stride = broadcast_stride(words, 0);
  index.head_stride = broadcast_stride(words, 1);
  return index;
}

kernels::SourceStrides source_strides(const TensorView& tensor) {
  return {tensor.strides[0], tensor.strides[1], tensor.strides[2], tensor.strides[3]};
}

kernels::Strided<const int> broadcast_rows(const TensorView& part, int row_axis, int column_axis) {
  return {.data = static_cast<const int*>(part.data),
          .batch_stride = broadcast_stride(part, 0),
          .row_stride = broadcast_stride(part, row_axis),
          .head_stride = broadcast_stride(part, 1),
          .columns = static_cast<int>(part.shape[column_axis])};
}

kernels::MaskElements elements_of(const TensorView& elements) {
  if (!holds_intervals(elements)) return {broadcast_rows(elements, 2, 3)};
  return {broadcast_rows(elements, 3, 2), true, elements.strides[2]};
}

int* integers_of(const Result& result) { return static_cast<int*>(result.argument().view.data); }

// Lays out the results of operations in the caller's memory, one after another.
class MaskMemory {
 public:
  MaskMemory(void* memory, Device device) : memory_(memory), device_(device) {}

  template <class Op>
  void place_results(Op& op) {
    op.validate();
    dispatch::for_each_result(op, [&](Result& result) {
      dispatch::give_placeholder(result, device_);
      TensorView& view = result.view.value();
      if (memory_ != nullptr) view.data = static_cast<char*>(memory_) + bytes_;
      bytes_ = checked_sum(kBytes, bytes_, checked_product(kBytes, {view.size(), sizeof(int)}));
      result.to_make.reset();
    });
  }

  int64_t bytes() const { return bytes_; }

 private:
  static constexpr const char* kBytes = "the size of the mask";

  void* memory_;
  Device device_;
  int64_t bytes_ = 0;
};

// Calls `then(pack, index, bytes)`.
auto with_steps(const MaskSource& source, void* memory, auto then) {
  const auto finish = [&](auto pack, const TensorView& first, int64_t keys) {
    MaskMemory layout(memory, first.device);
    layout.place_results(pack);
    IndexMask index = {{}, pack.elements.argument().view, keys};
    layout.place_results(index);
    return then(pack, index, layout.bytes());
  };
  if (const auto* const visible = std::get_if<TensorView>(&source))
    return finish(PackMask{{}, *visible}, *visible, visible->shape[3]);
  const auto& [starts, ends, keys] = std::get<Intervals>(source);
  return finish(PackIntervals{{}, starts, ends, keys}, starts, keys);
}

}  // namespace

MaskSizes PackMask::validate() {
  const Argument source = {"visible", visible};
  require_tensor(source, 4, "(batch, heads, queries, keys)");
  require_dtype(source, DType::boolean);
  const MaskSizes sizes = sizes_of(source, 2, visible.shape[3]);
  elements.expect({shape_of_bits(sizes), kBitAxes, DType::int32, true}, source);
  return sizes;
}

kernels::PackBitsParams PackMask::params(const MaskSizes& sizes) const {
  return {sizes, static_cast<const kernels::u8*>(visible.data), source_strides(visible),
          integers_of(elements)};
}

MaskSizes PackIntervals::validate() {
  constexpr const char* kAxes = "(batch, heads, queries, intervals)";
  const Argument first = {"starts", starts};
  require_tensor(first, 4, kAxes);
  require_shape({"ends", ends}, Shape(shape_of(starts)), kAxes);
  index_table(first, first);
  index_table({"ends", ends}, first);
  const MaskSizes sizes = sizes_of(first, 2, keys);
  const int intervals = checked_size(first.name, starts.shape[3], "intervals");
  elements.expect({shape_of_intervals(sizes, intervals), kIntervalAxes, DType::int32, true}, first);
  return sizes;
}

kernels::PackIntervalsParams PackIntervals::params(const MaskSizes& sizes) const {
  const auto flat = [](const TensorView& bounds) {
    return kernels::IndexTable{bounds.data, 1, bounds.dtype == DType::int64};
  };
  return {sizes,
          static_cast<int>(starts.shape[3]),
          {flat(starts), flat(ends)},
          {source_strides(starts), source_strides(ends)},
          integers_of(elements)};
}

MaskSizes IndexMask::validate() {
  const Argument source = {"elements", elements};
  const MaskSizes sizes = validate_elements(source, keys);
  key_blocks.expect({shape_of_index(elements, sizes, false), kIndexAxes, DType::int32, true},
                    source);
  query_blocks.expect({shape_of_index(elements, sizes, true), kIndexAxes, DType::int32, true},
                      source);
  return sizes;
}

kernels::MaskIndexing IndexMask::params(const MaskSizes& sizes) const {
  return {sizes,
          elements_of(elements),
          {index_in(key_blocks.argument().view, elements, sizes, false),
           index_in(query_blocks.argument().view, elements, sizes, true)}};
}

MaskSizes validate(const Mask& mask, Argument other) {
  const Argument elements = {"mask", mask.elements};
  const MaskSizes sizes = validate_elements(elements, mask.keys);
  require_same_device(elements, other);
  const auto require_index = [&](Argument index, bool rows_are_keys) {
    require_tensor(index, 3, kIndexAxes);
    require_shape(index, shape_of_index(mask.elements, sizes, rows_are_keys), kIndexAxes);
    require_adjacent_integers(index);
    require_same_device(index, other);
  };
  require_index({"mask.key_blocks", mask.key_blocks}, false);
  require_index({"mask.query_blocks", mask.query_blocks}, true);
  return sizes;
}

void describe_mask(const Mask& mask, const MaskSizes& sizes, kernels::Masking& masking) {
  masking.elements = elements_of(mask.elements);
  masking.key_blocks = index_in(mask.key_blocks, mask.elements, sizes, false);
  masking.query_blocks = index_in(mask.query_blocks, mask.elements, sizes, true);
}

}  // namespace truetile::ops

namespace truetile {

std::size_t mask_bytes(const MaskSource& source) {
  return ops::with_steps(source, nullptr, [](auto&, auto&, int64_t bytes) { return bytes; });
}

Mask make_mask(const MaskSource& source, void* memory, const Execution& execution) {
  return ops::with_steps(source, memory, [&](auto& pack, ops::IndexMask& index, int64_t bytes) {
    if (memory == nullptr && bytes > 0) fail("memory is null; ", bytes, " bytes are accepted");
    // All at once, since the second step could otherwise overwrite the source, or be refused late.
    const TensorView all =
        TensorView::contiguous(memory, DType::uint8, {bytes}, index.elements.device);
    pack.fields(dispatch::Overloaded{
        [&](const TensorView& input, const ops::Field& field) {
          ops::require_own_memory(std::array{ops::Argument{"memory", all}},
                                  std::array{ops::Argument{field.name, input}});
        },
        [](const std::optional<int64_t>&, const ops::Field&) {}, [](const ops::Result&) {}});
    dispatch::run(pack, execution);
    dispatch::run(index, execution);
    return Mask{index.elements, index.key_blocks.argument().view,
                index.query_blocks.argument().view, index.keys.value_or(0)};
  });
}

}  // namespace truetile
