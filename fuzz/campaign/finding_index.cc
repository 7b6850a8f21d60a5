#include "fuzz/campaign/finding_index.h"

#include <algorithm>

namespace temper::fuzz {
namespace {

// A check that has this many new findings, or reductions that ended in one, gets no more: the
// campaign has failed already. Known findings have no such limit, because they must hide nothing.
constexpr uint64_t kMaxNewFindingsPerCheck = 16;
constexpr uint64_t kMaxReductionsPerCheck = 64;
// After this many failures that lack a finding's traits have been reduced to it, its traits are
// evidently not necessary conditions.
constexpr uint64_t kMaxUnexpectedReductionCount = 8;

}  // namespace

Occurrence::Occurrence(const Finding& finding)
    : identity(finding),
      node_classes(list_node_classes(finding.reduced.test_case, finding.reduced.result)) {}

bool FindingIndex::Entry::is_contained_in(const Occurrence& occurrence) const {
  return contains(occurrence.identity.traits, identity.traits);
}

std::vector<std::string> FindingIndex::Entry::list_class_keys(const Occurrence& occurrence) const {
  const std::string suffix = fmt::format(
      "{} {}", get_name(occurrence.identity.signature.error_size), is_contained_in(occurrence));
  std::vector<std::string> keys = {suffix};
  for (const auto& [op, operands] : occurrence.node_classes) {
    if (identity.traits.ops.contains(op))
      keys.push_back(fmt::format("{} {} {}", op, operands, suffix));
  }
  return keys;
}

bool FindingIndex::Entry::has_reduced_all_classes(const Occurrence& occurrence) const {
  const bool could_belong =
      is_contained_in(occurrence) ||
      (unexpected_reduction_count >= kMaxUnexpectedReductionCount &&
       std::ranges::includes(occurrence.identity.traits.ops, identity.traits.ops));
  return could_belong &&
         std::ranges::all_of(list_class_keys(occurrence),
                             [&](const std::string& key) { return reduced_classes.contains(key); });
}

void FindingIndex::add_finding(Finding finding, bool is_from_baseline) {
  Identity identity(finding);
  finding.original = {};
  finding.extra_files.clear();
  const std::scoped_lock lock(mutex_);
  entries_.push_back({std::move(finding), std::move(identity), is_from_baseline});
}

std::optional<std::string> FindingIndex::find_without_reduction(const Occurrence& occurrence,
                                                                bool is_campaign_ending) const {
  const Identity& identity = occurrence.identity;
  const std::scoped_lock lock(mutex_);
  const Entry* new_entry = nullptr;
  uint64_t new_count = 0;
  uint64_t reduction_count = 0;
  for (const Entry& entry : entries_) {
    if (!is_same_check(entry.identity.signature, identity.signature)) continue;
    const bool has_same_size = entry.identity.signature.error_size == identity.signature.error_size;
    if ((has_same_size && !identity.depends_on_traits) ||
        entry.has_reduced_all_classes(occurrence)) {
      return entry.finding.name;
    }
    if (entry.finding.is_known || !has_same_size) continue;
    if (new_entry == nullptr || entry.is_contained_in(occurrence)) new_entry = &entry;
    ++new_count;
    reduction_count += entry.reduction_count;
  }
  const bool is_saturated = is_campaign_ending || new_count >= kMaxNewFindingsPerCheck ||
                            reduction_count >= kMaxReductionsPerCheck;
  if (new_entry != nullptr && is_saturated) return new_entry->finding.name;
  return std::nullopt;
}

bool FindingIndex::is_probably_known(const Occurrence& occurrence) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return is_same_failure(occurrence.identity.signature, entry.identity.signature) &&
           entry.is_contained_in(occurrence);
  });
}

bool FindingIndex::has_equal_finding(const Case& test_case, const Result& result) const {
  const CaseTraits traits = compute_traits(test_case, result);
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return entry.identity.signature == result.get_signature() && entry.identity.traits == traits;
  });
}

std::vector<FindingIndex::Candidate> FindingIndex::find_matches(const Identity& identity) const {
  const std::scoped_lock lock(mutex_);
  std::vector<Candidate> candidates;
  for (const Entry& entry : entries_) {
    const Match match = match_identity(entry.identity, identity);
    if (match == Match::different) continue;
    const Candidate candidate{entry.is_from_baseline ? match : Match::same, &entry.finding};
    const bool is_equal = entry.identity.traits == identity.traits;
    candidates.insert(is_equal ? candidates.begin() : candidates.end(), candidate);
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::match);
  return candidates;
}

void FindingIndex::record_reduction(const std::string& name, const Occurrence& occurrence) {
  const std::scoped_lock lock(mutex_);
  for (Entry& entry : entries_) {
    if (entry.finding.name != name) continue;
    ++entry.reduction_count;
    if (!entry.is_contained_in(occurrence)) ++entry.unexpected_reduction_count;
    for (std::string& key : entry.list_class_keys(occurrence)) {
      entry.reduced_classes.insert(std::move(key));
    }
  }
}

}  // namespace temper::fuzz
