// A range becomes an automaton over decimal digits. Its state is the position, whether the digits
// so far equal those of the lower or the upper bound, and the remainder for multipleOf.
#include "runtime/text/grammar/number_grammar.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "runtime/base/error.h"

namespace temper::grammar {
namespace {

constexpr long double kDefaultMax = 999'999'999'999'999'999.0L;
constexpr size_t kMinFractionDigits = 16;
constexpr int kMaxListedCount = 256;
constexpr int kMaxModulus = 100;
// Bounds the automaton for multipleOf, which has a state for each digit and remainder.
constexpr long double kMaxMultiple = 999'999'999'999.0L;

struct Decimal {
  std::string integer;
  std::string fraction;
};

// Returns `magnitude` exactly if it is an integer, and otherwise the shortest decimal that rounds
// to it as a double.
Decimal to_decimal(long double magnitude) {
  std::array<char, 512> buffer{};
  const auto [end, error] =
      magnitude == std::floor(magnitude)
          ? std::to_chars(buffer.begin(), buffer.end(), std::abs(magnitude),
                          std::chars_format::fixed, 0)
          : std::to_chars(buffer.begin(), buffer.end(), static_cast<double>(magnitude),
                          std::chars_format::fixed);
  const std::string text(buffer.data(), end);
  const size_t point = std::min(text.find('.'), text.size());
  return {text.substr(0, point), text.substr(std::min(point + 1, text.size()))};
}

// Matches the decimals between two bounds that have equally many integer digits.
class DigitAutomaton {
 public:
  DigitAutomaton(RuleSet& rules, int modulus) : rules_(rules), modulus_(modulus) {}

  Expression add_range(const Decimal& low, const Decimal& high, size_t fraction_size) {
    integer_size_ = low.integer.size();
    low_ = low.integer + low.fraction;
    high_ = high.integer + high.fraction;
    low_.resize(integer_size_ + fraction_size, '0');
    high_.resize(low_.size(), '0');
    return add_state(0, true, true, 0);
  }

 private:
  Expression add_state(size_t position, bool is_at_low, bool is_at_high, int remainder) {
    is_at_low = is_at_low && low_.find_first_not_of('0', position) != std::string::npos;
    is_at_high = is_at_high && high_.find_first_not_of('9', position) != std::string::npos;
    if (is_at_low || is_at_high) return add_digits(position, is_at_low, is_at_high, remainder);
    const auto remaining_count = static_cast<int64_t>(low_.size() - position);
    if (modulus_ > 1) {
      const std::pair key(remaining_count, remainder);
      if (!free_states_.contains(key)) {
        free_states_.emplace(key, add_digits(position, false, false, remainder));
      }
      return free_states_[key];
    }
    if (position > integer_size_) return make_repetition("[0-9]", 0, remaining_count);
    const auto integer_count = static_cast<int64_t>(integer_size_ - position);
    std::string digits = make_repetition("[0-9]", integer_count, integer_count);
    if (remaining_count == integer_count) return digits;
    return fmt::format(R"({} ("." {})?)", digits,
                       make_repetition("[0-9]", 1, remaining_count - integer_count));
  }

  Expression add_digits(size_t position, bool is_at_low, bool is_at_high, int remainder) {
    std::vector<Expression> alternatives;
    if (position >= integer_size_ && !is_at_low && remainder == 0) {
      alternatives.emplace_back(kEmptyLiteral);
    }
    if (position == low_.size()) return make_choice(alternatives);
    const char first = is_at_low ? low_[position] : '0';
    const char last = is_at_high ? high_[position] : '9';
    std::map<std::string, std::string> digits_by_successor;
    for (char digit = first; digit <= last; ++digit) {
      if (const Expression successor =
              add_state(position + 1, is_at_low && digit == first, is_at_high && digit == last,
                        (remainder * 10 + digit - '0') % modulus_)) {
        digits_by_successor[*successor] += digit;
      }
    }
    for (const auto& [successor, digits] : digits_by_successor) {
      alternatives.emplace_back(
          fmt::format("{}[{}] {}", position == integer_size_ ? R"("." )" : "", digits, successor));
    }
    return rules_.add_choice(alternatives);
  }

  RuleSet& rules_;
  int modulus_;
  size_t integer_size_ = 0;
  std::string low_;
  std::string high_;
  std::map<std::pair<int64_t, int>, Expression> free_states_;  // By remaining digits and remainder.
};

// Returns an expression for the unsigned decimals from `min` to `max`.
Expression add_magnitudes(RuleSet& rules, long double min, long double max, bool allows_fraction,
                          int modulus) {
  if (min > max) return std::nullopt;
  const Decimal low = to_decimal(min);
  const Decimal high = to_decimal(max);
  const size_t fraction_size =
      allows_fraction ? std::max({kMinFractionDigits, low.fraction.size(), high.fraction.size()})
                      : 0;
  DigitAutomaton automaton(rules, modulus);
  std::vector<Expression> alternatives;
  for (size_t size = low.integer.size(); size <= high.integer.size(); ++size) {
    const Decimal first{"1" + std::string(size - 1, '0')};
    const Decimal last{std::string(size, '9'), std::string(fraction_size, '9')};
    if (modulus == 1 && size > low.integer.size() && size < high.integer.size()) {
      // The sizes between those of the bounds share one alternative.
      const auto max_count = std::ssize(high.integer) - 2;
      alternatives.emplace_back(fmt::format(
          "[1-9] {} {}", make_repetition("[0-9]", static_cast<int64_t>(size) - 1, max_count),
          allows_fraction ? fmt::format(R"(("." [0-9]{{1,{}}})?)", fraction_size) : ""));
      size = high.integer.size() - 1;
      continue;
    }
    alternatives.push_back(automaton.add_range(size == low.integer.size() ? low : first,
                                               size == high.integer.size() ? high : last,
                                               fraction_size));
  }
  return make_choice(alternatives);
}

// Returns the least value that satisfies the lower bound `bound`, both exactly and after a reader
// has rounded it to a double. `min_step` keeps the decimal for a bound near zero short.
long double get_least_value(const NumberBound& bound, bool allows_fraction, double min_step) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (!allows_fraction && std::abs(bound.value) <= 0x1p63L) {
    return bound.is_exclusive ? std::floor(bound.value) + 1 : std::ceil(bound.value);
  }
  const auto rounded = static_cast<double>(bound.value);
  if (!bound.is_exclusive && rounded >= bound.value) return rounded;
  return std::max(std::nextafter(rounded, kInfinity), rounded + min_step);
}

// Returns the inclusive limits of `range`. An open side gets a limit far from the other.
std::pair<long double, long double> get_limits(const NumberRange& range, bool allows_fraction,
                                               long double default_max) {
  constexpr long double kMaxDouble = std::numeric_limits<double>::max();
  double step = 1e-15;
  if (range.min && range.max) {
    step = std::min(step, static_cast<double>(range.max->value - range.min->value) / 4);
  }
  long double min = -default_max;
  long double max = default_max;
  if (range.min) min = get_least_value(*range.min, allows_fraction, step);
  if (range.max) {
    max = -get_least_value({-range.max->value, range.max->is_exclusive}, allows_fraction, step);
  }
  if (!range.min) min = std::clamp(std::floor(max) * 1000, -kMaxDouble, min);
  if (!range.max) max = std::clamp(std::floor(min) * 1000, max, kMaxDouble);
  return {min, max};
}

Expression list_multiples(const NumberRange& range, long double min, long double max,
                          bool allows_fraction) {
  const double divisor = std::ranges::max(range.divisors);
  std::vector<Expression> literals;
  for (int index = 0; index <= kMaxListedCount; ++index) {
    const long double value = (std::ceil(min / divisor) + index) * divisor;
    if (value > max || !range.contains(value)) continue;
    const auto [integer, fraction] = to_decimal(std::abs(value));
    if (!allows_fraction && !fraction.empty()) continue;
    literals.emplace_back(fmt::format("\"{}{}{}{}\"", value < 0 ? "-" : "", integer,
                                      fraction.empty() ? "" : ".", fraction));
  }
  return make_choice(literals);
}

// Returns the least common integer multiple of `divisors`, or a value above kMaxModulus.
int get_modulus(std::span<const double> divisors) {
  int modulus = 1;
  for (double divisor : divisors) {
    while (divisor != std::floor(divisor)) divisor *= 2;
    if (divisor > kMaxModulus || modulus > kMaxModulus) return kMaxModulus + 1;
    modulus = std::lcm(modulus, static_cast<int>(divisor));
  }
  return modulus;
}

}  // namespace

Expression add_number(RuleSet& rules, NumberRange range, bool allows_fraction,
                      const SchemaDocument& document) {
  // Validators divide in binary floating point, where 0.07 is no multiple of 0.01.
  if (std::erase_if(range.divisors,
                    [](double divisor) { return std::fmod(divisor, 0x1p-10) != 0; }) > 0) {
    document.report_unenforceable("multipleOf", "for a fraction that is inexact in binary");
  }
  if (!range.min && !range.max && range.divisors.empty()) {
    return rules.add_rule(
        fmt::format(R"("-"? ("0" | [1-9] [0-9]{{0,17}}){})",
                    allows_fraction ? R"( ("." [0-9]{1,17})? ([eE] [+\-]? [0-9]{1,2})?)" : ""));
  }
  int modulus = 1;
  if (!range.divisors.empty()) {
    const auto [min, max] = get_limits(range, allows_fraction, kMaxMultiple);
    if ((max - min) / std::ranges::max(range.divisors) <= kMaxListedCount) {
      return list_multiples(range, min, max, allows_fraction);
    }
    const bool has_fractions =
        allows_fraction && std::ranges::all_of(range.divisors, [](double value) {
          return value != std::floor(value);
        });
    modulus = get_modulus(range.divisors);
    if (modulus > kMaxModulus || has_fractions) {
      document.report_unenforceable(
          "multipleOf", fmt::format("for more than {} multiples, unless it is an integer up to {}",
                                    kMaxListedCount, kMaxModulus));
      modulus = 1;
    } else {
      allows_fraction = false;
    }
  }
  const auto [min, max] =
      get_limits(range, allows_fraction, modulus > 1 ? kMaxMultiple : kDefaultMax);
  if (min > max) return std::nullopt;
  Expression negative;
  if (min < 0) {
    negative = add_magnitudes(rules, std::max(-max, allows_fraction ? 0.0L : 1.0L), -min,
                              allows_fraction, modulus);
    if (negative) negative = R"("-" )" + *negative;
  }
  return rules.add_choice(std::array{
      negative, add_magnitudes(rules, std::max(min, 0.0L), max, allows_fraction, modulus)});
}

}  // namespace temper::grammar
