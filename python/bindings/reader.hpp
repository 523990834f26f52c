// From Python values to the fields of an operation, with errors that name the argument.
#pragma once

#include <variant>

#include "arrays.hpp"

namespace truetile::python {

// Flags, numbers and bounds may also be NumPy's scalars, or tensors of one element.
bool to_flag(const char* name, nb::handle value);
Window to_window(nb::handle value);
DType to_dtype(const char* name, nb::handle value);
Format to_format(nb::handle value);

// One overload for each type of field. kSpelling gives that type's name in _core.FIELDS.
class Reader {
 public:
  using Field = ops::Field;

  explicit Reader(Arrays& arrays) : arrays_(arrays) {}

  void read(TensorView& view, const Field& field, nb::handle value);
  void read(std::optional<TensorView>& view, const Field& field, nb::handle value);
  void read(ops::TensorList& list, const Field& field, nb::handle value);
  void read(BlockScaled& tensor, const Field& field, nb::handle value);
  void read(std::variant<BlockScaled, TensorView>& operand, const Field& field, nb::handle value);
  void read(CacheScale& scale, const Field& field, nb::handle value);
  void read(ops::Multiplier alpha, const Field& field, nb::handle value);
  void read(std::optional<std::variant<std::int64_t, TensorView>>& lengths, const Field& field,
            nb::handle value);
  void read(std::optional<DType>& dtype, const Field& field, nb::handle value);
  void read(ops::Result& result, nb::handle value);
  static void read(bool& flag, const Field& field, nb::handle value);
  static void read(double& number, const Field& field, nb::handle value);
  static void read(std::optional<double>& number, const Field& field, nb::handle value);
  static void read(std::optional<std::int64_t>& integer, const Field& field, nb::handle value);
  static void read(std::optional<std::string>& text, const Field& field, nb::handle value);
  static void read(Window& window, const Field& field, nb::handle value);
  static void read(DType& dtype, const Field& field, nb::handle value);
  static void read(Format& format, const Field& field, nb::handle value);
  static void read(Rounding& rounding, const Field& field, nb::handle value);

 private:
  Arrays& arrays_;
  nb::handle out_dtype_;  // which a later `out` must have
};

// clang-format off
template <class Member> constexpr const char* kSpelling = nullptr;
template <> inline constexpr const char* kSpelling<TensorView> = "Tensor";
template <> inline constexpr const char* kSpelling<std::optional<TensorView>> = "Tensor?";
template <> inline constexpr const char* kSpelling<ops::TensorList> = "Tensor[]";
template <> inline constexpr const char* kSpelling<BlockScaled> = "Parts";
template <> inline constexpr const char* kSpelling<std::variant<BlockScaled, TensorView>> = "Tensor|Parts";
template <> inline constexpr const char* kSpelling<CacheScale> = "Tensor|float";
template <> inline constexpr const char* kSpelling<ops::Multiplier> = "Tensor|float";
template <> inline constexpr const char* kSpelling<decltype(KvCacheInputs::cache_seqlens)> = "Tensor|int";
template <> inline constexpr const char* kSpelling<bool> = "bool";
template <> inline constexpr const char* kSpelling<double> = "float";
template <> inline constexpr const char* kSpelling<std::optional<double>> = "float";
template <> inline constexpr const char* kSpelling<std::optional<std::int64_t>> = "int";
template <> inline constexpr const char* kSpelling<std::optional<std::string>> = "str?";
template <> inline constexpr const char* kSpelling<Window> = "window";
template <> inline constexpr const char* kSpelling<DType> = "dtype";
template <> inline constexpr const char* kSpelling<std::optional<DType>> = "dtype";
template <> inline constexpr const char* kSpelling<Format> = "str";
template <> inline constexpr const char* kSpelling<Rounding> = "str";
// clang-format on

}  // namespace truetile::python
