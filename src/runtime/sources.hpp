// The text of the files under kernels/.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

namespace truetile::runtime {

struct EmbeddedFile {
  std::string_view name;
  std::string_view text;
};

// These two are defined in a file that cmake/embed_kernels.cmake generates. The digest is of the
// library's other sources, such as the launchers and the self-checks.
std::span<const EmbeddedFile> embedded_files();
std::string_view host_sources_digest();

using Sources = std::map<std::string, std::string>;  // by name

// The embedded files and those under TRUETILE_KERNEL_DIR, which replace their namesakes.
const Sources& sources();

const std::string& sources_digest();

// Of the files that `source` includes, directly or not.
std::string includes_digest(std::string_view source);

}  // namespace truetile::runtime
