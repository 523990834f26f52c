// The text of the files under kernels/.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace truetile::runtime {

struct EmbeddedFile {
  std::string_view name;
  std::string_view text;
};

// These two are defined in a file that cmake/embed_kernels.cmake generates. The digest is of the
// library's other sources, such as the launchers and the self-checks.
std::span<const EmbeddedFile> embedded_files();
std::string_view host_sources_digest();

struct SourceFile {
  std::string name;
  std::string text;
};

// The embedded files and those under TRUETILE_KERNEL_DIR, which replace their namesakes.
const std::vector<SourceFile>& sources();

const std::string& sources_digest();

// Of the files that `source` includes, directly or not.
std::string includes_digest(std::string_view source);

}  // namespace truetile::runtime
