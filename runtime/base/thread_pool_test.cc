#include "runtime/base/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <thread>

#include "runtime/base/error_testing.h"
#include "runtime/base/file.h"
#include "runtime/base/machine.h"
#include "runtime/base/random.h"

namespace temper {
namespace {

void expect_each_index_once(ThreadPool& pool, uint64_t seed, int loop_count) {
  Random random(seed);
  for (int loop = 0; loop < loop_count; ++loop) {
    const int64_t grain = random.next_in_range(1, 9);
    std::vector<int> visits(random.next_below(200));
    pool.parallel_for(std::ssize(visits), grain, [&](int64_t begin, int64_t end) {
      EXPECT_EQ(begin % grain, 0);
      for (int64_t index = begin; index < end; ++index) ++visits.at(index);
    });
    ASSERT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
  }
}

TEST(ThreadPool, CoversEachIndexOnceForManyCallers) {
  ThreadPool pool(4);
  std::vector<std::jthread> callers(3);
  for (uint64_t seed = 0; std::jthread & caller : callers) {
    caller = std::jthread(expect_each_index_once, std::ref(pool), ++seed, 2000);
  }
}

TEST(ThreadPool, WakesSleepingWorkersWithDistinctIndices) {
  ThreadPool pool(3);
  for (int round = 0; round < 3; ++round) {
    std::latch all_started(3);
    std::vector<int64_t> worker_indices(3, -1);
    pool.parallel_for_with_worker_index(3, 1, [&](int64_t begin, int64_t, int64_t worker_index) {
      worker_indices[begin] = worker_index;
      all_started.arrive_and_wait();
    });
    EXPECT_THAT(worker_indices, testing::UnorderedElementsAre(0, 1, 2));
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

TEST(ThreadPool, RunsNestedLoopsAndRecoversFromException) {
  ThreadPool pool(3);
  pool.parallel_for(6, 1, [&](int64_t begin, int64_t) { expect_each_index_once(pool, begin, 5); });
  const auto failing = [](int64_t, int64_t end) {
    if (end == 50) fail(ErrorCode::cancelled, "the last range");
  };
  EXPECT_THAT([&] { pool.parallel_for(50, 1, failing); }, FailsWith(ErrorCode::cancelled, "last"));
  expect_each_index_once(pool, 1, 10);
}

TEST(ThreadPool, GivesConcurrentChunksDistinctIndicesBelowTheGrainCount) {
  ThreadPool pool(128);
  Random random(1);
  for (int loop = 0; loop < 200; ++loop) {
    const int64_t count = random.next_in_range(2, loop % 2 == 0 ? 4 : 500);
    std::vector<std::atomic<bool>> is_running(std::min<int64_t>(count, 128));
    std::atomic<int64_t> visit_count = 0;
    pool.parallel_for_with_worker_index(count, 1, [&](int64_t begin, int64_t end, int64_t index) {
      EXPECT_FALSE(is_running.at(index).exchange(true));
      visit_count += end - begin;
      is_running.at(index) = false;
    });
    ASSERT_EQ(visit_count, count);
  }
}

// The chunk that contains index 0 ends only after all others, so the rest of its partition is
// stolen.
TEST(ThreadPool, StealsFromAStalledThread) {
  ThreadPool pool(2);
  std::latch all_visited(64);
  pool.parallel_for(64, 1, [&](int64_t begin, int64_t end) {
    EXPECT_LE(end - begin, 8);
    all_visited.count_down(end - begin);
    if (begin == 0) all_visited.wait();
  });
}

TEST(ThreadPool, CoversMoreGrainsThanAPartitionCanIndex) {
  constexpr int64_t kCount = (int64_t{1} << 40) + 1;
  ThreadPool pool(3);
  std::atomic<int64_t> visit_count = 0;
  pool.parallel_for(kCount, 3, [&](int64_t begin, int64_t end) {
    EXPECT_EQ(begin % 3, 0);
    visit_count += end - begin;
  });
  EXPECT_EQ(visit_count, kCount);
}

TEST(ThreadPool, RejectsTooManyThreads) {
  EXPECT_THAT([] { ThreadPool pool(100'000); }, FailsWith(ErrorCode::invalid_argument, "1024"));
}

TEST(Cgroups, UsesLowestAncestorLimitInBothVersions) {
  const TemporaryDirectory root;
  const auto read_limits = [&](std::string_view membership) {
    write_file_atomically(root / "membership", membership);
    const CgroupLimits found = read_cgroup_limits(root / "membership", root.get_path());
    return std::pair(found.core_count.value_or(0), found.memory_bytes.value_or(0));
  };
  for (const char* directory : {"a/b", "cpu,cpuacct", "memory/job"})
    create_directories(root / directory);
  for (const auto& [file, text] : {std::pair{"a/cpu.max", "250000 100000\n"},
                                   {"a/b/cpu.max", "max 100000\n"},
                                   {"a/memory.max", "9000\n"},
                                   {"a/b/memory.max", "4096\n"},
                                   {"cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                                   {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                                   {"memory/job/memory.limit_in_bytes", "777\n"}}) {
    write_file_atomically(root / file, text);
  }
  EXPECT_THAT(read_limits("0::/a/b\n"), testing::Pair(3, 4096));
  EXPECT_THAT(read_limits("4:memory:/job\n1:cpu,cpuacct:/outside\n"), testing::Pair(1, 777));
  EXPECT_THAT(read_limits("0::/\n"), testing::Pair(0, 0));
}

}  // namespace
}  // namespace temper
