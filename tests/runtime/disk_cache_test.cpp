#include "runtime/disk_cache.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <thread>
#include <vector>

#include "base/text.hpp"

namespace truetile::runtime {
namespace {

namespace fs = std::filesystem;

class DiskCacheTest : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder); }

  // A new cache object each time, as in a new process.
  std::string get(const std::string& key, const std::string& value_if_missing) const {
    return DiskCache(folder).get_or_make("entry", key, [&] { return value_if_missing; });
  }

  fs::path only_entry() const {
    const std::vector<fs::path> entries(fs::directory_iterator(folder), {});
    EXPECT_EQ(entries.size(), 1);
    return entries.at(0);
  }

  fs::path folder = fs::temp_directory_path() / text("truetile-test-", getpid());
};

TEST_F(DiskCacheTest, KeepsAnyBytesUnderTheirOwnKey) {
  const std::string binary("\0\n\xff", 3);
  get("a", binary);
  get("b", "");
  EXPECT_EQ(get("a", "made again"), binary);
  EXPECT_EQ(get("b", "made again"), "");
}

TEST_F(DiskCacheTest, RebuildsAnEntryThatIsCutOrChangedAnywhere) {
  get("key", "value");
  const std::string whole = read_file(only_entry()).value_or("");
  for (std::size_t position = 0; position < whole.size(); ++position) {
    std::string changed = whole;
    changed[position] ^= 1;
    for (const std::string& damaged : {whole.substr(0, position), changed}) {
      std::ofstream(only_entry(), std::ios::binary) << damaged;
      ASSERT_EQ(get("key", "rebuilt"), "rebuilt");
    }
  }
  EXPECT_EQ(get("key", "made again"), "rebuilt");
}

TEST_F(DiskCacheTest, IgnoresTheDraftOfAKilledWriter) {
  get("key", "unpublished");
  fs::rename(only_entry(), only_entry().string() + ".1.draft");
  EXPECT_EQ(get("key", "value"), "value");
  EXPECT_EQ(get("key", "made again"), "value");
}

TEST_F(DiskCacheTest, RacingWritersLeaveOneWholeEntry) {
  const std::string value(1 << 20, 'x');
  std::vector<std::jthread> writers(8);
  for (std::jthread& writer : writers) {
    writer = std::jthread([&] { EXPECT_TRUE(get("key", value) == value); });
  }
  writers.clear();
  EXPECT_GT(fs::file_size(only_entry()), value.size());
  EXPECT_TRUE(get("key", "made again") == value);
}

TEST_F(DiskCacheTest, WarnsOnceIfItCannotWrite) {
  int warnings = 0;
  const WarningHandler previous = set_warning_handler([&](const std::string&) { ++warnings; });
  DiskCache cache("/dev/null/cache");
  for (const char* key : {"a", "b"})
    EXPECT_EQ(cache.get_or_make("entry", key, [&] { return key; }), key);
  set_warning_handler(previous);
  EXPECT_EQ(warnings, 1);
}

}  // namespace
}  // namespace truetile::runtime
