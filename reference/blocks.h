// Decoders of the block formats, written value by value. They share no code with the kernels.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "reference/rounding.h"
#include "runtime/graph/element_type.h"

namespace temper::reference {

// An unpacked block of any format. Only the entries for the first `size` values are set.
struct Block {
  // Each sub-block of 16 values has a multiple of the block's scale and minimum.
  struct SubBlock {
    double scale;
    double minimum;
  };
  static constexpr int kSubBlockSize = 16;

  int size = 0;
  double scale = 0;
  double minimum = 0;
  int bias = 0;  // Formats with a bias have no minimum.
  std::array<SubBlock, 16> sub_blocks;
  std::array<int, 256> codes;

  const SubBlock& get_sub_block(size_t index) const { return sub_blocks[index / kSubBlockSize]; }
  double get_value(size_t index) const {
    return get_sub_block(index).scale * (codes[index] - bias) + get_sub_block(index).minimum;
  }
  // These two write `size` values to `output`.
  void get_values(double* output) const;
  // A kernel may multiply by the unsigned code and subtract the bias or minimum afterwards, so each
  // contributes its own magnitude, however small their difference.
  void get_magnitudes(double* output) const;
};

// Unpacks `bytes` into `block`, which is large and worth reusing. `type` must be a block format.
void unpack_block(ElementType type, const std::byte* bytes, Block& block);

// The two formats that kernels write: q8_0 and q8_activation.
inline constexpr int kQ8BlockSize = 32;
inline constexpr int kQ8MaxCode = 127;

// The relative error of a scale: a division, or a product with a rounded 1 / 127.
inline constexpr double kQ8ScaleError = get_rounding_error(2);

// Returns how much more than half a scale a value of this `magnitude` may be from its code. The
// quotient may use a reciprocal, taken before the scale's two roundings or its underflow.
constexpr double get_q8_code_slack(double magnitude) {
  return get_rounding_error(4) * magnitude + kQ8MaxCode * kUnderflowError;
}

ElementType get_q8_scale_type(ElementType type);
// Returns the largest magnitude of `values` over 127, unrounded, or NaN if a value is not finite.
double compute_q8_scale(std::span<const double> values);
// Quantizes the 32 `values` into one block of `type` at `bytes`.
void pack_q8(ElementType type, std::span<const double> values, std::byte* bytes);
// Whether the two sums in the q8_activation block at `bytes` equal those of its codes.
bool has_correct_sums(const std::byte* bytes);

}  // namespace temper::reference
