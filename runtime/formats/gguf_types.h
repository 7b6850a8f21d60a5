// Constants of the GGUF format that its reader and its writer share.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "runtime/formats/tensor_table.h"

namespace temper::gguf {

inline constexpr std::string_view kMagic = "GGUF";
inline constexpr int64_t kDefaultAlignment = 32;

struct TensorTypeEntry {
  uint32_t number;
  StoredType type;
};

// The missing numbers are types that ggml has removed.
inline constexpr auto kTensorTypes = std::to_array<TensorTypeEntry>({
    {0, {"F32", 1, 4, ElementType::f32}},
    {1, {"F16", 1, 2, ElementType::f16}},
    {2, {"Q4_0", 32, 18, ElementType::q4_0}},
    {3, {"Q4_1", 32, 20, ElementType::q4_1}},
    {6, {"Q5_0", 32, 22, ElementType::q5_0}},
    {7, {"Q5_1", 32, 24, ElementType::q5_1}},
    {8, {"Q8_0", 32, 34, ElementType::q8_0}},
    {9, {"Q8_1", 32, 36}},
    {10, {"Q2_K", 256, 84, ElementType::q2_k}},
    {11, {"Q3_K", 256, 110, ElementType::q3_k}},
    {12, {"Q4_K", 256, 144, ElementType::q4_k}},
    {13, {"Q5_K", 256, 176, ElementType::q5_k}},
    {14, {"Q6_K", 256, 210, ElementType::q6_k}},
    {15, {"Q8_K", 256, 292}},
    {16, {"IQ2_XXS", 256, 66}},
    {17, {"IQ2_XS", 256, 74}},
    {18, {"IQ3_XXS", 256, 98}},
    {19, {"IQ1_S", 256, 50}},
    {20, {"IQ4_NL", 32, 18, ElementType::iq4_nl}},
    {21, {"IQ3_S", 256, 110}},
    {22, {"IQ2_S", 256, 82}},
    {23, {"IQ4_XS", 256, 136, ElementType::iq4_xs}},
    {24, {"I8", 1, 1}},
    {25, {"I16", 1, 2}},
    {26, {"I32", 1, 4, ElementType::i32}},
    {27, {"I64", 1, 8}},
    {28, {"F64", 1, 8}},
    {29, {"IQ1_M", 256, 56}},
    {30, {"BF16", 1, 2, ElementType::bf16}},
    {34, {"TQ1_0", 256, 54}},
    {35, {"TQ2_0", 256, 66}},
    {39, {"MXFP4", 32, 17, ElementType::mxfp4}},
});

}  // namespace temper::gguf
