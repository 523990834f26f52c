#include "runtime/sources.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"
#include "runtime/digest.hpp"
#include "runtime/disk_cache.hpp"

namespace truetile::runtime {
namespace {

void add_includes(std::string_view source, std::map<std::string_view, std::string>& digests) {
  constexpr std::string_view kInclude = "#include \"";
  for (auto at = source.find(kInclude); at != source.npos; at = source.find(kInclude, at)) {
    at += kInclude.size();
    const std::string_view name = source.substr(at, source.find('"', at) - at);
    const auto file = std::ranges::find(sources(), name, &SourceFile::name);
    if (file == sources().end() || digests.contains(name)) continue;
    digests.emplace(name, digest(file->text));
    add_includes(file->text, digests);
  }
}

void read_sources(const std::filesystem::path& folder, std::map<std::string, std::string>& texts) {
  namespace fs = std::filesystem;
  for (const fs::directory_entry& entry :
       fs::recursive_directory_iterator(folder, fs::directory_options::skip_permission_denied)) {
    const fs::path& path = entry.path();
    if (path.extension() != ".cuh" && path.extension() != ".hpp") continue;
    if (auto source = read_file(path))
      texts[path.lexically_relative(folder).generic_string()] = std::move(*source);
  }
}

}  // namespace

const std::vector<SourceFile>& sources() {
  static const std::vector<SourceFile> files = [] {
    const auto folder = environment("TRUETILE_KERNEL_DIR");
    if (std::error_code error; folder && !std::filesystem::is_directory(*folder, error)) {
      fail("TRUETILE_KERNEL_DIR is '", *folder, "'; a folder laid out like kernels/ is accepted");
    }
    std::map<std::string, std::string> texts;
    for (const auto& [name, embedded] : embedded_files()) texts.emplace(name, embedded);
    if (folder) read_sources(*folder, texts);
    std::vector<SourceFile> found;
    found.reserve(texts.size());
    for (auto& [name, source] : texts) found.push_back({name, std::move(source)});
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

std::string includes_digest(std::string_view source) {
  std::map<std::string_view, std::string> digests;
  add_includes(source, digests);
  std::string listing;
  for (const auto& [name, file] : digests) listing += text(file, " ", name, "\n");
  return digest(listing);
}

}  // namespace truetile::runtime
