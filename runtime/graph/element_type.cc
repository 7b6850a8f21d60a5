#include "runtime/graph/element_type.h"

#include <algorithm>
#include <array>

#include "runtime/base/names.h"
#include "runtime/graph/storage_types.h"

namespace temper {
namespace {

constexpr auto kElementTypes = [] {
  std::array<ElementType, kElementTypeCount> types{};
  for (int index = 0; ElementType & type : types) type = static_cast<ElementType>(index++);
  return types;
}();

constexpr bool is_weight_type(ElementType type) {
  return is_float(type) || is_quantized_weight(type);
}

constexpr auto kWeightTypes = [] {
  std::array<ElementType, std::ranges::count_if(kElementTypes, is_weight_type)> types{};
  std::ranges::copy_if(kElementTypes, types.begin(), is_weight_type);
  return types;
}();

// Returns whether the row of `type` describes the C++ type that storage_types.h maps it to.
constexpr bool matches_storage(ElementType type) {
  const ElementTraits traits = get_traits(type);
  return visit_element_type(type, [&]<class T>(std::type_identity<T>) {
    if constexpr (WeightBlock<T>) {
      if (traits.block_size != T::kBlockSize || traits.bits != T::kCodeBits) return false;
    }
    return traits.block_bytes == sizeof(T) && is_scalar(type) == ScalarElement<T> &&
           is_float(type) == FloatElement<T>;
  });
}

static_assert(std::ranges::all_of(kElementTypes, matches_storage));
static_assert(get_traits(ElementType{kElementTypeCount}).name.empty(),
              "kElementTypeCount must include the last type");

}  // namespace

std::string_view get_name(ElementType type) { return get_traits(type).name; }
int64_t get_block_size(ElementType type) { return get_traits(type).block_size; }
int64_t get_block_bytes(ElementType type) { return get_traits(type).block_bytes; }
std::span<const ElementType> get_element_types() { return kElementTypes; }
std::span<const ElementType> get_weight_types() { return kWeightTypes; }

std::optional<ElementType> parse_element_type(std::string_view name) {
  return find_enum_by_name(name, kElementTypes.back());
}

}  // namespace temper
