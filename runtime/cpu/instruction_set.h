// The instruction sets that the CPU kernels are compiled for.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace temper {

enum class InstructionSet : uint8_t { portable, neon, avx2, avx512, avx512_vnni };

std::string_view get_name(InstructionSet set);

// Returns the sets that are compiled in and that this processor supports, fastest first. Never
// empty.
std::span<const InstructionSet> get_supported_instruction_sets();

}  // namespace temper
