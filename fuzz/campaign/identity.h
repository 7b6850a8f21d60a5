// Decides whether two failures are the same bug, and names them. docs/campaigns.md gives the rules.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "fuzz/campaign/case_traits.h"
#include "fuzz/campaign/finding.h"

namespace temper::fuzz {

struct Identity {
  explicit Identity(const Finding& finding);

  Signature signature;
  std::optional<WrongValue> wrong_value;
  CaseTraits traits;
  // The relative errors of its reduced case and of its probe differ, as for a missing epsilon.
  bool has_data_dependent_error = false;
  bool is_minimal = false;  // The reducer ran to completion.
  // False if the signature alone locates the bug, as an assertion's condition does. The ops of such
  // a failure are arbitrary: any graph that reaches the assertion reproduces it.
  bool depends_on_traits = true;
};

// Returns whether the signatures are equal, ignoring the size of the error.
bool is_same_check(const Signature& left, const Signature& right);

enum class Match : uint8_t {
  different,
  same,
  // `found` is a smaller case than `known`. It is another bug if the case of `known`, which was
  // minimal, can now be reduced further; otherwise the two are different local minima of one bug.
  smaller,
};

// Compares two reduced failures of one target.
Match match_identity(const Identity& known, const Identity& found);

// Returns whether `left` and `right`, from two runs of one case, are the same wrong result.
bool is_same_wrong_value(const WrongValue& left, const WrongValue& right);

// Returns a name such as "mismatch-dot-3fa2c1d0", which hashes the target's name and the identity.
// Another `salt` gives another name, for a different bug whose name is taken.
std::string compute_finding_name(const Finding& finding, uint64_t salt = 0);
bool is_finding_name(std::string_view name);

}  // namespace temper::fuzz
