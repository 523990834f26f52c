// What the host and the small kernels around a grouped GEMM agree on.
#pragma once

#include "core/params.hpp"
#include "gemm/groups.hpp"

namespace truetile::kernels {

inline constexpr int kMostRoutedExperts = 8192;  // whose counts fit in shared memory

// How a table of integers says which rows each expert has. The last three are DeepGEMM's.
enum class RowLayout : int {
  offsets,  // where each expert starts, and where the last ends
  counts,   // how many each has, of its own `pitch` rows
  ends,     // where each ends; the next starts on a multiple of `pitch`
  ids,      // the expert of each row, or -1; only every `pitch`th is read
};

struct RowGroups {
  RowLayout layout = RowLayout::offsets;
  IndexTable table = {};
  int experts = 0;
  int rows = 0;
  int pitch = 1;

  // The most runs of rows that it can name, gaps included.
  constexpr int segments() const {
    return layout == RowLayout::ids ? ceil_div(rows, pitch) : experts + kGapSequences;
  }
};

struct TableToWrite {
  BlockTable* table = nullptr;
  BlockShape shape = {};
};

struct ScheduleGroupsParams {
  RowGroups groups;
  TableToWrite table;
};

// A pair is one of a token's choices, and a row is a pair's place once they are sorted by expert.
struct RouteParams {
  IndexTable ids;  // with a stride of 1
  i64 token_stride;
  i64 choice_stride;
  int choices;
  int pairs;
  int experts;
  int cta_pairs;
  int* counts;      // (CTAs, experts), if there are several
  int* rows;        // of each pair, or kNoExpert or kBadExpert
  int* sources;     // the token of each row; 0 for the rows that skipped pairs leave over
  bool fills_rest;  // the GEMMs are to write zeros in those
  TableToWrite tables[2];
};

inline constexpr int kRowThreads = 256;

struct GatherRowsParams {
  const u8* source;  // whose rows are aligned to 16 bytes
  i64 row_bytes;
  const int* sources;  // of each row of the result
  u8* result;          // contiguous
  i64 chunks;          // of 16 bytes
  int row_chunks;
};

// Both are contiguous and 16-bit.
struct ActivateParams {
  const u16* features;
  u16* outputs;
  i64 chunks;
  int row_chunks;  // of the outputs
  Element element;
  Gating gating;
};

struct CombineParams {
  const u16* results;  // contiguous
  const int* rows;
  HeadTable weights;  // with a "batch" for each token, and a "head" for each choice
  int choices;
  i64 chunks;
  int row_chunks;
  char* out;
  i64 out_row_bytes;
  ChunkFormat out_format;  // whose element the results have too
};

}  // namespace truetile::kernels
