// An LRU cache of plans with a memory limit.
#pragma once

#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <list>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "runtime/schedule/plan.h"

namespace temper {

// Thread-safe.
class PlanCache {
 public:
  // The graph's fingerprint, the default f32 precision and the memory budgets. The other fields of
  // a PlanRequest are constant for a scheduler.
  using Key = std::tuple<std::array<uint64_t, 2>, Precision, std::vector<uint64_t>>;

  explicit PlanCache(uint64_t byte_limit) : byte_limit_(byte_limit) {}

  std::shared_ptr<const Plan> find(const Key& key);
  void insert(const Key& key, const std::shared_ptr<const Plan>& plan);

 private:
  struct Entry {
    Key key;
    std::shared_ptr<const Plan> plan;
    uint64_t bytes;
  };

  const uint64_t byte_limit_;
  std::mutex mutex_;
  uint64_t bytes_ = 0;
  std::list<Entry> entries_;  // Newest first.
  boost::unordered_flat_map<Key, std::list<Entry>::iterator> by_key_;
};

}  // namespace temper
