// The interface that every block format of weights implements.
//
// A format is one struct, laid out as in a GGUF file, that stores kBlockSize consecutive values of
// a row in groups of kGroupSize. Each value has an unsigned code of kCodeBits bits, and equals
//
// scale * get_group_scale(group) * get_level(code) + minimum * get_group_minimum(group)
//
// A level is code - kCodeBias or, if kHasCodebook is true, an entry of a table. Either way, level +
// kLevelBias is an unsigned number of kLevelBits bits. `scale` is a Float16 or a PowerOfTwoScale.
// `minimum` and get_group_minimum() exist if kHasMinimum is true. get_codes(word) returns the codes
// of values 4 * word to 4 * word + 3, one per byte, lowest first: the operand of a four-way integer
// dot product. CPU and GPU kernels access formats only through these members.
#pragma once

#include <bit>
#include <cstdint>

#include "runtime/base/float16.h"

namespace temper {

// The scale 2^(bits - 128): half of an E8M0 number, for levels that are twice an E2M1 number.
struct PowerOfTwoScale {
  uint8_t bits;
};

constexpr float to_float(PowerOfTwoScale scale) {
  const uint32_t bits = scale.bits;
  return std::bit_cast<float>(bits < 2 ? (bits + 1) << 21 : (bits - 1) << 23);
}

// Rounds the magnitude of `value` down. An infinity or a NaN gives the largest scale.
template <>
constexpr PowerOfTwoScale from_float<PowerOfTwoScale>(float value) {
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffffU;
  const uint32_t bits = magnitude < 1U << 22 ? 0 : (magnitude >> 23) + 1;
  return {static_cast<uint8_t>(bits < 255 ? bits : 255)};
}

}  // namespace temper

namespace temper::blocks {

// Returns the field of `bits` bits at `shift` of each of four consecutive `bytes`, one per byte.
constexpr uint32_t extract_fields(const uint8_t* bytes, int shift, int bits) {
  const uint32_t word = uint32_t{bytes[0]} | uint32_t{bytes[1]} << 8 | uint32_t{bytes[2]} << 16 |
                        uint32_t{bytes[3]} << 24;
  return word >> shift & 0x01010101U * ((1U << bits) - 1);
}

// Fields of kBits bits, stored in runs of kRunBytes bytes: a run's lowest fields hold its first
// kRunBytes values, its next fields the following ones, and so on.
template <int kBits, int kRunBytes>
constexpr uint32_t extract_planar_fields(const uint8_t* bytes, int word) {
  constexpr int kRunValues = kRunBytes * 8 / kBits;
  const int value = word * 4;
  const int byte = value / kRunValues * kRunBytes + value % kRunBytes;
  return extract_fields(bytes + byte, value % kRunValues / kRunBytes * kBits, kBits);
}

// Returns bits 4 * word to 4 * word + 3 of the bit string `bytes`, one per byte.
constexpr uint32_t extract_consecutive_bits(const uint8_t* bytes, int word) {
  const uint32_t nibble = bytes[word / 2] >> (word % 2 * 4) & 15U;
  return nibble * 0x00204081U & 0x01010101U;
}

// Codes of kBits bits whose levels are consecutive integers.
template <int kBits, int kBias>
struct UniformLevels {
  static constexpr int kCodeBits = kBits;
  static constexpr int kCodeBias = kBias;
  static constexpr bool kHasCodebook = false;
  static constexpr int kLevelBits = kBits;
  static constexpr int kLevelBias = kBias;

  static constexpr int get_level(int code) { return code - kBias; }
};

// Codes of four bits that select one of the sixteen kLevels, which fit in kBits signed bits.
template <int kBits, int8_t... kLevels>
struct Codebook {
  static_assert(sizeof...(kLevels) == 16);
  static constexpr int kCodeBits = 4;
  static constexpr int kCodeBias = 0;
  static constexpr bool kHasCodebook = true;
  static constexpr int kLevelBits = kBits;
  static constexpr int kLevelBias = 1 << (kBits - 1);

  static constexpr int get_level(int code) {
    constexpr int8_t kTable[] = {kLevels...};
    return kTable[code];
  }
};

// A block that is a single group.
template <class Levels, bool kMinimum>
struct SingleGroupLayout : Levels {
  static constexpr int kBlockSize = 32;
  static constexpr int kGroupSize = 32;
  static constexpr bool kHasMinimum = kMinimum;

  static constexpr int get_group_scale(int /*group*/) { return 1; }
  static constexpr int get_group_minimum(int /*group*/) { return 1; }
};
template <int kBits, int kBias, bool kMinimum>
using SingleGroupBlock = SingleGroupLayout<UniformLevels<kBits, kBias>, kMinimum>;

// A block of 256 values whose groups have small integer scales of their own.
template <class Levels, bool kMinimum, int kGroup>
struct SuperBlockLayout : Levels {
  static constexpr int kBlockSize = 256;
  static constexpr int kGroupSize = kGroup;
  static constexpr bool kHasMinimum = kMinimum;
};
template <int kBits, int kBias, bool kMinimum, int kGroup>
using SuperBlock = SuperBlockLayout<UniformLevels<kBits, kBias>, kMinimum, kGroup>;

// Eight six-bit scales and eight six-bit minimums, in twelve bytes.
struct SixBitPairs {
  uint8_t bytes[12];

  constexpr int get_scale(int group) const {
    return group < 4 ? bytes[group] & 63 : (bytes[group + 4] & 15) | bytes[group - 4] >> 6 << 4;
  }
  constexpr int get_minimum(int group) const {
    return group < 4 ? bytes[group + 4] & 63 : bytes[group + 4] >> 4 | bytes[group] >> 6 << 4;
  }
};

}  // namespace temper::blocks
