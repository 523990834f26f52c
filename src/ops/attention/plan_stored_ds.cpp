// When backward stores dS between its two kernels, and how much of it at once.
#include <algorithm>

#include "base/integers.hpp"
#include "ops/attention/plan.hpp"

namespace truetile::gpu {
namespace {

using kernels::StoredDs;

// dS grows with the square of the length, so these bound what is stored at once.
constexpr int64_t kMostDsBytesPerQueryByte = 6;
constexpr int64_t kMostDsBytes = 520 << 20;  // two causal heads of 16384, which level out

// The dKdV kernel's blocks must start on a core matrix. The dQ kernel reads whole squares, so no
// key may lie before the band, where a cache may hold anything.
bool fits_squares(const kernels::Band& band) {
  const kernels::Band by_keys = band.transposed();
  return band.queries > 0 && band.keys > 0 && band.keys_of(0).begin == 0 &&
         (by_keys.begin_offset % StoredDs::kCoreSide == 0 ||
          by_keys.keys_of(band.keys - 1).begin == 0);
}

// Of three ways to lay strips end to end, the tightest: as a square, a window or a triangle.
std::pair<StoredDs, int64_t> tightest_layout(const kernels::Band& by_keys) {
  constexpr int kSide = StoredDs::kSide;
  const int64_t strips = ceil_div(by_keys.queries, kSide);
  const int64_t squares = ceil_div(by_keys.keys, kSide);
  const int64_t in_window =
      ceil_div(by_keys.end_offset - (by_keys.begin_offset & -kSide) + kSide - 1, kSide);
  const int64_t pitch = std::min(squares, in_window - 1);
  const int64_t level = (strips - 1) * pitch + squares;
  const int64_t tapered = strips * squares - strips * (strips - 1) / 2;
  if (by_keys.begin_offset >= 0 && tapered < level)
    return {{.pitch = static_cast<int>(squares), .tapers = true}, tapered};
  return {{.pitch = static_cast<int>(pitch)}, level};
}

}  // namespace

DsRounds ds_rounds(const AttentionProblem& problem, const BackwardKernel& dkdv,
                   const Launches& launches) {
  if (!dkdv.role.can_store_ds || problem.packed || !fits_squares(problem.band)) return {};
  const AttentionShape& shape = problem.shape;
  auto [layout, head_squares] = tightest_layout(problem.band.transposed());
  const int64_t query_bytes =
      shape.batch * shape.queries * shape.heads * shape.head_dim * size_of(problem.dtype);
  const int64_t room = std::min(kMostDsBytesPerQueryByte * query_bytes, kMostDsBytes);
  const int64_t kv_heads = shape.batch * shape.kv_heads;
  const int64_t most = std::min(
      room / StoredDs::kSquareBytes / head_squares / (shape.heads / shape.kv_heads), kv_heads);
  layout.heads = static_cast<int>(shape.heads);
  layout.head_squares = static_cast<int>(head_squares);
  if (launches.is_self_check()) return DsRounds{layout, 2};
  if (most == 0 || launches.settings().batch_invariant) return {};

  // Times are in waves of the dKdV kernel's average tile. Under a causal mask a round's tiles level
  // out, but the longest takes two.
  const TileShape tile = dkdv.role.tile;
  const double waves_per_head =
      static_cast<double>(ceil_div<int64_t>(shape.keys, tile.cluster_rows)) /
      std::max(launches.sms() / tile.cluster_size, 1);
  const auto dkdv_time = [&](int64_t heads) {
    const double waves = static_cast<double>(heads) * waves_per_head;
    return tapers(problem.band) ? std::max(waves, 2.0) : std::ceil(waves);
  };
  // Relative to the dKdV kernel. An ordinary dQ kernel fills the SMs that the dKdV kernel leaves
  // idle.
  constexpr double kOrdinaryDq = 0.75;
  constexpr double kDqFromDs = 0.5;
  const auto round_time = [&](int64_t heads) {
    return heads == 0 ? 0 : (1 + kDqFromDs) * dkdv_time(heads);
  };
  double least = std::max(dkdv_time(kv_heads),
                          (1 + kOrdinaryDq) * static_cast<double>(kv_heads) * waves_per_head);
  DsRounds best;
  constexpr int64_t kTries = 8;
  for (int64_t heads = most; heads > std::max<int64_t>(most - kTries, 0); --heads) {
    const int64_t whole_rounds = kv_heads / heads;
    const double time =
        static_cast<double>(whole_rounds) * round_time(heads) + round_time(kv_heads % heads);
    if (time < 0.99 * least) {
      least = time;
      best = {layout, static_cast<int>(heads)};
    }
  }
  return best;
}

}  // namespace truetile::gpu
