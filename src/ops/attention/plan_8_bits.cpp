// Attention in 8 bits: which kernels serve e4m3 inputs, and the passes that come before them.
#include "cpu/elements.hpp"
#include "dispatch/config_source.hpp"
#include "ops/paged/plan.hpp"

namespace truetile::gpu {
namespace {

template <class T>
kernels::Strided<T> strided(const TensorView& tensor) {
  return rows_of<T>(AttentionProblem{}, tensor);
}

constexpr std::array kBatchAndHeads = {0, 2};

// Sequences and heads that are broadcast need only one copy.
TensorView distinct(TensorView tensor) {
  for (const int axis : kBatchAndHeads) {
    if (tensor.strides[axis] == 0) tensor.shape[axis] = std::min<int64_t>(tensor.shape[axis], 1);
  }
  return tensor;
}

// `copy` is (batch, heads, rows, columns), of the distinct ones of `original`.
TensorView in_place_of(const TensorView& original, const TensorView& copy) {
  TensorView view = swap_rows_and_heads(copy);
  for (const int axis : kBatchAndHeads) {
    if (view.shape[axis] != original.shape[axis]) view.strides[axis] = 0;
    view.shape[axis] = original.shape[axis];
  }
  return view;
}

// `copy` is (batch, heads, rows, columns).
kernels::WidenRowsParams launch_widening(const TensorView& codes, const TensorView& copy,
                                         int64_t early_heads, Launches& launches) {
  constexpr int64_t kWarps = kernels::kWidenRowsThreads / kernels::kWarpThreads;
  const auto rows = static_cast<int>(codes.shape[1]);
  const auto row_chunks = static_cast<int>(codes.shape[3] / kernels::kChunkColumns);
  const int piece_rows = kernels::kPieceChunks / row_chunks;
  const int head_pieces = ceil_div(rows, piece_rows);
  const int64_t heads = codes.shape[0] * codes.shape[2];
  if (heads > (1 << 30) / head_pieces)
    fail<Unsupported>("a float8_e4m3fn input has shape ", shape_of(codes),
                      "; a GPU call takes fewer than 2^30 tiles");
  early_heads = std::min(early_heads, heads);
  const kernels::WidenRowsParams params = {
      .codes = strided<const kernels::u8>(codes),
      .result = static_cast<kernels::u16*>(copy.data),
      .element = element_of(copy.dtype),
      .rows = rows,
      .row_chunks = kernels::FastDivmod(row_chunks),
      .piece_rows = piece_rows,
      .head_pieces = kernels::FastDivmod(head_pieces),
      .sequence_heads = kernels::FastDivmod(codes.shape[2]),
      .heads = static_cast<kernels::u32>(heads),
      .early_heads = static_cast<kernels::u32>(early_heads),
      .counters = early_heads < heads ? static_cast<kernels::u32*>(
                                            launches.scratch((heads + 1) * sizeof(kernels::u32)))
                                      : nullptr};
  launches.launch(kWidenRows, {ceil_div(early_heads * head_pieces, kWarps)}, params,
                  "widens e4m3 to 16 bits");
  return params;
}

std::string check_widen_rows(Launches& launches) {
  constexpr int kRows = 137;
  constexpr int kColumns = 48;
  return first_fault(kHalves, [&](kernels::Element element) {
    CheckCase check(text("e4m3 to ", dtype_of(element)));
    CheckCase::Tensor codes = check.add_random(DType::float8_e4m3fn, {2, kRows, 3, 64}, 400);
    const CheckCase::Tensor copy = check.add(dtype_of(element), {2, 3, kRows, kColumns});
    codes.view.shape[3] = kColumns;
    const auto on_cpu = [&](char* base) {
      std::array<float, kColumns> row;
      for (int index = 0; index < 2 * kRows * 3; ++index) {
        const cpu::RowIndex place = {index / (kRows * 3), index / 3 % kRows, index % 3};
        cpu::read_row(codes.at(base), place, row.data(), 1);
        cpu::write_row(swap_rows_and_heads(copy.at(base)), place, row.data(), 1);
      }
    };
    return check.run(
        on_gpu(launches),
        [&](char* base) { launch_widening(codes.at(base), copy.at(base), kAllHeads, launches); },
        on_cpu);
  });
}

const AuxiliaryKernel kKeyMean({"key_mean", "attention/to_int8.cuh", "KeyMean", "KeyMeanParams",
                                kernels::kMeanThreads});

// The attention kernel's self-check proves it.
class ToInt8 final : public Kernel {
 public:
  explicit ToInt8(const kernels::ToInt8Config& config)
      : Kernel({dispatch::kSm90}), config(config) {}

  KernelSpec spec() const override {
    return {.name = text("sm90_to_int8_", short_name(config.element), "_d", config.dim, "_",
                         config.block_keys),
            .header = "attention/to_int8.cuh",
            .type = text("ToInt8<ToInt8Config", source_of(config), ">"),
            .params = "ToInt8Params",
            .threads = config.threads(),
            .ctas_per_sm = 2};
  }

  std::string check(Launches& /*launches*/, const Kernel* /*beside*/) const override { return {}; }

  const kernels::ToInt8Config config;
};

}  // namespace

const AuxiliaryKernel kWidenRows({"widen_rows", "attention/widen.cuh", "WidenRows",
                                  "WidenRowsParams", kernels::kWidenRowsThreads, check_widen_rows,
                                  dispatch::kPortable, 4});

kernels::WidenRowsParams widen(TensorView& tensor, DType dtype, Launches& launches,
                               int64_t early_heads) {
  const TensorView codes = distinct(tensor);
  const auto& shape = codes.shape;
  const TensorView copy = launches.scratch(dtype, {shape[0], shape[2], shape[1], shape[3]});
  if (codes.shape != tensor.shape) early_heads = kAllHeads;  // late ones are counted as V has them
  tensor = in_place_of(tensor, copy);
  return copy.size() > 0 ? launch_widening(codes, copy, early_heads, launches)
                         : kernels::WidenRowsParams{};
}

kernels::Int8Scales round_to_int8(const kernels::ToInt8Config& config, AttentionInputs& inputs,
                                  Launches& launches) {
  const auto side_of = [&](const TensorView& source, TensorView& tensor) {
    const auto& shape = source.shape;
    const kernels::StridedRows rows = strided<kernels::u16>(source);
    tensor = in_place_of(
        tensor, launches.scratch(DType::uint8, {shape[0], shape[2], shape[1], config.dim}));
    return kernels::Int8Side{
        rows, strided<kernels::u8>(tensor), static_cast<int>(shape[1]),
        static_cast<kernels::u32>(shape[2]),
        static_cast<kernels::u32>(ceil_div<int64_t>(shape[1], config.block_keys))};
  };
  const auto table = [&]<class T>(kernels::RowTable<T>& made, const TensorView& source,
                                  int64_t entries) {
    const int64_t sequences = source.shape[0];
    const int64_t heads = source.shape[2];
    made = {static_cast<T*>(launches.scratch(sequences * heads * entries * sizeof(T))),
            sequences > 1 ? heads * entries : 0, heads > 1 ? entries : 0};
  };
  const TensorView k = distinct(inputs.k);
  const TensorView q = inputs.q;
  const int64_t batch = q.shape[0];
  const kernels::Int8Side keys = side_of(k, inputs.k);
  const kernels::Int8Side queries = side_of(q, inputs.q);
  kernels::Int8Scales scales;
  table(scales.queries, q, queries.rows);
  table(scales.keys, k, 4 * int64_t{keys.blocks});
  auto* const means = static_cast<float*>(
      launches.scratch(batch * keys.heads * kernels::kMostInt8Dim * sizeof(float)));
  launches.launch(kKeyMean, {batch * keys.heads},
                  kernels::KeyMeanParams{keys.source, config.element, keys.rows, keys.heads, means},
                  "finds the keys' mean");
  const int64_t key_ctas = k.shape[0] * keys.heads * keys.blocks;
  launches.launch(
      variant_of<ToInt8>(config), {key_ctas + batch * queries.heads * queries.blocks},
      kernels::ToInt8Params{{keys, queries}, static_cast<kernels::u32>(key_ctas), means, scales},
      "rounds q and k to int8");
  return scales;
}

void list_to_int8(KernelList& list, const kernels::ToInt8Config& config) {
  list.add(kKeyMean, variant_of<ToInt8>(config));
}

// The dense kernel is the faster one, but needs V widened first. The paged ones widen as they go,
// and serve every GPU and option.
void e4m3_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                  const AttentionOutputs& outputs, Launches& launches) {
  if (problem.shape.keys == 0 || (problem.packed && problem.packed->count == 0)) {
    AttentionProblem wide = problem;  // in which no scale has a say
    wide.e4m3 = false;
    wide.scales = {};
    AttentionInputs copies = inputs;
    for (TensorView* tensor : {&copies.q, &copies.k, &copies.v})
      widen(*tensor, problem.dtype, launches);
    return attention_forward(wide, copies, outputs, launches);
  }
  const auto ranking = launches.rank<ForwardKernel>(problem, sm90::rank_8_bit_forward);
  if (!suits_paged(problem, outputs, launches)) {
    if (const ForwardKernel* const kernel = launches.find(ranking))
      return kernel->launch(problem, inputs, outputs, launches);
  }
  require_countable(problem, outputs, "float8_e4m3fn");
  paged_attention(as_paged(problem, inputs, outputs), outputs, launches);
}

}  // namespace truetile::gpu
