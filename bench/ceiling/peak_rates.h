// Measures this machine's peak multiply-add rates and memory bandwidth, per second.
#pragma once

#include "runtime/base/thread_pool.h"

namespace temper {

struct PeakRates {
  double float_multiply_adds;
  double int8_multiply_adds;  // The integer dot instruction alone, without the scaling after it.
  double bytes_read;          // From memory, not from a cache.
};

// Takes about a second.
PeakRates measure_peak_rates(ThreadPool& pool);

}  // namespace temper
