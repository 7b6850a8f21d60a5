// For each check of the simulator, a deliberately incorrect kernel and a correct one.
#include "runtime/gpu/sim/thread.h"

#include <gmock/gmock.h>

#include "runtime/gpu/sim/access_profiler.h"
#include "runtime/gpu/sim/gemm.h"
#include "runtime/gpu/sim/machine.h"
#include "runtime/gpu/testing.h"

namespace temper::gpu::sim {
namespace {

using kernels::SharedArray;
using kernels::Vec4;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr SharedArray<float> kFirst{0, 64};
constexpr SharedArray<float> kSecond{kFirst.get_end_offset(), 64};
constexpr Grid kTwoWarps{1, 64, kSecond.get_end_offset()};

// Two GPUs. The first has 64 written floats and 64 unwritten floats.
class Simulator : public ::testing::Test {
 protected:
  Simulator() {
    run_task([&](LaunchContext& context) {
      context.memory.access_bytes(context.accessor, 0, data, 256, Access::write);
    });
  }
  ~Simulator() override { machine.destroy_stream(stream); }

  static DeviceModel make_model_with_turing_code() {
    DeviceModel device_model = find_device_model("8.6").value();
    device_model.compiled_capability = {7, 5};
    return device_model;
  }

  float* allocate(int ordinal) { return reinterpret_cast<float*>(machine.allocate(ordinal, 256)); }

  std::string run_task(const std::function<void(LaunchContext&)>& task) {
    machine.enqueue(stream, "wrong_kernel", task);
    return testing::capture_error([&] { machine.synchronize(stream); });
  }

  using Body = std::function<void(Thread&)>;
  static std::function<void(LaunchContext&)> make_task(const Body& body, Grid grid,
                                                       int min_sm_version = 0) {
    const KernelBody call = [](const void* erased, Thread& thread) {
      (*static_cast<const Body*>(erased))(thread);
    };
    return [=](LaunchContext& context) { run_threads(context, grid, min_sm_version, call, &body); };
  }
  std::string launch(const Body& body, Grid grid = kTwoWarps, int min_sm_version = 0) {
    return run_task(make_task(body, grid, min_sm_version));
  }

  Machine machine{{make_model_with_turing_code(), make_model_with_turing_code()}, std::nullopt};
  DriverStream* stream = machine.create_stream(0);
  float* data = allocate(0);
  float* unwritten = allocate(0);
};

auto is_kernel_error(const std::string& cause) {
  return AllOf(StartsWith("internal: wrong_kernel"), HasSubstr(cause));
}

TEST_F(Simulator, RunsACorrectKernelAfterAnIncorrectOne) {
  const auto reverse = [&](Thread& thread) {
    thread.store(kFirst, thread.get_index(), static_cast<float>(thread.get_index()));
    thread.barrier();
    const float value = thread.shuffle_xor(thread.load(kFirst, 63 - thread.get_index()), 1);
    EXPECT_EQ(value, 63 - (thread.get_index() ^ 1));
    thread.store(data + thread.get_index() + int64_t{thread.get_block_index()} * 64, value);
  };
  EXPECT_THAT(launch(reverse, {2, 64, kFirst.get_end_offset()}),
              is_kernel_error("thread 0 of block 1: out of bounds"));
  EXPECT_EQ(launch(reverse), "no error");
}

TEST_F(Simulator, GlobalBounds) {
  EXPECT_THAT(launch([&](Thread& thread) { thread.load(data + thread.get_index() + 1); }),
              is_kernel_error("out of bounds"));
  EXPECT_THAT(launch([&](Thread& thread) { thread.load(unwritten - 1); }),
              is_kernel_error("out of bounds"));
  machine.release(0, reinterpret_cast<std::byte*>(data), 256);
  allocate(0);
  EXPECT_THAT(launch([&](Thread& thread) { thread.load(data); }), is_kernel_error("released"));
}

TEST_F(Simulator, ForeignPointers) {
  const float host = 0;
  float* other_gpu = allocate(1);
  EXPECT_THAT(launch([&](Thread& thread) { thread.load(&host); }),
              is_kernel_error("not a device address"));
  EXPECT_THAT(launch([&](Thread& thread) { thread.load(other_gpu); }),
              is_kernel_error("belongs to GPU 1"));
}

TEST_F(Simulator, SharedBounds) {
  EXPECT_THAT(launch([](Thread& thread) { thread.store(kFirst, thread.get_index() + 1, 0); }),
              is_kernel_error("element 64 of a shared array"));
  EXPECT_THAT(launch([](Thread& thread) { thread.store(kSecond, thread.get_index(), 0); },
                     {1, 64, kFirst.get_end_offset()}),
              is_kernel_error("out of bounds"));
}

TEST_F(Simulator, Alignment) {
  EXPECT_THAT(
      launch([&](Thread& thread) { thread.load(reinterpret_cast<const Vec4<float>*>(data + 1)); }),
      is_kernel_error("misaligned"));
  EXPECT_THAT(launch([](Thread& thread) { thread.store_vec4(kFirst, 2, {}); }),
              is_kernel_error("misaligned"));
}

TEST_F(Simulator, UnwrittenMemory) {
  EXPECT_THAT(launch([&](Thread& thread) { thread.load(unwritten); }),
              is_kernel_error("read of unwritten memory"));
  const auto reads_previous_blocks_data = [](Thread& thread) {
    if (thread.get_block_index() == 0) thread.store(kFirst, thread.get_index(), 1);
    thread.load(kFirst, thread.get_index());
  };
  EXPECT_THAT(launch(reads_previous_blocks_data, {2, 64, kFirst.get_end_offset()}),
              is_kernel_error("block 1: a read of unwritten shared memory"));
}

TEST_F(Simulator, SharedRaces) {
  const auto no_barrier_after_the_load = [](Thread& thread) {
    thread.store(kFirst, thread.get_index(), 1);
    thread.load(kFirst, 0);
  };
  const auto no_barrier_before_the_next = [](Thread& thread) {
    thread.store(kFirst, thread.get_index(), 1);
    thread.barrier();
    thread.load(kFirst, 63);
    thread.store(kFirst, thread.get_index(), 2);
  };
  EXPECT_THAT(launch(no_barrier_after_the_load), is_kernel_error("race in shared memory"));
  EXPECT_THAT(launch(no_barrier_before_the_next), is_kernel_error("race in shared memory"));
}

TEST_F(Simulator, GlobalRaces) {
  EXPECT_THAT(launch([&](Thread& thread) { thread.store(data, 1); }),
              is_kernel_error("another thread"));
  EXPECT_THAT(launch([&](Thread& thread) { thread.store(data + thread.get_index(), 1); }, {2, 64}),
              is_kernel_error("another block"));
  const auto shifts_in_place = [&](Thread& thread) {
    thread.store(data + thread.get_index(), thread.load(data + thread.get_index() + 1));
  };
  EXPECT_THAT(launch(shifts_in_place, {1, 63}),
              is_kernel_error("a write at offset 4 conflicts with a read"));
}

TEST_F(Simulator, NeighboursAndAtomicsDoNotRace) {
  auto* halves = reinterpret_cast<uint16_t*>(data);
  EXPECT_EQ(launch([&](Thread& thread) {
              thread.store(halves + thread.get_index(), thread.load(halves + thread.get_index()));
            }),
            "no error");
  EXPECT_EQ(launch([&](Thread& thread) { thread.atomic_max(reinterpret_cast<int32_t*>(data), 1); },
                   {3, 64}),
            "no error");
}

TEST_F(Simulator, Divergence) {
  const auto some_threads_exit = [](Thread& thread) {
    if (thread.get_index() < 40) thread.barrier();
  };
  const auto two_barriers = [](Thread& thread) {
    if (thread.get_index() < 32) return thread.barrier();
    thread.barrier();
  };
  const auto some_shuffle = [](Thread& thread) {
    if (thread.get_index() != 7) thread.shuffle_xor(1, 1);
  };
  EXPECT_THAT(launch(some_threads_exit), is_kernel_error("only 40 of 64 threads"));
  EXPECT_THAT(launch(two_barriers), is_kernel_error("divergent barrier"));
  EXPECT_THAT(launch(some_shuffle), is_kernel_error("only 31 lanes"));
}

TEST_F(Simulator, InstructionSupportFollowsTheCompiledTarget) {
  const auto multiply = [](auto shape) {
    return [shape](Thread& thread) {
      const uint32_t words[4] = {};
      float sums[4] = {};
      thread.mma(shape, words, words, sums);
    };
  };
  EXPECT_EQ(launch(multiply(kernels::M16n8k8F16{})), "no error");
  EXPECT_THAT(launch(multiply(kernels::M16n8k8Tf32{})),
              is_kernel_error("illegal instruction: mma.sync"));
  EXPECT_THAT(launch([](Thread& thread) { thread.to_tf32(1); }),
              is_kernel_error("illegal instruction: cvt.rna"));
  EXPECT_THAT(launch([](Thread&) {}, kTwoWarps, 80),
              is_kernel_error("no code for a kernel of sm_80"));
}

TEST_F(Simulator, LaunchLimits) {
  for (const Grid grid : {Grid{0, 32}, Grid{int64_t{1} << 31, 32}, Grid{1, 0}, Grid{1, 257},
                          Grid{1, 32, 99 * 1024 + 1}}) {
    EXPECT_THAT(launch([](Thread&) {}, grid), is_kernel_error("invalid launch"));
  }
  EXPECT_EQ(launch([](Thread&) {}, {1, 256, 99 * 1024}), "no error");
}

TEST_F(Simulator, MissingStreamOrder) {
  DriverStream* other = machine.create_stream(0);
  const auto write_on_other_stream = [&] {
    machine.enqueue(other, "writer", [&](LaunchContext& context) {
      context.memory.access_bytes(context.accessor, 0, data, 256, Access::write);
    });
  };
  const auto read = [&](Thread& thread) { thread.load(data); };
  write_on_other_stream();
  EXPECT_THAT(launch(read), is_kernel_error("another stream"));
  write_on_other_stream();
  machine.wait_for_stream(stream, other);
  EXPECT_EQ(launch(read), "no error");
  machine.destroy_stream(other);
}

TEST_F(Simulator, AccessBeforeTheDependencyWait) {
  const Body writes = [&](Thread& thread) { thread.store(unwritten + thread.get_index(), 1); };
  const auto run_after_writer = [&](const float* early, bool has_wait) {
    machine.enqueue(stream, "writer", make_task(writes, kTwoWarps));
    return launch([&](Thread& thread) {
      thread.launch_dependents();
      thread.load(early);
      if (has_wait) thread.wait_for_dependencies();
      if (has_wait) thread.load(unwritten);
    });
  };
  EXPECT_EQ(run_after_writer(data, true), "no error");
  EXPECT_THAT(run_after_writer(unwritten, true), is_kernel_error("before the dependency wait"));
  EXPECT_THAT(run_after_writer(data, false), is_kernel_error("without its dependency wait"));
}

TEST_F(Simulator, ArrivalOrdersOnlyTheBlocksOfItsCounter) {
  auto* counters = reinterpret_cast<int32_t*>(data);
  // Blocks 2i and 2i + 1 share a counter. The last to arrive reads the value of block `source`.
  const auto run_pairs = [&](int (*get_source)(int block), bool writes_before_arrival) {
    launch([&](Thread& thread) { thread.store(counters + thread.get_index(), 0); });
    return launch(
        [&](Thread& thread) {
          const int block = thread.get_block_index();
          const bool is_writer = thread.get_index() == 5;
          if (is_writer && writes_before_arrival) thread.store(unwritten + block, 1);
          const bool is_last = thread.arrive_last(counters + block / 2, 2);
          EXPECT_EQ(is_last, block % 2 == 1);
          if (is_writer && !writes_before_arrival) thread.store(unwritten + block, 1);
          if (is_last) thread.load(unwritten + get_source(block));
        },
        {4, 64});
  };
  EXPECT_EQ(run_pairs([](int block) { return block - 1; }, true), "no error");
  EXPECT_THAT(run_pairs([](int block) { return block - 1; }, false), is_kernel_error("a race"));
  EXPECT_THAT(run_pairs([](int /*block*/) { return 0; }, true), is_kernel_error("block 3: a race"));
  EXPECT_THAT(launch([&](Thread& thread) { thread.arrive_last(counters, 2); }),
              is_kernel_error("is already 2"));
}

TEST_F(Simulator, AsynchronousCopyRequiresItsWaitAndThenABarrier) {
  constexpr SharedArray<uint32_t> kWords{0, 64};
  Machine ampere({find_device_model("8.0").value()}, std::nullopt);
  DriverStream* ampere_stream = ampere.create_stream(0);
  // The steps are copy, wait, barrier, and a read of the thread's own word or of another's.
  const auto make_body = [&](std::string_view steps) -> Body {
    return [=](Thread& thread) {
      const kernels::Pack<uint32_t, 1>* source = nullptr;
      for (const char step : steps) {
        if (step == 'c') thread.copy_async(kWords, thread.get_index(), source, false);
        if (step == 'w') thread.wait_for_copies();
        if (step == 'b') thread.barrier();
        if (step == 'r') thread.load(kWords, thread.get_index());
        if (step == 'o') thread.load(kWords, thread.get_index() / 2);
      }
    };
  };
  const auto run_steps = [&](std::string_view steps) {
    ampere.enqueue(ampere_stream, "wrong_kernel", make_task(make_body(steps), kTwoWarps));
    return testing::capture_error([&] { ampere.synchronize(ampere_stream); });
  };
  EXPECT_EQ(run_steps("cwr"), "no error");
  EXPECT_EQ(run_steps("cwbobcw"), "no error");
  EXPECT_THAT(run_steps("crw"), is_kernel_error("before its cp.async wait"));
  EXPECT_THAT(run_steps("cbow"), is_kernel_error("before its cp.async wait"));
  EXPECT_THAT(run_steps("ccw"), is_kernel_error("before its cp.async wait"));
  EXPECT_THAT(run_steps("cbwo"), is_kernel_error("no barrier between"));
  EXPECT_THAT(run_steps("cwbocw"), is_kernel_error("no barrier between"));
  EXPECT_THAT(run_steps("c"), is_kernel_error("without its cp.async wait"));
  EXPECT_THAT(launch(make_body("cw")), is_kernel_error("illegal instruction: cp.async"));
  ampere.destroy_stream(ampere_stream);
}

TEST_F(Simulator, LoadsMatricesAsInThePtxManual) {
  constexpr SharedArray<uint32_t> kRows{0, 128};
  // Each 16-bit value is 64 * matrix + 8 * row + column.
  const auto make_word = [](int low, int high) { return static_cast<uint32_t>(low | high << 16); };
  const auto load_rows = [&](Thread& thread) {
    const int lane = thread.get_index();
    for (int word = 4 * lane; word < 4 * lane + 4; ++word)
      thread.store(kRows, word, make_word(2 * word, 2 * word + 1));
    const Vec4<uint32_t> plain = thread.load_matrices(kRows, 4 * lane);
    const Vec4<uint32_t> transposed = thread.load_transposed_matrices(kRows, 4 * lane);
    for (int matrix = 0; matrix < 4; ++matrix) {
      const int first = 64 * matrix + lane % 4 * 16 + lane / 4;
      EXPECT_EQ(plain.values[matrix],
                make_word(64 * matrix + 2 * lane, 64 * matrix + 2 * lane + 1));
      EXPECT_EQ(transposed.values[matrix], make_word(first, first + 8));
    }
  };
  EXPECT_EQ(launch(load_rows, {1, 32, 512}), "no error");
  EXPECT_THAT(launch([&](Thread& thread) { thread.load_matrices(kRows, 2); }, {1, 32, 512}),
              is_kernel_error("misaligned"));
}

TEST_F(Simulator, PrefetchArguments) {
  EXPECT_EQ(launch([&](Thread& thread) { thread.prefetch(unwritten, 256); }), "no error");
  EXPECT_THAT(launch([&](Thread& thread) { thread.prefetch(data, 272); }),
              is_kernel_error("out of bounds"));
  EXPECT_THAT(launch([&](Thread& thread) { thread.prefetch(data + 1, 16); }),
              is_kernel_error("misaligned"));
}

TEST_F(Simulator, ProfilerCountsSectorsAndBankConflicts) {
  const auto profile = [&](int stride) {
    AccessProfiler profiler;
    const Body body = [&](Thread& thread) {
      const int index = thread.get_index() * stride;
      thread.store(kFirst, index, thread.load(data + index));
    };
    run_task([&](LaunchContext& context) {
      context.profiler = &profiler;
      make_task(body, {1, 32, kFirst.get_end_offset()})(context);
    });
    return std::pair(profiler.get_load_counters(data).sector_bytes,
                     profiler.get_bank_conflict_count());
  };
  EXPECT_THAT(profile(1), ::testing::Pair(128, 0));
  EXPECT_THAT(profile(2), ::testing::Pair(256, 1));
}

TEST_F(Simulator, GemmArguments) {
  const auto multiply = [&](int lda, uint32_t alignment) {
    auto* input = reinterpret_cast<std::byte*>(data);
    const Gemm gemm{.m = 4,
                    .n = 4,
                    .k = 4,
                    .a = {input, false, lda, 0, alignment},
                    .b = {input, true, 4, 0, 16},
                    .c = {reinterpret_cast<std::byte*>(unwritten), false, 4, 0, 16}};
    return run_task([&](LaunchContext& context) { run_gemm(context, gemm); });
  };
  EXPECT_EQ(multiply(4, 16), "no error");
  EXPECT_THAT(multiply(3, 4), is_kernel_error("lda is 3"));
  EXPECT_THAT(multiply(5, 16), is_kernel_error("misaligned"));
  EXPECT_THAT(multiply(32, 16), is_kernel_error("out of bounds"));
}

// Blocks have 256 threads, so four blocks cover one page of shadow memory.
class LargeAllocation : public Simulator {
 protected:
  static constexpr int64_t kValueCount = 16 << 20;
  static constexpr Grid kTwoPages{8, 256};

  LargeAllocation() {
    run_task([&](LaunchContext& context) {
      context.memory.access_bytes(context.accessor, 0, large, kValueCount * 4, Access::write);
    });
  }
  ~LargeAllocation() override { machine.destroy_stream(other); }

  float* get_thread_element(const Thread& thread) const {
    return large + int64_t{thread.get_block_index()} * thread.get_thread_count() +
           thread.get_index();
  }
  void access_on_other_stream(int64_t first, size_t count, Access access) {
    machine.enqueue(other, "wrong_kernel", [&](LaunchContext& context) {
      context.memory.access_bytes(context.accessor, 0, large + first, count * 4, access);
    });
  }
  std::string get_other_stream_error(int64_t index, Access access) {
    access_on_other_stream(index, 1, access);
    return testing::capture_error([&] { machine.synchronize(other); });
  }
  // Enqueues `body` with no ordering relative to the other stream.
  void enqueue_kernel(const Body& body) {
    machine.enqueue(stream, "right_kernel", make_task(body, kTwoPages));
  }

  float* large = reinterpret_cast<float*>(machine.allocate(0, kValueCount * 4));
  DriverStream* other = machine.create_stream(0);
};

TEST_F(LargeAllocation, RacesWithinAKernel) {
  const auto in_place = [&](Thread& thread) {
    thread.store(get_thread_element(thread), thread.load(get_thread_element(thread)));
  };
  const auto shifts = [&](Thread& thread) {
    thread.store(get_thread_element(thread), thread.load(get_thread_element(thread) + 1));
  };
  const auto last_block_writes = [&](Thread& thread) {
    thread.load(get_thread_element(thread));
    if (thread.get_block_index() == 7) thread.store(large + thread.get_index(), 1);
  };
  const auto last_block_reads = [&](Thread& thread) {
    thread.store(get_thread_element(thread), 1);
    if (thread.get_block_index() == 7) thread.load(large + 5);
  };
  EXPECT_EQ(launch(in_place, kTwoPages), "no error");
  EXPECT_THAT(launch(shifts, kTwoPages),
              is_kernel_error("offset 4 conflicts with a read by another thread"));
  EXPECT_EQ(launch(in_place, kTwoPages), "no error");
  EXPECT_THAT(launch(last_block_writes, kTwoPages),
              is_kernel_error("conflicts with a read by another block"));
  EXPECT_THAT(launch(last_block_reads, kTwoPages),
              is_kernel_error("conflicts with a write by another block"));
}

TEST_F(LargeAllocation, AnotherStreamConflictsOnlyOnAccessedWords) {
  enqueue_kernel([&](Thread& thread) { thread.load(get_thread_element(thread) + 100); });
  EXPECT_EQ(get_other_stream_error(1500, Access::read), "no error");
  for (const int64_t index : {99, 2148})
    EXPECT_EQ(get_other_stream_error(index, Access::write), "no error");
  for (const int64_t index : {100, 1501, 2147})
    EXPECT_THAT(get_other_stream_error(index, Access::write),
                is_kernel_error("a read by work on another stream"));

  enqueue_kernel([&](Thread& thread) { thread.store(get_thread_element(thread) + 100, 1); });
  for (const int64_t index : {99, 2148})
    EXPECT_EQ(get_other_stream_error(index, Access::read), "no error");
  for (const int64_t index : {100, 1500, 2147})
    EXPECT_THAT(get_other_stream_error(index, Access::read),
                is_kernel_error("a write by work on another stream"));
}

TEST_F(LargeAllocation, WeightsAreNotReadBeforeTheirUploadHasEnded) {
  const auto read = [&](Thread& thread) { thread.load(large + kValueCount - 1); };
  access_on_other_stream(0, kValueCount, Access::write);
  EXPECT_THAT(launch(read), is_kernel_error("another stream"));
  machine.wait_for_stream(stream, other);
  EXPECT_EQ(launch(read), "no error");
}

// Returns the order in which one operation on each of two streams runs.
std::string get_execution_order(uint64_t seed, bool has_wait) {
  Machine machine({find_device_model("8.0").value()}, seed);
  DriverStream* first = machine.create_stream(0);
  DriverStream* second = machine.create_stream(0);
  std::string order;
  machine.enqueue(first, "a", [&](LaunchContext&) { order += 'a'; });
  if (has_wait) machine.wait_for_stream(second, first);
  machine.enqueue(second, "b", [&](LaunchContext&) { order += 'b'; });
  machine.destroy_stream(second);
  machine.destroy_stream(first);
  return order;
}

TEST(StreamOrder, RespectsOnlyTheDeclaredWaits) {
  std::vector<std::string> unordered;
  for (uint64_t seed = 0; seed < 50; ++seed) {
    EXPECT_EQ(get_execution_order(seed, true), "ab");
    unordered.push_back(get_execution_order(seed, false));
    EXPECT_EQ(get_execution_order(seed, false), unordered.back());
  }
  EXPECT_THAT(unordered, ::testing::IsSupersetOf({"ab", "ba"}));
}

TEST(StreamOrder, QueuesStayBounded) {
  Machine machine({find_device_model("8.0").value()}, 1);
  DriverStream* stream = machine.create_stream(0);
  int completed_count = 0;
  for (int i = 0; i < 10000; ++i)
    machine.enqueue(stream, "count", [&](LaunchContext&) { ++completed_count; });
  EXPECT_THAT(completed_count, AllOf(::testing::Ge(10000 - 1024), ::testing::Lt(10000)));
  machine.destroy_stream(stream);
  EXPECT_EQ(completed_count, 10000);
}

}  // namespace
}  // namespace temper::gpu::sim
