// The types of tensor elements, and their traits. Block types group consecutive values along the
// last axis.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace temper {

enum class ElementType : uint8_t {
  f32,
  f16,
  bf16,
  f8_e4m3,
  f8_e5m2,
  i32,
  boolean,  // Named "bool". One byte: 0 is false, and any other value is true.
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q8_0,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  mxfp4,
  iq4_nl,
  iq4_xs,
  q8_activation,
};
inline constexpr int kElementTypeCount = static_cast<int>(ElementType::q8_activation) + 1;

enum class ElementKind : uint8_t {
  floating_point,  // f32, f16 and bf16, which `weights` and `state` may also have.
  float8,
  integer,
  boolean,
  weight_block,
  activation_block,
};

struct ElementTraits {
  std::string_view name;
  ElementKind kind;
  int bits;            // Of a scalar, or of one code of a block.
  int64_t block_size;  // In values. A scalar type has a block size of 1.
  int64_t block_bytes;
  // Of a float type. Normal numbers are in [2^min_exponent, 2^(max_exponent + 1)).
  int significand_bits = 0;  // Including the implicit bit.
  int min_exponent = 0;
  int max_exponent = 0;
  // If false, NaN takes the place of the largest significand at max_exponent, and of infinity.
  bool has_infinity = true;
};

// The traits table. element_type.cc checks each row against the C++ type that stores it.
constexpr ElementTraits get_traits(ElementType type) {
  using enum ElementKind;
  switch (type) {
    case ElementType::f32: return {"f32", floating_point, 32, 1, 4, 24, -126, 127};
    case ElementType::f16: return {"f16", floating_point, 16, 1, 2, 11, -14, 15};
    case ElementType::bf16: return {"bf16", floating_point, 16, 1, 2, 8, -126, 127};
    case ElementType::f8_e4m3: return {"f8_e4m3", float8, 8, 1, 1, 4, -6, 8, false};
    case ElementType::f8_e5m2: return {"f8_e5m2", float8, 8, 1, 1, 3, -14, 15};
    case ElementType::i32: return {"i32", integer, 32, 1, 4};
    case ElementType::boolean: return {"bool", boolean, 8, 1, 1};
    case ElementType::q4_0: return {"q4_0", weight_block, 4, 32, 18};
    case ElementType::q4_1: return {"q4_1", weight_block, 4, 32, 20};
    case ElementType::q5_0: return {"q5_0", weight_block, 5, 32, 22};
    case ElementType::q5_1: return {"q5_1", weight_block, 5, 32, 24};
    case ElementType::q8_0: return {"q8_0", weight_block, 8, 32, 34};
    case ElementType::q2_k: return {"q2_k", weight_block, 2, 256, 84};
    case ElementType::q3_k: return {"q3_k", weight_block, 3, 256, 110};
    case ElementType::q4_k: return {"q4_k", weight_block, 4, 256, 144};
    case ElementType::q5_k: return {"q5_k", weight_block, 5, 256, 176};
    case ElementType::q6_k: return {"q6_k", weight_block, 6, 256, 210};
    case ElementType::mxfp4: return {"mxfp4", weight_block, 4, 32, 17};
    case ElementType::iq4_nl: return {"iq4_nl", weight_block, 4, 32, 18};
    case ElementType::iq4_xs: return {"iq4_xs", weight_block, 4, 256, 136};
    case ElementType::q8_activation: return {"q8_activation", activation_block, 8, 32, 40};
  }
  return {};
}

// Bit i is set if type i is of kKind. GPU kernels test it without reading the table.
template <ElementKind kKind>
inline constexpr uint64_t kTypeMask = [] {
  uint64_t mask = 0;
  for (int index = 0; index < kElementTypeCount; ++index) {
    if (get_traits(static_cast<ElementType>(index)).kind == kKind) mask |= uint64_t{1} << index;
  }
  return mask;
}();

template <ElementKind kKind>
constexpr bool has_kind(ElementType type) {
  return (kTypeMask<kKind> >> static_cast<int>(type) & 1) != 0;
}
// Returns whether `type` is f32, f16 or bf16.
constexpr bool is_float(ElementType type) { return has_kind<ElementKind::floating_point>(type); }
constexpr bool is_float8(ElementType type) { return has_kind<ElementKind::float8>(type); }
constexpr bool is_any_float(ElementType type) { return is_float(type) || is_float8(type); }
// Returns whether `type` is i32 or bool.
constexpr bool is_integral(ElementType type) {
  return has_kind<ElementKind::integer>(type) || has_kind<ElementKind::boolean>(type);
}
constexpr bool is_scalar(ElementType type) { return is_any_float(type) || is_integral(type); }
constexpr bool is_quantized_weight(ElementType type) {
  return has_kind<ElementKind::weight_block>(type);
}

std::string_view get_name(ElementType type);
std::optional<ElementType> parse_element_type(std::string_view name);

// These return the number of values and of bytes in one block of `type`.
int64_t get_block_size(ElementType type);
int64_t get_block_bytes(ElementType type);

std::span<const ElementType> get_element_types();
// Returns the types that a `weights` node may have: the float types and the quantized formats.
std::span<const ElementType> get_weight_types();

}  // namespace temper
