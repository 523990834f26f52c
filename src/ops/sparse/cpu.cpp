#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/attention.hpp"
#include "dispatch/elements.hpp"
#include "ops/sparse/problem.hpp"

namespace truetile::cpu {
namespace {

using kernels::LatentCache;

// The two parts of the token in a slot, as rows.
struct StoredToken {
  StoredToken(const LatentCache& cache, int64_t index) {
    const int64_t page = index / cache.page_size.value;
    const int64_t slot = index % cache.page_size.value;
    kernels::u8* const row = cache.row(page, slot);
    codes = TensorView::contiguous(row, DType::float8_e4m3fn, {1, 1, 1, cache.code_columns});
    wide = TensorView::contiguous(row + cache.wide_offset, dtype_of(cache.wide),
                                  {1, 1, 1, cache.wide_columns});
    scales = cache.scales(page, slot);
  }

  TensorView codes;
  TensorView wide;
  kernels::u8* scales;
};

// Some queries, whose keys it copies side by side. Their heads are taken as the queries of one
// head, as in mla_decode(), so sinks come afterwards.
class GatheredQueries {
 public:
  GatheredQueries(const MlaProblem& problem, const SparseKeys& sparse, int64_t capacity)
      : problem_(problem),
        sparse_(sparse),
        shape_(problem.attention.shape),
        key_bytes_(capacity * shape_.keys * shape_.head_dim * size_of(problem.q.dtype)),
        out_(capacity * shape_.heads * shape_.value_dim),
        lse_(capacity * shape_.heads),
        keys_(TensorView::contiguous(key_bytes_.data(), problem.q.dtype,
                                     {capacity, shape_.keys, 1, shape_.head_dim})) {}

  void run(int64_t first, int64_t count, const AttentionOutputs& outputs) {
    std::vector<Sequence> sequences;
    std::vector<int> listed(count);
    for (int64_t own = 0; own < count; ++own) {
      listed[own] = gather(first + own, own);
      sequences.push_back({.index = own,
                           .batch = own,
                           .band = kernels::Band::of(static_cast<int>(shape_.heads),
                                                     std::max(listed[own], 0), {})});
    }
    const auto from_first = [&](TensorView rows) {
      rows.data = static_cast<char*>(rows.data) + first * rows.strides[0] * size_of(rows.dtype);
      return swap_rows_and_heads(rows);
    };
    const TensorView q = from_first(problem_.q);
    const TensorView q_pe = from_first(problem_.q_pe);
    TensorView values = keys_;
    values.shape[3] = shape_.value_dim;
    AttentionProblem one_head = problem_.attention;
    one_head.shape.queries = shape_.heads;
    one_head.shape.heads = 1;
    one_head.sinks = {};
    attend(one_head, sequences,
           {.q = q, .k = keys_, .v = values, .q_tail = has_rotary() ? &q_pe : nullptr},
           {TensorView::contiguous(out_.data(), DType::float32,
                                   {count, shape_.heads, 1, shape_.value_dim}),
            TensorView::contiguous(lse_.data(), DType::float32, {count, 1, shape_.heads})});
    for (int64_t row = 0; row < count * shape_.heads; ++row) {
      const int64_t own = row / shape_.heads;
      const RowIndex index = {first + own, 0, row % shape_.heads};
      finish(row, index, listed[own] < 0, outputs);
      if (sparse_.maxima != nullptr) raise_maximum(index, own, listed[own]);
    }
  }

 private:
  bool has_rotary() const { return shape_.head_dim > shape_.value_dim; }

  // Returns how many keys there are, or -1 for a bad list. They are rounded to the dtype of q.
  int gather(int64_t query, int64_t own) {
    const kernels::PageTable& table = problem_.table;
    const LatentCache& cache = sparse_.cache;
    const int64_t length = problem_.has_lengths ? table.lengths[query] : table.most_keys;
    if (length < 0 || length > table.most_keys) return -1;
    std::vector<float> key(shape_.head_dim);
    int count = 0;
    for (int64_t entry = 0; entry < length; ++entry) {
      const int64_t slot = table.id(query, entry);
      if (slot < 0 || slot >= cache.pool_slots) {
        if (slot == -1 || sparse_.skips_outside) continue;
        return -1;
      }
      const StoredToken token(cache, slot);
      read_row(token.codes, {}, key.data(), 1);
      for (int column = 0; column < cache.code_columns; ++column)
        key[column] *= cache.read_scale(token.scales, column);
      read_row(token.wide, {}, key.data() + cache.code_columns, 1);
      write_row(keys_, {own, count++, 0}, key.data(), 1);
    }
    return count;
  }

  void finish(int64_t row, RowIndex index, bool broken, const AttentionOutputs& outputs) {
    const kernels::HeadTable& sinks = problem_.attention.sinks;
    const double sink = sinks.data != nullptr ? lookup(sinks, 0, index.head) : -kInfinity;
    double lse = broken ? std::numeric_limits<double>::quiet_NaN() : lse_[row];
    double factor = broken ? lse : 1;
    if (sink != -kInfinity && !broken) {
      factor = 1 / (1 + std::exp(sink - lse));
      lse = std::max(lse, sink) + std::log1p(std::exp(-std::abs(sink - lse)));
    }
    const std::span out(&out_[row * shape_.value_dim], shape_.value_dim);
    for (float& value : out) value = static_cast<float>(value * factor);
    write_row(outputs.out, index, out.data(), 1);
    if (outputs.lse) row_scalar(*outputs.lse, index) = static_cast<float>(lse);
  }

  void raise_maximum(RowIndex index, int64_t own, int keys) const {
    std::vector<float> q(shape_.head_dim);
    std::vector<float> key(shape_.head_dim);
    read_row(problem_.q, index, q.data(), 1);
    if (has_rotary()) read_row(problem_.q_pe, index, &q[shape_.value_dim], 1);
    float& maximum = sparse_.maxima[index.head * shape_.batch + index.batch];
    for (int row = 0; row < keys; ++row) {
      read_row(keys_, {own, row, 0}, key.data(), 1);
      const float score = std::transform_reduce(q.begin(), q.end(), key.begin(), 0.F);
      maximum = std::fmax(maximum, score * problem_.attention.scale);
    }
  }

  const MlaProblem& problem_;
  const SparseKeys& sparse_;
  const AttentionShape& shape_;
  std::vector<char> key_bytes_;
  std::vector<float> out_;
  std::vector<float> lse_;
  TensorView keys_;
};

}  // namespace

void sparse_attention(const MlaProblem& problem, const AttentionOutputs& outputs) {
  constexpr int64_t kGatheredRows = 1 << 14;
  if (outputs.out.size() == 0 || !problem.sparse) return;
  const AttentionShape& shape = problem.attention.shape;
  const int64_t capacity =
      std::clamp<int64_t>(kGatheredRows / (shape.keys + shape.heads), 1, shape.batch);
  GatheredQueries queries(problem, *problem.sparse, capacity);
  for (int64_t first = 0; first < shape.batch; first += capacity)
    queries.run(first, std::min(capacity, shape.batch - first), outputs);
}

void append_latent(const AppendLatentProblem& problem) {
  const LatentCache& cache = problem.cache;
  std::vector<float> row(cache.columns());
  for (int64_t index = 0; index < problem.rows.shape[1]; ++index) {
    if (problem.slots[index] < 0) continue;
    const StoredToken token(cache, problem.slots[index]);
    read_row(problem.rows, {0, index, 0}, row.data(), 1);
    const int group = std::min(1 << cache.group_shift, cache.code_columns);
    for (int column = 0; column < cache.code_columns; column += group) {
      const std::span values(&row[column], group);
      float largest = 0;
      for (const float value : values) largest = std::fmax(largest, std::abs(value));
      const float scale = cache.scale_for(largest);
      cache.write_scale(token.scales, column, scale);
      for (float& value : values) value = cache.scaled(value, scale);
    }
    write_row(token.codes, {}, row.data(), 1);
    write_row(token.wide, {}, row.data() + cache.code_columns, 1);
  }
}

}  // namespace truetile::cpu
