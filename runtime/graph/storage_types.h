// Maps a run-time ElementType to the C++ type that stores it, in host code and in GPU kernels.
#pragma once

#include <type_traits>

#include "runtime/graph/blocks/iq4.h"
#include "runtime/graph/blocks/mxfp4.h"
#include "runtime/graph/blocks/q2_k.h"
#include "runtime/graph/blocks/q3_k.h"
#include "runtime/graph/blocks/q4_0.h"
#include "runtime/graph/blocks/q4_1.h"
#include "runtime/graph/blocks/q4_k.h"
#include "runtime/graph/blocks/q5_0.h"
#include "runtime/graph/blocks/q5_1.h"
#include "runtime/graph/blocks/q5_k.h"
#include "runtime/graph/blocks/q6_k.h"
#include "runtime/graph/blocks/q8_0.h"
#include "runtime/graph/blocks/q8_activation.h"
#include "runtime/graph/element_type.h"
#include "runtime/graph/scalar_conversion.h"

#ifdef __CUDACC__
#define TEMPER_TYPE_DISPATCH __device__ __forceinline__
#else
#define TEMPER_TYPE_DISPATCH constexpr
#endif

namespace temper {

// A format of weights, as blocks/block.h describes.
template <class T>
concept WeightBlock = requires { T::kCodeBits; };

template <class T>
concept ScalarElement = !WeightBlock<T> && !std::is_same_v<T, blocks::Q8Activation>;

// The types for which is_float() is true.
template <class T>
concept FloatElement =
    std::is_same_v<T, float> || std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// Returns visitor(std::type_identity<T>{}). A new type does not compile until it has a case here.
template <class Visitor>
TEMPER_TYPE_DISPATCH decltype(auto) visit_element_type(ElementType type, Visitor visitor) {
  switch (type) {
    case ElementType::f32: return visitor(std::type_identity<float>{});
    case ElementType::f16: return visitor(std::type_identity<Float16>{});
    case ElementType::bf16: return visitor(std::type_identity<BFloat16>{});
    case ElementType::f8_e4m3: return visitor(std::type_identity<Float8E4M3>{});
    case ElementType::f8_e5m2: return visitor(std::type_identity<Float8E5M2>{});
    case ElementType::i32: return visitor(std::type_identity<int32_t>{});
    case ElementType::boolean: return visitor(std::type_identity<Boolean>{});
    case ElementType::q4_0: return visitor(std::type_identity<blocks::Q4_0>{});
    case ElementType::q4_1: return visitor(std::type_identity<blocks::Q4_1>{});
    case ElementType::q5_0: return visitor(std::type_identity<blocks::Q5_0>{});
    case ElementType::q5_1: return visitor(std::type_identity<blocks::Q5_1>{});
    case ElementType::q8_0: return visitor(std::type_identity<blocks::Q8_0>{});
    case ElementType::q2_k: return visitor(std::type_identity<blocks::Q2_K>{});
    case ElementType::q3_k: return visitor(std::type_identity<blocks::Q3_K>{});
    case ElementType::q4_k: return visitor(std::type_identity<blocks::Q4_K>{});
    case ElementType::q5_k: return visitor(std::type_identity<blocks::Q5_K>{});
    case ElementType::q6_k: return visitor(std::type_identity<blocks::Q6_K>{});
    case ElementType::mxfp4: return visitor(std::type_identity<blocks::Mxfp4>{});
    case ElementType::iq4_nl: return visitor(std::type_identity<blocks::IQ4_NL>{});
    case ElementType::iq4_xs: return visitor(std::type_identity<blocks::IQ4_XS>{});
    case ElementType::q8_activation: break;
  }
  return visitor(std::type_identity<blocks::Q8Activation>{});
}

}  // namespace temper
