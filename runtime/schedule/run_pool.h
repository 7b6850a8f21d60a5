// A pool of arenas and streams, reused across runs.
#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <vector>

#include "runtime/schedule/plan.h"

namespace temper {

// The arenas and streams that one run uses exclusively.
class RunResources {
 public:
  explicit RunResources(std::span<Device* const> devices)
      : devices_(devices), arenas_(devices.size()), streams_(2 * devices.size()) {}

  Device& get_device(DeviceIndex index) const { return *devices_[index]; }
  DevicePointer get_arena(DeviceIndex index) const { return arenas_[index].get(); }

  Stream& get_stream(StreamIndex index) {
    if (!streams_[index]) streams_[index] = get_device(get_stream_device(index)).open_stream();
    return *streams_[index];
  }

  // Waits for every stream, even if some fail, and returns the first failure.
  std::exception_ptr synchronize_all() noexcept;

 private:
  friend class RunPool;

  std::span<Device* const> devices_;
  std::vector<DeviceMemory> arenas_;
  std::vector<std::unique_ptr<Stream>> streams_;
};

// Thread-safe.
class RunPool {
 public:
  class Lease {
   public:
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    RunResources& get_resources() const { return *resources_; }

   private:
    friend class RunPool;
    Lease(RunPool& pool, std::list<RunResources>::iterator resources)
        : pool_(pool), resources_(resources) {}

    RunPool& pool_;
    std::list<RunResources>::iterator resources_;
  };

  explicit RunPool(std::span<Device* const> devices) : devices_(devices) {}

  // Returns resources with arenas at least as large as `footprints`, or of any size if it is empty.
  // Blocks while other runs use the required memory.
  Lease acquire(std::span<const DeviceFootprint> footprints, const std::stop_token& stop);

  // Returns, by device, the bytes that a run could use if no other run were active.
  std::vector<uint64_t> get_memory_budgets();

  void release_idle();

 private:
  void grow_arenas(RunResources& resources, std::span<const DeviceFootprint> footprints);

  std::span<Device* const> devices_;
  std::mutex mutex_;
  std::condition_variable_any returned_;
  std::list<RunResources> idle_;  // Most recently used first.
  std::list<RunResources> leased_;
};

}  // namespace temper
