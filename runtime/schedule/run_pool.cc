#include "runtime/schedule/run_pool.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/schedule/planning.h"

namespace temper {

std::exception_ptr RunResources::synchronize_all() noexcept {
  std::exception_ptr first_failure;
  for (const std::unique_ptr<Stream>& stream : streams_) {
    try {
      if (stream) stream->synchronize();
    } catch (...) {
      if (!first_failure) first_failure = std::current_exception();
    }
  }
  return first_failure;
}

RunPool::Lease::~Lease() {
  const std::scoped_lock lock(pool_.mutex_);
  pool_.idle_.splice(pool_.idle_.begin(), pool_.leased_, resources_);
  pool_.returned_.notify_all();
}

RunPool::Lease RunPool::acquire(std::span<const DeviceFootprint> footprints,
                                const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (true) {
    if (idle_.empty()) idle_.emplace_back(devices_);
    try {
      grow_arenas(idle_.front(), footprints);
      leased_.splice(leased_.begin(), idle_, idle_.begin());
      return {*this, leased_.begin()};
    } catch (const Error& error) {
      const bool is_alone = idle_.size() == 1 && leased_.empty();
      if (error.code() != ErrorCode::out_of_memory || is_alone) throw;
    }
    const bool frees_memory = idle_.size() > 1;
    idle_.clear();
    if (!frees_memory &&
        !returned_.wait(lock, stop, [&] { return !idle_.empty() || leased_.empty(); })) {
      fail(ErrorCode::cancelled, "the run was cancelled while it waited for memory");
    }
  }
}

void RunPool::grow_arenas(RunResources& resources, std::span<const DeviceFootprint> footprints) {
  for (DeviceIndex device = 0; device < footprints.size(); ++device) {
    DeviceMemory& arena = resources.arenas_[device];
    const uint64_t required = footprints[device].arena_bytes;
    if (arena.size() >= required) continue;
    log(LogLevel::debug, "device {}: arena grows from {} to {} bytes", device, arena.size(),
        required);
    arena = {};  // Freed first, because both may not fit on the device.
    arena = DeviceMemory(*devices_[device], required);
  }
}

std::vector<uint64_t> RunPool::get_memory_budgets() {
  const std::scoped_lock lock(mutex_);
  std::vector<uint64_t> budgets(devices_.size());
  for (DeviceIndex device = 0; device < devices_.size(); ++device) {
    budgets[device] = devices_[device]->get_available_memory();
    for (const std::list<RunResources>* list : {&idle_, &leased_}) {
      for (const RunResources& resources : *list) {
        budgets[device] = add_saturating(budgets[device], resources.arenas_[device].size());
      }
    }
  }
  return budgets;
}

void RunPool::release_idle() {
  const std::scoped_lock lock(mutex_);
  idle_.clear();
}

}  // namespace temper
