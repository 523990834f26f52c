// What the attention operations share on the CPU: dense, packed and paged batches as one list of
// sequences, masks, dropout and the forward pass. Sums are float32, and give the same bits on any
// number of threads.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cpu/elements.hpp"
#include "cpu/panels.hpp"
#include "cpu/parallel.hpp"
#include "ops/attention/problem.hpp"
#include "ops/paged/problem.hpp"

namespace truetile::cpu {

struct Sequence {
  // Rows outside every sequence form ones with this index, that have only queries or only keys.
  static constexpr int64_t kPadding = -1;

  int64_t index = kPadding;
  int64_t batch = 0;  // where it lies in the tensors
  int first_query = 0;
  int first_key = 0;
  kernels::Band band;
  const kernels::Masking* masking = nullptr;
  bool rows_are_keys = false;
  const kernels::NewTokenMask* new_tokens = nullptr;

  RowIndex query(int row, int64_t head) const { return {batch, first_query + row, head}; }
  RowIndex key(int row, int64_t head) const { return {batch, first_key + row, head}; }

  // Of a query: see attention/bias_levels.hpp.
  float level(int query, int64_t head, int64_t plane = 0) const {
    if (masking == nullptr || !masking->has_bias()) return 0;
    return masking->levels.of({static_cast<int>(batch)}, static_cast<int>(head))[plane + query];
  }

  // With the keys in the role of queries.
  Sequence transposed() const {
    return {index, batch, first_key, first_query, band.transposed(), masking, !rows_are_keys};
  }
};

// Every query and every key of the tensors is in exactly one.
std::vector<Sequence> sequences_of(const AttentionProblem& problem);

// Every query is in exactly one. Their keys are found through the page table, by `index`.
std::vector<Sequence> sequences_of(const PagedProblem& problem);

double visible_pairs(std::span<const Sequence> sequences);

// Gives each thread a Worker(arguments...), and calls run(sequence, head, rows) for every tile of
// up to kTileRows queries.
template <class Worker, class... Arguments>
void for_each_tile(std::span<const Sequence> sequences, int64_t heads, double flops,
                   Arguments&... arguments) {
  std::vector<std::pair<const Sequence*, kernels::Range>> tiles;
  for (const Sequence& sequence : sequences) {
    // The last tile comes first, since a causal mask gives it the most work.
    for (int end = round_up(sequence.band.queries, kTileRows); end > 0; end -= kTileRows)
      tiles.emplace_back(&sequence, sequence.band.existing({end - kTileRows, end}));
  }
  const int64_t count = std::ssize(tiles);
  run_workers(heads * count, flops, [&](TaskQueue& queue) {
    const auto worker = std::make_unique<Worker>(arguments...);
    while (const auto task = queue.next()) {
      const auto& [sequence, rows] = tiles[*task % count];
      worker->run(*sequence, *task / count, rows);
    }
  });
}

// What depends on positions. `lanes` are queries of the sequence and `block` keys; a transposed
// sequence swaps them. `head` is the query's.

// The next block from `column` on that any of `rows` may see. It is empty if none is left.
kernels::Range next_block(const Sequence& sequence, int64_t head, kernels::Range rows, int column);

bool any_visible(const Sequence& sequence, int64_t head, kernels::Range lanes,
                 kernels::Range block);

// Adds ALiBi and the biases, and sets hidden scores to -inf.
void bias_and_mask(Panel<kBlockRows>& scores, const Sequence& sequence, kernels::Range lanes,
                   kernels::Range block, const kernels::HeadTable& slopes, int64_t head);

// What dropout multiplies a block of P by.
class DropoutFactors {
 public:
  void draw(const kernels::DropoutParams& params, int64_t sequence, int64_t head,
            kernels::Range lanes, kernels::Range block, bool lanes_are_keys);
  void apply(Panel<kBlockRows>& values) const;

 private:
  Panel<kBlockRows> factors_ = {};
  int rows_ = 0;
};

// With a table, k and v are paged caches.
struct ForwardInputs {
  const TensorView& q;
  const TensorView& k;
  const TensorView& v;
  const kernels::PageTable* table = nullptr;
  const TensorView* q_tail = nullptr;  // further columns of q
  bool restores_levels = true;         // to the LSE

  RowIndex key(const Sequence& sequence, int row, int64_t kv_head) const {
    if (table == nullptr) return sequence.key(row, kv_head);
    return {table->id(sequence.index, row / table->page_size), row % table->page_size, kv_head};
  }
};

// The forward pass.
void attend(const AttentionProblem& problem, const std::vector<Sequence>& sequences,
            const ForwardInputs& inputs, const AttentionOutputs& outputs);

}  // namespace truetile::cpu
