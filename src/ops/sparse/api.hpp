#pragma once

#include "ops/mla/api.hpp"
#include "ops/sparse/problem.hpp"
#include "truetile/sparse.hpp"

namespace truetile::ops {

inline constexpr std::array kLatentTypes = {DType::float16, DType::bfloat16, DType::float32,
                                            DType::uint8, DType::float8_e4m3fn};

struct SparseAttention {
  static constexpr const char* kName = "sparse_attention";
  static constexpr auto kList = gpu::list_sparse_attention;

  SparseInputs inputs;
  MlaOptions options;
  ForwardResults results = {};
  // FlashMLA's prefill skips every slot outside the pool, and gives each row's largest logit.
  // These are shaped like the LSE, and are only raised.
  std::optional<TensorView> maxima = {};

  void fields(auto&& visit) {
    visit(inputs.q, {"q"});
    visit(inputs.kv_cache.data, {"kv_cache", kLatentTypes});
    visit(inputs.indices, {"indices", kIndices});
    visit(inputs.q_pe, {"q_pe"});
    visit(inputs.sinks, {"sinks"});
    visit(inputs.index_lens, {"index_lens", kIndices});
    if (maxima) visit(*maxima, {"maxima", kFloat32, Role::updated});
    visit(inputs.kv_cache.format, {"cache_format"});
    visit(options.scale, {.name = "scale", .accepted = "a float"});
    visit(options.num_splits, {"num_splits"});
    visit(results.out);
    visit(results.lse);
  }

  AttentionOutputs outputs() const {
    return sparse_outputs(results.out.argument().view, results.lse.view);
  }

  MlaProblem validate();
  void check_values(const MlaProblem& problem, const Execution& execution) const;
  static std::string describe(const MlaProblem& problem);
  void cpu(const MlaProblem& problem) const { cpu::sparse_attention(problem, outputs()); }
  void gpu(const MlaProblem& problem, gpu::Launches& launches) const {
    gpu::mla_decode(problem, outputs(), launches);
  }
};

struct SparseAttentionWithMaxima : SparseAttention {
  static constexpr const char* kName = "sparse_attention_with_maxima";
  SparseAttentionWithMaxima() { maxima.emplace(); }
};

struct AppendLatent {
  static constexpr const char* kName = "append_latent";
  static constexpr auto kList = gpu::list_append_latent;

  TensorView kv;
  LatentCache cache;
  TensorView slots;

  void fields(auto&& visit) {
    visit(kv, {"kv"});
    visit(cache.data, {"kv_cache", kLatentTypes, Role::updated});
    visit(slots, {"slots", kIndices});
    visit(cache.format, {"cache_format"});
  }

  AppendLatentProblem validate() const;
  void check_values(const AppendLatentProblem& problem, const Execution& execution) const {
    check_slots(slots, problem.cache.pool_slots, execution);
  }
  void cpu(const AppendLatentProblem& problem) const { cpu::append_latent(problem); }
  void gpu(const AppendLatentProblem& problem, gpu::Launches& launches) const {
    gpu::append_latent(problem, launches);
  }
};

}  // namespace truetile::ops
