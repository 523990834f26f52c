// NVIDIA's cuBLASLt, if the machine has it, for GEMMs of narrow types with scales.
#pragma once

#include <functional>
#include <string>

#include "runtime/cublas_lt_abi.hpp"
#include "runtime/stream.hpp"

namespace truetile::runtime::lt {

// Rows of consecutive elements, in device memory.
struct Matrix {
  void* data;
  Type type;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;  // in elements, however narrow
};

// out = alpha * tokens * features^T + bias. Every pointer is to device memory.
struct Gemm {
  Matrix tokens;
  Matrix features;
  Matrix out;
  Scaling scaling;
  const void* token_scales;
  const void* feature_scales;
  const float* alpha;
  const float* zero;
  const void* bias;  // may be null
  Type bias_type;
  std::uint64_t most_workspace;
};

// Why the library cannot be used; empty if it can. Throws if TRUETILE_CUBLASLT names a bad one.
const std::string& why_absent();

// Of a library that is present, as "13.1.0".
std::string version();

// If the library has a kernel for the GEMM, calls `prepare` and then enqueues it. Otherwise says
// why not, and leaves `out` as it was. The workspace is the stream's scratch.
std::string multiply(const Gemm& gemm, Stream& stream, const std::function<void()>& prepare);

// Like Stream::scratch(), with the alignment that the library asks of a workspace.
void* aligned_scratch(Stream& stream, std::size_t bytes);

}  // namespace truetile::runtime::lt
