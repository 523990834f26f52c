// The part of cuBLASLt's interface that truetile uses, so that building needs no CUDA headers. Each
// constant is followed by its name there, and test_cublas_lt.py compares the two.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace truetile::runtime::lt {

using Status = int;
inline constexpr Status kSuccess = 0;        // CUBLAS_STATUS_SUCCESS
inline constexpr Status kInvalidValue = 7;   // CUBLAS_STATUS_INVALID_VALUE
inline constexpr Status kArchMismatch = 8;   // CUBLAS_STATUS_ARCH_MISMATCH
inline constexpr Status kNotSupported = 15;  // CUBLAS_STATUS_NOT_SUPPORTED

using Type = std::int32_t;
inline constexpr Type kFloat32 = 0;    // CUDA_R_32F
inline constexpr Type kFloat16 = 2;    // CUDA_R_16F
inline constexpr Type kBfloat16 = 14;  // CUDA_R_16BF
inline constexpr Type kE4m3 = 28;      // CUDA_R_8F_E4M3
inline constexpr Type kE5m2 = 29;      // CUDA_R_8F_E5M2
inline constexpr Type kE2m1 = 33;      // CUDA_R_4F_E2M1

using Scaling = std::int32_t;
inline constexpr Scaling kOneFloat = 0;   // CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F
inline constexpr Scaling kE4m3Per16 = 1;  // CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3
inline constexpr Scaling kE8m0Per32 = 2;  // CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0

inline constexpr int kSumInFloat32 = 68;    // CUBLAS_COMPUTE_32F
inline constexpr int kTransposed = 1;       // CUBLAS_OP_T
inline constexpr int kOnDevice = 1;         // CUBLASLT_POINTER_MODE_DEVICE
inline constexpr int kAddBias = 4;          // CUBLASLT_EPILOGUE_BIAS
inline constexpr int kSplitsInFloat32 = 2;  // CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE

// The library checks the size of an attribute's value.
template <class Value>
struct Attribute {
  int id;
};
using Int = Attribute<std::int32_t>;
using Unsigned = Attribute<std::uint32_t>;
using Size = Attribute<std::uint64_t>;
using Pointer = Attribute<const void*>;

inline constexpr Int kPointerMode = {2};     // CUBLASLT_MATMUL_DESC_POINTER_MODE
inline constexpr Int kOperationOfA = {3};    // CUBLASLT_MATMUL_DESC_TRANSA
inline constexpr Unsigned kEpilogue = {7};   // CUBLASLT_MATMUL_DESC_EPILOGUE
inline constexpr Pointer kBias = {8};        // CUBLASLT_MATMUL_DESC_BIAS_POINTER
inline constexpr Pointer kScalesOfA = {17};  // CUBLASLT_MATMUL_DESC_A_SCALE_POINTER
inline constexpr Pointer kScalesOfB = {18};  // CUBLASLT_MATMUL_DESC_B_SCALE_POINTER
inline constexpr Int kBiasType = {26};       // CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE
inline constexpr Int kScalingOfA = {31};     // CUBLASLT_MATMUL_DESC_A_SCALE_MODE
inline constexpr Int kScalingOfB = {32};     // CUBLASLT_MATMUL_DESC_B_SCALE_MODE

inline constexpr Size kMostWorkspace = {1};     // CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
inline constexpr Unsigned kReductions = {3};    // CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK
inline constexpr Unsigned kAlignmentOfA = {5};  // CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES
inline constexpr Unsigned kAlignmentOfB = {6};  // CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES
inline constexpr Unsigned kAlignmentOfC = {7};  // CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES
inline constexpr Unsigned kAlignmentOfD = {8};  // CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES

// cublasLtMatmulHeuristicResult_t.
struct Choice {
  std::array<std::uint64_t, 8> algorithm;
  std::size_t workspace_bytes;
  Status status;
  float waves;
  std::array<int, 4> reserved;
};

}  // namespace truetile::runtime::lt
