// Beside a bias such as -1e9 or 1e9, float32 keeps nothing of a score. That matters where it is the
// largest bias that a query sees. Softmax does not change when a row is shifted, so such a row has
// that bias taken off before the scores are added. That is the row's level. Other rows have level
// 0.
//
// Finding every row's largest bias would add a pass over the bias. So before forward, the search
// stops at a row's first plain bias. A huge positive one that it missed shows in the LSE, and then
// forward runs again.
//
// An LSE is float32 too, so it is of no use to backward in a row that has a level. Backward works
// out the LSE of those rows anew, without the level.
#pragma once

#include "attention/params.hpp"

namespace truetile::kernels {

// Up to here, float32 holds a logit to 2^-14.
inline constexpr float kLargestPlainBias = 0x1p10F;

constexpr bool is_plain(float bias) {
  return bias >= -kLargestPlainBias && bias <= kLargestPlainBias;
}

struct BiasRow {
  static constexpr float kHidden = __builtin_bit_cast(float, 0xff800000U);

  const Masking& masking;
  const Band& band;
  int batch;
  int head;
  int query;

  struct Top {
    float bias = kHidden;  // the sum of both
    int key = 0;
  };

  // The largest bias that the query sees among every `kLanes`th key, or the first plain one if that
  // will do. It nearly always does, and spares a pass over the bias. `read(table, index)` gives an
  // element.
  template <int kLanes>
  constexpr Top largest(int lane, bool plain_will_do, auto read) const {
    const Range seen = band.keys_of(query);
    if (seen.empty()) return {};
    const auto bias_of = [&](int key, u32 word) {
      if (key < seen.begin || key >= seen.end || (word >> key % kWordBits & 1) == 0) return kHidden;
      float sum = 0;
      for (const BiasTable& table : masking.biases)
        sum += table.data != nullptr ? read(table, table.index(batch, head, query, key)) : 0;
      return sum;
    };
    const auto word_of = [&](int key) {
      return masking.has_mask() ? masking.elements.word(batch, head, query, key & -kWordBits) : ~0U;
    };
    for (int probe = 0; plain_will_do && probe < 2; ++probe) {
      const int key = clamp(probe == 0 ? band.position(query) : 0, seen.begin, seen.end - 1);
      if (const float bias = bias_of(key, word_of(key)); is_plain(bias)) return {bias, key};
    }
    const Runs runs = masking.key_blocks.runs_of(batch, head, query);
    Top found;
    for (int first = runs.next_visited(seen.begin) & -kWordBits;
         first < seen.end && !(plain_will_do && is_plain(found.bias));
         first = runs.next_visited(first + kMaskSide)) {
      for (int from = first; from < first + kMaskSide; from += kWordBits) {
        const u32 word = word_of(from);
        for (int i = 0; i < kWordBits; i += kLanes) {
          const int key = from + i + lane;
          if (const float bias = bias_of(key, word); bias > found.bias) found = {bias, key};
        }
      }
    }
    return found;
  }

  // Backward goes by the LSE.
  static constexpr bool may_have_level(float lse) { return lse > kHidden && !is_plain(lse); }

  constexpr float& level(i64 plane = 0) const {
    return masking.levels.of({batch}, head)[plane + query];
  }

  // Of two biases, each loses its own part of the level.
  constexpr void set_level(Top top, auto read) const {
    const bool huge = !is_plain(top.bias) && top.bias != kHidden;
    level() = huge ? top.bias : 0;
    for (const BiasTable& table : masking.biases) {
      if (table.level_plane != 0)
        level(table.level_plane) = huge ? read(table, table.index(batch, head, query, top.key)) : 0;
    }
  }
};

// Returns how many planes of `rows` the levels take.
constexpr int add_level_planes(Masking& masking, i64 rows) {
  if (!masking.has_bias(kDenseBias) || !masking.has_bias(kRelativeBias)) return 1;
  masking.biases[kDenseBias].level_plane = rows;
  masking.biases[kRelativeBias].level_plane = 2 * rows;
  return 3;
}

// `own` is that of the call's keys. `lse` may cover more keys, which shows only where they raise
// it by more than its rounding.
constexpr float lse_without_level(float lse, float level, float own) {
  if (level == 0) return lse;
  return lse - level - own > 0x1p-22F * (lse < 0 ? -lse : lse) ? lse - level : own;
}

inline constexpr int kLevelLanes = 8;  // threads that share a row
inline constexpr int kLevelThreads = 256;

enum class LevelSearch : int { before_forward, after_forward, before_backward };

struct BiasLevelsParams {
  LevelSearch search;
  Masking masking;
  Band band;
  RowTable<const float> lse;  // null before forward
  u32* missed;                // cleared before forward, and set if a level changes after it
  u32 heads;
  u32 ctas_per_head;
};

}  // namespace truetile::kernels

namespace truetile::kernels::sm80 {

struct LeveledLseParams {
  StridedRows q;
  StridedRows k;
  ScoreParams scores;
  Band band;
  u32 heads;
  u32 heads_per_kv_head;
  HeadTable sinks;
  Masking masking;
  RowTable<const float> lse;
  RowTable<float> result;
};

}  // namespace truetile::kernels::sm80
