#include "plan/portable_catalogue.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "plan/attention_tiling.hpp"

namespace truetile::plan {
namespace {

using kernels::Element;
using sm80::Shape;

struct BackwardDkdv {
  Shape shape;
  bool in_two_walks = false;
};

struct PortableTiles {
  Shape forward;
  Shape paged;
  std::optional<Shape> decode;  // where a warp's second strip would only multiply zeros
  Shape queries;
  BackwardDkdv keys;
  std::optional<BackwardDkdv> fused;
  int fused_from_keys = 0;  // seen by the average query
};

// As {head_dim, value_dim, warps, strips, block_columns, stages}. Measured on an H100, among those
// that spill on no architecture.
// clang-format off
constexpr std::array<PortableTiles, 5> kPortableTiles = {{
    {.forward = {64, 64, 4, 2, 128, 1}, .paged = {64, 64, 4, 2, 64, 3},
     .queries = {64, 64, 4, 2, 48, 2}, .keys = {{64, 64, 4, 2, 32, 2}},
     .fused = {{{64, 64, 4, 2, 32, 1}}}, .fused_from_keys = 384},
    {.forward = {128, 128, 4, 2, 48, 1}, .paged = {128, 128, 4, 2, 32, 4}, .decode = {{128, 128, 4, 1, 64, 2}},
     .queries = {128, 128, 4, 2, 32, 2}, .keys = {{128, 128, 4, 1, 64, 2}},
     .fused = {{{128, 128, 4, 1, 64, 1}}}, .fused_from_keys = 1536},
    {.forward = {192, 128, 4, 2, 48, 1}, .paged = {192, 128, 4, 1, 64, 1},
     .queries = {192, 128, 4, 1, 80, 1}, .keys = {{192, 128, 4, 1, 32, 2}}},
    {.forward = {192, 192, 4, 1, 96, 1}, .paged = {192, 192, 4, 1, 64, 1},
     .queries = {192, 192, 4, 1, 64, 1}, .keys = {{192, 192, 4, 1, 32, 2}},
     .fused = {{{192, 192, 8, 1, 32, 2}}}, .fused_from_keys = 384},
    {.forward = {256, 256, 4, 1, 64, 1}, .paged = {256, 256, 4, 1, 64, 1},
     .queries = {256, 256, 4, 1, 32, 1}, .keys = {{256, 256, 4, 1, 32, 1}, true},
     .fused = {{{256, 256, 8, 1, 64, 1}, true}}, .fused_from_keys = 384},
}};
// clang-format on

// With dropout, a warp has registers for one strip.
Shape shape_for(Shape shape, bool dropout) {
  if (dropout && shape.strips > 1) return {shape.head_dim, shape.value_dim, shape.warps, 1, 48, 2};
  return shape;
}

const PortableTiles& portable_tiles_of(const AttentionProblem& problem) {
  return *std::ranges::find_if(kPortableTiles, [&](const PortableTiles& tiles) {
    return tiles.forward.head_dim >= problem.shape.head_dim &&
           tiles.forward.value_dim >= problem.shape.value_dim;
  });
}

sm80::ForwardConfig forward_of(const PortableTiles& tiles, Element element, bool dropout) {
  return {element, shape_for(tiles.forward, dropout), dropout};
}

sm80::BackwardConfig backward_of(const PortableTiles& tiles, Element element, bool rows_are_keys,
                                 bool dropout) {
  return {.element = element,
          .shape = shape_for(rows_are_keys ? tiles.keys.shape : tiles.queries, dropout),
          .rows_are_keys = rows_are_keys,
          .in_two_walks = rows_are_keys && (tiles.keys.in_two_walks ||
                                            (dropout && tiles.keys.shape.value_dim > 128)),
          .dropout = dropout};
}

// Before sm_90 a thread adds one float at a time, and only some later GPUs have Hopper's shared
// memory.
std::optional<sm80::BackwardConfig> fused_of(const PortableTiles& tiles, Element element,
                                             const Target& target) {
  if (!tiles.fused || target.code_arch() < 90) return {};
  const sm80::BackwardConfig config = {element, tiles.fused->shape, true, tiles.fused->in_two_walks,
                                       true};
  const bool roomy =
      target.ptx_arch == 0 && (target.arch == 90 || target.arch == 100 || target.arch == 103);
  if (!roomy && config.shared_bytes() > kernels::kPortableSharedBytes) return {};
  return config;
}

const char* name_of(Element element) { return element == Element::float16 ? "fp16" : "bf16"; }

const char* portable_source_of(Element element) {
  return element == Element::float16 ? "Element::float16" : "Element::bfloat16";
}

std::string name_of(const Shape& shape) {
  return text("_d", shape.head_dim, "_v", shape.value_dim, "_", shape.rows(), "x",
              shape.block_columns);
}

std::string portable_source_of(Element element, const Shape& shape) {
  return text(portable_source_of(element), ", {", shape.head_dim, ", ", shape.value_dim, ", ",
              shape.warps, ", ", shape.strips, ", ", shape.block_columns, ", ", shape.stages, "}");
}

}  // namespace

sm80::ForwardConfig portable_forward(const AttentionProblem& problem) {
  return forward_of(portable_tiles_of(problem), element_of(problem.dtype),
                    problem.dropout.has_value());
}

sm80::BackwardConfig portable_backward(const AttentionProblem& problem, bool rows_are_keys) {
  return backward_of(portable_tiles_of(problem), element_of(problem.dtype), rows_are_keys,
                     problem.dropout.has_value());
}

std::optional<sm80::BackwardConfig> portable_fused(const AttentionProblem& problem,
                                                   const Target& target) {
  const PortableTiles& tiles = portable_tiles_of(problem);
  if (problem.deterministic || problem.dropout ||
      mean_width(typical_band(problem)) < tiles.fused_from_keys)
    return {};
  return fused_of(tiles, element_of(problem.dtype), target);
}

bool has_portable_fused(const Target& target) {
  return std::ranges::any_of(kPortableTiles, [&](const PortableTiles& tiles) {
    return fused_of(tiles, Element::bfloat16, target).has_value();
  });
}

sm80::PagedConfig portable_paged(const PagedProblem& problem) {
  const AttentionShape& shape = problem.attention.shape;
  const PortableTiles& tiles = portable_tiles_of(problem.attention);
  // With fixed splits, the other requests must have no say in a request's kernel.
  const std::int64_t rows = shape.batch * shape.queries * shape.heads / shape.kv_heads;
  const bool decodes =
      tiles.decode && problem.num_splits == 0 && rows <= problem.requests * tiles.decode->rows();
  return {{element_of(problem.attention.dtype), decodes ? *tiles.decode : tiles.paged},
          problem.k.dtype == DType::float8_e4m3fn};
}

Traits traits_of(const sm80::ForwardConfig& /*config*/) { return {kPortable}; }
Traits traits_of(const sm80::BackwardConfig& /*config*/) { return {kPortable}; }
Traits traits_of(const sm80::PagedConfig& /*config*/) { return {kPortable}; }
Traits traits_of(const sm80::MlaConfig& /*config*/) { return {kPortable}; }

KernelSpec spec_of(const sm80::ForwardConfig& config) {
  return {
      .name = text("sm80_attention_forward_", name_of(config.element), name_of(config.shape),
                   config.dropout ? "_dropout" : ""),
      .header = "attention/sm80_forward.cuh",
      .type = text("sm80::AttentionForward<sm80::ForwardConfig{",
                   portable_source_of(config.element, config.shape), ", ", config.dropout, "}>"),
      .params = "sm80::ForwardParams",
      .threads = config.shape.threads(),
      .shared_bytes = config.shared_bytes()};
}

KernelSpec spec_of(const sm80::BackwardConfig& config) {
  return {.name = text("sm80_attention_backward_",
                       config.fused           ? "fused_"
                       : config.rows_are_keys ? "dkdv_"
                                              : "dq_",
                       name_of(config.element), name_of(config.shape),
                       config.dropout ? "_dropout" : ""),
          .header = "attention/sm80_backward.cuh",
          .type = text("sm80::AttentionBackward<sm80::BackwardConfig{",
                       portable_source_of(config.element, config.shape), ", ", config.rows_are_keys,
                       ", ", config.in_two_walks, ", ", config.fused, ", ", config.dropout, "}>"),
          .params = "sm80::BackwardParams",
          .threads = config.shape.threads(),
          .shared_bytes = config.shared_bytes()};
}

KernelSpec spec_of(const sm80::PagedConfig& config) {
  const Element element = config.forward.element;
  const Shape& shape = config.forward.shape;
  return {.name = text("sm80_paged_attention_", name_of(element), config.fp8 ? "_e4m3" : "",
                       name_of(shape)),
          .header = "paged/sm80_attention.cuh",
          .type = text("sm80::PagedAttention<sm80::PagedConfig{{",
                       portable_source_of(element, shape), "}, ", config.fp8, "}>"),
          .params = "PagedParams",
          .threads = shape.threads(),
          .shared_bytes = config.forward.shared_bytes()};
}

KernelSpec spec_of(const sm80::MlaConfig& config) {
  return {.name = text("sm80_mla_decode_", name_of(config.element), config.fp8 ? "_e4m3" : "",
                       config.strips == 1 ? "_few" : "_many"),
          .header = "mla/sm80_decode.cuh",
          .type = text("sm80::MlaDecode<sm80::MlaConfig{", portable_source_of(config.element), ", ",
                       config.fp8, ", ", config.strips, "}>"),
          .params = "MlaParams",
          .threads = config.threads(),
          .shared_bytes = config.shared_bytes()};
}

std::vector<KernelSpec> portable_attention_kernels(const Target& target) {
  std::vector<KernelSpec> specs;
  for (const Element element : {Element::float16, Element::bfloat16}) {
    for (const PortableTiles& tiles : kPortableTiles) {
      for (const bool dropout : {false, true}) {
        specs.push_back(spec_of(forward_of(tiles, element, dropout)));
        for (const bool keys : {false, true})
          specs.push_back(spec_of(backward_of(tiles, element, keys, dropout)));
      }
      if (const auto fused = fused_of(tiles, element, target)) specs.push_back(spec_of(*fused));
      for (const bool fp8 : {false, true}) {
        for (const std::optional<Shape> shape : {std::optional(tiles.paged), tiles.decode})
          if (shape) specs.push_back(spec_of(sm80::PagedConfig{{element, *shape}, fp8}));
      }
    }
    for (const int strips : {1, 2}) {
      for (const bool fp8 : {false, true})
        specs.push_back(spec_of(sm80::MlaConfig{element, fp8, strips}));
    }
  }
  return specs;
}

}  // namespace truetile::plan
