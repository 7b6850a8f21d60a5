#include "fuzz/campaign/identity.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/names.h"
#include "runtime/base/random.h"

namespace temper::fuzz {
namespace {

constexpr size_t kHashDigitCount = 8;
// Relative errors within this factor are alike, even if a size class boundary lies between them.
constexpr double kSimilarErrorFactor = 2;
// A wrong value may move by this fraction of its error, as when a new version rounds differently.
constexpr double kWrongValueTolerance = 0.1;

// GGML_ABORT prints "FILE:LINE: fatal error", which identifies a check as well as a condition does.
bool is_c_assertion(const std::string& frame) {
  return frame.starts_with("Assertion ") || frame.find("ASSERT(") != std::string::npos ||
         frame.ends_with(": fatal error");
}

bool depends_on_case(const Finding& finding) {
  const Result& result = finding.reduced.result;
  if (!finding.has_case || !finding.reduced.test_case.has_graphs()) return false;
  if (finding.target_name != kOwnTarget) return std::ranges::none_of(result.frames, is_c_assertion);
  // Each of Temper's other checks covers one invariant, and its crashes have a stack trace.
  return result.check == Check::node_value || result.check == Check::fused_value ||
         result.check == Check::hang;
}

double compute_relative_error(const WrongValue& value) {
  return std::abs((value.actual - value.expected) / value.expected);
}

bool has_similar_relative_error(const std::optional<WrongValue>& left,
                                const std::optional<WrongValue>& right) {
  if (!left || !right) return false;
  const double ratio = compute_relative_error(*left) / compute_relative_error(*right);
  return ratio < kSimilarErrorFactor && ratio > 1 / kSimilarErrorFactor;
}

// Returns whether the bug of `known` can have an error of the size of `found`. A rounding error
// never explains a larger one.
bool can_explain_error_size(const Identity& known, const Identity& found) {
  const ErrorSize known_size = known.signature.error_size;
  const ErrorSize found_size = found.signature.error_size;
  if (known_size == found_size ||
      has_similar_relative_error(known.wrong_value, found.wrong_value)) {
    return true;
  }
  if (known_size == ErrorSize::rounding || known_size == ErrorSize::non_finite ||
      found_size == ErrorSize::non_finite) {
    return false;
  }
  const bool is_smaller = found_size < known_size;
  if (known.traits == found.traits) return is_smaller || known.has_data_dependent_error;
  return is_smaller && known.has_data_dependent_error && contains(found.traits, known.traits);
}

// An incomplete reduction leaves arbitrary ops and extents in addition to the necessary ones.
bool could_reduce_to(const Identity& unfinished, const Identity& other) {
  if (unfinished.is_minimal) return false;
  return other.is_minimal ? contains(unfinished.traits, other.traits)
                          : std::ranges::includes(unfinished.traits.ops, other.traits.ops);
}

}  // namespace

Identity::Identity(const Finding& finding)
    : signature(finding.reduced.result),
      wrong_value(finding.reduced.result.wrong_value),
      traits(compute_traits(finding.reduced.test_case, finding.reduced.result)),
      has_data_dependent_error(
          finding.probe &&
          !has_similar_relative_error(wrong_value, finding.probe->result.wrong_value)),
      is_minimal(finding.reduced.is_complete),
      depends_on_traits(depends_on_case(finding)) {}

bool is_same_check(const Signature& left, const Signature& right) {
  // The first release stored no check id.
  const bool has_same_id =
      left.check == right.check || left.check == Check::none || right.check == Check::none;
  return has_same_id && left.verdict == right.verdict && left.outcome == right.outcome &&
         left.op == right.op && left.kernel == right.kernel && left.frames == right.frames;
}

Match match_identity(const Identity& known, const Identity& found) {
  if (!is_same_check(known.signature, found.signature) || !can_explain_error_size(known, found)) {
    return Match::different;
  }
  if (!found.depends_on_traits || could_reduce_to(known, found) || could_reduce_to(found, known)) {
    return Match::same;
  }
  const CaseTraits& known_traits = known.traits;
  if (known_traits.ops != found.traits.ops || known_traits.types != found.traits.types ||
      known_traits.forced_rank != found.traits.forced_rank) {
    return Match::different;
  }
  if (contains(found.traits, known_traits)) return Match::same;
  return contains(known_traits, found.traits) || has_similar_value_count(known_traits, found.traits)
             ? Match::smaller
             : Match::different;
}

bool is_same_wrong_value(const WrongValue& left, const WrongValue& right) {
  // A count of 0 marks a value of the first release, which stored neither index nor count.
  if (left.wrong_count > 0 && right.wrong_count > 0 &&
      (left.element_index != right.element_index || left.wrong_count != right.wrong_count)) {
    return false;
  }
  if (std::isnan(left.actual) || std::isnan(right.actual)) {
    return std::isnan(left.actual) && std::isnan(right.actual);
  }
  if (static_cast<float>(left.actual) == static_cast<float>(right.actual)) return true;
  const double error = std::abs(left.actual - left.expected);
  return std::isfinite(error) &&
         std::abs(left.actual - right.actual) <= kWrongValueTolerance * error;
}

std::string compute_finding_name(const Finding& finding, uint64_t salt) {
  const Identity identity(finding);
  const Signature& signature = identity.signature;
  const std::string_view outcome = signature.outcome ? get_name(*signature.outcome) : "";
  std::string key =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}\n{}\n", finding.target_name, get_name(signature.check),
                  get_name(signature.error_size), outcome, signature.op, signature.kernel, salt);
  // Temper's own function names and messages change between versions, so the case replaces them.
  const bool has_variable_frames = get_definition(signature.check).frame.empty();
  const bool has_own_frames = finding.target_name == kOwnTarget && finding.has_case;
  if (has_variable_frames && !has_own_frames)
    key += fmt::to_string(fmt::join(signature.frames, "\n"));
  if (identity.depends_on_traits || (has_variable_frames && has_own_frames)) {
    key += format_traits(identity.traits);
  }

  // The op name comes from the target: use it only if it is valid, since it becomes part of a path.
  std::string_view label = outcome == "ok" ? "" : outcome;
  if (parse_op(signature.op)) label = signature.op;
  return fmt::format("{}{}{}-{:0{}x}", get_name(signature.verdict), label.empty() ? "" : "-", label,
                     Random(0, key).next() >> 32, kHashDigitCount);
}

bool is_finding_name(std::string_view name) {
  const std::string_view hash = name.substr(name.rfind('-') + 1);
  return find_enum_by_name(name.substr(0, name.find('-')), kLastVerdict) &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") == std::string::npos &&
         hash.size() == kHashDigitCount &&
         hash.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace temper::fuzz
