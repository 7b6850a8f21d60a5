#include "runtime/model/placement.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "runtime/base/units.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

TEST(Placement, Gemma3Of12BPlansOnEightPascalGpus) {
  const Rig rig = open_rig(parse_rig("sim:8x6.1@11GiB"));
  const MemoryPlan plan = plan_memory(make_synthetic_model("gemma-3-12b", "q4_k_m"), rig.devices(),
                                      {.context_length = 131072, .sequence_count = 4});
  EXPECT_EQ(std::ranges::count(plan.placement.stages, Pin::host), 0);
  EXPECT_EQ(std::set(plan.placement.stages.begin(), plan.placement.stages.end()).size(), 8);
  uint64_t cache_bytes = 0;
  for (const MemoryRequirement& requirement : plan.requirements) {
    EXPECT_LE(requirement.get_total_bytes(), 11 * kGiB);
    cache_bytes += requirement.cache_bytes;
  }
  // The eight global layers take 32 GiB. Without their window, the others would take 160 more.
  EXPECT_GT(cache_bytes, 32 * kGiB);
  EXPECT_LT(cache_bytes, 34 * kGiB);
  EXPECT_EQ(rig.get_driver_counts().live_bytes, 0);
}

TEST(Placement, TheOrderOfUnequalGpusDoesNotMatter) {
  const ModelFile file = make_synthetic_model("llama-3.1-8b", "q8_0");
  const auto plan_gpu_layers = [&](std::string_view rig) {
    return plan_memory(file, open_rig(parse_rig(rig)).devices(), {}).gpu_layer_count;
  };
  EXPECT_EQ(plan_gpu_layers("sim:6.1@2GiB,8.6@7GiB"), 32);
  EXPECT_EQ(plan_gpu_layers("sim:8.6@7GiB,6.1@2GiB"), 32);
  const int64_t partial_count = plan_gpu_layers("sim:6.1@1GiB,8.6@6GiB,7.5@100MiB");
  EXPECT_TRUE(partial_count > 24 && partial_count < 32) << partial_count;
  EXPECT_EQ(plan_gpu_layers("sim:7.5@100MiB,8.6@6GiB,6.1@1GiB"), partial_count);
}

TEST(Placement, ExpertsGetTheMemoryThatOtherTensorsLeave) {
  const ModelFile file = make_synthetic_model("qwen3-30b-a3b", "q4_k_m");
  const Rig rig = open_rig(parse_rig("sim:8.6@6GiB,6.1@4GiB"));
  const ModelOptions options{.host_memory_limit = 64 * kGiB};
  const MemoryPlan plan = plan_memory(file, rig.devices(), options);
  EXPECT_EQ(std::ranges::count(plan.placement.stages, Pin::host), 0);
  EXPECT_FALSE(plan.is_offload_complete);
  for (const std::string& name : plan.placement.host_tensors) {
    EXPECT_TRUE(name.ends_with("_exps.weight")) << name;
  }
  // The largest expert tensor has 158 MiB.
  for (size_t device = 1; device < plan.requirements.size(); ++device) {
    const uint64_t available_bytes = rig.devices()[device]->get_available_memory();
    EXPECT_LE(plan.requirements[device].get_total_bytes(), available_bytes);
    EXPECT_GT(plan.requirements[device].get_total_bytes() + 200 * kMiB, available_bytes);
  }
}

class Offloading : public testing::Test {
 protected:
  // A prompt and then a single token, which use different kernels.
  std::vector<float> compute_rows(Model& model) const {
    std::vector<float> rows = compute_all_rows(model, std::span(tokens).first(tokens.size() - 1));
    const std::vector<float> last = compute_all_rows(model, std::span(tokens).last(1));
    rows.insert(rows.end(), last.begin(), last.end());
    return rows;
  }
  std::vector<float> compute_rows_on_cpu(const ModelFile& file) const {
    const Rig rig = open_rig(parse_rig("cpu"));
    Model model(file, rig.devices(), options);
    return compute_rows(model);
  }

  std::vector<Token> tokens = make_random_tokens(5);
  ModelOptions options{.context_length = 64, .logit_row_count = 64};
};

TEST_F(Offloading, LogitsAgreeForEveryNumberOfLayers) {
  const Rig rig = open_rig(parse_rig("sim:6.1,12.0"), {.stream_order_seed = 1});
  for (const auto& [shape, type] : {std::pair("tiny-gemma3", "q4_k_m"),
                                    {"tiny-llama", "f16"},
                                    {"tiny-qwen2", "q8_0"},
                                    {"tiny-qwen3", "bf16"}}) {
    const ModelFile file = make_synthetic_model(shape, type);
    const std::vector<float> expected = compute_rows_on_cpu(file);
    for (int64_t layer_count = 0; layer_count <= ModelSpec(file).config.layer_count;
         ++layer_count) {
      options.gpu_layer_count = layer_count;
      Model model(file, rig.devices(), options);
      ASSERT_EQ(count_gpu_layers(model.get_placement()), layer_count);
      const uint64_t launch_count = rig.get_driver_counts().launch_count;
      EXPECT_LE(compute_relative_error(compute_rows(model), expected),
                *type == 'q' ? kQuantizedTolerance : kFloatTolerance)
          << shape << " with " << layer_count;
      EXPECT_EQ(rig.get_driver_counts().launch_count > launch_count, layer_count > 0);
    }
  }
}

TEST_F(Offloading, LogitsAgreeWhereverTheExpertsAre) {
  const ModelFile file = make_synthetic_model("tiny-gpt-oss", "f16");
  options.cache_type = ElementType::f32;
  const std::vector<float> expected = compute_rows_on_cpu(file);
  const auto expect_agreement = [&](const std::string& rig_name, size_t host_tensor_count) {
    const Rig rig = open_rig(parse_rig(rig_name), {.stream_order_seed = 1});
    Model model(file, rig.devices(), options);
    EXPECT_EQ(std::ranges::count(model.get_placement().stages, Pin::host), 0);
    EXPECT_EQ(model.get_placement().host_tensors.size(), host_tensor_count);
    EXPECT_LE(compute_relative_error(compute_rows(model), expected), kFloatTolerance);
  };
  options.gpu_expert_layer_count = 0;
  expect_agreement("sim:8.6", 6);
  options.gpu_expert_layer_count = 1;
  expect_agreement("sim:8.6", 3);
  const uint64_t one_layer_bytes =
      plan_memory(file, open_rig(parse_rig("sim:8.6")).devices(), options)
          .requirements.back()
          .get_total_bytes();
  // An expert tensor has 512 KiB, so that the first layer is divided between the devices.
  options.gpu_expert_layer_count.reset();
  expect_agreement(fmt::format("sim:8.6@{}KiB", one_layer_bytes / kKiB + 768), 2);
}

TEST_F(Offloading, ALoadThatRunsOutOfMemoryFirstMovesExpertsToTheHost) {
  const Rig rig = open_rig(parse_rig("sim:8.6"), {.faults = {.fail_allocation = 3}});
  const Model model(make_synthetic_model("tiny-mixtral", "q8_0"), rig.devices(), options);
  EXPECT_EQ(count_offloaded_layers(model.get_config(), model.get_placement()),
            (OffloadCounts{2, 1}));
}

TEST_F(Offloading, DecodingReplaysCapturedGraphs) {
  const Rig rig = open_rig(parse_rig("sim:2x8.6"));
  Model model(make_synthetic_model("tiny-gemma3", "q8_0"), rig.devices(), options);
  std::vector<uint64_t> launch_counts;
  for (const Token& token : tokens) {
    const uint64_t before = rig.get_driver_counts().launch_count;
    compute_all_rows(model, std::span(&token, 1));
    launch_counts.push_back(rig.get_driver_counts().launch_count - before);
  }
  // Only the few launches between the uploads of each GPU's first layer remain.
  EXPECT_LT(launch_counts.back(), launch_counts.front() / 3);
}

TEST_F(Offloading, SpillsToTheCpuAndAllocatesNothingAfterTheLoad) {
  const ModelFile file = make_synthetic_model("tiny-gemma3", "q8_0");
  const Rig rig = open_rig(parse_rig("sim:2x8.6@2MiB"));
  const MemoryPlan plan = plan_memory(file, rig.devices(), options);
  EXPECT_TRUE(plan.gpu_layer_count > 2 && plan.gpu_layer_count < 6) << plan.gpu_layer_count;
  Model model(file, rig.devices(), options);
  EXPECT_EQ(model.get_placement(), plan.placement);
  const auto get_free_bytes = [&] {
    return std::pair(rig.get_gpus()[0]->get_available_memory(),
                     rig.get_gpus()[1]->get_available_memory());
  };
  const auto planned = std::pair(2 * kMiB - plan.requirements[1].get_total_bytes(),
                                 2 * kMiB - plan.requirements[2].get_total_bytes());
  EXPECT_EQ(get_free_bytes(), planned);
  EXPECT_LE(compute_relative_error(compute_rows(model), compute_rows_on_cpu(file)),
            kQuantizedTolerance);
  EXPECT_EQ(get_free_bytes(), planned);
}

TEST_F(Offloading, ALoadThatRunsOutOfMemoryIsPlannedAgain) {
  const ModelFile file = make_synthetic_model("tiny-llama", "q8_0");
  for (uint64_t allocation = 0;; ++allocation) {
    const Rig rig = open_rig(parse_rig("sim:8.6"), {.faults = {.fail_allocation = allocation}});
    const int64_t layer_count =
        count_gpu_layers(Model(file, rig.devices(), options).get_placement());
    EXPECT_EQ(rig.get_driver_counts().live_allocation_count, 0);
    if (rig.get_driver_counts().fired_fault_count == 0) {
      EXPECT_GT(allocation, file.get_tensors().size());
      break;
    }
    EXPECT_EQ(layer_count, 1) << "allocation " << allocation;
  }
}

}  // namespace
}  // namespace temper
