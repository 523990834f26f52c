// Work that is done once, beside the caller's: set-up and self-checks.
#pragma once

#include "runtime/stream.hpp"

namespace truetile::runtime {

// It neither waits for the caller's work nor joins a graph capture, and while it lives this thread
// may make the calls that a capture would forbid.
class SideStream {
 public:
  SideStream();
  ~SideStream();
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;

  Handle handle() const { return handle_; }

 private:
  int capture_mode_;
  Handle handle_ = nullptr;
};

// A self-check's kernel faulted, or did not end in time.
class LostGpu : public Error {
 public:
  using Error::Error;
};

// The stream of a self-check. It leaves nothing behind, and gives up waiting for a kernel that
// hangs. Its memory comes from the caller's allocator, which may be holding all that is free.
class CheckStream final : public Stream {
 public:
  CheckStream(const SideStream& side, Stream& caller);
  ~CheckStream() override;

  bool is_self_check() const override { return true; }
  void* scratch(std::size_t bytes) override;
  void wait() override;

 private:
  Stream* lender_ = nullptr;
  std::vector<void*> allocated_;
  bool hung_ = false;
};

}  // namespace truetile::runtime
