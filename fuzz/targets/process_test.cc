#include "fuzz/targets/process.h"

#include <gtest/gtest.h>

namespace temper::fuzz {
namespace {

double compute_charged_seconds(double elapsed, double running, double waiting) {
  const SchedulerTimes before{Seconds{100}, Seconds{200}};
  const SchedulerTimes after{before.running + Seconds{running}, before.waiting + Seconds{waiting}};
  return compute_charged_time(Seconds{elapsed}, before, after).count();
}

TEST(ChargedTime, ExcludesOnlyTheWaitForACore) {
  EXPECT_EQ(compute_charged_seconds(30, 1, 29), 1) << "a starved thread";
  EXPECT_EQ(compute_charged_seconds(30, 0, 0), 30) << "a deadlock";
  EXPECT_EQ(compute_charged_seconds(30, 60, 1860), 30) << "64 threads that spin on two cores";
  EXPECT_EQ(compute_charged_seconds(30, -5, -9), 30) << "threads that have exited";
}

TEST(Process, ReadsTheProcessorTimeOfDescendants) {
  Process process({"sh", "-c", "(while :; do :; done) & wait"});
  const Stopwatch stopwatch;
  while (process.read_scheduler_times().running < Seconds{0.05})
    ASSERT_LT(stopwatch.get_elapsed(), Seconds{60});
}

}  // namespace
}  // namespace temper::fuzz
