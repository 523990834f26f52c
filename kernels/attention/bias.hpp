// Biases and their gradients, for host and device.
#pragma once

#include "core/params.hpp"

namespace truetile::kernels {

// A relative bias is such a table too, with a negative stride for the query.
struct BiasTable {
  const void* data = nullptr;  // null if there is none
  i64 batch_stride = 0;
  i64 head_stride = 0;
  i64 query_stride = 0;
  i64 key_stride = 0;
  Element element = Element::float32;
  i64 level_plane = 0;  // beside another bias, where its part of the levels lies behind them

  constexpr i64 index(int batch, int head, int query, int key) const {
    return batch * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }
};

// The one bias that a Hopper kernel takes.
enum class BiasForm : int { none, dense, relative };

// Of shared memory, for a block of scores and its queries' levels.
constexpr int bias_bytes(BiasForm form, int queries, int keys) {
  if (form == BiasForm::none) return 0;
  return 4 * (queries + (form == BiasForm::dense ? queries * keys : queries + keys));
}

inline constexpr int kStageBiasThreads = 256;

// Copies rows of a bias so that each starts on a 16-byte boundary.
struct StageBiasParams {
  BiasTable source;
  BiasTable result;
  Range keys;  // that exist; the others get 0
  int first_key;
  int row_chunks;
  int heads;
  int queries;
  i64 chunks;
};

// Which scores share an element of a bias, and so add up to its gradient. The scores are cut into
// squares, and a line is the squares that read the same elements at the same places.
struct BiasLines {
  static constexpr int kFewAdders = 4;

  // What shares an element, besides sequences and heads.
  enum class Sharing : int { none, queries, keys, all, diagonals };

  struct Line {
    int query;
    int key;
    int squares;
    int query_step;
    int key_step;
  };

  Sharing sharing;
  int batch;  // these four are the call's
  int heads;
  int queries;
  int keys;
  bool shared_by_batch;
  bool shared_by_heads;
  int side = 64;  // of a square
  int parts = 1;  // in which the batch is summed, where lines alone would not fill the GPU

  // The gradient is a contiguous matrix of elements() for each of its own sequences and heads.
  constexpr int own_heads() const { return shared_by_heads ? 1 : heads; }
  constexpr i64 matrices() const { return i64{shared_by_batch ? 1 : batch} * own_heads(); }
  constexpr i64 elements() const {
    if (sharing == Sharing::none) return i64{queries} * keys;
    if (sharing == Sharing::diagonals) return max(queries + keys - 1, 0);
    return sharing == Sharing::queries ? keys : sharing == Sharing::keys ? queries : 1;
  }

  constexpr Range batches_of(i64 matrix, int part = 0) const {
    const int own = static_cast<int>(matrix / own_heads());
    const auto first_of = [&](i64 index) { return static_cast<int>(index * batch / parts); };
    return shared_by_batch ? Range{first_of(part), first_of(part + 1)} : Range{own, own + 1};
  }
  constexpr Range heads_of(i64 matrix) const {
    const int own = static_cast<int>(matrix % own_heads());
    return shared_by_heads ? Range{0, heads} : Range{own, own + 1};
  }

  constexpr int query_squares() const { return ceil_div(queries, side); }
  constexpr int key_squares() const { return ceil_div(keys, side); }

  // Of one matrix.
  constexpr i64 count() const {
    if (sharing == Sharing::none) return i64{query_squares()} * key_squares();
    if (sharing == Sharing::diagonals) return max(query_squares() + key_squares() - 1, 0);
    return sharing == Sharing::keys ? query_squares() : key_squares();
  }

  constexpr Line line(int index) const {
    if (sharing == Sharing::none)
      return {index / key_squares() * side, index % key_squares() * side, 1};
    if (sharing == Sharing::keys) return {index * side, 0, key_squares(), 0, side};
    if (sharing != Sharing::diagonals) return {0, index * side, query_squares(), side, 0};
    const int query = max(query_squares() - 1 - index, 0);
    const int key = max(index + 1 - query_squares(), 0);
    return {query * side, key * side, min(query_squares() - query, key_squares() - key), side,
            side};
  }

  // One part of one line.
  struct Piece : Line {
    u32 matrix;
    Range batches;
    Range heads;

    // Calls `visit(batch, head, query, key, is_last)` for each square.
    constexpr void for_each(auto visit) const {
      for (int step = 0; step < squares; ++step) {
        for (int batch = batches.begin; batch < batches.end; ++batch) {
          for (int head = heads.begin; head < heads.end; ++head)
            visit(batch, head, query + step * query_step, key + step * key_step,
                  step + 1 == squares && batch + 1 == batches.end && head + 1 == heads.end);
        }
      }
    }
  };

  constexpr i64 pieces() const { return matrices() * count() * parts; }

  // The threads that add up one element from the sums of the pieces.
  constexpr int adders() const {
    return sharing == Sharing::keys || sharing == Sharing::all ? kWarpThreads : kFewAdders;
  }

  // The piece of a matrix that takes this `rank`. The longest diagonals lie in the middle.
  constexpr u32 ranked(u32 matrix, int rank) const {
    const auto lines = static_cast<int>(count());
    const int turn = rank / parts;
    const int outwards = (lines - 1) / 2 + (turn % 2 == 1 ? (turn + 1) / 2 : -turn / 2);
    return (matrix * lines + (sharing == Sharing::diagonals ? outwards : turn)) * parts +
           rank % parts;
  }

  constexpr Piece piece(u32 index) const {
    const auto lines = static_cast<u32>(count());
    const u32 matrix = index / parts / lines;
    return {line(static_cast<int>(index / parts % lines)), matrix,
            batches_of(matrix, static_cast<int>(index % parts)), heads_of(matrix)};
  }
};

inline constexpr int kAddBiasThreads = 256;

struct BiasGradientOutput {
  BiasLines lines;
  float* squares;  // the sum of each piece; null where that is a piece of the result
  void* result;
  Element element;
};

}  // namespace truetile::kernels
