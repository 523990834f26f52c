#include "runtime/sources.hpp"

#include "base/text.hpp"
#include "runtime/digest.hpp"
#include "runtime/disk_cache.hpp"

namespace truetile::runtime {

const std::vector<SourceFile>& sources() {
  static const std::vector<SourceFile> files = [] {
    const auto folder = environment("TRUETILE_KERNEL_DIR");
    if (std::error_code error; folder && !std::filesystem::is_directory(*folder, error)) {
      fail("TRUETILE_KERNEL_DIR is '", *folder, "'; a folder laid out like kernels/ is accepted");
    }
    std::vector<SourceFile> found;
    for (const auto& [name, embedded] : embedded_files()) {
      const auto replacement =
          folder ? read_file(std::filesystem::path(*folder) / name) : std::nullopt;
      found.push_back({std::string(name), replacement.value_or(std::string(embedded))});
    }
    return found;
  }();
  return files;
}

const std::string& sources_digest() {
  static const std::string combined = [] {
    std::string listing;
    for (const SourceFile& file : sources())
      listing += text(digest(file.text), " ", file.name, "\n");
    return digest(listing);
  }();
  return combined;
}

}  // namespace truetile::runtime
