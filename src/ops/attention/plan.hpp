// Attention on a GPU: what a family's kernels implement, and what their launchers share.
#pragma once

#include <functional>
#include <limits>

#include "attention/sm80_params.hpp"
#include "attention/sm90_params.hpp"
#include "dispatch/self_check.hpp"
#include "ops/attention/problem.hpp"

namespace truetile::gpu {

// What decides a kernel's self-check cases.
struct AttentionVariant {
  kernels::Element element;
  int head_dim;
  int value_dim;
  bool dropout = false;
  bool softcap = false;
  bool alibi = false;
  bool chooses_scores = false;  // it takes softcap and ALiBi at run time
  bool reads_ds = false;
  bool masked = false;
  bool dense_bias = false;  // a kernel that takes just one form needs it
  bool relative_bias = false;
  kernels::KeyForm keys = kernels::KeyForm::wide;

  bool needs_staged_bias() const { return dense_bias != relative_bias; }
};

struct TileShape {
  bool rows_are_keys = false;
  int cluster_rows = 0;
  int cluster_size = 1;
  bool persistent = true;  // otherwise every tile has a CTA
};

struct ScheduledGrid {
  kernels::Schedule schedule;
  int64_t ctas = 0;
};

// With more keys, so many additions to a fused kernel's dQ would lose its last bits.
inline constexpr int64_t kMostFusedKeys = 1 << 20;

extern const AuxiliaryKernel kRoundSums;

// Throws unless the GPU kernels take the problem's dtype.
inline void require_16_bits(const AttentionProblem& problem) {
  if (problem.dtype == DType::float32) {
    fail<Unsupported>(problem.e4m3 ? "out" : "q",
                      " has dtype float32; on a GPU, float16 and bfloat16 are accepted");
  }
}

inline constexpr int kMostDropoutDim = 256;

// How many columns the average row sees.
inline int64_t mean_width(const kernels::Band& band) {
  return visible_pairs(band) / std::max(band.queries, 1);
}

// Whether the last query sees far more than the average one, as under a causal mask.
inline bool tapers(const kernels::Band& band) {
  return 2 * int64_t{band.keys_of(band.queries - 1).size()} >= 3 * mean_width(band);
}

// `biased` says whether the kernel takes the ALiBi step.
inline kernels::ScoreParams score_params(const AttentionProblem& problem, bool biased) {
  const bool softcap = problem.softcap > 0;
  const float to_logit = softcap ? problem.softcap : problem.scale;
  return {.slopes = problem.slopes,
          .softcap = softcap,
          .biased = biased,
          .before_tanh = softcap ? problem.scale / problem.softcap : 0,
          .before_bias = to_logit,
          .to_log2 = (biased ? 1 : to_logit) * kernels::kLog2E};
}

// Whether scores need more than softmax's own factor, where one step takes softcap and ALiBi alike.
// That step scales before the maximum is taken, as a scale of 0 or less needs, and one so small
// that a further factor could make it 0.
inline bool modifies_scores(const AttentionProblem& problem) {
  return problem.softcap > 0 || problem.slopes.data != nullptr || problem.has_bias() ||
         problem.scale * (problem.scales.q.constant * problem.scales.k.constant) < 0x1p-60F;
}

// Each row has a tile for each of `heads`. For a packed batch this launches the kernel that writes
// the schedule. The tile scheduler counts on the stream's counter, unless there is another.
// A dense launch may take `only` some heads, counted through the batch.
ScheduledGrid schedule(const AttentionProblem& problem, TileShape tile, int64_t heads,
                       Launches& launches, kernels::u32* counter = nullptr,
                       kernels::Range only = {});

// Where the sliding view of a packed tensor starts. That lies outside every allocation, so it is no
// pointer's arithmetic.
template <class T>
T* slid_back(const void* data, int64_t row_stride) {
  const std::uintptr_t bytes = sizeof(T) * kernels::kSlidingRows * row_stride;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(data) - bytes);
}

// These two address a packed tensor through a sliding view: see kernels::Placement.
template <class T = kernels::u16>
kernels::Strided<T> rows_of(const AttentionProblem& problem, const TensorView& tensor) {
  const int64_t row_stride = tensor.shape[1] > 1 ? tensor.strides[1] : 0;
  return {.data = slid_back<T>(tensor.data, problem.packed ? row_stride : 0),
          .batch_stride = problem.packed ? row_stride : tensor.strides[0],
          .row_stride = row_stride,
          .head_stride = tensor.strides[2],
          .columns = static_cast<int>(tensor.shape[3])};
}

template <class T>
kernels::RowTable<T> row_table(const AttentionProblem& problem, T* contiguous) {
  const int64_t rows = problem.shape.queries;
  if (problem.packed) return {slid_back<T>(contiguous, 1), 1, rows};
  return {contiguous, problem.shape.heads * rows, rows};
}

// How TMA sees a call's tensors. Packed ones have a sliding view too.
struct AttentionMaps {
  const AttentionProblem& problem;
  const Launches& launches;

  kernels::TensorMap input(const TensorView& tensor, int box_rows, int box_columns) const {
    return launches.tensor_map(tensor, problem.packed.has_value(), box_rows, box_columns);
  }
};

// The form of Hopper kernel that takes the problem's biases, if any does.
std::optional<kernels::BiasForm> bias_form(const AttentionProblem& problem);

// The same problem, with a bias that such a kernel can load. That may be a copy in scratch.
AttentionProblem with_staged_bias(AttentionProblem problem, Launches& launches);

// For blocks of so many queries, of a bias that has been staged.
kernels::sm90::BiasSource bias_source(const AttentionProblem& problem, int queries,
                                      const Launches& launches);

extern const AuxiliaryKernel kStageBias;

class ForwardKernel;

// For attention/bias_levels.hpp. Neither adds anything to a problem without a bias.
void forward_with_levels(const ForwardKernel& kernel, const AttentionProblem& given,
                         const AttentionInputs& inputs, const AttentionOutputs& wanted,
                         Launches& launches);

// Gives `problem` its levels too. Returns the LSE from which backward's statistics come.
TensorView level_for_backward(AttentionProblem& problem, const AttentionBackward& tensors,
                              Launches& launches);

void list_bias_levels(KernelList& list);

// Attention in 8 bits: see plan_8_bits.cpp.

// Relative, of a score. Hopper's tensor cores keep about 13 bits as they add e4m3 products.
inline constexpr float kE4m3SumError = 0x1p-10F;

extern const AuxiliaryKernel kWidenRows;

inline constexpr int64_t kAllHeads = std::numeric_limits<int64_t>::max();

// Replaces an addressable e4m3 tensor by a 16-bit copy in scratch. The kernel that gets the result
// must fill all but its `early_heads`.
kernels::WidenRowsParams widen(TensorView& tensor, DType dtype, Launches& launches,
                               int64_t early_heads = kAllHeads);

// Replaces q and k by their codes, which are `config.dim` wide.
kernels::Int8Scales round_to_int8(const kernels::ToInt8Config& config, AttentionInputs& inputs,
                                  Launches& launches);
void list_to_int8(KernelList& list, const kernels::ToInt8Config& config);

// For a call with e4m3 inputs that has something to attend to.
void e4m3_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                  const AttentionOutputs& outputs, Launches& launches);

// As in a kernel's name.
inline const char* name_of(kernels::KeyForm form) {
  return std::array{"", "_e4m3qk", "_int8qk"}[static_cast<int>(form)];
}

inline const char* name_of(kernels::BiasForm form) {
  return std::array{"", "_dense_bias", "_relative_bias"}[static_cast<int>(form)];
}

// Where the kernel takes them.
void set_dropout_and_masking(auto& params, const AttentionProblem& problem) {
  if constexpr (requires { params.dropout; }) {
    if (problem.dropout) params.dropout = *problem.dropout;
  }
  if constexpr (requires { params.masking; }) {
    if (problem.masking) params.masking = *problem.masking;
  }
}

class ForwardKernel : public Kernel {
 public:
  ForwardKernel(dispatch::Traits traits, AttentionVariant variant)
      : Kernel(traits), variant(variant) {}

  // The inputs are addressable.
  virtual void launch(const AttentionProblem& problem, const AttentionInputs& inputs,
                      const AttentionOutputs& outputs, Launches& launches) const = 0;

  std::string check(Launches& launches, const Kernel* beside) const final;

  const AttentionVariant variant;

 protected:
  // Fills in what the parameters of every family have.
  void launch_with(auto params, bool biased, TileShape tile, const AttentionProblem& problem,
                   const AttentionOutputs& outputs, Launches& launches) const {
    const ScheduledGrid grid = schedule(problem, tile, problem.shape.heads, launches);
    if (outputs.lse) params.lse = row_table(problem, static_cast<float*>(outputs.lse->data));
    if (outputs.residual)
      params.unrounded.residual =
          rows_of<kernels::u8>(problem, swap_rows_and_heads(*outputs.residual));
    if (outputs.out.dtype == DType::float32)
      params.unrounded.out = rows_of<float>(problem, outputs.out);
    params.sinks = problem.sinks;
    params.scores = score_params(problem, biased);
    params.schedule = grid.schedule;
    set_dropout_and_masking(params, problem);
    params.heads_per_kv_head =
        static_cast<kernels::u32>(problem.shape.heads / problem.shape.kv_heads);
    launches.launch(*this, {grid.ctas}, params);
  }
};

// The head_dim-wide and the value_dim-wide tensor of the queries, or of the keys.
struct Pair {
  TensorView head;
  TensorView value;
};

// A backward kernel keeps rows of one pair resident, and streams the other past them.
struct BackwardCall {
  const AttentionProblem& problem;
  Pair resident;
  Pair streamed;
  Pair gradients;
  const std::optional<TensorView>& query_sums;  // of a fused kernel, in float32
  kernels::Statistic* statistics;
  kernels::HeadSplit heads;
  ScheduledGrid grid;
  Start start;
  const AttentionBackward* makes_statistics_from = nullptr;
  kernels::StoredDs stored_ds = {};
  kernels::MaskGate gate = {};
};

struct Gradients {
  bool dq = true;
  bool dk_and_dv = true;
  bool biases = false;
};

class BackwardKernel : public Kernel {
 public:
  struct Role {
    Gradients gives;
    TileShape tile;
    bool overlaps_dkdv = false;  // a dQ kernel that does not wait for it
    bool can_make_statistics = false;
    bool can_store_ds = false;
    bool sums_in_quads = false;  // see kernels::place_in_quads()
    bool one_mask_a_tile = false;
  };

  BackwardKernel(dispatch::Traits traits, AttentionVariant variant, Role role)
      : Kernel(traits), variant(variant), role(role) {}

  virtual void launch(const BackwardCall& call, Launches& launches) const = 0;

  std::string check(Launches& launches, const Kernel* beside) const final;

  const AttentionVariant variant;
  const Role role;

 protected:
  void launch_with(auto params, const BackwardCall& call, Launches& launches) const {
    const AttentionProblem& problem = call.problem;
    params.statistics = row_table(problem, call.statistics);
    params.scores = score_params(problem, problem.slopes.data != nullptr ||
                                              (problem.has_bias() && !variant.needs_staged_bias()));
    params.scale = problem.scale;
    params.schedule = call.grid.schedule;
    params.heads = call.heads;
    set_dropout_and_masking(params, problem);
    launches.launch(*this, {call.grid.ctas, call.start}, params);
  }
};

struct BiasGradientCall {
  const AttentionProblem& problem;
  const AttentionBackward& tensors;
  kernels::Statistic* statistics;
  kernels::u32* own_counter;  // with one, it need not wait for the kernel before it
};

// Gives the gradient of a bias, once the statistics are there.
class BiasGradientKernel : public Kernel {
 public:
  BiasGradientKernel(dispatch::Traits traits, AttentionVariant variant)
      : Kernel(traits), variant(variant) {}

  // For each bias whose gradient is wanted.
  void launch(const BiasGradientCall& call, Launches& launches) const;

  std::string check(Launches& launches, const Kernel* beside) const final;

  const AttentionVariant variant;

 protected:
  virtual int side() const = 0;
  virtual void launch_pieces(const BiasGradientCall& call,
                             const kernels::BiasGradientOutput& output,
                             Launches& launches) const = 0;
};

void rank_bias_gradient(Ranking<BiasGradientKernel>& ranking, const AttentionProblem& problem);
void list_bias_gradient(KernelList& list);

// With stored dS, the two backward kernels take turns on so many KV heads at a time.
struct DsRounds {
  kernels::StoredDs layout;
  int kv_heads = 0;  // 0 if dS cannot be stored, or that does not pay
};

DsRounds ds_rounds(const AttentionProblem& problem, const BackwardKernel& dkdv,
                   const Launches& launches);

// Each family adds its kernels. Those for dK and dV may give dQ too; if not, a dQ kernel follows.
namespace sm100 {
void rank_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem);
void rank_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void list_forward(KernelList& list);
void list_backward(KernelList& list);
}  // namespace sm100

namespace sm90 {
// Of all the CTAs that share a tile's rows.
int head_dim_of(const auto& config) { return config.head_dim * config.dim_parts; }
int value_dim_of(const auto& config) { return config.value_dim * config.dim_parts; }

bool holds(const auto& config, const AttentionShape& shape) {
  return head_dim_of(config) >= shape.head_dim && value_dim_of(config) >= shape.value_dim;
}

void rank_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem);
void rank_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void rank_dq_from_ds(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void rank_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void list_forward(KernelList& list);
void list_backward(KernelList& list);

// For e4m3 inputs, or for a call that may be `fast`. It adds nothing to another.
void rank_8_bit_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem);
void list_8_bit_forward(KernelList& list);

void rank_masked_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem);
void rank_masked_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void rank_masked_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void list_masked_forward(KernelList& list);
void list_masked_backward(KernelList& list);

// The keys that the average query must see for one pass to be faster than two.
int fused_from_keys(const AttentionShape& shape);
}  // namespace sm90

namespace sm80 {
// These three stand ahead of all other families.
void rank_short_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem);
void rank_short_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void rank_short_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);

void rank_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem);
void rank_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void rank_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void list_forward(KernelList& list);
void list_backward(KernelList& list);

// These four are for a call with a mask or a bias.
void rank_masked_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem);
void rank_masked_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void rank_masked_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem);
void list_masked(KernelList& list);

// As in a kernel's name.
std::string name_of(const kernels::sm80::Shape& shape);
}  // namespace sm80

// Each says how a back end's results differ from those of the CPU; empty if they do not.
using ForwardBackend =
    std::function<void(const AttentionProblem&, const AttentionInputs&, const AttentionOutputs&)>;
using BackwardBackend = std::function<void(const AttentionProblem&, const AttentionBackward&)>;

std::string check_forward(const Placement& place, const AttentionVariant& variant,
                          const ForwardBackend& backend);
std::string check_backward(const Placement& place, const AttentionVariant& variant,
                           Gradients compared, const BackwardBackend& backend);

}  // namespace truetile::gpu
