// Dispatches from a run-time ElementType of a known kind to the C++ type that stores it, on the
// host. Each function returns visitor(std::type_identity<T>{}), and throws `internal` for another
// kind.
#pragma once

#include "runtime/base/error.h"
#include "runtime/graph/storage_types.h"

namespace temper {
namespace detail {

// `Example` is any type that `Filter` accepts.
template <class Example, class Visitor, class Filter>
constexpr decltype(auto) visit_if(ElementType type, Visitor& visitor, Filter /*filter*/,
                                  const char* kind) {
  using Result = decltype(visitor(std::type_identity<Example>{}));
  return visit_element_type(type, [&]<class T>(std::type_identity<T>) -> Result {
    if constexpr (Filter{}(std::type_identity<T>{})) {
      return visitor(std::type_identity<T>{});
    } else {
      fail(ErrorCode::internal, "{} is not {}", get_name(type), kind);
    }
  });
}

}  // namespace detail

// T is float, Float16 or BFloat16.
template <class Visitor>
constexpr decltype(auto) visit_float(ElementType type, Visitor&& visitor) {
  return detail::visit_if<float>(
      type, visitor, []<class T>(std::type_identity<T>) { return FloatElement<T>; },
      "f32, f16 or bf16");
}

// T has to_float() and from_float<T>().
template <class Visitor>
constexpr decltype(auto) visit_scalar(ElementType type, Visitor&& visitor) {
  return detail::visit_if<float>(
      type, visitor, []<class T>(std::type_identity<T>) { return ScalarElement<T>; },
      "a scalar type");
}

// T is as blocks/block.h describes.
template <class Visitor>
constexpr decltype(auto) visit_quantized(ElementType type, Visitor&& visitor) {
  return detail::visit_if<blocks::Q4_0>(
      type, visitor, []<class T>(std::type_identity<T>) { return WeightBlock<T>; },
      "a block format of weights");
}

}  // namespace temper
