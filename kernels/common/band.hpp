// Which keys a query sees. Full, causal and windowed masks are all a diagonal band.
#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

struct Range {
  int begin = 0;
  int end = 0;

  constexpr bool empty() const { return end <= begin; }
  constexpr int size() const { return empty() ? 0 : end - begin; }
};

// How far a query sees to either side of its position.
struct Reach {
  static constexpr int kUnbounded = 1 << 29;  // the longest sequence

  int left = kUnbounded;
  int right = kUnbounded;
};

// Query i sees keys [i + begin_offset, i + end_offset), cut to [0, keys). The offsets are clamped
// to the lengths, and the lengths are at most 2^29, so no sum here overflows.
struct Band {
  int queries = 0;
  int keys = 0;
  int begin_offset = 0;
  int end_offset = 0;

  static constexpr Band of(int queries, int keys, Reach reach) {
    return {.queries = queries,
            .keys = keys,
            .begin_offset = keys - queries - smaller(reach.left, keys),
            .end_offset = keys - queries + smaller(reach.right, queries) + 1};
  }

  // The same pairs, with the keys in the role of queries.
  constexpr Band transposed() const { return {keys, queries, 1 - end_offset, 1 - begin_offset}; }

  // The key that lies on the query's diagonal: sequences are aligned at their ends.
  constexpr int position(int query) const { return query + keys - queries; }

  constexpr Range keys_of(int query) const {
    return {larger(query + begin_offset, 0), smaller(query + end_offset, keys)};
  }

  constexpr Range existing(Range rows) const {
    return {larger(rows.begin, 0), smaller(rows.end, queries)};
  }

  constexpr Range keys_seen_by_any(Range rows) const {
    rows = existing(rows);
    return rows.empty() ? Range{} : Range{keys_of(rows.begin).begin, keys_of(rows.end - 1).end};
  }

  constexpr Range keys_seen_by_all(Range rows) const {
    rows = existing(rows);
    return {keys_of(rows.end - 1).begin, keys_of(rows.begin).end};
  }
};

}  // namespace truetile::kernels
