#include "runtime/side_stream.hpp"

#include <chrono>
#include <thread>

#include "base/text.hpp"

namespace truetile::runtime {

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
