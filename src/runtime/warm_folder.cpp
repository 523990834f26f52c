#include "runtime/warm_folder.hpp"

#include <sstream>

#include "base/text.hpp"
#include "runtime/disk_cache.hpp"

namespace truetile::runtime {
namespace {

constexpr const char* kLabel = "warm.manifest";
constexpr const char* kKey = "warm folder 1";

}  // namespace

std::optional<WarmManifest> WarmManifest::read(const std::filesystem::path& folder) {
  std::istringstream words(DiskCache(folder).load(kLabel, kKey).value_or(""));
  WarmManifest manifest;
  if (!(words >> manifest.compiler >> manifest.sources)) return std::nullopt;
  for (int arch = 0; words >> arch;) manifest.architectures.push_back(arch);
  return manifest;
}

void WarmManifest::claim(const std::filesystem::path& folder) const {
  if (const auto found = read(folder)) {
    if (found->compiler == compiler && found->sources == sources) return;
    fail("folder is ", folder, ", which holds kernels from NVRTC ", found->compiler,
         " and sources ", found->sources, ", not NVRTC ", compiler, " and sources ", sources,
         "; a new folder is accepted, or this one after `truetile cache --clear --folder ",
         shell_quoted(folder.string()), "`");
  }
  std::string words = text(compiler, " ", sources);
  for (const int arch : architectures) words += text(" ", arch);
  DiskCache(folder).store_or_throw(kLabel, kKey, words);
}

}  // namespace truetile::runtime
