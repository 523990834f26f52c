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

// Defined in a file that cmake/embed_kernels.cmake generates.
std::span<const EmbeddedFile> embedded_files();

struct SourceFile {
  std::string name;
  std::string text;
};

// The embedded files, each replaced by its namesake under TRUETILE_KERNEL_DIR if there is one.
const std::vector<SourceFile>& sources();

const std::string& sources_digest();

}  // namespace truetile::runtime
