// Conversions between f32 and the scalar types that have no vector loads and stores.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/graph/element_type.h"

namespace temper::cpu {

void convert_scalars_to_f32(ElementType type, const std::byte* from, int64_t count, float* to);
void convert_scalars_from_f32(ElementType type, const float* from, int64_t count, std::byte* to);

}  // namespace temper::cpu
