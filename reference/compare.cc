#include "reference/compare.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "reference/blocks.h"
#include "reference/rounding.h"
#include "reference/scalars.h"
#include "reference/views.h"

namespace temper::reference {
namespace {

struct Element {
  int64_t position;  // Row-major, in the output.
  double got;
  double value;
  double bound = 0;
};

class Comparison {
 public:
  Comparison(const Expectation& expected, const TensorRef& output)
      : expected_(expected), output_(output), type_(output.type.element) {}

  // Checks `count` output values from `position` against the expectation's values from `entry`.
  void check_range(int64_t position, int64_t entry, int64_t count) {
    const int64_t size = get_block_size(type_);
    const int64_t stride = get_block_bytes(type_);
    const std::byte* bytes = output_.bytes.data() + position / size * stride;
    for (int64_t done = 0; done < count; done += size, bytes += stride) {
      if (is_scalar(type_)) {
        check_scalar(position + done, entry + done, read_scalar(type_, bytes));
      } else {
        check_block(position + done, get_values(expected_.value).subspan(entry + done, size),
                    bytes);
      }
    }
    verdict_.stats.element_count += count;
  }

  void check_unchanged_rows(const TensorRef& before, int64_t first_row, int64_t end_row) {
    const int64_t size = get_block_size(type_);
    const int64_t stride = get_block_bytes(type_);
    const int64_t row_bytes = get_column_count(output_.type) / size * stride;
    const auto old = before.bytes.subspan(first_row * row_bytes, (end_row - first_row) * row_bytes);
    const auto changed =
        std::ranges::mismatch(old, output_.bytes.subspan(first_row * row_bytes)).in1;
    if (changed == old.end()) return;
    const int64_t position = (first_row * row_bytes + (changed - old.begin())) / stride * size;
    record_mismatch(
        {position, to_array(output_, position, 1, size)(0), to_array(before, position, 1, size)(0)},
        "is in a row that no slot selects, but");
  }

  Verdict finish() {
    if (verdict_.mismatch && verdict_.mismatch->wrong_count > 1) {
      verdict_.mismatch->message +=
          fmt::format(" (first of {} wrong)", verdict_.mismatch->wrong_count);
    }
    return std::move(verdict_);
  }

 private:
  void check_scalar(int64_t position, int64_t entry, double got) {
    const double value = expected_.value(entry);
    const double bound = expected_.bound(entry);
    const bool may_overflow = expected_.may_overflow(entry);
    ComparisonStats& stats = verdict_.stats;
    if (may_overflow && (bound == kInfinity || !std::isfinite(got))) {
      ++stats.vacuous_count;
      return;
    }
    if (!std::isfinite(value)) {
      ++stats.exact_count;
      const double stored = has_infinity_ ? value : kNan;
      if (std::isnan(stored) ? !std::isnan(got) : got != stored)
        record_mismatch({position, got, stored});
      return;
    }

    // Rounding is monotonic, so these are the extremes that the interval can round to.
    const double lowest = round_to(type_, value - bound);
    const double highest = bound == 0 ? lowest : round_to(type_, value + bound);
    if (lowest == highest) {
      ++stats.exact_count;
    } else if (bound >= std::abs(value) && (value != 0 || bound == kInfinity)) {
      ++stats.vacuous_count;
    }
    if (!has_infinity_ && std::isnan(got) && (std::isinf(lowest) || std::isinf(highest))) return;
    const bool is_inside = lowest <= got && got <= highest;
    const bool has_wrong_sign =
        expected_.has_signed_zeros && bound == 0 && std::signbit(got) != std::signbit(value);
    if (!is_inside || has_wrong_sign) {
      record_mismatch({position, got, bound == 0 && value != 0 ? lowest : value, bound});
    } else if (bound > 0 && std::isfinite(got)) {
      record_error_ratio((std::abs(got - value) - get_half_ulp(type_, got)) / bound);
    }
  }

  // Checks the scale first, and then each value against the scale that was stored.
  void check_block(int64_t position, std::span<const double> values, const std::byte* bytes) {
    unpack_block(type_, bytes, block_);
    const double scale = compute_q8_scale(values);
    if (std::isnan(scale)) {
      if (!std::isnan(block_.scale))
        record_mismatch({position, block_.scale, scale}, kScaleDescription);
      return;
    }
    const bool is_activation = type_ == ElementType::q8_activation;
    if (is_activation && !has_correct_sums(bytes)) {
      record_mismatch({position, block_.get_value(0), values[0]},
                      "starts a block with wrong sums, and");
      return;
    }
    const double scale_bound = kQ8ScaleError * scale;
    if (is_activation && scale - scale_bound < kMinNormal && is_block_zero()) return;
    const bool is_inside =
        round_to(get_q8_scale_type(type_), scale - scale_bound) <= block_.scale &&
        block_.scale <= round_to(get_q8_scale_type(type_), scale + scale_bound);
    if (!is_inside) {
      record_mismatch({position, block_.scale, scale, scale_bound}, kScaleDescription);
      return;
    }
    if (std::isinf(block_.scale)) {
      verdict_.stats.vacuous_count += kQ8BlockSize;
      return;
    }
    for (int index = 0; index < kQ8BlockSize; ++index) check_code(position, index, values[index]);
  }

  void check_code(int64_t block_position, int index, double source) {
    const double limit = kQ8MaxCode * block_.scale;
    const double value = std::clamp(source, -limit, limit);
    const double bound = block_.scale / 2 + get_q8_code_slack(std::abs(value));
    const double got = block_.get_value(index);
    const double error = std::abs(got - value);
    if (error > bound || std::abs(got) > limit) {
      record_mismatch({block_position + index, got, value, bound});
    } else if (block_.scale - error > bound) {
      ++verdict_.stats.exact_count;
    }
  }

  bool is_block_zero() const {
    for (int index = 0; index < kQ8BlockSize; ++index) {
      if (block_.get_value(index) != 0) return false;
    }
    return true;
  }

  void record_error_ratio(double ratio) {
    verdict_.stats.worst_ratio = std::max(verdict_.stats.worst_ratio, ratio);
  }

  ErrorSize classify_error(const Element& element) const {
    const double error = std::abs(element.got - element.value);
    if (!std::isfinite(error)) return ErrorSize::non_finite;
    const double ulp = is_any_float(type_) ? 2 * get_half_ulp(type_, element.value) : 0;
    if (error <= 8 * element.bound + 4 * ulp) return ErrorSize::rounding;
    const double scale = std::max(std::abs(element.value), expected_rms_);
    return error <= scale / 32 ? ErrorSize::small : ErrorSize::large;
  }

  void record_mismatch(const Element& element, std::string_view description = "") {
    if (!verdict_.mismatch) describe_first_mismatch(element, description);
    ++verdict_.mismatch->wrong_count;
    verdict_.mismatch->size = std::max(verdict_.mismatch->size, classify_error(element));
  }

  void describe_first_mismatch(const Element& element, std::string_view description) {
    if (expected_.value.size() > 0) {
      expected_rms_ = std::sqrt(get_finite_magnitude(expected_.value).square().mean());
    }
    const Extents index = unravel_index(element.position, output_.type.shape);
    const std::string margin =
        element.bound == 0 ? "exactly" : fmt::format("+- {:.3g}", element.bound);
    verdict_.mismatch = {
        index,
        element.got,
        element.value,
        element.bound,
        fmt::format("element {} {}{}is {:.9g}, expected {:.9g} {}", to_string(index), description,
                    description.empty() ? "" : " ", element.got, element.value, margin),
        element.position,
        0,
        ErrorSize::none};
  }

  static constexpr std::string_view kScaleDescription = "starts a block whose scale";

  const Expectation& expected_;
  const TensorRef& output_;
  ElementType type_;
  bool has_infinity_ = get_traits(type_).has_infinity;  // If not, an overflow gives NaN.
  Block block_;
  Verdict verdict_;
  double expected_rms_ = 0;  // Set at the first mismatch.
};

}  // namespace

Verdict compare_with_expectation(const Expectation& expected, const TensorRef& before,
                                 const TensorRef& output) {
  Comparison comparison(expected, output);
  if (!expected.replaced_rows) {
    comparison.check_range(0, 0, output.type.get_element_count());
    return comparison.finish();
  }
  const int64_t column_count = get_column_count(output.type);
  int64_t next_row = 0;
  int64_t entry = 0;
  for (const int64_t row : *expected.replaced_rows) {
    comparison.check_unchanged_rows(before, next_row, row);
    comparison.check_range(row * column_count, entry, column_count);
    next_row = row + 1;
    entry += column_count;
  }
  comparison.check_unchanged_rows(before, next_row, get_row_count(output.type));
  return comparison.finish();
}

}  // namespace temper::reference
