#include "base/text.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/warm_folder.hpp"
#include "truetile/system.hpp"

namespace truetile {
namespace {

namespace fs = std::filesystem;

CacheContents survey(const fs::path& folder, const runtime::DiskCache::Listing& listing) {
  CacheContents contents = {.folder = folder.string(), .other_files = listing.others};
  if (const auto manifest = runtime::WarmManifest::read(folder))
    contents.warmed_by = manifest->compiler;
  for (const fs::path& path : listing.own) {
    std::error_code gone;
    const std::uintmax_t bytes = fs::file_size(path, gone);
    if (gone) continue;
    ++contents.files;
    contents.bytes += static_cast<std::int64_t>(bytes);
    if (path.extension() == ".cubin" || path.extension() == ".ptx") ++contents.kernels;
    if (path.extension() == ".verdict") ++contents.verdicts;
  }
  return contents;
}

// The cache need not exist yet, but a folder that the caller names must.
fs::path existing(const std::optional<std::string>& folder) {
  if (std::error_code error; folder && !fs::is_directory(*folder, error)) {
    fail("folder is '", *folder, "'; an existing folder is accepted");
  }
  return runtime::folder_or_cache(folder);
}

}  // namespace

std::string cache_directory() { return runtime::DiskCache::shared().directory().string(); }

CacheContents cache_contents(const std::optional<std::string>& folder) {
  const fs::path path = existing(folder);
  return survey(path, runtime::DiskCache(path).list());
}

CacheContents clear_cache(const std::optional<std::string>& folder) {
  const fs::path path = existing(folder);
  if (!folder && runtime::WarmManifest::read(path)) {
    fail("folder is not given, and the cache ", path, " is a warmed folder; name it to clear it");
  }
  const runtime::DiskCache::Listing listing = runtime::DiskCache(path).list();
  CacheContents removed = survey(path, listing);
  for (const fs::path& file : listing.own) {
    std::error_code error;
    fs::remove(file, error);
    if (error) fail<Error>(file, " cannot be deleted (", error.message(), ")");
  }
  return removed;
}

}  // namespace truetile
