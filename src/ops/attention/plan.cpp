#include "ops/attention/plan.hpp"

#include <algorithm>
#include <limits>

#include "base/integers.hpp"
#include "dispatch/copies.hpp"
#include "ops/mask/problem.hpp"
#include "ops/merge/problem.hpp"
#include "ops/paged/plan.hpp"

namespace truetile::gpu {
namespace {

using kernels::Rows;
using kernels::u16;

constexpr const char* kBackwardAuxiliary = "attention/backward_auxiliary.cuh";

const AuxiliaryKernel kSchedulePacked({"schedule_packed", "attention/schedule_packed.cuh",
                                       "SchedulePacked", "SchedulePackedParams",
                                       kernels::kScheduleThreads});
const AuxiliaryKernel kBackwardPrepare({"backward_prepare", kBackwardAuxiliary, "BackwardPrepare",
                                        "PrepareParams", kernels::kRowCtaThreads});
const AuxiliaryKernel kAddParts({"add_parts", kBackwardAuxiliary, "AddParts", "AddPartsParams",
                                 kernels::kRowCtaThreads});
const AuxiliaryKernel kSinkGradient({"sink_gradient", kBackwardAuxiliary, "SinkGradient",
                                     "SinkGradientParams", kernels::kSinkThreads});

void require_aligned(const char* name, const std::optional<TensorView>& contiguous) {
  if (contiguous && reinterpret_cast<std::uintptr_t>(contiguous->data) % 8 != 0)
    fail(name, " has address ", contiguous->data, "; on a GPU a multiple of 8 is accepted");
}

void require_served(const AttentionProblem& problem) {
  require_16_bits(problem);
  for (const auto& [name, dim] :
       {std::pair{"q", problem.shape.head_dim}, {"v", problem.shape.value_dim}}) {
    if (problem.e4m3 && dim % 16 != 0)
      fail<Unsupported>(name, " has head dim ", dim,
                        "; on a GPU, multiples of 16 are accepted for float8_e4m3fn");
  }
  if (problem.dropout &&
      std::max(problem.shape.head_dim, problem.shape.value_dim) > kMostDropoutDim)
    fail<Unsupported>("dropout_p is not 0; on a GPU that is accepted for head dims up to ",
                      kMostDropoutDim);
}

void make_addressable(std::initializer_list<TensorView*> tensors, Launches& launches) {
  for (TensorView* tensor : tensors) {
    if (tensor->size() > 0) *tensor = addressable(*tensor, launches);
  }
}

template <class T>
Rows<T> as_rows(const TensorView& tensor) {
  return {static_cast<T*>(tensor.data), tensor.strides[0], tensor.strides[1], tensor.strides[2]};
}

struct BackwardKernels {
  const BackwardKernel* dkdv = nullptr;
  const BackwardKernel* dq = nullptr;
  const BiasGradientKernel* dbias = nullptr;
  // Beside a fused `dkdv`: it and `dq` serve in its place if the mask turns out to be sparse.
  const BackwardKernel* sparse_dkdv = nullptr;
};

// All the launches of a backward pass.
class Backward {
 public:
  Backward(const AttentionProblem& problem, const AttentionBackward& tensors, Launches& launches)
      : problem_(problem),
        tensors_(tensors),
        launches_(launches),
        lse_(static_cast<const float*>(tensors.lse.data)) {
    AttentionInputs& inputs = tensors_.inputs;
    make_addressable({&inputs.q, &inputs.k, &inputs.v, &tensors_.out, &tensors_.dout}, launches);
    tensors_.lse = level_for_backward(problem_, tensors_, launches);
    split_.group = static_cast<kernels::u32>(problem.shape.heads / problem.shape.kv_heads);
    if (const int64_t queries = tensors.lse.size(); queries > 0) {
      statistics_ =
          static_cast<kernels::Statistic*>(launches.scratch((queries + 1) * sizeof(*statistics_)));
      counters_ = reinterpret_cast<kernels::u32*>(statistics_ + queries);
    }
  }

  // The kernels for dQ and for a bias do not wait for the kernel before them, which may be the dKdV
  // kernel or another thread's. So all that they need is launched before the dKdV kernel, and their
  // counters are their own.
  void run(const BackwardKernels& chosen) {
    const auto [dkdv, dq, dbias, sparse_dkdv] = chosen;
    if (dq != nullptr && dq->variant.reads_ds) return run_in_rounds(*dkdv, *dq);
    const auto stages = [](const auto* each) {
      return each != nullptr && each->variant.needs_staged_bias();
    };
    if (stages(dkdv) || stages(dq) || stages(dbias))
      problem_ = with_staged_bias(problem_, launches_);
    const AttentionGradients& gradients = tensors_.gradients;
    if (dkdv != nullptr) {
      split_heads(dkdv->role.tile);
      if (dkdv->role.one_mask_a_tile && problem_.masking &&
          problem_.masking->query_blocks.head_stride != 0)
        split_.parts = split_.group;
      if (split_.parts > 1) key_results_ = {parts_of(gradients.dk), parts_of(gradients.dv)};
    }

    const BackwardKernel* const fused = dkdv != nullptr && dkdv->role.gives.dq ? dkdv : nullptr;
    if (fused != nullptr) query_sums_ = sums_of(gradients.dq, fused->variant.head_dim);
    if (sparse_dkdv != nullptr && problem_.masking && !launches_.records()) {
      const kernels::MaskIndex& index = problem_.masking->key_blocks;
      wide_ = {index.data + index.width_word(), sm90::fused_from_keys(problem_.shape), true};
    }

    ScheduledGrid key_grid;
    ScheduledGrid query_grid;
    if (dkdv != nullptr) {
      key_grid =
          schedule(problem_, dkdv->role.tile, problem_.shape.kv_heads * split_.parts, launches_);
    }
    const bool dq_first = dq != nullptr && fused == nullptr && should_make_statistics(*dq);
    if (dq != nullptr) {
      query_grid = schedule(problem_, dq->role.tile, problem_.shape.heads, launches_,
                            dq_first ? nullptr : counters_);
    }

    if (dq_first) {
      launch_dq(*dq, query_grid, Start::after_previous, &tensors_);
    } else if (statistics_ != nullptr) {
      prepare();
    }
    if (dkdv != nullptr) launch_dkdv(*dkdv, key_grid);
    if (sparse_dkdv != nullptr) launch_dkdv(*sparse_dkdv, key_grid);
    if (dq != nullptr && !dq_first)
      launch_dq(*dq, query_grid, dkdv != nullptr ? Start::early : Start::after_previous);
    if (dbias != nullptr) {
      const bool overlaps = dkdv != nullptr && !dq_first && counters_ != nullptr;
      dbias->launch({problem_, tensors_, statistics_, overlaps ? counters_ + 1 : nullptr},
                    launches_);
    }

    if (fused != nullptr && query_sums_) round_sums(*query_sums_, fused->role.sums_in_quads);
    if (split_.parts > 1) {
      add_parts(key_results_.head, gradients.dk);
      add_parts(key_results_.value, gradients.dv);
    }
    if (gradients.dsinks) sink_gradient(*gradients.dsinks);
  }

 private:
  kernels::MaskGate gate_of(const BackwardKernel& kernel) const {
    return {wide_.width, wide_.least_wide, kernel.role.gives.dq && kernel.role.gives.dk_and_dv};
  }

  Pair queries() const { return {tensors_.inputs.q, tensors_.dout}; }
  Pair keys() const { return {tensors_.inputs.k, tensors_.inputs.v}; }

  void launch_dkdv(const BackwardKernel& dkdv, const ScheduledGrid& grid) {
    dkdv.launch({problem_, keys(), queries(), key_results_, query_sums_, statistics_, split_, grid,
                 Start::early, nullptr, ds_, gate_of(dkdv)},
                launches_);
  }

  void launch_dq(const BackwardKernel& dq, const ScheduledGrid& grid, Start start,
                 const AttentionBackward* makes_statistics_from = nullptr) {
    const Pair results = {tensors_.gradients.dq};
    dq.launch({problem_, queries(), keys(), results, query_sums_, statistics_, split_, grid, start,
               makes_statistics_from, ds_, gate_of(dq)},
              launches_);
  }

  // Every kernel waits for the one before it, so all rounds use the same scratch.
  void run_in_rounds(const BackwardKernel& dkdv, const BackwardKernel& dq) {
    const AttentionShape& shape = problem_.shape;
    const AttentionGradients& gradients = tensors_.gradients;
    const int group = static_cast<int>(split_.group);
    const auto [layout, per_round] = ds_rounds(problem_, dkdv, launches_);
    ds_ = layout;
    ds_.data = static_cast<kernels::u8*>(launches_.scratch(
        int64_t{per_round} * group * ds_.head_squares * kernels::StoredDs::kSquareBytes));
    prepare();
    const auto kv_heads = static_cast<int>(shape.batch * shape.kv_heads);
    for (int first = 0; first < kv_heads; first += per_round) {
      const int end = std::min(first + per_round, kv_heads);
      const ScheduledGrid key_grid =
          schedule(problem_, dkdv.role.tile, shape.kv_heads, launches_, nullptr, {first, end});
      const ScheduledGrid query_grid = schedule(problem_, dq.role.tile, shape.heads, launches_,
                                                nullptr, {first * group, end * group});
      ds_.first_head = first * group;
      launch_dkdv(dkdv, key_grid);
      launch_dq(dq, query_grid, Start::early);
    }
    if (gradients.dsinks) sink_gradient(*gradients.dsinks);
  }

  // That spares a pass over memory, but the two kernels no longer overlap. So their last tiles must
  // be short, as they are under a causal mask.
  bool should_make_statistics(const BackwardKernel& dq) const {
    constexpr int64_t kShortTile = 512;  // in keys that the average query sees
    constexpr int64_t kMostKeys = 3072;
    const kernels::Band band = typical_band(problem_);
    return dq.role.can_make_statistics && tensors_.residual &&
           mean_width(band) <= (tapers(band) ? kMostKeys : kShortTile);
  }

  // A KV head's query heads are shared out among CTAs if its key tiles alone cannot fill the GPU.
  void split_heads(TileShape tile) {
    constexpr int64_t kWaves = 2;
    const AttentionShape& shape = problem_.shape;
    const int64_t tiles = shape.batch * shape.kv_heads *
                          ceil_div<int64_t>(shape.keys, tile.cluster_rows / tile.cluster_size);
    if (tiles > 0)
      split_.parts = std::min<int64_t>(ceil_div(kWaves * launches_.sms(), tiles), split_.group);
  }

  TensorView parts_of(const TensorView& result) {
    const auto& shape = result.shape;
    return launches_.scratch(
        result.dtype, {shape[0], shape[1], shape[2] * split_.parts * split_.terms(), shape[3]});
  }

  // Each head's rows are kept together, so that a CTA's additions fall on adjacent lines.
  TensorView sums_of(const TensorView& dq, int columns) {
    return swap_rows_and_heads(
        launches_.scratch(DType::float32, {dq.shape[0], dq.shape[2], dq.shape[1], columns}));
  }

  // One thread for every few columns of each row of `tensor`.
  template <class Params>
  void launch_over(const TensorView& tensor, const Kernel& kernel, Params params, const char* job) {
    params.grid = {.rows = static_cast<int>(tensor.shape[1]),
                   .heads = static_cast<kernels::u32>(tensor.shape[2]),
                   .columns = static_cast<int>(tensor.shape[3]),
                   .element = element_of(tensor.dtype)};
    const int64_t ctas = tensor.shape[0] * tensor.shape[2] * params.grid.ctas_per_head();
    if (ctas > std::numeric_limits<int>::max()) {
      fail<Unsupported>("a gradient has shape ", shape_of(tensor),
                        "; a GPU call takes fewer than 2^31 tiles");
    }
    launches_.launch(kernel, {ctas}, params, job);
  }

  // Also clears the counters and the sums of dQ.
  void prepare() {
    kernels::PrepareParams params = {.dout = as_rows<const u16>(tensors_.dout),
                                     .lse = static_cast<const float*>(tensors_.lse.data),
                                     .statistics = statistics_,
                                     .counters = counters_,
                                     .gate = wide_};
    if (tensors_.out.dtype == DType::float32) {
      params.float_out = as_rows<const float>(tensors_.out);
    } else {
      params.out = as_rows<const u16>(tensors_.out);
    }
    if (tensors_.residual)
      params.residual = as_rows<const kernels::u8>(swap_rows_and_heads(*tensors_.residual));
    if (tensors_.dlse) params.dlse = as_rows<const float>(swap_rows_and_heads(*tensors_.dlse));
    if (query_sums_) {
      params.query_sums = as_rows<float>(*query_sums_);
      params.sum_columns = static_cast<int>(query_sums_->shape[3]);
    }
    launch_over(tensors_.dout, kBackwardPrepare, params, "computes dO . O");
  }

  void round_sums(const TensorView& sums, bool in_quads) {
    const TensorView& dq = tensors_.gradients.dq;
    const kernels::RoundSumsParams params = {.sums = as_rows<const float>(sums),
                                             .result = as_rows<u16>(dq),
                                             .scale = problem_.scale,
                                             .in_quads = in_quads,
                                             .gate = wide_};
    launch_over(dq, kRoundSums, params, "rounds the float32 sums of dQ");
  }

  void add_parts(const TensorView& parts, const TensorView& result) {
    const kernels::AddPartsParams params = {
        .parts = as_rows<const u16>(parts),
        .result = as_rows<u16>(result),
        .count = static_cast<int>(parts.shape[2] / result.shape[2])};
    launch_over(result, kAddParts, params,
                "too few key tiles fill the GPU, so heads are split too");
  }

  void sink_gradient(const TensorView& result) {
    const kernels::SinkGradientParams params = {.sinks = problem_.sinks,
                                                .lse = lse_,
                                                .statistics = statistics_,
                                                .result = static_cast<float*>(result.data),
                                                .batch = problem_.shape.batch,
                                                .rows = static_cast<int>(problem_.shape.queries)};
    launches_.launch(kSinkGradient, {problem_.shape.heads}, params, "dsinks");
  }

  AttentionProblem problem_;
  AttentionBackward tensors_;
  Launches& launches_;
  const float* lse_;                                                   // as given
  Pair key_results_ = {tensors_.gradients.dk, tensors_.gradients.dv};  // or their parts
  kernels::HeadSplit split_;
  kernels::StoredDs ds_;
  kernels::MaskGate wide_;
  std::optional<TensorView> query_sums_;
  kernels::Statistic* statistics_ = nullptr;  // (batch, heads, queries); null without queries
  kernels::u32* counters_ = nullptr;          // of the dQ kernel, and of that for a bias
};

}  // namespace

const AuxiliaryKernel kRoundSums({"round_sums", kBackwardAuxiliary, "RoundSums", "RoundSumsParams",
                                  kernels::kRowCtaThreads});

ScheduledGrid schedule(const AttentionProblem& problem, TileShape tile, int64_t heads,
                       Launches& launches, kernels::u32* counter, kernels::Range only) {
  constexpr int64_t kMostTiles = std::numeric_limits<int>::max();
  const AttentionShape& shape = problem.shape;
  const kernels::Band band = tile.rows_are_keys ? problem.band.transposed() : problem.band;
  const int tiles_per_head = ceil_div(band.queries, tile.cluster_rows);
  int64_t tiles = checked_product("batch * length", {shape.batch, tiles_per_head});
  if (problem.packed) {
    tiles += std::min<int64_t>(problem.packed->count + kernels::kGapSequences, band.queries);
    tiles += tiles >> (kernels::kTileCountBits - 1);
  }
  if (tiles > kMostTiles / heads) {
    fail<Unsupported>("q has ", shape.heads, " heads of ", tiles,
                      " tiles each; a GPU call takes fewer than 2^31 tiles");
  }

  const int64_t streamed_heads = tile.rows_are_keys ? shape.heads : shape.kv_heads;
  const int64_t column_bytes = (shape.head_dim + shape.value_dim) * size_of(DType::bfloat16);
  const int64_t cached_columns =
      launches.target().l2_bytes / 2 / column_bytes * heads / streamed_heads;
  const kernels::Band typical = typical_band(problem);
  const kernels::Tiling tiling = {
      .heads = static_cast<int>(heads),
      .tile_rows = tile.cluster_rows,
      .clusters = launches.sms() / tile.cluster_size,
      .cached_columns = static_cast<int>(std::min(cached_columns, kMostTiles)),
      .uneven = visible_pairs(typical) != int64_t{typical.queries} * typical.keys ||
                (problem.masking && problem.masking->has_mask())};
  if (only.empty()) only = {0, static_cast<int>(shape.batch * heads)};
  tiles = problem.packed ? tiles * heads : int64_t{tiles_per_head} * only.size();
  const int64_t clusters = tile.persistent ? std::min<int64_t>(tiles, tiling.clusters) : tiles;
  ScheduledGrid grid = {{tiling.order(only, tiles_per_head, band.keys), band},
                        clusters * tile.cluster_size};
  if (tiles > clusters) grid.schedule.counter = counter != nullptr ? counter : launches.counters();
  grid.schedule.part_steps = launches.part_steps();
  if (!problem.packed) return grid;

  const PackedSequences& packed = *problem.packed;
  const bool transposed = tile.rows_are_keys;
  const std::size_t sequences = packed.count + kernels::kGapSequences;
  auto* const table = static_cast<kernels::Sequence*>(
      launches.scratch(sequences * sizeof(kernels::Sequence) + sizeof(kernels::PackedSchedule)));
  const kernels::SchedulePackedParams params = {
      .row_offsets = transposed ? packed.key_offsets : packed.query_offsets,
      .column_offsets = transposed ? packed.query_offsets : packed.key_offsets,
      .count = static_cast<int>(packed.count),
      .total_rows = band.queries,
      .total_columns = band.keys,
      .reach = problem.reach,
      .transposed = transposed,
      .tiling = tiling,
      .schedule = reinterpret_cast<kernels::PackedSchedule*>(table + sequences),
      .sequences = table};
  launches.launch(kSchedulePacked, {}, params, "turns the offsets into tiles");
  grid.schedule.packed = params.schedule;
  grid.schedule.sequences = params.sequences;
  return grid;
}

std::string ForwardKernel::check(Launches& launches, const Kernel* /*beside*/) const {
  return check_forward(on_gpu(launches), variant,
                       [&](const AttentionProblem& problem, const auto&... tensors) {
                         forward_with_levels(*this, problem, tensors..., launches);
                       });
}

std::string BackwardKernel::check(Launches& launches, const Kernel* beside) const {
  const BackwardKernel* const dq = role.gives.dk_and_dv ? nullptr : this;
  const auto* dkdv = role.gives.dk_and_dv ? this : nullptr;
  if (role.overlaps_dkdv || variant.reads_ds) dkdv = static_cast<const BackwardKernel*>(beside);
  // dS comes with the dims, the scores and the dropout of the kernel that stores it.
  AttentionVariant checked = variant.reads_ds ? dkdv->variant : variant;
  checked.reads_ds = variant.reads_ds;
  return check_backward(on_gpu(launches), checked, {role.gives.dq, dkdv != nullptr},
                        [&](const auto&... call) { Backward(call..., launches).run({dkdv, dq}); });
}

std::string BiasGradientKernel::check(Launches& launches, const Kernel* /*beside*/) const {
  return check_backward(on_gpu(launches), variant, {false, false, true}, [&](const auto&... call) {
    Backward(call..., launches).run({.dbias = this});
  });
}

void attention_forward(const AttentionProblem& problem, AttentionInputs inputs,
                       const AttentionOutputs& outputs, Launches& launches) {
  require_served(problem);
  const auto rank = [&] {
    if (problem.masking)
      return launches.rank<ForwardKernel>(problem, sm90::rank_masked_forward,
                                          sm80::rank_masked_forward);
    return launches.rank<ForwardKernel>(problem, sm90::rank_8_bit_forward, sm80::rank_short_forward,
                                        sm100::rank_forward, sm90::rank_forward,
                                        sm80::rank_forward);
  };
  if (outputs.out.size() == 0) return launches.skip(rank());
  require_writable("out", outputs.out);
  require_aligned("residual", outputs.residual);
  make_addressable({&inputs.q, &inputs.k, &inputs.v}, launches);
  if (problem.e4m3) return e4m3_forward(problem, inputs, outputs, launches);
  if (suits_paged(problem, outputs, launches))
    return paged_attention(as_paged(problem, inputs, outputs), outputs, launches);
  forward_with_levels(launches.choose(rank()), problem, inputs, outputs, launches);
}

void attention_backward(const AttentionProblem& problem, const AttentionBackward& tensors,
                        Launches& launches) {
  require_served(problem);
  const AttentionGradients& gradients = tensors.gradients;
  require_writable("dq", gradients.dq);
  require_writable("dk", gradients.dk);
  require_writable("dv", gradients.dv);
  require_aligned("residual", tensors.residual);

  const auto ranking =
      problem.masking
          ? launches.rank<BackwardKernel>(problem, sm90::rank_masked_dkdv, sm80::rank_masked_dkdv)
          : launches.rank<BackwardKernel>(problem, sm80::rank_short_dkdv, sm100::rank_dkdv,
                                          sm90::rank_dkdv, sm80::rank_dkdv);
  const BackwardKernel* dkdv = nullptr;
  const BackwardKernel* dq = nullptr;
  if (gradients.dk.size() > 0) {
    dkdv = &launches.choose(ranking);
  } else {
    launches.skip(ranking);
  }
  const auto rank_dq_from_ds = [&](auto& ranking, const AttentionProblem& /*problem*/) {
    if (dkdv != nullptr && ds_rounds(problem, *dkdv, launches).kv_heads > 0)
      sm90::rank_dq_from_ds(ranking, problem);
  };
  if (gradients.dq.size() > 0 && (dkdv == nullptr || !dkdv->role.gives.dq)) {
    dq = &launches.choose(
        problem.masking
            ? launches.rank<BackwardKernel>(problem, sm90::rank_masked_dq, sm80::rank_masked_dq)
            : launches.rank<BackwardKernel>(problem, sm80::rank_short_dq, rank_dq_from_ds,
                                            sm90::rank_dq, sm80::rank_dq),
        dkdv);
  }
  const BackwardKernel* sparse_dkdv = nullptr;
  if (dkdv != nullptr && dq == nullptr && dkdv->role.gives.dq && problem.masking &&
      problem.masking->has_mask()) {
    AttentionProblem in_two_passes = problem;
    in_two_passes.deterministic = true;
    sparse_dkdv =
        launches.find(launches.rank<BackwardKernel>(in_two_passes, sm90::rank_masked_dkdv));
    if (sparse_dkdv != nullptr)
      dq = launches.find(launches.rank<BackwardKernel>(problem, sm90::rank_masked_dq), sparse_dkdv);
    if (dq == nullptr) sparse_dkdv = nullptr;
  }
  const BiasGradientKernel* dbias = nullptr;
  if (gradients.dbias || gradients.drelative_bias)
    dbias = &launches.choose(launches.rank<BiasGradientKernel>(problem, rank_bias_gradient));
  Backward(problem, tensors, launches).run({dkdv, dq, dbias, sparse_dkdv});
}

void list_attention_forward(KernelList& list) {
  sm100::list_forward(list);
  sm90::list_forward(list);
  sm80::list_forward(list);
  list.add(kGather, kSchedulePacked);
  list_paged(list, false);
  list_merge(list);
}

void list_attention(KernelList& list) {
  list_attention_forward(list);
  sm100::list_backward(list);
  sm90::list_backward(list);
  sm80::list_backward(list);
  list.add(kBackwardPrepare, kAddParts, kSinkGradient);
  list_merge_backward(list);
}

void list_quantized_attention(KernelList& list) {
  sm90::list_8_bit_forward(list);
  list_quantized_paged_attention(list);
  list.add(kSchedulePacked);
}

void list_masked_attention(KernelList& list) {
  sm90::list_masked_forward(list);
  sm90::list_masked_backward(list);
  sm80::list_masked(list);
  list_bias_gradient(list);
  list_bias_levels(list);
  list_masks(list);
  list.add(kGather, kBackwardPrepare, kAddParts, kSinkGradient);
}

}  // namespace truetile::gpu
