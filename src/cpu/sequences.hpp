// Dense, packed and paged batches as one list of sequences, and the sharing of their rows among
// threads.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cpu/elements.hpp"
#include "cpu/panels.hpp"
#include "cpu/parallel.hpp"
#include "plan/attention_problem.hpp"
#include "plan/paged_problem.hpp"

namespace truetile::cpu {

struct Sequence {
  // Rows outside every sequence form ones with this index, that have only queries or only keys.
  static constexpr std::int64_t kPadding = -1;

  std::int64_t index = kPadding;
  std::int64_t batch = 0;  // where it lies in the tensors
  int first_query = 0;
  int first_key = 0;
  kernels::Band band;

  RowIndex query(int row, std::int64_t head) const { return {batch, first_query + row, head}; }
  RowIndex key(int row, std::int64_t head) const { return {batch, first_key + row, head}; }

  // With the keys in the role of queries.
  Sequence transposed() const { return {index, batch, first_key, first_query, band.transposed()}; }
};

// Every query and every key of the tensors is in exactly one.
std::vector<Sequence> sequences_of(const AttentionProblem& problem);

// Every query is in exactly one. Their keys are found through the page table, by `index`.
std::vector<Sequence> sequences_of(const PagedProblem& problem);

// Up to kTileRows queries of a sequence.
struct Tile {
  const Sequence* sequence;
  kernels::Range rows;
};

// Each sequence's last tile comes first, since a causal mask gives it the most work.
std::vector<Tile> tiles_of(std::span<const Sequence> sequences);

double visible_pairs(std::span<const Sequence> sequences);

// Gives each thread a Worker(arguments...), and calls run(sequence, head, rows) for every tile.
template <class Worker, class... Arguments>
void for_each_tile(std::span<const Sequence> sequences, std::int64_t heads, double flops,
                   Arguments&... arguments) {
  const std::vector<Tile> tiles = tiles_of(sequences);
  const std::int64_t count = std::ssize(tiles);
  run_workers(heads * count, flops, [&](TaskQueue& queue) {
    const auto worker = std::make_unique<Worker>(arguments...);
    while (const auto task = queue.next()) {
      const Tile& tile = tiles[*task % count];
      worker->run(*tile.sequence, *task / count, tile.rows);
    }
  });
}

}  // namespace truetile::cpu
