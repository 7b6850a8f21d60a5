// Loads and stores of one element of any scalar type. Those of elements.h are faster, but take only
// f32, f16 and bf16.
#pragma once

#include "runtime/gpu/kernels/elements.h"

namespace temper::gpu::kernels {

// The unsigned integer with the size of T.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 1, uint8_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;

// Calls visitor(std::type_identity<T>{}) if `type` is a scalar type.
TEMPER_DEVICE void visit_scalar_type(ElementType type, auto visitor) {
  visit_element_type(type, [&]<class T>(std::type_identity<T>) {
    if constexpr (ScalarElement<T>) visitor(std::type_identity<T>{});
  });
}

// These move an element bit for bit, in the low bits of a word.
TEMPER_DEVICE uint32_t load_bits(auto& thread, Source source, int64_t index) {
  uint32_t bits = 0;
  visit_scalar_type(source.type, [&]<class T>(std::type_identity<T>) {
    bits = thread.load(reinterpret_cast<const BitsOf<T>*>(source.data) + index);
  });
  return bits;
}

TEMPER_DEVICE void store_bits(auto& thread, Destination destination, int64_t index, uint32_t bits) {
  visit_scalar_type(destination.type, [&]<class T>(std::type_identity<T>) {
    thread.store(reinterpret_cast<BitsOf<T>*>(destination.data) + index,
                 static_cast<BitsOf<T>>(bits));
  });
}

// In these two, `Value` is float, or int32_t for a tensor of i32 or bool.
template <class Value>
TEMPER_DEVICE Value load_scalar(auto& thread, Source source, int64_t index) {
  if constexpr (std::is_same_v<Value, int32_t>) {
    if (source.type == ElementType::i32)
      return thread.load(reinterpret_cast<const int32_t*>(source.data) + index);
    return thread.load(reinterpret_cast<const uint8_t*>(source.data) + index) != 0 ? 1 : 0;
  } else {
    float value = 0;
    visit_scalar_type(source.type, [&]<class T>(std::type_identity<T>) {
      const T element = thread.load(reinterpret_cast<const T*>(source.data) + index);
      if constexpr (FloatElement<T>) {
        value = convert_to_f32(thread, element);
      } else {
        value = to_float(element);
      }
    });
    return value;
  }
}

template <class Value>
TEMPER_DEVICE void store_scalar(auto& thread, Destination destination, int64_t index, Value value) {
  if constexpr (std::is_same_v<Value, int32_t>) {
    if (destination.type == ElementType::i32)
      return thread.store(reinterpret_cast<int32_t*>(destination.data) + index, value);
    thread.store(reinterpret_cast<Boolean*>(destination.data) + index, Boolean{value != 0});
  } else {
    visit_scalar_type(destination.type, [&]<class T>(std::type_identity<T>) {
      thread.store(reinterpret_cast<T*>(destination.data) + index, from_float<T>(value));
    });
  }
}

}  // namespace temper::gpu::kernels
