#include "runtime/model/launch_count.h"

#include <gtest/gtest.h>

#include <array>

#include "runtime/model/model_testing.h"
#include "runtime/model/placement.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

TEST(LaunchCount, EqualsTheDriversCountForOneToken) {
  const Rig rig = open_rig(parse_rig("sim:h100"), {.thread_count = 1});
  const ModelFile file = make_synthetic_model("tiny-llama", "q4_k_m");
  Model model(file, rig.devices());
  const std::vector<Token> tokens = make_random_tokens(1);
  model.forward(std::array{Chunk{0, tokens}});
  EXPECT_EQ(count_decode_launches(file, rig.devices(), {}, model.get_placement()).back(),
            rig.get_driver_counts().launch_count);
}

TEST(LaunchCount, ALlamaLayerTakesFiveLaunches) {
  const ModelFile file = make_synthetic_model("llama-3.1-8b", "q4_k_m");
  for (const std::string_view name : {"sim:h100", "sim:6.1"}) {
    const Rig rig = open_rig(parse_rig(name), {.thread_count = 1});
    const Placement placement = plan_memory(file, rig.devices(), {}).placement;
    EXPECT_EQ(count_decode_launches(file, rig.devices(), {}, placement).back(), 5 * 32 + 1) << name;
  }
}

}  // namespace
}  // namespace temper
