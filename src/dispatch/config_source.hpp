// Writes a kernel's config as C++ for NVRTC, so that its fields are listed only in its struct.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "base/text.hpp"

namespace truetile::gpu {

// What a program needs for it: a number that becomes a field of any type.
inline constexpr std::string_view kFieldSource =
    "struct Field { int value; "
    "template <class T> constexpr operator T() const { return T(value); } };\n";

struct AnyField {
  template <class T>
  operator T() const;
};

template <class Config, class... Fields>
constexpr int count_fields() {
  if constexpr (requires { Config{Fields{}..., AnyField{}}; }) {
    return count_fields<Config, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

// An initialiser for a struct of integers, flags, enums and such structs.
template <class Config>
std::string source_of(const Config& config) {
  if constexpr (std::is_scalar_v<Config>) {
    return text("Field{", static_cast<int>(config), "}");
  } else {
    const auto list = [](const auto&... fields) {
      return text("{", source_of(fields) + ", " ..., "}");
    };
    constexpr int kCount = count_fields<Config>();
    // clang-format off
#define TT_LIST(count, ...) \
    if constexpr (kCount == (count)) { const auto& [__VA_ARGS__] = config; return list(__VA_ARGS__); }
    TT_LIST(1, a)
    TT_LIST(2, a, b)
    TT_LIST(3, a, b, c)
    TT_LIST(4, a, b, c, d)
    TT_LIST(5, a, b, c, d, e)
    TT_LIST(6, a, b, c, d, e, f)
    TT_LIST(7, a, b, c, d, e, f, g)
    TT_LIST(8, a, b, c, d, e, f, g, h)
    TT_LIST(9, a, b, c, d, e, f, g, h, i)
    TT_LIST(10, a, b, c, d, e, f, g, h, i, j)
    TT_LIST(11, a, b, c, d, e, f, g, h, i, j, k)
    TT_LIST(12, a, b, c, d, e, f, g, h, i, j, k, l)
    TT_LIST(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
    TT_LIST(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
    TT_LIST(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
    TT_LIST(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
    TT_LIST(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
#undef TT_LIST
    // clang-format on
    static_assert(kCount >= 1 && kCount <= 17, "a config has from 1 to 17 fields");
  }
}

}  // namespace truetile::gpu
