// Turns a campaign's failures into distinct findings: reduces, deduplicates, names and saves them.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "fuzz/campaign/campaign_state.h"
#include "fuzz/campaign/finding_index.h"

namespace temper::fuzz {

// Thread-safe. Each `target` parameter is the calling job's own. A request on `stop` makes the
// functions throw `cancelled`.
class FindingCollector {
 public:
  // `campaign` and `state` must outlive it. `on_finding` receives each distinct finding once, even
  // if it cannot be saved.
  FindingCollector(const Campaign& campaign, CampaignState& state,
                   std::function<void(const Finding&)> on_finding, std::stop_token stop);

  // Loads the findings of a resumed campaign. Returns those whose reduction was interrupted, which
  // must be passed to collect_failure().
  std::vector<Finding> load_saved_findings();

  // Replays `finding` of the baseline, and records its status. If its case now fails in another
  // way, returns that failure, which must be passed to collect_failure() after all replays.
  std::optional<Finding> replay_baseline_finding(Finding finding, Target& target);

  // Returns the name of the finding that `failure` belongs to, saving a new one if there is none.
  // `run_time` is the duration of the failing run.
  std::string collect_failure(Finding failure, Target& target, Seconds run_time = {});

 private:
  class CheckLock;

  std::string collect_failure_without_case(Finding failure);
  std::string reduce_and_classify(Finding finding, const Occurrence& occurrence, Target& target,
                                  Seconds run_time);
  void save_unreduced(Finding& finding);
  std::optional<std::string> find_matching_name(const Finding& finding, Target& target);
  void assign_final_name(Finding& finding, Target& target);
  bool try_reserve_name(const std::string& name);
  void set_name(Finding& finding, std::string name) const;
  void publish_if_unsaved(const Finding& occurrence, const std::string& name);
  void publish_finding(Finding& finding, CampaignState::SaveMode mode);

  const Campaign& campaign_;
  CampaignState& state_;
  std::function<void(const Finding&)> on_finding_;
  std::stop_token stop_;
  FindingIndex index_;

  std::mutex mutex_;
  std::set<std::string> reserved_names_;
  std::list<Signature> checks_in_reduction_;
  std::condition_variable_any reduction_ended_;
};

}  // namespace temper::fuzz
