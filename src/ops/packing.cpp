#include "ops/packing.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "ops/host_copy.hpp"

namespace truetile::ops {
namespace {

using kernels::IndexTable;
using std::int64_t;

constexpr int64_t kMaxSequences = 1 << 29;
constexpr const char* kAxes = "(sequences + 1,)";

IndexTable offset_table(Argument offsets, int64_t sequences, Argument q) {
  require_shape(offsets, {sequences + 1}, kAxes);
  return index_table(offsets, q);
}

// Long sequences hold most of the work, so a hint of one counts for more than the mean.
int typical_length(int64_t rows, int64_t sequences, const char* hint_name,
                   std::optional<int64_t> hint) {
  const int64_t longest = hint.value_or(0);
  if (longest < 0) fail(hint_name, " is ", longest, "; 0 or more is accepted, or none");
  const int64_t mean = kernels::ceil_div(rows, std::max<int64_t>(sequences, 1));
  return static_cast<int>(std::clamp(longest / 2, mean, rows));
}

}  // namespace

int64_t count_sequences(Argument offsets) {
  require_tensor(offsets, 1, kAxes);
  const int64_t count = offsets.view.shape[0] - 1;
  if (count < 0 || count > kMaxSequences) {
    fail(offsets.name, " has ", count + 1, " entries; 1 to 2^29 + 1 are accepted");
  }
  return count;
}

void require_rising(Argument offsets, int64_t rows) {
  const IndexTable table = last_axis(offsets.view);
  int64_t previous = 0;
  for (int64_t index = 0; index < offsets.view.shape[0]; ++index) {
    const int64_t offset = table[index];
    if (offset < previous || offset > rows) {
      fail(offsets.name, "[", index, "] is ", offset, "; ", previous, " to ", rows,
           " is accepted, since offsets neither fall nor leave the tensor's rows");
    }
    previous = offset;
  }
}

PackedSequences validate(const Packing& packing, const AttentionShape& shape, Argument q) {
  const Argument query_offsets = {"cu_seqlens_q", packing.cu_seqlens_q};
  const int64_t count = count_sequences(query_offsets);
  return {
      .query_offsets = offset_table(query_offsets, count, q),
      .key_offsets = offset_table({"cu_seqlens_k", packing.cu_seqlens_k}, count, q),
      .count = count,
      .typical_queries = typical_length(shape.queries, count, "max_seqlen_q", packing.max_seqlen_q),
      .typical_keys = typical_length(shape.keys, count, "max_seqlen_k", packing.max_seqlen_k)};
}

void check_offsets(const AttentionInputs& inputs, const Execution& execution) {
  if (!inputs.packing || !checks_values(inputs.q.device, execution)) return;
  const HostCopy query_offsets(inputs.packing->cu_seqlens_q, execution);
  const HostCopy key_offsets(inputs.packing->cu_seqlens_k, execution);
  require_rising({"cu_seqlens_q", query_offsets.view()}, inputs.q.shape[0]);
  require_rising({"cu_seqlens_k", key_offsets.view()}, inputs.k.shape[0]);
}

}  // namespace truetile::ops
