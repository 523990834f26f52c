// The layouts of caches with one head. A model's new one is a row of the table in formats.cpp.
#pragma once

#include <optional>
#include <string>

#include "base/checks.hpp"
#include "mla/latent_cache.hpp"

namespace truetile::ops {

inline constexpr const char* kIndexerFormat = "deepseek_indexer";

// Checks a cache for tokens with the columns of `tokens`. Without a format it has their dtype.
kernels::LatentCache latent_cache(Argument cache, const std::optional<std::string>& format,
                                  Argument tokens);

}  // namespace truetile::ops
