// A host program that prints each descriptor as CUTLASS makes it, and as truetile does.
#include <cstdio>
#include <cute/tensor.hpp>
// clang-format off
#include <cute/atom/mma_traits_sm100.hpp>
// clang-format on

#include "core/sm100_descriptors.hpp"

namespace {

namespace umma = cute::UMMA;
namespace sm100 = truetile::kernels::sm100;
using sm100::Major, sm100::Scale;
using truetile::kernels::Element, truetile::kernels::u32, truetile::kernels::u64;

constexpr umma::Major theirs(Major major) {
  return major == Major::k ? umma::Major::K : umma::Major::MN;
}

void print(const char* kind, u64 expected, u64 found) {
  std::printf("%s %llx %llx\n", kind, expected, found);
}

template <class A, class B, int kM, int kN, Major kMajorA, Major kMajorB>
void print_plain(Element a, Element b) {
  print("plain",
        umma::make_instr_desc<A, B, float, kM, kN, theirs(kMajorA), theirs(kMajorB)>().desc_,
        sm100::Instruction{kM, kN, {a, kMajorA}, {b, kMajorB}}.descriptor());
}

template <class A, class B>
void print_plain(Element a, Element b) {
  print_plain<A, B, 64, 8, Major::k, Major::k>(a, b);
  print_plain<A, B, 128, 128, Major::k, Major::mn>(a, b);
  print_plain<A, B, 128, 192, Major::mn, Major::k>(a, b);
  print_plain<A, B, 256, 256, Major::mn, Major::mn>(a, b);
}

// CUTLASS takes the scale's byte from the top two bits of its address.
template <class A, class B, class S, int kM, int kN>
void print_scaled(Element a, Element b, Scale scale) {
  for (u32 bytes = 0; bytes < 16; ++bytes) {
    const u32 of_a = bytes / 4;
    const u32 of_b = bytes % 4;
    const u64 wide =
        umma::make_runtime_instr_desc_block_scaled<A, B, float, S, kM, kN, umma::Major::K,
                                                   umma::Major::K>(of_a << 30, of_b << 30);
    print("scaled", wide >> 32,
          sm100::Instruction{kM, kN, {a, Major::k, of_a}, {b, Major::k, of_b}, scale}.descriptor());
  }
}

// 256 rows of bfloat16 along M or N by 64 along K, a panel after another. On the host CUTLASS
// leaves the address zero, so it is set through its own field.
template <Major kMajor, class Atom>
void print_shared(u32 panel_row_bytes) {
  using cute::_1, cute::_2;
  constexpr u32 kAddress = 0x1038400;
  constexpr u32 kLines = kMajor == Major::k ? 256 : 64;
  using Order = std::conditional_t<kMajor == Major::k, cute::Step<_1, _2>, cute::Step<_2, _1>>;
  const auto layout = cute::tile_to_shape(Atom{}, cute::Shape<cute::_256, cute::_64>{}, Order{});
  const auto tile =
      cute::make_tensor(cute::make_smem_ptr(static_cast<cute::bfloat16_t*>(nullptr)), layout);
  const auto slice = cute::local_tile(tile, cute::Shape<cute::_256, cute::_16>{},
                                      cute::make_coord(cute::_0{}, cute::_0{}));
  umma::SmemDescriptor expected = umma::make_umma_desc<theirs(kMajor)>(slice);
  expected.start_address_ = kAddress >> 4 & 0x3fff;
  const sm100::SharedTile ours = {kMajor, panel_row_bytes, 8 * panel_row_bytes,
                                  kLines * panel_row_bytes};
  print("shared", expected.desc_, ours.descriptor(kAddress));
}

}  // namespace

int main() {
  using cute::bfloat16_t, cute::float_e2m1_t, cute::float_e4m3_t, cute::float_e5m2_t, cute::half_t;
  using cutlass::float_ue4m3_t, cutlass::float_ue8m0_t;
  print_plain<half_t, half_t>(Element::float16, Element::float16);
  print_plain<bfloat16_t, bfloat16_t>(Element::bfloat16, Element::bfloat16);
  print_plain<float_e4m3_t, float_e5m2_t>(Element::float8_e4m3, Element::float8_e5m2);
  print_scaled<float_e5m2_t, float_e4m3_t, float_ue8m0_t, 128, 128>(
      Element::float8_e5m2, Element::float8_e4m3, Scale::ue8m0);
  print_scaled<float_e2m1_t, float_e2m1_t, float_ue8m0_t, 128, 192>(
      Element::float4_e2m1, Element::float4_e2m1, Scale::ue8m0);
  print_scaled<float_e2m1_t, float_e2m1_t, float_ue4m3_t, 256, 256>(
      Element::float4_e2m1, Element::float4_e2m1, Scale::ue4m3);
  print_shared<Major::k, umma::Layout_K_INTER_Atom<bfloat16_t>>(16);
  print_shared<Major::k, umma::Layout_K_SW32_Atom<bfloat16_t>>(32);
  print_shared<Major::k, umma::Layout_K_SW64_Atom<bfloat16_t>>(64);
  print_shared<Major::k, umma::Layout_K_SW128_Atom<bfloat16_t>>(128);
  print_shared<Major::mn, umma::Layout_MN_INTER_Atom<bfloat16_t>>(16);
  print_shared<Major::mn, umma::Layout_MN_SW32_Atom<bfloat16_t>>(32);
  print_shared<Major::mn, umma::Layout_MN_SW64_Atom<bfloat16_t>>(64);
  print_shared<Major::mn, umma::Layout_MN_SW128_Atom<bfloat16_t>>(128);
}
