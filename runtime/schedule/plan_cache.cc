#include "runtime/schedule/plan_cache.h"

#include "runtime/base/log.h"

namespace temper {

std::shared_ptr<const Plan> PlanCache::find(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->plan;
}

void PlanCache::insert(const Key& key, const std::shared_ptr<const Plan>& plan) {
  const uint64_t bytes = plan->get_host_bytes();
  if (bytes > byte_limit_) return;
  // Allocated separately and then spliced in, so that an allocation failure leaves the cache
  // unchanged.
  std::list<Entry> added{{key, plan, bytes}};
  const std::scoped_lock lock(mutex_);
  if (!by_key_.emplace(key, added.begin()).second) return;
  entries_.splice(entries_.begin(), added);
  for (bytes_ += bytes; bytes_ > byte_limit_; entries_.pop_back()) {
    bytes_ -= entries_.back().bytes;
    by_key_.erase(entries_.back().key);
  }
  log(LogLevel::debug, "plan cache: {} plans, {} of {} bytes", entries_.size(), bytes_,
      byte_limit_);
}

}  // namespace temper
