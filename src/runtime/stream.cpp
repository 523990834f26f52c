#include "runtime/stream.hpp"

#include <map>
#include <unordered_map>

#include "base/text.hpp"

namespace truetile::runtime {
namespace {

constexpr int kRelaxedCaptureMode = 2;
constexpr unsigned kNonBlockingStream = 1;

// Kernels on one stream run in turn, so each stream can keep its counters for good. That saves an
// allocation and a memset per call.
class CounterPool {
 public:
  // Null once the pool is used up.
  std::uint32_t* counter_of(std::uint64_t stream_id) {
    if (const auto found = assigned_.find(stream_id); found != assigned_.end())
      return found->second;
    if (assigned_.size() == kStreams) return nullptr;
    if (counters_ == nullptr) counters_ = allocate_zeroed();
    return assigned_.emplace(stream_id, counters_ + assigned_.size() * Stream::kCounters)
        .first->second;
  }

 private:
  static constexpr std::size_t kStreams = 1024;
  static constexpr std::size_t kBytes = kStreams * Stream::kCounters * sizeof(std::uint32_t);

  static std::uint32_t* allocate_zeroed() {
    const SideStream side;
    void* memory = nullptr;
    driver().allocate(&memory, kBytes);
    driver().fill_async(memory, 0, kBytes, side.handle());
    driver().synchronize_stream(side.handle());
    return static_cast<std::uint32_t*>(memory);
  }

  std::uint32_t* counters_ = nullptr;
  std::unordered_map<std::uint64_t, std::uint32_t*> assigned_;
};

std::uint32_t* kept_counter(const Gpu& gpu, Handle stream) {
  // A graph may replay on any stream, beside anything, so it must own its counter.
  int capturing = 0;
  driver().capture_status(stream, &capturing);
  if (capturing != 0) return nullptr;

  std::uint64_t id = 0;
  driver().stream_id(stream, &id);
  static std::mutex mutex;
  static std::map<int, CounterPool> pools;
  const std::scoped_lock lock(mutex);
  return pools[gpu.index()].counter_of(id);
}

}  // namespace

Stream::~Stream() {
  for (void* memory : owned_) driver().free_async.quietly(memory, handle_);
}

void* Stream::scratch(std::size_t bytes) {
  if (allocator_ != nullptr && *allocator_) {
    void* const memory = (*allocator_)(bytes);
    if (memory == nullptr || reinterpret_cast<std::uintptr_t>(memory) % 16 != 0) {
      fail("scratch returned ", memory, " for ", bytes, " bytes; 16-byte alignment is needed");
    }
    return memory;
  }
  void* memory = nullptr;
  driver().allocate_async(&memory, bytes, handle_);
  return owned_.emplace_back(memory);
}

std::uint32_t* Stream::counters() {
  if (counters_ == nullptr) counters_ = kept_counter(gpu_, handle_);
  if (counters_ == nullptr) {
    counters_ = static_cast<std::uint32_t*>(scratch(kCounters * sizeof(std::uint32_t)));
    driver().fill_async(counters_, 0, kCounters * sizeof(std::uint32_t), handle_);
  }
  return counters_;
}

SideStream::SideStream() : capture_mode_(kRelaxedCaptureMode) {
  driver().create_stream(&handle_, kNonBlockingStream);
  driver().exchange_capture_mode(&capture_mode_);
}

SideStream::~SideStream() {
  // Synchronising also returns the stream's freed scratch to the system.
  driver().synchronize_stream.quietly(handle_);
  driver().destroy_stream.quietly(handle_);
  driver().exchange_capture_mode.quietly(&capture_mode_);
}

}  // namespace truetile::runtime
