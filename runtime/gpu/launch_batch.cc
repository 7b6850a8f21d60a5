#include "runtime/gpu/launch_batch.h"

#include <algorithm>
#include <bit>

namespace temper::gpu {
namespace {

constexpr size_t kMinLaunchesToCapture = 8;
// These limits bound the GPU's idle time while a batch is collected, and the memory of a stream.
constexpr size_t kMaxLaunchCount = 256;
constexpr size_t kMaxCachedBatchCount = 32;

}  // namespace

void LaunchBatch::add(const std::shared_ptr<const LaunchPlan>& plan, OperandPointers pointers) {
  launches_.push_back({plan, std::move(pointers)});
  if (launches_.size() == kMaxLaunchCount) submit();
}

template <class Callback>
void LaunchBatch::for_each_command(Callback callback) const {
  for (const Launch& launch : launches_) {
    for (const LaunchPlan::Step& step : launch.plan->steps) {
      callback(Command{step(launch.pointers), launch.plan->name});
    }
  }
}

void LaunchBatch::submit() {
  try {
    if (const CapturedGraph* graph = find_or_capture_graph()) {
      driver_.launch_graph(stream_, *graph);
    } else {
      for_each_command([&](const Command& command) { driver_.submit(stream_, command); });
    }
  } catch (...) {
    launches_.clear();
    throw;
  }
  launches_.clear();
}

const CapturedGraph* LaunchBatch::find_or_capture_graph() {
  if (launches_.size() < kMinLaunchesToCapture) return nullptr;
  uint64_t hash = 0;
  for (const Launch& launch : launches_) {
    hash = (std::rotl(hash, 23) ^ std::bit_cast<uintptr_t>(launch.pointers.output) ^
            std::bit_cast<uintptr_t>(launch.plan.get()) << 16) *
           0x9e3779b97f4a7c15;
  }

  const auto found = std::ranges::find_if(cache_, [&](const CacheEntry& entry) {
    return entry.hash == hash && (!entry.graph || entry.launches == launches_);
  });
  if (found == cache_.end()) {
    if (cache_.size() == kMaxCachedBatchCount) {
      if (cache_.back().graph) driver_.synchronize(stream_);
      cache_.pop_back();
    }
    cache_.insert(cache_.begin(), CacheEntry{hash});
    return nullptr;
  }
  std::rotate(cache_.begin(), found, found + 1);
  CacheEntry& entry = cache_.front();
  if (!entry.graph) {
    std::vector<Command> commands;
    commands.reserve(launches_.size());
    for_each_command([&](const Command& command) { commands.push_back(command); });
    entry.launches = launches_;
    entry.graph = driver_.capture_graph(stream_, commands);
  }
  return entry.graph.get();
}

}  // namespace temper::gpu
