// Kernel selection for every capability, GPU model and compiled architecture, and with invalid
// device properties.
#include <gmock/gmock.h>

#include "runtime/gpu/fault_injector.h"
#include "runtime/gpu/kernel_report.h"
#include "runtime/gpu/testing.h"

namespace temper::gpu::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// Returns the name suffixes of the kernels that `device` selects for large matmuls in ieee, tf32,
// tf32x3, f16 and bf16, and for q4_k with 32 tokens.
std::string get_kernel_suffixes(const GpuDevice& device) {
  std::string names;
  const std::vector<SampleMatmul> samples = make_sample_matmuls(256);
  for (const size_t index : {0, 1, 2, 3, 4, 6}) {
    const std::string name = device.prepare(samples[index].request)->get_info().name;
    names += (names.empty() ? "" : " ") + name.substr(name.rfind('_') + 1);
  }
  return names;
}

TEST(Dispatch, SelectsKernelsByGeneration) {
  EXPECT_EQ(get_kernel_suffixes(open_simulated_gpu("6.0")), "ieee ieee ieee fma fma vector");
  EXPECT_EQ(get_kernel_suffixes(open_simulated_gpu("6.1")), "ieee ieee ieee fma fma dp4a");
  EXPECT_EQ(get_kernel_suffixes(open_simulated_gpu("gtx1660")), "ieee ieee ieee fma fma dp4a");
  EXPECT_EQ(get_kernel_suffixes(open_simulated_gpu("7.0")), "ieee ieee ieee f16 fma dp4a");
  EXPECT_EQ(get_kernel_suffixes(open_simulated_gpu("t4")), "ieee ieee ieee f16 fma m8n8k16");
  EXPECT_EQ(get_kernel_suffixes(open_simulated_gpu("8.6")), "ieee tf32 tf32x3 f16 bf16 m16n8k16");
  EXPECT_EQ(get_kernel_suffixes(open_simulated_gpu("9.0")),
            "ieee wgmma tf32x3 wgmma wgmma m16n8k16");
  EXPECT_EQ(get_kernel_suffixes(open_simulated_gpu("11.0")),
            "ieee tcgen05 tf32x3 tcgen05 tcgen05 m16n8k16");
  EXPECT_EQ(get_kernel_suffixes(open_simulated_gpu("12.0")), "ieee tf32 tf32x3 f16 bf16 m16n8k16");
  EXPECT_EQ(get_kernel_suffixes(open_simulated_gpu("13.0")), "fma tf32 tf32x3 f16 bf16 m16n8k16");
}

TEST(Dispatch, IsTotalOverEveryCapability) {
  const KernelTestCase test_case{Op::dot,
                                 {make_random_operand(ElementType::f16, {6, 6}),
                                  make_random_operand(ElementType::f16, {6, 6}, 2)}};
  for (int sm_version = 0; sm_version < 160; ++sm_version) {
    GpuDevice device = open_simulated_gpu(to_string(Capability{sm_version / 10, sm_version % 10}));
    EXPECT_EQ(check_kernel(device, test_case).uses_tensor_cores, sm_version >= 70) << sm_version;
  }
}

TEST(Dispatch, WarnsOnlyForAnUnknownCapability) {
  EXPECT_THAT(open_simulated_gpu("12.1").get_notices(), IsEmpty());
  EXPECT_THAT(open_simulated_gpu("13.0").get_notices(),
              ElementsAre(HasSubstr("Using the mma.sync kernels")));
}

TEST(Dispatch, NamesTheMissingFeature) {
  EXPECT_EQ(explain_selection(open_simulated_gpu("7.5"), make_small_sample_dots()[1].request),
            "dot_mma_tf32 requires ampere_mma");
}

TEST(Dispatch, ReplacesInvalidProperties) {
  using enum ElementType;
  const KernelTestCase wide_head_case{
      Op::attention,
      {make_random_operand(f32, {1, 4, 512}), make_random_operand(f16, {1, 1, 40, 512}, 2),
       make_random_operand(f16, {1, 1, 40, 512}, 3), make_operand({i32, {1, 1}}, {0}),
       make_operand({i32, {1, 3}}, {0, 0, 9})},
      {.scale = 0.05F}};
  for (const int64_t invalid_value :
       {int64_t{0}, int64_t{-1}, int64_t{200000}, int64_t{4294967297}, INT64_MAX}) {
    FaultInjector injector(
        {.properties = {invalid_value, invalid_value, invalid_value, invalid_value}});
    GpuDevice device(injector.wrap(std::move(
                         sim::open_simulated_drivers({sim::find_device_model("7.5").value()})[0])),
                     0);
    EXPECT_EQ(device.get_notices().size(), 4) << invalid_value;
    EXPECT_EQ(check_kernel(device, wide_head_case).name, "attention_flash_split");
  }
}

}  // namespace
}  // namespace temper::gpu::testing
