#include "runtime/model/memory_fit.h"

#include "runtime/base/error_testing.h"
#include "runtime/base/machine.h"
#include "runtime/base/units.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

// One sequence of this model takes 1 KiB of KV cache for each position.
class MemoryFit : public testing::Test {
 protected:
  // Returns the sequence count and context length that remain of 4 sequences of 131,072 tokens.
  std::pair<int64_t, int64_t> fit(std::string_view devices, uint64_t host_bytes) const {
    const Rig rig = open_rig(parse_rig(devices), {.thread_count = 1});
    const ModelOptions fitted = fit_options_to_memory(
        file, rig.devices(),
        {.context_length = 131072, .sequence_count = 4, .host_memory_limit = host_bytes});
    EXPECT_NO_THROW(plan_memory(file, rig.devices(), fitted));
    return {fitted.sequence_count, fitted.context_length.value_or(0)};
  }

  ModelFile file = make_synthetic_model("tiny-llama", "q8_0");
};

TEST_F(MemoryFit, ReducesTheSequenceCountAndThenTheContext) {
  EXPECT_THAT(fit("cpu", 540 * kMiB), testing::Pair(4, 131072));
  EXPECT_THAT(fit("cpu", 400 * kMiB), testing::Pair(2, 131072));
  EXPECT_THAT(fit("cpu", 140 * kMiB), testing::Pair(1, 131072));
  EXPECT_THAT(fit("cpu", 64 * kMiB),
              testing::Pair(1, testing::AllOf(testing::Gt(48 * 1024), testing::Lt(56 * 1024))));
  EXPECT_THAT([&] { fit("cpu", 4 * kMiB); }, FailsWith(ErrorCode::out_of_memory, "of KV cache"));
}

TEST_F(MemoryFit, PrefersFewerSequencesToLayersOnTheCpu) {
  EXPECT_THAT(fit("sim:8.6@300MiB", kGiB), testing::Pair(2, 131072));
  EXPECT_THAT(fit("sim:8.6@32MiB", kGiB), testing::Pair(4, 131072));
}

TEST_F(MemoryFit, TheDefaultLimitIsTheMemoryThatIsAvailableNow) {
  const Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
  // This process alone uses more than a mebibyte.
  EXPECT_LT(get_host_memory_limit(*rig.devices()[kHost], {}), get_usable_memory_bytes() - kMiB);
}

TEST(AvailableMemory, CountsACgroupsPageCacheAsFreeInBothVersions) {
  const TemporaryDirectory root;
  create_directories(root / "a/b");
  create_directories(root / "memory");
  for (const auto& [name, contents] :
       {std::pair{"a/memory.max", "9000\n"},
        {"a/memory.current", "8000\n"},
        {"a/memory.stat", "anon 7000\ninactive_file 300\nactive_file 200\n"},
        {"a/b/memory.max", "4000\n"},
        {"a/b/memory.current", "1000\n"},
        {"memory/memory.limit_in_bytes", "777\n"},
        {"memory/memory.usage_in_bytes", "700\n"},
        {"memory/memory.stat", "inactive_file 1\ntotal_inactive_file 100\n"}}) {
    write_file_atomically(root / name, contents);
  }
  for (const auto& [membership, expected] : {std::pair{"0::/a/b\n", 1500}, {"4:memory:/\n", 177}}) {
    write_file_atomically(root / "membership", membership);
    EXPECT_EQ(read_cgroup_limits(root / "membership", root.get_path()).available_memory_bytes,
              expected);
  }
}

}  // namespace
}  // namespace temper
