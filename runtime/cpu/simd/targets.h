// Which of Highway's targets are compiled. It must come before any header of Highway.
#pragma once

#define HWY_WANT_AVX3_DL
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
// Highway shuns its portable 128-bit target under GCC before 12.3, which miscompiles MulHigh (GCC
// bug 106322). Nothing here calls that, and the one-lane target cannot hold four codes in a lane.
#define HWY_BROKEN_EMU128 0

#include <hwy/targets.h>

#include <array>
#include <cstddef>

// Selects the version of `function` that is compiled for `set`, a supported InstructionSet.
#define TEMPER_VERSION_FOR(set, function)                                                   \
  (std::array<decltype(&HWY_STATIC_DISPATCH(function)), 5>{                                 \
      &HWY_STATIC_DISPATCH(function), HWY_CHOOSE_NEON(function), HWY_CHOOSE_AVX2(function), \
      HWY_CHOOSE_AVX3(function), HWY_CHOOSE_AVX3_DL(function)}[static_cast<size_t>(set)])
