// Compares the results of one case on two targets, or on two versions of one target.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "fuzz/check/result.h"

namespace temper::fuzz {

enum class Change : uint8_t {
  fixed,
  new_failure,
  other_failure,
  same_failure,
  passes,
  skipped,  // Skipped by either target, so the results cannot be compared.
};

std::string_view get_name(Change change);

struct Comparison {
  std::string path;  // The case file.
  Result before;
  Result after;

  Change get_change() const;
  // Returns why the change is `skipped`, or `none` if it is not.
  SkipReason get_skip_reason() const;
  // Returns whether `after` has a failure that `before` does not have.
  bool is_regression() const;
};

std::string to_json(const Comparison& comparison);
// Returns an empty string if neither result is a failure.
std::string to_text(const Comparison& comparison);

using ChangeCounts = std::map<Change, uint64_t>;
std::string to_json(const ChangeCounts& counts);
std::string to_text(const ChangeCounts& counts);

}  // namespace temper::fuzz
