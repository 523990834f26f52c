#include "ops/packing.hpp"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "base/text.hpp"
#include "runtime/stream.hpp"

namespace truetile::ops {
namespace {

using kernels::IndexTable;
using std::int64_t;

constexpr int64_t kMaxSequences = 1 << 29;
constexpr const char* kAxes = "(sequences + 1,)";

IndexTable index_table(Argument offsets, int64_t sequences, Argument q) {
  require_shape(offsets, {sequences + 1}, kAxes);
  require_integers(offsets);
  require_same_device(offsets, q);
  return {offsets.view.data, offsets.view.strides[0], offsets.view.dtype == DType::int64};
}

// Long sequences hold most of the work, so a hint of one counts for more than the mean.
int typical_length(int64_t rows, int64_t sequences, const char* hint_name,
                   std::optional<int64_t> hint) {
  const int64_t longest = hint.value_or(0);
  if (longest < 0) fail(hint_name, " is ", longest, "; 0 or more is accepted, or none");
  const int64_t mean = kernels::ceil_div(rows, std::max<int64_t>(sequences, 1));
  return static_cast<int>(std::clamp(longest / 2, mean, rows));
}

void require_rising(const char* name, IndexTable offsets, int64_t sequences, int64_t rows) {
  int64_t previous = 0;
  for (int64_t index = 0; index <= sequences; ++index) {
    const int64_t offset = offsets[index];
    if (offset < previous || offset > rows) {
      fail(name, "[", index, "] is ", offset, "; ", previous, " to ", rows,
           " is accepted, since offsets neither fall nor leave the tensor's rows");
    }
    previous = offset;
  }
}

// The result points into `memory`.
IndexTable download(IndexTable table, int64_t last, runtime::Stream& stream,
                    std::vector<char>& memory) {
  const int64_t element_bytes = size_of(table.wide ? DType::int64 : DType::int32);
  const int64_t reach = last * table.stride * element_bytes;
  const int64_t before_first = std::max<int64_t>(-reach, 0);
  memory.resize(std::abs(reach) + element_bytes);
  stream.download(static_cast<const char*>(table.data) - before_first, memory);
  table.data = memory.data() + before_first;
  return table;
}

void require_offsets(const PackedSequences& packed, const AttentionShape& shape) {
  require_rising("cu_seqlens_q", packed.query_offsets, packed.count, shape.queries);
  require_rising("cu_seqlens_k", packed.key_offsets, packed.count, shape.keys);
}

void require_offsets_on(const runtime::Gpu& gpu, runtime::Handle handle, PackedSequences packed,
                        const AttentionShape& shape) {
  const runtime::CurrentGpu current(gpu);
  int capturing = 0;
  runtime::driver().capture_status(handle, &capturing);
  if (capturing != 0) {
    fail<Unsupported>(
        "TRUETILE_CHECK_INDICES is set, and checking offsets waits for the GPU, which a graph "
        "capture forbids; unset it to capture this call");
  }
  runtime::Stream stream(gpu, handle);
  std::vector<char> query_memory;
  std::vector<char> key_memory;
  packed.query_offsets = download(packed.query_offsets, packed.count, stream, query_memory);
  packed.key_offsets = download(packed.key_offsets, packed.count, stream, key_memory);
  require_offsets(packed, shape);
}

}  // namespace

PackedSequences validate(const Packing& packing, const AttentionShape& shape, Argument q) {
  const Argument query_offsets = {"cu_seqlens_q", packing.cu_seqlens_q};
  require_tensor(query_offsets, 1, kAxes);
  const int64_t count = query_offsets.view.shape[0] - 1;
  if (count < 0 || count > kMaxSequences) {
    fail("cu_seqlens_q has ", count + 1, " entries; 1 to 2^29 + 1 are accepted");
  }
  return {
      .query_offsets = index_table(query_offsets, count, q),
      .key_offsets = index_table({"cu_seqlens_k", packing.cu_seqlens_k}, count, q),
      .count = count,
      .typical_queries = typical_length(shape.queries, count, "max_seqlen_q", packing.max_seqlen_q),
      .typical_keys = typical_length(shape.keys, count, "max_seqlen_k", packing.max_seqlen_k)};
}

void check_offsets(const AttentionProblem& problem, Device device, const Execution& execution) {
  if (!problem.packed) return;
  if (!device.is_cuda()) {
    require_offsets(*problem.packed, problem.shape);
  } else if (execution.settings.check_indices) {
    require_offsets_on(runtime::Gpu::at(device.index), execution.stream, *problem.packed,
                       problem.shape);
  }
}

}  // namespace truetile::ops
