// Counts the driver calls of a device set, and makes those selected by a `Faults` fail.
#pragma once

#include <atomic>
#include <memory>

#include "runtime/gpu/driver.h"
#include "runtime/gpu/faults.h"

namespace temper::gpu {

// Thread-safe. Must outlive the drivers that it wraps.
class FaultInjector {
 public:
  explicit FaultInjector(const Faults& faults) : faults_(faults) {}

  std::unique_ptr<Driver> wrap(std::unique_ptr<Driver> driver);
  DriverCounts get_counts() const;

 private:
  class FaultInjectingDriver;
  using Counter = std::atomic<uint64_t>;

  Faults faults_;
  Counter allocation_count_ = 0;
  Counter launch_count_ = 0;
  Counter copy_count_ = 0;
  Counter call_count_ = 0;
  Counter fired_fault_count_ = 0;
  Counter live_allocation_count_ = 0;
  Counter live_bytes_ = 0;
  Counter live_stream_count_ = 0;
};

}  // namespace temper::gpu
