#include "ops/sparse/formats.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "dispatch/elements.hpp"
#include "ops/paged/api.hpp"

namespace truetile::ops {
namespace {

using kernels::Element;

struct CacheFormat {
  std::string_view name;
  kernels::TokenLayout token;
  bool scales_last;  // after all of a page's other bytes, and not after the token's own codes
};

// clang-format off
constexpr std::array<CacheFormat, 3> kCacheFormats = {{
    {"deepseek_v3.2", {.code_columns = 512, .wide_columns = 64, .wide_offset = 528, .group_shift = 7,
                       .scale_bytes = 16, .least_scale = 1e-4F}, false},
    {"deepseek_v4",   {.code_columns = 448, .wide_columns = 64, .wide_offset = 448, .group_shift = 6,
                       .scale = Element::float8_e8m0, .scale_bytes = 8, .least_scale = 1e-4F}, true},
    {kIndexerFormat,  {.code_columns = 128, .wide_offset = 128, .group_shift = 7,
                       .scale_bytes = 4, .least_scale = 1e-4F / 448}, true},
}};
// clang-format on

CacheFormat format_for(const std::string& name, Argument tokens, int64_t columns) {
  const auto* const found = std::ranges::find(kCacheFormats, name, &CacheFormat::name);
  if (found == kCacheFormats.end()) {
    fail("cache_format is '", name,
         "'; 'deepseek_v3.2', 'deepseek_v4', 'deepseek_indexer' and none are accepted");
  }
  CacheFormat format = *found;
  const bool may_be_narrower = name == kIndexerFormat;
  if (may_be_narrower && columns > 0 && columns < format.token.columns() && columns % 16 == 0)
    format.token.code_columns = format.token.wide_offset = static_cast<int>(columns);
  if (columns != format.token.columns()) {
    fail(tokens.name, " has dim ", columns, "; with a cache in the format '", name, "', ",
         may_be_narrower ? "a multiple of 16 up to " : "", format.token.columns(), " is accepted");
  }
  return format;
}

void require_aligned_bytes(Argument cache, const kernels::LatentCache& found) {
  const int alignment = cache.view.device.is_cuda() ? 16 : 4;
  if (reinterpret_cast<std::uintptr_t>(found.data) % alignment == 0 &&
      found.page_stride % alignment == 0 && found.slot_stride % alignment == 0)
    return;
  fail(cache.name, " has address ", cache.view.data, " and strides ", strides_of(cache.view),
       "; a cache is never copied, so its pages and rows must start on multiples of ", alignment,
       " bytes");
}

}  // namespace

kernels::LatentCache latent_cache(Argument cache, const std::optional<std::string>& format,
                                  Argument tokens) {
  const TensorView& view = cache.view;
  const int64_t columns = tokens.view.shape[tokens.view.rank - 1];
  require_tensor(cache, 3, "(pages, page_size, width)");
  require_same_device(cache, tokens);
  const int64_t pages = view.shape[0];
  const int64_t page_size = view.shape[1];
  require_pool(cache);
  if ((size_of(view.dtype) == 1) != format.has_value()) {
    fail(cache.name, " has dtype ", view.dtype,
         format ? "; with a cache_format, uint8 and float8_e4m3fn are accepted"
                : "; such a cache needs a cache_format, such as 'deepseek_v3.2'");
  }

  kernels::LatentCache found = {
      {.wide_columns = static_cast<int>(columns), .wide = element_of(view.dtype)}};
  if (!format) {
    require_same_dtype(cache, tokens);
    require_shape(cache, {pages, page_size, columns}, "(pages, page_size, dim)");
    const TensorView placed = cache_in_place(cache);
    found.page_stride = placed.strides[0] * size_of(view.dtype);
    found.slot_stride = placed.strides[1] * size_of(view.dtype);
  } else {
    const auto [name, token, scales_last] = format_for(*format, tokens, columns);
    const int row_bytes = token.wide_offset + token.wide_columns * size_of(DType::bfloat16);
    const int64_t width = row_bytes + (scales_last ? token.scale_bytes : 0);
    require_shape(cache, {pages, page_size, width}, "(pages, page_size, bytes of a token)");
    if (pages > 0 &&
        (view.strides[2] != 1 || (scales_last && page_size > 1 && view.strides[1] != width))) {
      fail(cache.name, " has strides ", strides_of(view), "; in the format '", name,
           "' the bytes of a ", scales_last ? "page" : "token", " must be contiguous");
    }
    found = {token};
    found.panel_scales = kernels::PanelScales::of(token);
    found.page_stride = broadcast_stride(view, 0);
    found.slot_stride = scales_last ? row_bytes : broadcast_stride(view, 1);
    found.first_scales = scales_last ? page_size * row_bytes : token.code_columns;
    found.scales_stride = scales_last ? token.scale_bytes : found.slot_stride;
  }
  found.data = static_cast<kernels::u8*>(view.data);
  found.page_size = kernels::FastDivmod(page_size);
  found.pool_slots = pages * page_size;
  if (format && pages > 0) require_aligned_bytes(cache, found);
  return found;
}

}  // namespace truetile::ops
