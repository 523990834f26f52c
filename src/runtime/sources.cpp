#include "runtime/sources.hpp"

#include "base/text.hpp"
#include "runtime/disk_cache.hpp"

namespace truetile::runtime {
namespace {

void add_includes(std::string_view source, Sources& included) {
  constexpr std::string_view kInclude = "#include \"";
  for (auto at = source.find(kInclude); at != source.npos; at = source.find(kInclude, at)) {
    at += kInclude.size();
    const auto file = sources().find(std::string(source.substr(at, source.find('"', at) - at)));
    if (file != sources().end() && included.insert(*file).second)
      add_includes(file->second, included);
  }
}

std::string digest_of(const Sources& files) {
  std::string listing;
  for (const auto& [name, source] : files) listing += text(digest(source), " ", name, "\n");
  return digest(listing);
}

void read_sources(const std::filesystem::path& folder, Sources& texts) {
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

const Sources& sources() {
  static const Sources files = [] {
    const auto folder = environment("TRUETILE_KERNEL_DIR");
    if (std::error_code error; folder && !std::filesystem::is_directory(*folder, error)) {
      fail("TRUETILE_KERNEL_DIR is '", *folder, "'; a folder laid out like kernels/ is accepted");
    }
    Sources texts;
    for (const auto& [name, embedded] : embedded_files()) texts.emplace(name, embedded);
    if (folder) read_sources(*folder, texts);
    return texts;
  }();
  return files;
}

const std::string& sources_digest() {
  static const std::string combined = digest_of(sources());
  return combined;
}

std::string includes_digest(std::string_view source) {
  Sources included;
  add_includes(source, included);
  return digest_of(included);
}

}  // namespace truetile::runtime
