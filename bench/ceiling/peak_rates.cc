#include "bench/ceiling/peak_rates.h"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "runtime/base/units.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/simd/targets.h"
#include "runtime/graph/blocks/q4_0.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/ceiling/peak_rates.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/byte_dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

// Runs enough independent dependency chains of `step` to hide its latency. Returns the number of
// lane operations executed.
template <class Vector, class Step>
HWY_INLINE int64_t run_chains(Vector operand, const Step& step) {
  constexpr int64_t kStepCount = 1 << 20;
  Vector sums[12];
  TEMPER_UNROLL
  for (Vector& sum : sums) sum = operand;
  for (int64_t index = 0; index < kStepCount; ++index) {
    TEMPER_UNROLL
    for (Vector& sum : sums) {
      pin_to_register(operand);
      pin_to_register(sum);
      sum = step(sum, operand);
    }
  }
  TEMPER_UNROLL
  for (const Vector& sum : sums) benchmark::DoNotOptimize(hn::GetLane(sum));
  return kStepCount * std::ssize(sums) * kLanes;
}

int64_t multiply_floats() {
  return run_chains(splat(0.0F),
                    [](Floats sum, Floats x) HWY_ATTR { return hn::MulAdd(x, x, sum); });
}

int64_t multiply_bytes() {
  return 4 * run_chains(hn::Set(kI32, 1), [](Integers sum, Integers x) HWY_ATTR {
           return ByteDot<blocks::Q4_0>::accumulate(sum, x, x);
         });
}

// Reads `bytes` as `stream_count` interleaved sequential streams, prefetching `prefetch_distance`
// bytes ahead. Returns `bytes`.
int64_t read_bytes(const std::byte* memory, int64_t bytes, int64_t stream_count,
                   int64_t prefetch_distance) {
  constexpr int64_t kRun = 256;
  const int64_t part = bytes / stream_count;
  Integers seen = hn::Zero(kI32);
  for (int64_t offset = 0; offset < part; offset += kRun) {
    for (int64_t stream = 0; stream < stream_count; ++stream) {
      const std::byte* run = memory + stream * part + offset;
      if (prefetch_distance > 0) prefetch<kRun>(run, prefetch_distance);
      TEMPER_UNROLL
      for (int64_t word = 0; word < kRun / 4; word += kLanes) {
        seen = hn::Or(seen, hn::LoadU(kI32, reinterpret_cast<const int32_t*>(run) + word));
      }
    }
  }
  benchmark::DoNotOptimize(hn::GetLane(hn::SumOfLanes(kI32, seen)));
  return bytes;
}

}  // namespace
}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper {
namespace {

// Returns the median rate of three runs of `task_count` tasks. `task` returns its operation count.
template <class Task>
double measure_rate(ThreadPool& pool, int64_t task_count, const Task& task) {
  std::array<double, 3> rates{};
  for (double& rate : rates) {
    std::atomic<int64_t> done = 0;
    const Stopwatch clock;
    pool.parallel_for(task_count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) done += task(index);
    });
    rate = static_cast<double>(done) / clock.get_elapsed().count();
  }
  std::ranges::sort(rates);
  return rates[1];
}

// Returns the best rate over several access patterns, since the fastest one depends on the
// processor.
double measure_read_bandwidth(ThreadPool& pool, InstructionSet set) {
  using namespace cpu;
  constexpr int64_t kChunkBytes = 4 * kMiB;
  constexpr int64_t kChunkCount = 256;
  const auto device = open_cpu_device();
  const DeviceMemory memory(*device, kChunkCount * kChunkBytes);
  std::fill_n(memory.get(), kChunkCount * kChunkBytes, std::byte{1});
  double best = 0;
  for (const int64_t stream_count : {1, 2, 4}) {
    for (const int64_t prefetch_distance : {0, 1024, 4096}) {
      best = std::max(best, measure_rate(pool, kChunkCount, [&](int64_t chunk_index) {
                        return TEMPER_VERSION_FOR(set, read_bytes)(
                            memory.get() + chunk_index * kChunkBytes, kChunkBytes, stream_count,
                            prefetch_distance);
                      }));
    }
  }
  return best;
}

}  // namespace

PeakRates measure_peak_rates(ThreadPool& pool) {
  using namespace cpu;
  const InstructionSet set = get_supported_instruction_sets().front();
  const auto task_count = static_cast<int64_t>(16 * pool.get_thread_count());
  return {measure_rate(pool, task_count,
                       [&](int64_t) { return TEMPER_VERSION_FOR(set, multiply_floats)(); }),
          measure_rate(pool, task_count,
                       [&](int64_t) { return TEMPER_VERSION_FOR(set, multiply_bytes)(); }),
          measure_read_bandwidth(pool, set)};
}

}  // namespace temper
#endif
