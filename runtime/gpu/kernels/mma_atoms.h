// MMA atoms: the inner step of a tiled matmul, one for each kind of arithmetic unit.
//
// An atom multiplies two panels that are stored row by row in shared memory as 32-bit words. A word
// is one f32 or two consecutive 16-bit values (kValuesPerWord). A warp accumulates a 32 x 32 output
// tile with 32 accumulators per lane; get_position() maps a lane and an accumulator to its output.
#pragma once

#include <bit>

#include "runtime/gpu/kernels/device_intrinsics.h"

namespace temper::gpu::kernels {

// The 32 rows of one operand that a warp multiplies. For the right operand they are columns of the
// matrix.
struct Panel {
  static constexpr int kWordCount = 16;
  // With this padding, four words of each of eight rows occupy 32 different banks.
  static constexpr int kPitch = kWordCount + 4;

  SharedArray<uint32_t> words;
  int first_row;
  // The remaining rows repeat the last one. Their products are not stored, so an atom may skip
  // them.
  int active_row_count;
  int pitch = kPitch;

  constexpr int get_index(int row_index, int word) const {
    return (first_row + min_value(row_index, active_row_count - 1)) * pitch + word;
  }
  TEMPER_DEVICE uint32_t load(auto& thread, int row_index, int word) const {
    return thread.load(words, get_index(row_index, word));
  }
};

struct Position {
  int row;
  int column;
};

using LaneAccumulators = float[32];

// Scalar FMA instructions, with 4 x 8 accumulators per lane.
struct FmaAtom {
  static constexpr int kMinSmVersion = 0;
  static constexpr int kValuesPerWord = 1;
  static constexpr int kStepWords = 4;

  static constexpr Position get_position(int lane, int sum) {
    return {lane / 4 + sum % 4 * 8, lane % 4 + sum / 4 * 4};
  }

  static TEMPER_DEVICE void accumulate(auto& thread, Panel left, Panel right, int word,
                                       LaneAccumulators& sums) {
    if (left.active_row_count <= 8) return accumulate_rows<1>(thread, left, right, word, sums);
    if (left.active_row_count <= 16) return accumulate_rows<2>(thread, left, right, word, sums);
    accumulate_rows<4>(thread, left, right, word, sums);
  }

  // Computes the first kRowCount of the lane's four rows.
  template <int kRowCount>
  static TEMPER_DEVICE void accumulate_rows(auto& thread, Panel left, Panel right, int word,
                                            LaneAccumulators& sums) {
    const int lane = thread.get_index() % kWarpSize;
    Vec4<uint32_t> rows[kRowCount];
    TEMPER_UNROLL
    for (int i = 0; i < kRowCount; ++i) {
      rows[i] = thread.load_vec4(left.words, left.get_index(get_position(lane, i).row, word));
    }
    TEMPER_UNROLL
    for (int j = 0; j < 8; ++j) {
      if (j * 4 >= right.active_row_count) break;
      const auto column =
          thread.load_vec4(right.words, right.get_index(get_position(lane, j * 4).column, word));
      TEMPER_UNROLL
      for (int i = 0; i < 4 * kRowCount; ++i) {
        float& sum = sums[j * 4 + i % kRowCount];
        sum = fmaf(std::bit_cast<float>(rows[i % kRowCount].values[i / kRowCount]),
                   std::bit_cast<float>(column.values[i / kRowCount]), sum);
      }
    }
  }
};

// mma.m8n8k4 computes four independent 8 x 8 products, one per quad pair (lanes 0-3 with 16-19, 4-7
// with 20-23, and so on). Here they form a 16 x 16 quadrant of the tile.
struct VoltaMmaAtom {
  static constexpr int kMinSmVersion = M8n8k4F16::kMinSmVersion;
  static constexpr int kValuesPerWord = 2;
  static constexpr int kStepWords = 2;

  static constexpr Position get_quadrant_origin(int lane, int quadrant) {
    return {quadrant / 2 * 16 + (lane & 4) * 2, quadrant % 2 * 16 + (lane & 8)};
  }

  static constexpr Position get_position(int lane, int sum) {
    const Position start = get_quadrant_origin(lane, sum / 8);
    return {start.row + (lane & 1) + (sum & 2) + (lane & 16) / 4,
            start.column + (sum & 1) + (lane & 2) + (sum & 4)};
  }

  static TEMPER_DEVICE void accumulate(auto& thread, Panel left, Panel right, int word,
                                       LaneAccumulators& sums) {
    const int lane = thread.get_index() % kWarpSize;
    const int row_index = lane % 4 + (lane & 16) / 4;
    TEMPER_UNROLL
    for (int quadrant = 0; quadrant < 4; ++quadrant) {
      if (quadrant / 2 * 16 >= left.active_row_count || quadrant % 2 * 16 >= right.active_row_count)
        continue;
      const Position start = get_quadrant_origin(lane, quadrant);
      const uint32_t a[] = {left.load(thread, start.row + row_index, word),
                            left.load(thread, start.row + row_index, word + 1)};
      const uint32_t b[] = {right.load(thread, start.column + row_index, word),
                            right.load(thread, start.column + row_index, word + 1)};
      const int first = quadrant * 8;
      thread.mma(M8n8k4F16{}, a, b, sums + first);
    }
  }
};

// Passes 16-bit operands to the tensor core unchanged.
template <class MmaShape>
struct HalfArithmetic {
  using Shape = MmaShape;
  using Operand = uint32_t;
  static constexpr int kValuesPerWord = 2;

  static TEMPER_DEVICE Operand convert_operand(auto& /*thread*/, uint32_t word) { return word; }
  static TEMPER_DEVICE void multiply(auto& thread, const Operand* a, const Operand* b,
                                     float* sums) {
    thread.mma(Shape{}, a, b, sums);
  }
};

// Rounds operands to TF32 first, because the tensor core would truncate them and bias the sum.
struct Tf32Arithmetic : HalfArithmetic<M16n8k8Tf32> {
  static constexpr int kValuesPerWord = 1;

  // Rounds `word` to TF32. Values near FLT_MAX are truncated and NaNs canonicalized, because
  // rounding would turn some of them into infinity.
  static TEMPER_DEVICE Operand convert_operand(auto& thread, uint32_t word) {
    const uint32_t magnitude = word & 0x7fffffffU;
    if (magnitude < 0x7f7ff000U) return thread.to_tf32(std::bit_cast<float>(word));
    return magnitude > 0x7f800000U ? 0x7fc00000U : word & 0xffffe000U;
  }
};

// Splits each operand into a high and a low TF32 term and sums all products except low * low. The
// running sum is kept outside the tensor core, whose truncation would cancel the gain in precision.
struct Tf32x3Arithmetic {
  using Shape = M16n8k8Tf32;
  struct Operand {
    uint32_t high;
    uint32_t low;
  };
  static constexpr int kValuesPerWord = 1;

  static TEMPER_DEVICE Operand convert_operand(auto& thread, uint32_t word) {
    const uint32_t high = Tf32Arithmetic::convert_operand(thread, word);
    return {high, thread.to_tf32(std::bit_cast<float>(word) - std::bit_cast<float>(high))};
  }

  static TEMPER_DEVICE void multiply(auto& thread, const Operand* a, const Operand* b,
                                     float* sums) {
    const uint32_t a_high[] = {a[0].high, a[1].high, a[2].high, a[3].high};
    const uint32_t a_low[] = {a[0].low, a[1].low, a[2].low, a[3].low};
    const uint32_t b_high[] = {b[0].high, b[1].high};
    const uint32_t b_low[] = {b[0].low, b[1].low};
    float terms[4] = {};
    thread.mma(Shape{}, a_low, b_high, terms);
    thread.mma(Shape{}, a_high, b_low, terms);
    // An infinite operand has no valid low term; the high terms alone then give the correct result.
    TEMPER_UNROLL
    for (float& term : terms) term = is_finite(term) ? term : 0;
    thread.mma(Shape{}, a_high, b_high, terms);
    TEMPER_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += terms[i];
  }
};

// A 2 x 4 grid of m16n8 instructions. In 32-bit words all their fragments have one layout: lane 4g
// + t has words t and t + 4 of rows g and g + 8 of the left panel and of row g of the right panel.
template <class Arithmetic>
struct MmaAtom {
  using Shape = typename Arithmetic::Shape;
  static constexpr int kMinSmVersion = Shape::kMinSmVersion;
  static constexpr int kValuesPerWord = Arithmetic::kValuesPerWord;
  static constexpr int kStepWords = 4 * Shape::kRightWordCount;

  static constexpr Position get_position(int lane, int sum) {
    return {sum / 4 % 2 * 16 + (sum & 2) * 4 + lane / 4, sum / 8 * 8 + lane % 4 * 2 + sum % 2};
  }

  static TEMPER_DEVICE void accumulate(auto& thread, Panel left, Panel right, int word,
                                       LaneAccumulators& sums) {
    const int row_index = thread.get_index() % kWarpSize / 4;
    const auto load_operand = [&](Panel panel, int first_row, int part) {
      const int lane_word = word + thread.get_index() % 4 + part * 4;
      return Arithmetic::convert_operand(thread,
                                         panel.load(thread, first_row + row_index, lane_word));
    };
    typename Arithmetic::Operand a[2][Shape::kLeftWordCount];
    TEMPER_UNROLL
    for (int i = 0; i < Shape::kLeftWordCount; ++i) {
      a[0][i] = load_operand(left, i % 2 * 8, i / 2);
      a[1][i] = load_operand(left, i % 2 * 8 + 16, i / 2);
    }
    TEMPER_UNROLL
    for (int first = 0; first < 32; first += 8) {
      if (first >= right.active_row_count) break;
      typename Arithmetic::Operand b[Shape::kRightWordCount];
      TEMPER_UNROLL
      for (int i = 0; i < Shape::kRightWordCount; ++i) b[i] = load_operand(right, first, i);
      Arithmetic::multiply(thread, a[0], b, sums + first);
      if (left.active_row_count > 16) Arithmetic::multiply(thread, a[1], b, sums + first + 4);
    }
  }
};

}  // namespace temper::gpu::kernels
