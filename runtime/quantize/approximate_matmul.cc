// The matrix is read once, so packing it would cost more than the matmul. Instead each vector lane
// is a token, and the weights are broadcast from their rows, two at a time.
//
// 16-bit integers multiply twice as fast as floats. No partial sum exceeds the product of its two
// rows' norms, so with fixed norms a complete row is summed in 32 bits and has one scale.
#include "runtime/quantize/approximate_matmul.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "runtime/base/arithmetic.h"
#include "runtime/cpu/simd/routines.h"
#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/quantize/approximate_matmul.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<int16_t> kHalves;
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = HWY_TARGET <= HWY_AVX3 ? 4 : 2;
constexpr int64_t kTileTokens = kTileVectors * kLanes;

// Converts rows of floats into pairs of 16-bit integers, zero-padded to full vectors.
class RowQuantizer {
 public:
  RowQuantizer(InstructionSet set, int64_t column_count)
      : routines_(get_vector_routines(set)),
        column_count_(column_count),
        values_(round_up(column_count, 2 * kLanes)) {}

  int64_t get_pair_count() const { return std::ssize(values_) / 2; }

  // Quantizes `row` into `to`, and returns the scale of the integers.
  float quantize_row(ElementType type, const std::byte* row, int32_t* to) {
    float* const values = values_.data();
    const int64_t count = get_pair_count();
    routines_.convert_to_f32(type, row, column_count_, values);
    const float norm = std::sqrt(routines_.reduce_sum_of_squares(values, column_count_, 0));
    // Below this, squares underflow, and the norm may be too small.
    if (!std::isfinite(norm) || norm < 1e-15F) {
      std::fill_n(to, count, 0);
      return std::isfinite(norm) ? 0 : NAN;
    }
    // Any pairing is valid, if both operands use the same one.
    const Floats factor = splat(kApproximateRowNorm / norm);
    const auto nearest = [&](const float* from) HWY_ATTR {
      return hn::BitCast(kI32, hn::MulAdd(load(from), factor, splat(kRoundingConstant)));
    };
    for (int64_t pair = 0; pair < count; pair += kLanes) {
      const Integers low = nearest(values + 2 * pair) & hn::Set(kI32, 0xffff);
      hn::StoreU(low | hn::ShiftLeft<16>(nearest(values + 2 * pair + kLanes)), kI32, to + pair);
    }
    return norm / kApproximateRowNorm;
  }

 private:
  const VectorRoutines& routines_;
  int64_t column_count_;
  std::vector<float> values_;
};

// Computes sums[row, token] = rows[row, pair] x panel[pair, token], and prefetches
// `prefetch_bytes`.
HWY_NOINLINE void multiply_tile(const int32_t* rows, const int32_t* panel, int64_t pair_count,
                                std::span<const std::byte> prefetch_bytes, int32_t* sums) {
  Integers first[kTileRows * kTileVectors];
  Integers second[kTileRows * kTileVectors];  // Only some targets use these.
#pragma GCC unroll 24
  for (int index = 0; index < kTileRows * kTileVectors; ++index)
    first[index] = second[index] = hn::Zero(kI32);
  const int64_t step = std::ssize(prefetch_bytes) / pair_count;
  for (int64_t pair = 0; pair < pair_count; ++pair, panel += kTileTokens) {
    hwy::Prefetch(prefetch_bytes.data() + pair * step);
    TEMPER_UNROLL
    for (int64_t row = 0; row < kTileRows; ++row) {
      const auto weights = hn::BitCast(kHalves, hn::Set(kI32, rows[row * pair_count + pair]));
      TEMPER_UNROLL
      for (int64_t vector = 0; vector < kTileVectors; ++vector) {
        const int64_t index = row * kTileVectors + vector;
        const auto tokens = hn::BitCast(kHalves, hn::Load(kI32, panel + vector * kLanes));
        first[index] =
            hn::ReorderWidenMulAccumulate(kI32, weights, tokens, first[index], second[index]);
        pin_to_register(first[index]);
      }
    }
  }
#pragma GCC unroll 24
  for (int index = 0; index < kTileRows * kTileVectors; ++index) {
    hn::StoreU(hn::RearrangeToOddPlusEven(first[index], second[index]), kI32,
               sums + index * kLanes);
  }
}

// The tokens, as panels of [pair, token].
struct Panels {
  Panels(InstructionSet set, std::span<const float> tokens, int64_t column_count) {
    RowQuantizer quantizer(set, column_count);
    pair_count = quantizer.get_pair_count();
    const int64_t count = std::ssize(tokens) / column_count;
    storage.resize(round_up(count, kTileTokens) * pair_count + kLanes);
    void* start = storage.data();
    size_t space = storage.size() * sizeof(int32_t);
    words = static_cast<int32_t*>(std::align(sizeof(Integers), 0, start, space));

    std::vector<int32_t> row(pair_count);
    for (int64_t token = 0; token < count; ++token) {
      const std::byte* from = std::as_bytes(tokens.subspan(token * column_count)).data();
      scales.push_back(quantizer.quantize_row(ElementType::f32, from, row.data()));
      int32_t* to = words + token / kTileTokens * kTileTokens * pair_count + token % kTileTokens;
      for (int64_t pair = 0; pair < pair_count; ++pair) to[pair * kTileTokens] = row[pair];
    }
  }

  int64_t pair_count;
  std::vector<int32_t> storage;
  int32_t* words;
  std::vector<float> scales;
};

void multiply(InstructionSet set, std::span<const float> tokens, const TensorType& matrix,
              const std::byte* bytes, float* outputs, ThreadPool& pool) {
  const int64_t row_count = matrix.shape[0];
  const int64_t column_count = matrix.shape[1];
  const int64_t row_bytes = column_count * get_block_bytes(matrix.element);
  const Panels panels(set, tokens, column_count);
  const int64_t pair_count = panels.pair_count;
  const int64_t token_count = std::ssize(panels.scales);

  pool.parallel_for(row_count, 8 * kTileRows, [&](int64_t begin, int64_t end) HWY_ATTR {
    RowQuantizer quantizer(set, column_count);
    std::vector<int32_t> tile(kTileRows * pair_count);
    float scales[kTileRows];
    int32_t sums[kTileRows * kTileTokens];
    for (int64_t first_row = begin; first_row < end; first_row += kTileRows) {
      const int64_t tile_row_count = std::min(kTileRows, end - first_row);
      for (int64_t row = 0; row < tile_row_count; ++row) {
        scales[row] = quantizer.quantize_row(matrix.element, bytes + (first_row + row) * row_bytes,
                                             &tile[row * pair_count]);
      }
      const int64_t next = first_row + tile_row_count;
      const std::span prefetch_bytes(bytes + next * row_bytes,
                                     std::min(kTileRows, row_count - next) * row_bytes);
      for (int64_t first = 0; first < token_count; first += kTileTokens) {
        multiply_tile(tile.data(), panels.words + first * pair_count, pair_count, prefetch_bytes,
                      sums);
        for (int64_t token = first; token < std::min(first + kTileTokens, token_count); ++token) {
          for (int64_t row = 0; row < tile_row_count; ++row) {
            const auto sum = static_cast<float>(sums[row * kTileTokens + token - first]);
            outputs[token * row_count + first_row + row] = sum * scales[row] * panels.scales[token];
          }
        }
      }
    }
  });
}

}  // namespace
}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper {

void approximate_matmul(InstructionSet set, std::span<const float> tokens, const TensorType& matrix,
                        const std::byte* rows, float* outputs, ThreadPool& pool) {
  using namespace cpu;
  TEMPER_VERSION_FOR(set, multiply)(set, tokens, matrix, rows, outputs, pool);
}

}  // namespace temper
#endif
