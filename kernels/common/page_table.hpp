// Where a request's keys lie in a paged cache, for host and device.
#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

// Neither the ids nor the lengths have been checked.
struct PageTable {
  IndexTable ids;          // of the first request
  i64 request_stride = 0;  // in entries
  IndexTable lengths;
  int page_size = 1;
  int pages = 0;      // in the pool
  int most_keys = 0;  // that a row of the table has room for, and at most 2^29

  constexpr i64 id(i64 request, i64 page) const {
    const i64 index = request * request_stride + page * ids.stride;
    return IndexTable{ids.data, 1, ids.wide}[index];
  }
};

// value = stored * constant * table[request, KV head], where the table is 1 if it is absent.
struct CacheFactor {
  float constant = 1;
  HeadTable table = {};
};

}  // namespace truetile::kernels
