// The distinct findings of a running campaign, for deciding which of them a failure belongs to.
#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "fuzz/campaign/identity.h"

namespace temper::fuzz {

// A failure before its reduction.
struct Occurrence {
  explicit Occurrence(const Finding& finding);

  Identity identity;
  std::set<NodeClass> node_classes;
};

// Only a reduction shows which bug a failure has, but reducing every failure of a frequent bug
// would take the whole campaign. So each class of node is reduced once, and later failures of that
// class are attributed to the same finding. Thread-safe.
class FindingIndex {
 public:
  struct Candidate {
    Match match;
    const Finding* finding;  // Valid for the lifetime of the index.
  };

  // `is_from_baseline` means that `finding` was reduced on another version of the target.
  void add_finding(Finding finding, bool is_from_baseline);

  // Returns the name of the finding that `occurrence` belongs to, if no reduction is needed to
  // tell. With `is_campaign_ending`, any new finding of the same check will do.
  std::optional<std::string> find_without_reduction(const Occurrence& occurrence,
                                                    bool is_campaign_ending) const;
  // Returns whether `occurrence` has all the traits of some finding.
  bool is_probably_known(const Occurrence& occurrence) const;
  // Returns whether some finding has exactly the signature and the traits of this failure.
  bool has_equal_finding(const Case& test_case, const Result& result) const;
  // Returns the findings that the reduced failure `identity` may belong to, the closest first.
  // `smaller` occurs only for findings from the baseline.
  std::vector<Candidate> find_matches(const Identity& identity) const;

  // Records that `occurrence` was reduced, and belongs to the finding called `name`.
  void record_reduction(const std::string& name, const Occurrence& occurrence);

 private:
  struct Entry {
    Finding finding;
    Identity identity;
    bool is_from_baseline = false;
    std::set<std::string> reduced_classes;
    uint64_t reduction_count = 0;
    uint64_t unexpected_reduction_count = 0;  // Of occurrences that lacked its traits.

    bool is_contained_in(const Occurrence& occurrence) const;
    std::vector<std::string> list_class_keys(const Occurrence& occurrence) const;
    bool has_reduced_all_classes(const Occurrence& occurrence) const;
  };

  mutable std::mutex mutex_;
  std::deque<Entry> entries_;
};

}  // namespace temper::fuzz
