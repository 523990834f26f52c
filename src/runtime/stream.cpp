#include "runtime/stream.hpp"

#include <chrono>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "base/text.hpp"

namespace truetile::runtime {
namespace {

std::uint32_t* allocate_zeroed(std::size_t words) {
  const SideStream side;
  void* memory = nullptr;
  if (driver().allocate.quietly(&memory, words * sizeof(std::uint32_t)) != 0) return nullptr;
  driver().fill_async(memory, 0, words * sizeof(std::uint32_t), side.handle());
  driver().synchronize_stream(side.handle());
  return static_cast<std::uint32_t*>(memory);
}

// From the context's pool. Null once that is used up, or if there is no memory for it.
std::uint32_t* kept_counters(const Gpu& gpu, Handle stream) {
  constexpr std::size_t kStreams = 1024;
  using Assigned = std::unordered_map<std::uint64_t, std::uint32_t*>;
  static std::mutex mutex;
  static std::map<const Gpu*, std::pair<std::uint32_t*, Assigned>> pools;
  std::uint64_t id = 0;
  driver().stream_id(stream, &id);
  const std::scoped_lock lock(mutex);
  auto& [pool, assigned] = pools[&gpu];
  if (const auto found = assigned.find(id); found != assigned.end()) return found->second;
  if (pool == nullptr) pool = allocate_zeroed(kStreams * Stream::kCounters);
  if (pool == nullptr || assigned.size() == kStreams) return nullptr;
  return assigned.emplace(id, pool + assigned.size() * Stream::kCounters).first->second;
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
    counters_ = kept_counters(gpu_, handle_);
  if (counters_ == nullptr) {
    counters_ = static_cast<std::uint32_t*>(scratch(kCounters * sizeof(std::uint32_t)));
    driver().fill_async(counters_, 0, kCounters * sizeof(std::uint32_t), handle_);
  }
  return counters_;
}

SideStream::SideStream() {
  constexpr unsigned kNonBlocking = 1;
  constexpr int kRelaxedCapture = 2;
  driver().create_stream(&handle_, kNonBlocking);
  capture_mode_ = kRelaxedCapture;
  driver().exchange_capture_mode(&capture_mode_);
}

SideStream::~SideStream() {
  driver().destroy_stream.quietly(handle_);
  driver().exchange_capture_mode.quietly(&capture_mode_);
}

// What a capturing stream allocates is the graph's, and has no contents yet.
CheckStream::CheckStream(const SideStream& side, Stream& caller)
    : Stream(caller.gpu(), side.handle()) {
  if (caller.capturing()) return;
  caller.wait();  // so that a fault in its work is not blamed on the kernel
  if (caller.has_allocator() || caller.is_self_check()) lender_ = &caller;
}

CheckStream::~CheckStream() {
  if (hung_) return;  // freeing would wait for the kernel
  driver().synchronize_stream.quietly(handle());
  for (void* memory : allocated_) driver().free.quietly(memory);
}

void* CheckStream::scratch(std::size_t bytes) {
  void* memory = nullptr;
  if (lender_ != nullptr) {
    memory = lender_->scratch(bytes);
    lender_->wait();  // for the memory's last user
    return memory;
  }
  driver().allocate(&memory, std::max<std::size_t>(bytes, 1));
  return allocated_.emplace_back(memory);
}

// A self-check takes microseconds, but other work may be holding the GPU.
void CheckStream::wait() {
  using namespace std::chrono_literals;
  constexpr auto kPatience = 30s;
  constexpr auto kPause = 100us;
  constexpr Status kNotReady = 600;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (bool late = false; driver().query_stream.quietly(handle()) == kNotReady;) {
    hung_ = late;
    if (late) fail<LostGpu>("it was still running after ", kPatience.count(), " s");
    std::this_thread::sleep_for(kPause);
    late = std::chrono::steady_clock::now() > deadline;
  }
  try {
    Stream::wait();
  } catch (const DriverError& error) {
    if (error.is_fault()) throw LostGpu(error.what());
    throw;
  }
}

}  // namespace truetile::runtime
