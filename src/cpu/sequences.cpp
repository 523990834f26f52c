#include "cpu/sequences.hpp"

namespace truetile::cpu {
namespace {

using kernels::Band;
using kernels::Range;
using std::int64_t;

Range rows(kernels::IndexTable offsets, int64_t first, int64_t end) {
  return {static_cast<int>(offsets[first]), static_cast<int>(offsets[end])};
}

std::vector<Sequence> unpack(const PackedSequences& packed, const Band& all, kernels::Reach reach) {
  std::vector<Sequence> sequences;
  const auto add = [&](int64_t index, Range queries, Range keys) {
    sequences.push_back(
        {index, 0, queries.begin, keys.begin, Band::of(queries.size(), keys.size(), reach)});
  };
  for (int64_t index = 0; index < packed.count; ++index) {
    add(index, rows(packed.query_offsets, index, index + 1),
        rows(packed.key_offsets, index, index + 1));
  }
  const Range queries = rows(packed.query_offsets, 0, packed.count);
  const Range keys = rows(packed.key_offsets, 0, packed.count);
  add(Sequence::kPadding, {0, queries.begin}, {});
  add(Sequence::kPadding, {queries.end, all.queries}, {});
  add(Sequence::kPadding, {}, {0, keys.begin});
  add(Sequence::kPadding, {}, {keys.end, all.keys});
  return sequences;
}

}  // namespace

std::vector<Sequence> sequences_of(const AttentionProblem& problem) {
  if (problem.packed) return unpack(*problem.packed, problem.band, problem.reach);
  std::vector<Sequence> sequences;
  if (problem.band.queries == 0 && problem.band.keys == 0) return sequences;
  for (int64_t batch = 0; batch < problem.shape.batch; ++batch) {
    sequences.push_back({.index = batch, .batch = batch, .band = problem.band});
  }
  return sequences;
}

std::vector<Sequence> sequences_of(const PagedProblem& problem) {
  const Range all = {0, static_cast<int>(problem.attention.shape.queries)};
  const auto& offsets = problem.query_offsets;
  std::vector<Sequence> sequences;
  const auto add = [&](int64_t index, Range queries, int64_t keys) {
    sequences.push_back(
        {index, offsets ? 0 : index, queries.begin, 0,
         Band::of(queries.size(), static_cast<int>(keys), problem.attention.reach)});
  };
  for (int64_t index = 0; index < problem.requests; ++index) {
    add(index, offsets ? rows(*offsets, index, index + 1) : all, problem.table.lengths[index]);
  }
  if (offsets) {
    const Range used = rows(*offsets, 0, problem.requests);
    add(Sequence::kPadding, {0, used.begin}, 0);
    add(Sequence::kPadding, {used.end, all.end}, 0);
  }
  return sequences;
}

std::vector<Tile> tiles_of(std::span<const Sequence> sequences) {
  std::vector<Tile> tiles;
  for (const Sequence& sequence : sequences) {
    for (int end = kernels::round_up(sequence.band.queries, kTileRows); end > 0; end -= kTileRows) {
      tiles.push_back({&sequence, sequence.band.existing({end - kTileRows, end})});
    }
  }
  return tiles;
}

double visible_pairs(std::span<const Sequence> sequences) {
  double pairs = 0;
  for (const Sequence& sequence : sequences) {
    pairs += static_cast<double>(truetile::visible_pairs(sequence.band));
  }
  return pairs;
}

}  // namespace truetile::cpu
