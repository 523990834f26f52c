#include "runtime/stream.hpp"

#include <map>
#include <mutex>
#include <unordered_map>

#include "base/text.hpp"
#include "runtime/side_stream.hpp"

namespace truetile::runtime {
namespace {

class CounterPool {
 public:
  // Null once the pool is used up, or if there is no memory for it.
  std::uint32_t* counter_of(std::uint64_t stream_id) {
    if (const auto found = assigned_.find(stream_id); found != assigned_.end())
      return found->second;
    if (assigned_.size() == kStreams) return nullptr;
    if (counters_ == nullptr) counters_ = allocate_zeroed();
    if (counters_ == nullptr) return nullptr;
    return assigned_.emplace(stream_id, counters_ + assigned_.size() * Stream::kCounters)
        .first->second;
  }

 private:
  static constexpr std::size_t kStreams = 1024;
  static constexpr std::size_t kBytes = kStreams * Stream::kCounters * sizeof(std::uint32_t);

  static std::uint32_t* allocate_zeroed() {
    const SideStream side;
    void* memory = nullptr;
    if (driver().allocate.quietly(&memory, kBytes) != 0) return nullptr;
    driver().fill_async(memory, 0, kBytes, side.handle());
    driver().synchronize_stream(side.handle());
    return static_cast<std::uint32_t*>(memory);
  }

  std::uint32_t* counters_ = nullptr;
  std::unordered_map<std::uint64_t, std::uint32_t*> assigned_;
};

std::uint32_t* kept_counter(const Gpu& gpu, Handle stream) {
  std::uint64_t id = 0;
  driver().stream_id(stream, &id);
  static std::mutex mutex;
  static std::map<const Gpu*, CounterPool> pools;
  const std::scoped_lock lock(mutex);
  return pools[&gpu].counter_of(id);
}

}  // namespace

Stream::~Stream() {
  for (void* memory : owned_) driver().free_async.quietly(memory, handle_);
}

void* Stream::scratch(std::size_t bytes) {
  if (has_allocator()) {
    void* const memory = (*allocator_)(bytes);
    if (memory == nullptr || reinterpret_cast<std::uintptr_t>(memory) % 16 != 0) {
      fail("scratch returned ", memory, " for ", bytes, " bytes; 16-byte alignment is needed");
    }
    return memory;
  }
  void* memory = nullptr;
  try {
    driver().allocate_async(&memory, bytes, handle_);
  } catch (const DriverError& error) {
    if (!error.unsupported()) throw;
    fail<Unsupported>("scratch is empty, and this GPU has no memory pools (", error.what(),
                      "); give an allocator in Execution::scratch");
  }
  return owned_.emplace_back(memory);
}

bool Stream::capturing() const {
  int status = 0;
  driver().capture_status(handle_, &status);
  return status != 0;
}

void Stream::wait() { driver().synchronize_stream(handle_); }

// A graph may replay on any stream, beside anything, so it must own its counters.
std::uint32_t* Stream::counters() {
  if (counters_ == nullptr && !is_self_check() && !capturing())
    counters_ = kept_counter(gpu_, handle_);
  if (counters_ == nullptr) {
    counters_ = static_cast<std::uint32_t*>(scratch(kCounters * sizeof(std::uint32_t)));
    driver().fill_async(counters_, 0, kCounters * sizeof(std::uint32_t), handle_);
  }
  return counters_;
}

}  // namespace truetile::runtime
