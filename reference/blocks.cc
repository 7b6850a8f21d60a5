#include "reference/blocks.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "reference/rounding.h"
#include "reference/scalars.h"
#include "runtime/base/error.h"

namespace temper::reference {
namespace {

// Reads fields of a block by byte offset.
class BlockReader {
 public:
  explicit BlockReader(const std::byte* start) : start_(start) {}

  double read_f16(int offset) const { return read_scalar(ElementType::f16, start_ + offset); }
  double read_f32(int offset) const { return read_scalar(ElementType::f32, start_ + offset); }
  int read_i8(int offset) const { return read_bits(offset, 0, 7) - 128 * read_bits(offset, 7, 1); }
  int read_bits(int offset, int first, int count) const {
    return std::to_integer<int>(start_[offset]) >> first & ((1 << count) - 1);
  }

 private:
  const std::byte* start_;
};

struct Header {
  int size;
  double scale;
  double minimum = 0;
  int bias = 0;
};

struct Multipliers {
  int scale = 1;
  int minimum = 1;
};

// `get_code` takes the index of a value, and `get_multipliers` the index of a sub-block.
template <class GetCode, class GetMultipliers>
[[gnu::always_inline]] inline void fill_block(Block& block, const Header& header, GetCode get_code,
                                              GetMultipliers get_multipliers) {
  block.size = header.size;
  block.scale = header.scale;
  block.minimum = header.minimum;
  block.bias = header.bias;
  // After unrolling, every offset and shift is a constant.
#pragma GCC unroll 256
  for (int index = 0; index < header.size; ++index) block.codes[index] = get_code(index);
  for (int sub_block = 0; sub_block < header.size / Block::kSubBlockSize; ++sub_block) {
    const Multipliers multipliers = get_multipliers(sub_block);
    block.sub_blocks[sub_block] = {header.scale * multipliers.scale,
                                   header.minimum * multipliers.minimum};
  }
}

template <class GetCode>
[[gnu::always_inline]] inline void fill_block(Block& block, const Header& header,
                                              GetCode get_code) {
  fill_block(block, header, get_code, [](int) { return Multipliers{}; });
}

// Sixteen bytes store the first 16 values in their low nibbles, and the last 16 in their high
// nibbles.
int read_nibble(BlockReader in, int offset, int i) {
  return in.read_bits(offset + i % 16, i / 16 * 4, 4);
}
int read_fifth_bit(BlockReader in, int offset, int i) {
  return 16 * in.read_bits(offset + i / 8, i % 8, 1);
}

// d, 16 bytes of nibbles
void unpack_q4_0(BlockReader in, Block& block) {
  fill_block(block, {.size = 32, .scale = in.read_f16(0), .bias = 8},
             [&](int i) { return read_nibble(in, 2, i); });
}

// d, m, 16 bytes of nibbles
void unpack_q4_1(BlockReader in, Block& block) {
  fill_block(block, {.size = 32, .scale = in.read_f16(0), .minimum = in.read_f16(2)},
             [&](int i) { return read_nibble(in, 4, i); });
}

// d, 4 bytes of fifth bits, 16 of nibbles
void unpack_q5_0(BlockReader in, Block& block) {
  fill_block(block, {.size = 32, .scale = in.read_f16(0), .bias = 16},
             [&](int i) { return read_fifth_bit(in, 2, i) + read_nibble(in, 6, i); });
}

// d, m, 4 bytes of fifth bits, 16 of nibbles
void unpack_q5_1(BlockReader in, Block& block) {
  fill_block(block, {.size = 32, .scale = in.read_f16(0), .minimum = in.read_f16(2)},
             [&](int i) { return read_fifth_bit(in, 4, i) + read_nibble(in, 8, i); });
}

// d, 32 signed bytes
void unpack_q8_0(BlockReader in, Block& block) {
  fill_block(block, {.size = 32, .scale = in.read_f16(0), .bias = 128},
             [&](int i) { return in.read_i8(2 + i) + 128; });
}

// An f32 scale, two 16-bit sums, 32 signed bytes
void unpack_q8_activation(BlockReader in, Block& block) {
  fill_block(block, {.size = 32, .scale = in.read_f32(0)},
             [&](int i) { return in.read_i8(8 + i); });
}

// Each 32 bytes store 128 values, 32 at each of four bit positions.
int read_two_bits(BlockReader in, int offset, int i) {
  return in.read_bits(offset + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2);
}
// Each 32 bytes store 64 values.
int read_four_bits(BlockReader in, int offset, int i) {
  return in.read_bits(offset + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4);
}
// 32 bytes store all 256 values.
int read_one_bit(BlockReader in, int offset, int i) {
  return in.read_bits(offset + i % 32, i / 32, 1);
}

// 16 bytes with a scale and a minimum each, 64 of codes, d, dmin
void unpack_q2_k(BlockReader in, Block& block) {
  fill_block(
      block, {.size = 256, .scale = in.read_f16(80), .minimum = -in.read_f16(82)},
      [&](int i) { return read_two_bits(in, 16, i); },
      [&](int sub_block) {
        return Multipliers{in.read_bits(sub_block, 0, 4), in.read_bits(sub_block, 4, 4)};
      });
}

// 32 bytes of third bits, 64 of low bits, 12 of six-bit scales, d
void unpack_q3_k(BlockReader in, Block& block) {
  fill_block(
      block, {.size = 256, .scale = in.read_f16(108), .bias = 4},
      [&](int i) { return 4 * read_one_bit(in, 0, i) + read_two_bits(in, 32, i); },
      [&](int sub_block) {
        const int low = in.read_bits(96 + sub_block % 8, sub_block / 8 * 4, 4);
        const int high = in.read_bits(104 + sub_block % 4, sub_block / 4 * 2, 2);
        return Multipliers{16 * high + low - 32};
      });
}

// Reads bytes 4 to 15 of q4_k and q5_k, for groups of two sub-blocks. The first four scales and
// minimums have a byte each, whose top two bits are the high bits of the last four.
Multipliers read_six_bit_multipliers(BlockReader in, int sub_block) {
  const int group = sub_block / 2;
  if (group < 4) return {in.read_bits(4 + group, 0, 6), in.read_bits(8 + group, 0, 6)};
  return {16 * in.read_bits(group, 6, 2) + in.read_bits(8 + group, 0, 4),
          16 * in.read_bits(4 + group, 6, 2) + in.read_bits(8 + group, 4, 4)};
}

// d, dmin, 12 bytes of multipliers, 128 of nibbles
void unpack_q4_k(BlockReader in, Block& block) {
  fill_block(
      block, {.size = 256, .scale = in.read_f16(0), .minimum = -in.read_f16(2)},
      [&](int i) { return read_four_bits(in, 16, i); },
      [&](int sub_block) { return read_six_bit_multipliers(in, sub_block); });
}

// d, dmin, 12 bytes of multipliers, 32 of fifth bits, 128 of nibbles
void unpack_q5_k(BlockReader in, Block& block) {
  fill_block(
      block, {.size = 256, .scale = in.read_f16(0), .minimum = -in.read_f16(2)},
      [&](int i) { return 16 * read_one_bit(in, 16, i) + read_four_bits(in, 48, i); },
      [&](int sub_block) { return read_six_bit_multipliers(in, sub_block); });
}

// 128 bytes of nibbles, 64 of high bits, 16 signed scales, d
void unpack_q6_k(BlockReader in, Block& block) {
  fill_block(
      block, {.size = 256, .scale = in.read_f16(208), .bias = 32},
      [&](int i) {
        return 16 * read_two_bits(in, 128, i) +
               in.read_bits(i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4);
      },
      [&](int sub_block) { return Multipliers{in.read_i8(192 + sub_block)}; });
}

// In the next three formats a nibble selects a level, which is stored as the code.

// An E8M0 scale, 16 bytes of E2M1 numbers. The codes are twice those, so the scale is halved.
void unpack_mxfp4(BlockReader in, Block& block) {
  fill_block(
      block, {.size = 32, .scale = std::ldexp(0.5, in.read_bits(0, 0, 8) - 127)}, [&](int i) {
        const int nibble = read_nibble(in, 1, i);
        const int exponent = nibble / 2 % 4;
        const int magnitude = exponent == 0 ? nibble % 2 : (2 + nibble % 2) << (exponent - 1);
        return nibble < 8 ? magnitude : -magnitude;
      });
}

constexpr std::array kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};

// d, 16 bytes of nibbles
void unpack_iq4_nl(BlockReader in, Block& block) {
  fill_block(block, {.size = 32, .scale = in.read_f16(0)},
             [&](int i) { return kIq4Levels[read_nibble(in, 2, i)]; });
}

// d, 2 bytes of the high bits of eight multipliers, 4 of their low bits, 8 times 16 of nibbles
void unpack_iq4_xs(BlockReader in, Block& block) {
  fill_block(
      block, {.size = 256, .scale = in.read_f16(0)},
      [&](int i) { return kIq4Levels[read_nibble(in, 8 + i / 32 * 16, i % 32)]; },
      [&](int sub_block) {
        const int group = sub_block / 2;
        const int high = in.read_bits(2 + group / 4, group % 4 * 2, 2);
        return Multipliers{16 * high + in.read_bits(4 + group / 2, group % 2 * 4, 4) - 32};
      });
}

int16_t sum_half_block(const std::byte* activation, int half) {
  int sum = 0;
  for (int i = 0; i < 16; ++i) sum += BlockReader(activation).read_i8(8 + 16 * half + i);
  return static_cast<int16_t>(sum);
}

// Writes `formula` of each code to `output`, one sub-block at a time so that the loop vectorizes.
template <class Formula>
void for_each_code(const Block& block, double* output, Formula formula) {
  for (int first = 0; first < block.size; first += Block::kSubBlockSize) {
    const Block::SubBlock sub_block = block.get_sub_block(first);
#pragma GCC unroll 16
    for (int index = 0; index < Block::kSubBlockSize; ++index)
      *output++ = formula(sub_block, block.codes[first + index]);
  }
}

}  // namespace

void Block::get_values(double* output) const {
  for_each_code(*this, output, [&](SubBlock sub_block, int code) {
    return sub_block.scale * (code - bias) + sub_block.minimum;
  });
}

void Block::get_magnitudes(double* output) const {
  for_each_code(*this, output, [&](SubBlock sub_block, int code) {
    return std::abs(sub_block.scale * (code + bias)) + std::abs(sub_block.minimum);
  });
}

void unpack_block(ElementType type, const std::byte* bytes, Block& block) {
  const BlockReader in(bytes);
  switch (type) {
    case ElementType::q4_0: return unpack_q4_0(in, block);
    case ElementType::q4_1: return unpack_q4_1(in, block);
    case ElementType::q5_0: return unpack_q5_0(in, block);
    case ElementType::q5_1: return unpack_q5_1(in, block);
    case ElementType::q8_0: return unpack_q8_0(in, block);
    case ElementType::q2_k: return unpack_q2_k(in, block);
    case ElementType::q3_k: return unpack_q3_k(in, block);
    case ElementType::q4_k: return unpack_q4_k(in, block);
    case ElementType::q5_k: return unpack_q5_k(in, block);
    case ElementType::q6_k: return unpack_q6_k(in, block);
    case ElementType::q8_activation: return unpack_q8_activation(in, block);
    case ElementType::mxfp4: return unpack_mxfp4(in, block);
    case ElementType::iq4_nl: return unpack_iq4_nl(in, block);
    case ElementType::iq4_xs: return unpack_iq4_xs(in, block);
    case ElementType::f32... ElementType::boolean: break;
  }
  fail(ErrorCode::internal, "{} has no blocks", get_name(type));
}

ElementType get_q8_scale_type(ElementType type) {
  return type == ElementType::q8_0 ? ElementType::f16 : ElementType::f32;
}

double compute_q8_scale(std::span<const double> values) {
  double max_magnitude = 0;
  for (const double value : values) {
    if (!std::isfinite(value)) return kNan;
    max_magnitude = std::max(max_magnitude, std::abs(value));
  }
  return max_magnitude / kQ8MaxCode;
}

void pack_q8(ElementType type, std::span<const double> values, std::byte* bytes) {
  const double scale = round_to(get_q8_scale_type(type), compute_q8_scale(values));
  write_scalar(get_q8_scale_type(type), bytes, scale);
  std::byte* codes = bytes + (type == ElementType::q8_0 ? 2 : 8);
  for (const double value : values) {
    const double code = scale > 0 ? std::nearbyint(value / scale) : 0;
    write_bytes(codes++, static_cast<int8_t>(std::clamp<double>(code, -kQ8MaxCode, kQ8MaxCode)));
  }
  if (type == ElementType::q8_activation) {
    write_bytes(bytes + 4, sum_half_block(bytes, 0));
    write_bytes(bytes + 6, sum_half_block(bytes, 1));
  }
}

bool has_correct_sums(const std::byte* bytes) {
  return read_bytes<int16_t>(bytes + 4) == sum_half_block(bytes, 0) &&
         read_bytes<int16_t>(bytes + 6) == sum_half_block(bytes, 1);
}

}  // namespace temper::reference
