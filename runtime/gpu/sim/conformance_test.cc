#include "runtime/gpu/sim/conformance.h"

#include <gtest/gtest.h>

#include "runtime/gpu/sim/sim_driver.h"

namespace temper::gpu::sim {
namespace {

TEST(Conformance, CoversTheIntrinsicsOfTheCompiledArchitecture) {
  for (const auto& [device, expected_count] : {std::pair{"6.0", 6}, {"7.0", 10}, {"9.0", 33}}) {
    const auto drivers = open_simulated_drivers({find_device_model(device).value()});
    const std::vector<ConformanceResult> results =
        compare_with_simulation(*drivers[0], drivers[0]->get_properties());
    EXPECT_EQ(results.size(), expected_count) << device;
    for (const ConformanceResult& result : results)
      EXPECT_EQ(result.mismatch_count, 0) << result.instruction;
  }
}

TEST(Conformance, DetectsDifferentRounding) {
  const auto hopper = open_simulated_drivers({find_device_model("9.0").value()});
  Properties as_ampere = hopper[0]->get_properties();
  as_ampere.capability = {8, 0};
  for (const ConformanceResult& result : compare_with_simulation(*hopper[0], as_ampere)) {
    const bool has_rounding =
        result.instruction.starts_with("mma") && result.instruction.ends_with("f32");
    EXPECT_EQ(result.mismatch_count > 0, has_rounding && result.inputs == "random")
        << result.instruction;
  }
}

}  // namespace
}  // namespace temper::gpu::sim
