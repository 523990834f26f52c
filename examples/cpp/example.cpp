// Runs causal attention and an MXFP8 product, and compares each with a plain loop in double.
// It uses the CPU, and then the first GPU if it was built with the CUDA toolkit and finds one.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <truetile/truetile.hpp>
#include <vector>

#ifdef EXAMPLE_HAS_CUDA
#include <cuda_runtime.h>
#endif

namespace {

namespace tt = truetile;
using Shape = std::initializer_list<std::int64_t>;
using Values = std::vector<double>;

// The caller owns all memory.
class Memory {
 public:
  explicit Memory(tt::Device device) : device_(device) {}

  tt::TensorView tensor(tt::DType dtype, Shape shape) {
    auto view = tt::TensorView::contiguous(nullptr, dtype, shape, device_);
    view.data = blocks_.emplace_back(allocate(view.size() * tt::size_of(dtype))).get();
    return view;
  }

  // On a GPU, calls only enqueue work on the default stream, and this waits for it.
  void copy(void* to, const void* from, std::size_t bytes) const {
#ifdef EXAMPLE_HAS_CUDA
    if (device_.is_cuda()) return check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
    std::memcpy(to, from, bytes);
  }

 private:
  std::shared_ptr<void> allocate(std::size_t bytes) const {
#ifdef EXAMPLE_HAS_CUDA
    if (device_.is_cuda()) {
      void* data = nullptr;
      check(cudaMalloc(&data, bytes));
      return {data, cudaFree};
    }
#endif
    return {operator new(bytes), [](void* data) { operator delete(data); }};
  }

#ifdef EXAMPLE_HAS_CUDA
  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  }
#endif

  tt::Device device_;
  std::vector<std::shared_ptr<void>> blocks_;
};

// A bfloat16 is the upper half of a float.
tt::TensorView random_bfloat16(Memory& memory, Shape shape) {
  static std::mt19937 generator;
  std::normal_distribution<float> normal;
  const tt::TensorView tensor = memory.tensor(tt::DType::bfloat16, shape);
  std::vector<std::uint16_t> halves(tensor.size());
  for (std::uint16_t& half : halves) half = std::bit_cast<std::uint32_t>(normal(generator)) >> 16;
  memory.copy(tensor.data, halves.data(), std::span(halves).size_bytes());
  return tensor;
}

Values read_bfloat16(const Memory& memory, const tt::TensorView& tensor) {
  std::vector<std::uint16_t> halves(tensor.size());
  memory.copy(halves.data(), tensor.data, std::span(halves).size_bytes());
  Values values(halves.size());
  std::ranges::transform(halves, values.begin(),
                         [](std::uint32_t half) { return std::bit_cast<float>(half << 16); });
  return values;
}

double dot(const double* a, const double* b, int size) {
  return std::inner_product(a, a + size, b, 0.0);
}

double relative_error(const Values& found, const Values& exact) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    error += (found[i] - exact[i]) * (found[i] - exact[i]);
    size += exact[i] * exact[i];
  }
  return std::sqrt(error / size);
}

double attention_error(Memory& memory) {
  constexpr int kLength = 256, kHeads = 4, kDim = 64;
  const Shape shape = {1, kLength, kHeads, kDim};
  const tt::AttentionInputs inputs = {.q = random_bfloat16(memory, shape),
                                      .k = random_bfloat16(memory, shape),
                                      .v = random_bfloat16(memory, shape)};
  const tt::TensorView out = memory.tensor(tt::DType::bfloat16, shape);

  tt::attention(inputs, {.out = out}, {.causal = true});

  const Values q = read_bfloat16(memory, inputs.q);
  const Values k = read_bfloat16(memory, inputs.k);
  const Values v = read_bfloat16(memory, inputs.v);
  Values exact(q.size());
  for (int row = 0; row < kLength * kHeads; ++row) {
    double total = 0;
    for (int key = row % kHeads; key <= row; key += kHeads) {
      const double weight = std::exp(dot(&q[row * kDim], &k[key * kDim], kDim) / std::sqrt(kDim));
      total += weight;
      for (int d = 0; d < kDim; ++d) exact[row * kDim + d] += weight * v[key * kDim + d];
    }
    for (int d = 0; d < kDim; ++d) exact[row * kDim + d] /= total;
  }
  return relative_error(read_bfloat16(memory, out), exact);
}

tt::BlockScaled random_mxfp8(Memory& memory, Shape shape) {
  const tt::BlockScaledStorage storage = tt::storage_for(shape, tt::Format::mxfp8, false);
  const tt::BlockScaled quantized = {
      .data = memory.tensor(storage.data_dtype, shape),
      .scales =
          memory.tensor(storage.scales_dtype, {storage.scales_shape[0], storage.scales_shape[1]}),
      .format = tt::Format::mxfp8};
  tt::quantize(random_bfloat16(memory, shape), quantized);
  return quantized;
}

// These values fit bfloat16 exactly.
Values read_mxfp8(Memory& memory, const tt::BlockScaled& tensor) {
  const std::vector<std::int64_t> shape = tt::value_shape(tensor);
  const tt::TensorView values = memory.tensor(tt::DType::bfloat16, {shape[0], shape[1]});
  tt::dequantize(tensor, values);
  return read_bfloat16(memory, values);
}

double product_error(Memory& memory) {
  constexpr int kM = 192, kN = 256, kK = 512;
  const tt::BlockScaled a = random_mxfp8(memory, {kM, kK});
  const tt::BlockScaled b = random_mxfp8(memory, {kN, kK});
  const tt::TensorView out = memory.tensor(tt::DType::bfloat16, {kM, kN});

  tt::scaled_mm({.a = a, .b = b}, out);

  const Values a_values = read_mxfp8(memory, a);
  const Values b_values = read_mxfp8(memory, b);
  Values exact(out.size());
  for (int i = 0; i < kM * kN; ++i) {
    exact[i] = dot(&a_values[i / kN * kK], &b_values[i % kN * kK], kK);
  }
  return relative_error(read_bfloat16(memory, out), exact);
}

bool report(const char* operation, tt::Device device, double error) {
  const bool right = error < 0x1p-8;  // the most that one rounding to bfloat16 can change a value
  std::printf("%s on the %s: relative error %.1e, %s\n", operation,
              device.is_cuda() ? "GPU" : "CPU", error, right ? "ok" : "WRONG");
  return right;
}

std::vector<tt::Device> devices() {
#ifdef EXAMPLE_HAS_CUDA
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return {tt::Device::cpu(), tt::Device::cuda(0)};
  std::printf("no GPU: %s\n", cudaGetErrorString(status));
#else
  std::puts("no GPU: built without the CUDA toolkit");
#endif
  return {tt::Device::cpu()};
}

}  // namespace

int main() try {
  std::printf("truetile %s\n", tt::version().c_str());
  bool right = true;
  for (const tt::Device device : devices()) {
    Memory memory(device);
    right &= report("attention", device, attention_error(memory));
    right &= report("MXFP8 product", device, product_error(memory));
  }
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
