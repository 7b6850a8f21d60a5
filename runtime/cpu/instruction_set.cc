#include "runtime/cpu/instruction_set.h"

#include <vector>

#include "runtime/cpu/simd/targets.h"

namespace temper {

std::string_view get_name(InstructionSet set) {
  switch (set) {
    case InstructionSet::portable: return "portable";
    case InstructionSet::neon: return "neon";
    case InstructionSet::avx2: return "avx2";
    case InstructionSet::avx512: return "avx512";
    case InstructionSet::avx512_vnni: return "avx512_vnni";
  }
  return "unknown";
}

std::span<const InstructionSet> get_supported_instruction_sets() {
  static const std::vector<InstructionSet> supported = [] {
    const int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
    std::vector<InstructionSet> sets;
    if ((targets & HWY_AVX3_DL) != 0) sets.push_back(InstructionSet::avx512_vnni);
    if ((targets & HWY_AVX3) != 0) sets.push_back(InstructionSet::avx512);
    if ((targets & HWY_AVX2) != 0) sets.push_back(InstructionSet::avx2);
    // Highway compiles nothing below the compiler's own baseline, which on Arm is NEON.
    sets.push_back(HWY_STATIC_TARGET == HWY_NEON ? InstructionSet::neon : InstructionSet::portable);
    return sets;
  }();
  return supported;
}

}  // namespace temper
