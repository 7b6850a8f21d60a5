#include "reference/operand_rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "reference/rounding.h"

namespace temper::reference {
namespace {

constexpr double kF16Roundoff = 0x1p-11;
constexpr double kMinNormalF16 = 0x1p-14;

// Returns the largest power of two that is at most `magnitude`, or 0 for 0.
double get_binade(double magnitude) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(magnitude) >> 52 << 52);
}

// A binary format without an upper limit.
struct Format {
  double epsilon;      // The spacing of the numbers from 1 to 2.
  double min_spacing;  // The spacing of the subnormal numbers.
  double min_normal;
};

constexpr Format make_f16_format(double divisor) {
  return {0x1p-10, 0x1p-24 * divisor, kMinNormalF16 * divisor};
}

// Returns an upper bound of the divisor of a row. It grows with `max_magnitude`, so it holds for an
// uncertain row too.
double get_max_divisor(double max_magnitude) {
  const double binade = get_binade(max_magnitude * (1 + 2 * kUnitRoundoff));
  return std::max(std::min(1.0, binade * 0x1p10), binade * 0x1p-14);
}

// Rounds each row to get_format(row). Every finer format contains that format's numbers, so its
// error is no larger.
RoundedOperand round_rows(const Array& magnitude, const Array& radius, auto get_format) {
  RoundedOperand rounded{Array::Zero(magnitude.rows(), magnitude.cols()), magnitude};
  for (Index row = 0; row < magnitude.rows() && magnitude.cols() > 0; ++row) {
    const Format format = get_format(row);
    for (Index column = 0; column < magnitude.cols(); ++column) {
      const double entry = magnitude(row, column);
      if (entry == 0) continue;
      const double spacing = std::max(get_binade(entry) * format.epsilon, format.min_spacing);
      const bool is_exact = radius.size() == 0 || radius(row, column) == 0;
      double error =
          is_exact ? std::abs(entry - std::rint(entry / spacing) * spacing) : spacing / 2;
      // A quantized entry is rounded to f32 first, which moves it and so its distance.
      if (error > 0) error += 2 * kUnitRoundoff * entry;
      rounded.error(row, column) = error;
      rounded.magnitude(row, column) = std::max(entry + error, format.min_normal);
    }
  }
  return rounded;
}

}  // namespace

RoundedOperand round_to_f16(const Array& magnitude, const Array& radius) {
  return round_rows(magnitude, radius, [](Index /*row*/) { return make_f16_format(1); });
}

RoundedOperand round_rows_to_scaled_f16(const Array& magnitude, const Array& radius) {
  return round_rows(magnitude, radius, [&](Index row) {
    return make_f16_format(get_max_divisor(magnitude.row(row).maxCoeff()));
  });
}

RoundedOperand split_into_bf16_pairs(const Array& magnitude, const Array& radius) {
  RoundedOperand rounded = round_rows(
      magnitude, radius, [](Index /*row*/) { return Format{0x1p-15, 0x1p-133, kMinNormal}; });
  // The terms have one sign, and the low one may be subnormal.
  rounded.magnitude += (magnitude > 0).cast<double>() * kMinNormal;
  return rounded;
}

Array F16Attention::get_score_errors(const Array& query_magnitude, const Array& query_radius,
                                     double scale) const {
  const RoundedOperand query = round_rows_to_scaled_f16(query_magnitude, query_radius);
  // Each term may cause two truncations, which count as four roundings.
  const double relative = get_rounding_error(4 * static_cast<double>(query_magnitude.cols()));
  const Array totals = multiply_transposed(query.magnitude, keys_.magnitude);
  const Array rounding_errors = multiply_transposed(query.error, keys_.magnitude) +
                                multiply_transposed(query.magnitude, keys_.error);
  // `scale` may underflow when its base changes, and when it is multiplied by the query's divisor.
  const Array underflow =
      (totals + 0x1p15 * keys_.magnitude.rowwise().sum().transpose()) * kUnderflowError;
  return ((rounding_errors + totals * relative) * std::abs(scale) + underflow) *
         (1 + get_rounding_error(4));
}

Array F16Attention::get_output_errors(const Array& max_weights) const {
  const auto position_count = static_cast<double>(max_weights.cols());
  // A term is rounded before it is rescaled and divided by the sum of the terms, which is at least
  // 1. So only those operations' roundings can enlarge the absolute error of a subnormal term.
  const double min_normal = kMinNormalF16 * (1 + get_rounding_error(2 * position_count + 2));
  const Array aligned_weights = max_weights.max(min_normal);
  const double relative =
      kF16Roundoff + get_rounding_error(4 * position_count) * (1 + kF16Roundoff);
  return multiply_transposed(aligned_weights, values_.magnitude) * relative +
         multiply_transposed(max_weights, values_.error);
}

}  // namespace temper::reference
