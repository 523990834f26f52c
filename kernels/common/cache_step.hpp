// Where a request's old and new tokens lie in a cache, for host and device.
#pragma once

#include "common/append_kv.hpp"
#include "common/band.hpp"

namespace truetile::kernels {

inline constexpr int kCacheStepThreads = 256;

// Each request has a batch entry of `tokens`, or with offsets a part of the only one.
struct TokenOwners {
  IndexTable offsets;
  int tokens = 0;

  constexpr bool ragged() const { return offsets.data != nullptr; }
  constexpr int batch_of(int request) const { return ragged() ? 0 : request; }
  constexpr i64 begin(int request) const { return ragged() ? offsets[request] : 0; }
  constexpr i64 end(int request) const { return ragged() ? offsets[request + 1] : tokens; }
};

// One request. Only `fault` is set unless that is none.
struct CacheStep {
  enum class Fault : int { none, offsets, row, length, left_pad, position };

  Fault fault = Fault::none;
  int row = 0;
  Range keys = {};  // that it sees, of which the last are new
  Range queries = {};
  Range appended = {};
  int position = 0;

  constexpr int first_new_key() const { return keys.end - appended.size(); }
};

// None of the values has been checked. A table is absent if its data is null.
struct CacheRequests {
  PageTable table;  // without ids, each row is the page of its own number
  int rows = 0;
  int common_length = 0;  // in place of the table's lengths
  IndexTable row_indices;
  IndexTable left_pads;
  TokenOwners queries;
  TokenOwners appended;

  IndexTable starts;
  int positions = -1;  // of the rotary tables, if there are any
  bool queries_advance = false;

  static constexpr i64 entry_or(const IndexTable& values, int request, i64 otherwise) {
    return values.data != nullptr ? values[request] : otherwise;
  }
  constexpr i64 row_of(int request) const { return entry_or(row_indices, request, request); }
  constexpr i64 length_of(int request) const {
    return entry_or(table.lengths, request, common_length);
  }
  constexpr i64 start_of(int request) const {
    return entry_or(starts, request, length_of(request));
  }

  constexpr CacheStep step_of(int request) const {
    using Fault = CacheStep::Fault;
    CacheStep step;
    if (!find_tokens(queries, request, step.queries) ||
        !find_tokens(appended, request, step.appended))
      return {Fault::offsets};
    const i64 row = row_of(request);
    const i64 length = length_of(request);
    const i64 left_pad = entry_or(left_pads, request, 0);
    const i64 start = positions < 0 ? 0 : start_of(request);
    const int turned =
        larger(step.appended.size(), queries_advance ? step.queries.size() : !step.queries.empty());
    if (row < 0 || row >= rows) return {Fault::row};
    if (length < 0 || length > table.most_keys - step.appended.size()) return {Fault::length};
    if (left_pad < 0 || left_pad > length + step.appended.size()) return {Fault::left_pad};
    if (positions >= 0 && (start < 0 || start > positions - turned)) return {Fault::position};
    step.row = static_cast<int>(row);
    step.keys = {static_cast<int>(left_pad), static_cast<int>(length) + step.appended.size()};
    step.position = static_cast<int>(start);
    return step;
  }

  // -1 for a page outside the pool.
  constexpr int page_of(const CacheStep& step, int key) const {
    const i64 id = table.ids.data != nullptr ? table.id(step.row, key / table.page_size) : step.row;
    return id >= 0 && id < table.pages ? static_cast<int>(id) : -1;
  }

 private:
  static constexpr bool find_tokens(const TokenOwners& owners, int request, Range& tokens) {
    const i64 begin = owners.begin(request);
    const i64 end = owners.end(request);
    tokens = {static_cast<int>(begin), static_cast<int>(end)};
    return begin >= 0 && begin <= end && end <= owners.tokens;
  }
};

// The page table that attention gets. A request's first key starts a page, so with left padding
// the cache is taken as pages of one key, at every multiple of what divides both its strides.
struct SeenTable {
  int* ids = nullptr;
  int* lengths = nullptr;  // -1 for a request with a fault
  int width = 0;
  int page_size = 1;
  int ids_per_page = 1;
  int ids_per_slot = 0;

  constexpr int entries_of(const CacheStep& step) const {
    return ceil_div(step.keys.size(), page_size);
  }

  constexpr void write(const CacheRequests& requests, int request, const CacheStep& step,
                       int entry) const {
    const int key = step.keys.begin + entry * page_size;
    const int page = requests.page_of(step, key);
    ids[i64{request} * width + entry] =
        page < 0 ? -1 : page * ids_per_page + key % requests.table.page_size * ids_per_slot;
  }
};

// The tables have positions in the place of batches, and pairs in the place of heads.
struct Rotation {
  HeadTable cos;
  HeadTable sin;
  int pairs = 0;
  bool interleaved = false;
};

// Queries are "appended" to scratch that is shaped like them.
struct SteppedSide : AppendedSide {
  i64 batch_stride;
  int heads;
};

// `request_blocks` adjacent blocks share a request.
struct CacheStepParams {
  CacheRequests requests;
  SeenTable seen;
  Rotation rotation;
  SteppedSide sides[3];  // q, k and v
  u32 request_blocks;
};

}  // namespace truetile::kernels
