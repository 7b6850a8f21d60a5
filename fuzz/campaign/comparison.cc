#include "fuzz/campaign/comparison.h"

namespace temper::fuzz {
namespace {

// Removes digits from the frames, which may contain line numbers that differ between versions.
Signature remove_digits(Signature signature) {
  for (std::string& frame : signature.frames) {
    std::erase_if(frame, [](char character) { return character >= '0' && character <= '9'; });
  }
  return signature;
}

}  // namespace

std::string_view get_name(Change change) {
  switch (change) {
    case Change::fixed: return "fixed";
    case Change::new_failure: return "new";
    case Change::other_failure: return "changed";
    case Change::same_failure: return "unfixed";
    case Change::passes: return "passed";
    case Change::skipped: break;
  }
  return "skipped";
}

Change Comparison::get_change() const {
  if (before.is_inconclusive() || after.is_inconclusive()) return Change::skipped;
  if (!before.is_finding()) return after.is_finding() ? Change::new_failure : Change::passes;
  // Compiling a case cannot show that a wrong value is fixed.
  const bool has_values = after.compiled_node_count == 0 || before.verdict != Verdict::mismatch;
  if (!after.is_finding()) return has_values ? Change::fixed : Change::skipped;
  return remove_digits(before.get_signature()) == remove_digits(after.get_signature())
             ? Change::same_failure
             : Change::other_failure;
}

SkipReason Comparison::get_skip_reason() const {
  if (get_change() != Change::skipped) return SkipReason::none;
  if (after.is_inconclusive()) return after.skip_reason;
  return before.is_inconclusive() ? before.skip_reason : SkipReason::no_values;
}

bool Comparison::is_regression() const {
  return get_change() == Change::new_failure || get_change() == Change::other_failure;
}

std::string to_json(const Comparison& comparison) {
  return JsonObjectText{{"case", comparison.path},
                        {"change", get_name(comparison.get_change())},
                        {"before", to_json(comparison.before)},
                        {"after", to_json(comparison.after)}}
      .get_text();
}

std::string to_text(const Comparison& comparison) {
  if (!comparison.before.is_finding() && !comparison.after.is_finding()) return "";
  const auto format_side = [](std::string_view label, const Result& result) {
    return fmt::format("        {:<7} {}{}{}\n", label, get_name(result.verdict),
                       result.message.empty() ? "" : ": ", result.message);
  };
  return fmt::format("{:<7} {}\n{}{}", get_name(comparison.get_change()), comparison.path,
                     format_side("before:", comparison.before),
                     format_side("after:", comparison.after));
}

std::string to_json(const ChangeCounts& counts) {
  JsonObjectText object;
  for (uint8_t value = 0; value <= static_cast<uint8_t>(Change::skipped); ++value) {
    const auto count = counts.find(Change{value});
    object.add_member(get_name(Change{value}), count == counts.end() ? 0 : count->second);
  }
  return object.get_text();
}

std::string to_text(const ChangeCounts& counts) {
  std::string text;
  for (const auto& [change, count] : counts) {
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", count, get_name(change));
  }
  return text.empty() ? "No case was read.\n" : text + ".\n";
}

}  // namespace temper::fuzz
