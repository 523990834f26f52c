#include <gtest/gtest.h>

#include <algorithm>
#include <bit>

#include "base/floats.hpp"
#include "ops/kvcache/problem.hpp"
#include "ops/mla/plan.hpp"
#include "ops/mla/problem.hpp"
#include "ops/paged/problem.hpp"
#include "support.hpp"

namespace truetile {
namespace {

auto on_any_machine(auto backend) {
  return [backend](const auto& problem, const AttentionOutputs& outputs, int /*sms*/) {
    backend(problem, outputs);
  };
}

TEST(PagedSelfCheck, PassesRightKernelsAndCatchesWrongOnes) {
  const gpu::PagedVariant shape = {DType::bfloat16, true, 64, 64, true};
  const auto drops_the_value_scale = [](PagedProblem problem, const AttentionOutputs& outputs) {
    problem.attention.scales.v = {};
    cpu::paged_attention(problem, outputs);
  };
  const auto sees_one_key_too_few = [](PagedProblem problem, const AttentionOutputs& outputs) {
    --problem.attention.reach.left;
    cpu::paged_attention(problem, outputs);
  };
  EXPECT_EQ(gpu::check_paged(on_host, shape, on_any_machine(cpu::paged_attention)), "");
  EXPECT_NE(gpu::check_paged(on_host, shape, on_any_machine(drops_the_value_scale)), "");
  EXPECT_NE(gpu::check_paged(on_host, {DType::float16, false, 64, 64, false},
                             on_any_machine(sees_one_key_too_few)),
            "");
}

TEST(MlaSelfCheck, PassesRightKernels) {
  EXPECT_EQ(
      gpu::check_mla(on_host, {DType::bfloat16, false, false}, on_any_machine(cpu::mla_decode)),
      "");
  EXPECT_EQ(gpu::check_mla(on_host, {DType::float16, true, true}, on_any_machine(cpu::mla_decode)),
            "");
}

TEST(MlaSelfCheck, CatchesWrongKernels) {
  const auto rounds_the_scale = [](MlaProblem problem, const AttentionOutputs& outputs) {
    float& scale = problem.attention.scale;
    scale = std::bit_cast<float>(std::uint32_t{to_bfloat16(scale)} << 16);
    cpu::mla_decode(problem, outputs);
  };
  const auto ignores_q_pe = [](MlaProblem problem, const AttentionOutputs& outputs) {
    std::vector<std::uint16_t> zeros(problem.q_pe.shape[3]);
    problem.q_pe.data = zeros.data();
    for (const int axis : {0, 1, 2}) problem.q_pe.strides[axis] = 0;
    cpu::mla_decode(problem, outputs);
  };
  const auto sees_one_key_too_few = [](MlaProblem problem, const AttentionOutputs& outputs) {
    std::vector<int> lengths(problem.requests);
    for (int request = 0; request < problem.requests; ++request)
      lengths[request] = std::max(static_cast<int>(problem.table.lengths[request]) - 1, 0);
    problem.table.lengths = {lengths.data()};
    cpu::mla_decode(problem, outputs);
  };
  for (const gpu::MlaVariant& shape :
       {gpu::MlaVariant{DType::bfloat16, false, false}, {DType::float16, true, true}}) {
    EXPECT_NE(gpu::check_mla(on_host, shape, on_any_machine(rounds_the_scale)), "");
    EXPECT_NE(gpu::check_mla(on_host, shape, on_any_machine(ignores_q_pe)), "");
    EXPECT_NE(gpu::check_mla(on_host, shape, on_any_machine(sees_one_key_too_few)), "");
  }
}

TEST(AppendSelfCheck, PassesRightKernelsAndCatchesWrongOnes) {
  const auto drops_the_key_scales = [](AppendProblem problem) {
    problem.k.scale = {};
    cpu::append_kv(problem);
  };
  EXPECT_EQ(gpu::check_append(on_host, cpu::append_kv), "");
  EXPECT_NE(gpu::check_append(on_host, drops_the_key_scales), "");
}

TEST(CacheStepSelfCheck, PassesRightKernelsAndCatchesWrongOnes) {
  const auto with = [](auto spoil) {
    return gpu::check_cache_step(on_host, [&](KvCacheProblem problem, auto scratch) {
      spoil(problem);
      cpu::step_cache(problem, scratch);
    });
  };
  EXPECT_EQ(with([](KvCacheProblem&) {}), "");
  EXPECT_NE(with([](KvCacheProblem& problem) { problem.rotation.interleaved = true; }), "");
  EXPECT_NE(with([](KvCacheProblem& problem) { problem.requests.queries_advance = true; }), "");
  EXPECT_NE(with([](KvCacheProblem& problem) { problem.requests.left_pads = {}; }), "");
}

TEST(FastDivmod, AgreesWithDivision) {
  constexpr std::uint32_t kLargest = 0x7fffffff;
  for (const std::uint32_t value :
       {1U, 2U, 3U, 7U, 71U, 96U, 672U, 65537U, 1U << 29, (1U << 29) - 1}) {
    const kernels::FastDivmod divisor(value);
    const std::uint32_t last_multiple = kLargest / value * value;
    for (const std::uint32_t number :
         {0U, value - 1, value, last_multiple - 1, last_multiple, kLargest}) {
      EXPECT_EQ(divisor.divide(number), number / value) << number << " / " << value;
    }
  }
}

}  // namespace
}  // namespace truetile
