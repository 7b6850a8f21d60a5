// The kernels of a decoding step: packed weights, matrix-vector products and small batches.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "runtime/gpu/sim/kernel_profile.h"
#include "runtime/gpu/testing.h"
#include "runtime/gpu/weight_packing.h"

namespace temper::gpu::testing {
namespace {

using enum ElementType;

KernelTestCase make_linear(ElementType type, int64_t token_count, int64_t row_count,
                           int64_t column_count) {
  return {Op::linear,
          {make_random_operand(is_float(type) ? f32 : q8_activation, {token_count, column_count}),
           make_random_operand(type, {row_count, column_count}, 2)}};
}

class EachWeightType : public ::testing::TestWithParam<ElementType> {
 protected:
  static std::string_view get_expected_kernel(int64_t token_count) {
    if (is_float(GetParam())) return "float_matvec";
    return token_count == 1 ? "quantized_dp4a_vector" : "quantized_mma_m16n8k16";
  }

  // Only scales take 4-byte loads. In iq4_xs all of them do.
  static double get_max_narrow_fraction() { return GetParam() == iq4_xs ? 0.12 : 0.07; }

  GpuDevice device_ = open_simulated_gpu("h100");
};

TEST_P(EachWeightType, RaggedRowsColumnsAndTokens) {
  // Threads take several slices in the long rows, and formats of 32 values end in half a slice.
  const int64_t block_size = std::max<int64_t>(get_block_size(GetParam()), 32);
  for (const auto& [token_count, row_count, column_count] :
       {std::array<int64_t, 3>{1, 41, 3 * block_size},
        {1, 9, 2304 + block_size},
        {2, 17, 768 + block_size},
        {11, 33, 3 * block_size},
        {32, 48, 256}}) {
    EXPECT_EQ(
        check_kernel(device_, make_linear(GetParam(), token_count, row_count, column_count)).name,
        get_expected_kernel(token_count));
  }
}

TEST_P(EachWeightType, GatherDecodesEveryRowOfATile) {
  std::vector<double> ids(19);
  std::iota(ids.begin(), ids.end(), 0);
  check_kernel(
      device_,
      {Op::gather, {make_random_operand(GetParam(), {19, 512}), make_operand({i32, {19}}, ids)}});
}

TEST_P(EachWeightType, DecodingLoadsEachWeightOnceInWideCoalescedLoads) {
  const TensorType matrix{GetParam(), {32, 2048}};
  EXPECT_LE(get_packed_bytes(matrix), matrix.get_size_bytes() * 104 / 100);
  for (const int64_t token_count : {1, is_float(GetParam()) ? 4 : 32}) {
    const KernelRequest request = make_linear(GetParam(), token_count, 32, 2048).make_request();
    const sim::KernelProfile profile = sim::profile_kernels(device_, request).front();
    EXPECT_EQ(profile.kernel, get_expected_kernel(token_count));
    EXPECT_GE(profile.sector_ratio, 1);
    EXPECT_LE(profile.sector_ratio, 1.05);
    EXPECT_EQ(profile.bank_conflict_count, 0);
    if (token_count == 1) {
      EXPECT_LE(profile.narrow_fraction, get_max_narrow_fraction());
    }
  }
}

TEST_P(EachWeightType, FusedMatvecLoadsEachWeightOnceInWideCoalescedLoads) {
  const auto profile =
      sim::profile_fused_linear(device_, make_linear(GetParam(), 1, 32, 2048).make_request());
  EXPECT_THAT(profile,
              ::testing::Optional(::testing::AllOf(
                  ::testing::Field(&sim::KernelProfile::kernel, "fused_matvec"),
                  ::testing::Field(&sim::KernelProfile::sector_ratio,
                                   ::testing::AllOf(::testing::Ge(1), ::testing::Le(1.05))),
                  ::testing::Field(&sim::KernelProfile::narrow_fraction,
                                   ::testing::Le(get_max_narrow_fraction())))));
}

TEST_P(EachWeightType, DeterministicResultOfATokenIsIndependentOfItsBatch) {
  for (const std::string_view name : {"6.0", "7.5", "9.0"}) {
    GpuDevice device = open_simulated_gpu(name, {.is_deterministic = true});
    KernelTestCase test_case = make_linear(GetParam(), 35, 9, 768);
    check_kernel(device, test_case);
    const std::vector<std::byte> batch = run_kernel(device, test_case).output.bytes;
    const reference::Tensor all_tokens = test_case.inputs[0].tensor;
    for (const int64_t token_count : {1, 3}) {
      const TensorType type{all_tokens.type.element, {token_count, 768}};
      const auto tokens = std::span(all_tokens.bytes).last(type.get_size_bytes());
      test_case.inputs[0] = {{type, {tokens.begin(), tokens.end()}}};
      const std::vector<std::byte> output = run_kernel(device, test_case).output.bytes;
      EXPECT_TRUE(std::ranges::equal(output, std::span(batch).last(output.size())))
          << token_count << " tokens on " << name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Decode, EachWeightType,
                         ::testing::ValuesIn(get_weight_types().begin(), get_weight_types().end()));

TEST(Decode, ProfileShowsUncoalescedAndNarrowLoads) {
  const GpuDevice device = open_simulated_gpu("h100");
  const sim::KernelProfile portable =
      sim::profile_kernels(device, make_linear(f16, 1, 32, 256).make_request()).back();
  EXPECT_EQ(portable.sector_ratio, 16);  // Each lane loads 2 bytes of its own sector.
  EXPECT_EQ(portable.narrow_fraction, 1);
}

TEST(Decode, PacksMatricesOfSeveralUploads) {
  GpuDevice device = open_simulated_gpu("h100");
  const int64_t row_count = 2 * kMaxPackedUploadBytes / (size_t{4096} / 32 * 34) + 3;
  const Operand last_row = make_random_operand(q8_0, {1, 4096});
  Operand table{{{q8_0, {row_count, 4096}}, {}}};
  table.tensor.bytes.resize(table.layout.get_size_bytes());
  std::ranges::copy_backward(last_row.tensor.bytes, table.tensor.bytes.end());
  const KernelTestCase gather{
      Op::gather, {table, make_operand({i32, {1}}, {static_cast<double>(row_count - 1)})}};
  EXPECT_EQ(reference::decode(run_kernel(device, gather).output),
            reference::decode(last_row.tensor));
}

TEST(Decode, VectorQuantizationEqualsThePortableKernel) {
  GpuDevice device = open_simulated_gpu("6.1");
  std::vector<double> values = reference::decode(make_random_operand(f32, {7, 32}).tensor);
  std::fill_n(values.begin(), 32, 0.0);
  std::fill_n(values.begin() + 32, 32, 1e-39);
  values[70] = NAN;
  values[127] = -HUGE_VAL;
  values[128] = 3e38;
  const Operand x = make_operand({f32, {7, 32}}, values);
  const KernelTestCase aligned{Op::cast, {x}, {.type = q8_activation}};
  const KernelTestCase misaligned{Op::cast, {x.with_strides({32, 1}, 1)}, {.type = q8_activation}};
  EXPECT_EQ(check_kernel(device, aligned).name, "quantize_vec4");
  EXPECT_EQ(check_kernel(device, misaligned).name, "portable");
  EXPECT_EQ(run_kernel(device, aligned).output.bytes, run_kernel(device, misaligned).output.bytes);
}

TEST(Decode, TopKOfLongRows) {
  GpuDevice device = open_simulated_gpu("6.1");
  for (const auto& [width, k, launch_count] :
       {std::array<int64_t, 3>{1025, 1, 1}, {2049, 3, 2}, {5000, 64, 2}, {17000, 256, 3}}) {
    // bf16 values have many ties.
    const KernelTestCase top_k{Op::top_k, {make_random_operand(bf16, {2, width})}, {.k = k}};
    EXPECT_EQ(check_kernel(device, top_k).launch_count, launch_count);
  }
}

TEST(Decode, RmsNormAtEachVectorCount) {
  GpuDevice device = open_simulated_gpu("6.1");
  for (const int64_t row_size : {16, 60, 128, 576, 4096, 8188, 8192, 8196}) {
    check_kernel(
        device, {Op::rms_norm,
                 {make_random_operand(f32, {3, row_size}), make_random_operand(f32, {row_size}, 2)},
                 {.epsilon = 1e-6F}});
  }
}

}  // namespace
}  // namespace temper::gpu::testing
