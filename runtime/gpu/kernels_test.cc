// Edge cases of each kernel: ragged tiles, views, empty and huge extents, and special values.
#include <gmock/gmock.h>

#include <cfloat>
#include <cmath>

#include "runtime/gpu/testing.h"

namespace temper::gpu::testing {
namespace {

using enum ElementType;

struct TiledDotParameters {
  std::string_view device_name;
  ElementType type;
  Precision precision;
  std::string_view kernel;
};

constexpr TiledDotParameters kTiledDots[] = {
    {"6.1", f32, Precision::tf32, "dot_fma"},
    {"7.0", f16, Precision::ieee, "dot_mma_m8n8k4_f16"},
    {"7.5", f16, Precision::ieee, "dot_mma_m16n8k8_f16"},
    {"8.0", f16, Precision::ieee, "dot_mma_m16n8k16_f16"},
    {"8.9", bf16, Precision::ieee, "dot_mma_m16n8k16_bf16"},
    {"12.0", f32, Precision::tf32, "dot_mma_tf32"},
    {"13.0", f32, Precision::tf32x3, "dot_mma_tf32x3"},
};

class TiledDot : public ::testing::TestWithParam<TiledDotParameters> {
 protected:
  void expect_correct(const Operand& left, const Operand& right) {
    EXPECT_EQ(check_kernel(device_, {Op::dot, {left, right}, {}, GetParam().precision}).name,
              GetParam().kernel);
  }
  static Operand make_matrix(const Extents& shape, uint64_t seed = 1) {
    return make_random_operand(GetParam().type, shape, seed);
  }

  GpuDevice device_ = open_simulated_gpu(GetParam().device_name);
};

TEST_P(TiledDot, RaggedEdges) {
  for (const int64_t row_count : {5, 17, 33, 70}) {
    for (const int64_t depth : {0, 1, 17, 67})
      expect_correct(make_matrix({row_count, depth}), make_matrix({depth, 135 - row_count}, 2));
  }
}

TEST_P(TiledDot, ViewsAndBroadcasts) {
  expect_correct(make_matrix({2, 1, 9, 20}).transposed(), make_matrix({3, 20, 37}, 2).transposed());
  for (int64_t padding = 1; padding < 4; ++padding) {
    expect_correct(make_matrix({9, 20}).with_strides({20 + padding, 1}, padding),
                   make_matrix({20, 6}, 2).with_strides({2, 41}, 7));
  }
}

TEST_P(TiledDot, OffsetsBeyond32Bits) {
  sim::DeviceModel device_model = sim::find_device_model(GetParam().device_name).value();
  device_model.memory_bytes = uint64_t{1} << 40;
  GpuDevice device = open_simulated_gpu(device_model);
  const Operand left = make_matrix({2, 5, 3}).with_strides({int64_t{1} << 33, int64_t{1} << 30, 1});
  const Operand right = make_matrix({3, 5}, 2).with_strides({int64_t{1} << 31, 1});
  EXPECT_EQ(check_kernel(device, {Op::dot, {left, right}, {}, GetParam().precision}).name,
            GetParam().kernel);
}

TEST_P(TiledDot, SpecialValuesStayInTheirRows) {
  std::vector<double> left(size_t{8} * 8, 0.25);
  const double max_value = GetParam().type == f32 ? FLT_MAX : 60000;
  size_t row = 0;
  for (const double special :
       {double{INFINITY}, -double{INFINITY}, double{NAN}, max_value, 1e-40, -0.0})
    left[9 * row++] = special;
  expect_correct(make_operand({GetParam().type, {8, 8}}, left),
                 make_operand({GetParam().type, {8, 5}}, std::vector(40, 0.5)));
}

INSTANTIATE_TEST_SUITE_P(MmaAtoms, TiledDot, ::testing::ValuesIn(kTiledDots));

TEST(Dot, IeeeKeepsEveryBitAndTf32DoesNot) {
  GpuDevice device = open_simulated_gpu("8.0");
  std::vector<double> identity(64);
  for (size_t i = 0; i < 8; ++i) identity[9 * i] = 1;
  const auto compute_matmul = [&](Precision precision) {
    const KernelTestCase test_case{Op::dot,
                                   {make_operand({f32, {8, 8}}, std::vector(64, 1024.5)),
                                    make_operand({f32, {8, 8}}, identity)},
                                   {},
                                   precision};
    return reference::decode(run_kernel(device, test_case).output);
  };
  EXPECT_THAT(compute_matmul(Precision::ieee), ::testing::Each(1024.5));
  EXPECT_THAT(compute_matmul(Precision::tf32x3), ::testing::Each(1024.5));
  EXPECT_THAT(compute_matmul(Precision::tf32), ::testing::Each(1025.0));
}

TEST(Dot, CublasLtSupportsEveryTransposeAndBatchStride) {
  GpuDevice device = open_simulated_gpu("9.0");
  const Operand left = make_random_operand(f16, {2, 72, 80});
  const Operand right = make_random_operand(f16, {80, 64}, 2);
  for (const Operand& a : {left, left.transposed(), left.with_strides({8000, 88, 1}, 8)}) {
    for (const Operand& b : {right, right.transposed()})
      EXPECT_EQ(check_kernel(device, {Op::dot, {a, b}}).name, "dot_cublaslt_wgmma");
  }
  EXPECT_EQ(
      check_kernel(
          device,
          {Op::linear, {make_random_operand(f32, {68, 68}), make_random_operand(f32, {64, 68}, 2)}})
          .name,
      "dot_cublaslt_ieee");
  for (const Operand& a : {left.with_strides({8000, 88, 1}, 1), left.with_strides({8000, 81, 1}),
                           left.with_strides({8001, 88, 1})}) {
    EXPECT_EQ(check_kernel(device, {Op::dot, {a, right}}).name, "dot_mma_m16n8k16_f16");
  }
}

TEST(Dot, VectorsAtEveryAlignment) {
  GpuDevice device = open_simulated_gpu("6.1");
  for (int64_t padding = 0; padding < 5; ++padding) {
    const KernelTestCase test_case{
        Op::dot,
        {make_random_operand(f16, {2, 600}).with_strides({600 + padding, 1}, padding / 2),
         make_random_operand(f16, {600, 9}, 2).transposed()}};
    EXPECT_EQ(check_kernel(device, test_case).name, "dot_vector");
  }
}

TEST(Limits, EveryAxisCanExceedTheGridLimit) {
  GpuDevice device = open_simulated_gpu("8.0");
  for (const int64_t extent : {65535, 65536, 65537}) {
    check_kernel(
        device,
        {Op::dot, {make_random_operand(f32, {extent, 1, 2}), make_random_operand(f32, {2, 1}, 2)}});
    check_kernel(device, {Op::softmax, {make_random_operand(f32, {extent, 2})}});
    check_kernel(device, {Op::gather,
                          {make_random_operand(f32, {1, 1}),
                           make_operand({i32, {extent}}, std::vector<double>(extent))}});
    check_kernel(
        device,
        {Op::add, {make_random_operand(f32, {extent, 1}), make_random_operand(f32, {2}, 2)}});
  }
  // More tiles than the grid has blocks.
  ASSERT_LT(device.get_features().max_block_count, 600);
  EXPECT_EQ(
      check_kernel(
          device,
          {Op::dot, {make_random_operand(f32, {600, 5, 1}), make_random_operand(f32, {1, 5}, 2)}})
          .name,
      "dot_fma");
}

TEST(Elementwise, UsesVec4OnlyWhenEveryStrideIsAligned) {
  GpuDevice device = open_simulated_gpu("7.5");
  const Operand x = make_random_operand(f16, {3, 8});
  for (int64_t shift = 0; shift < 8; ++shift) {
    const char* expected = shift % 4 == 0 ? "elementwise_quads" : "portable";
    EXPECT_EQ(check_kernel(device, {Op::add, {x, x.with_strides({8, 1}, shift)}}).name, expected);
    EXPECT_EQ(check_kernel(device, {Op::mul, {x.with_strides({8 + shift, 1}), x}}).name, expected);
  }
  check_kernel(
      device,
      {Op::cast, {make_random_operand(f32, {3, 64}).transposed()}, {.type = q8_activation}});
}

TEST(Rows, ThreadGroupsOfEverySize) {
  GpuDevice device = open_simulated_gpu("5.0");
  for (const int64_t width : {16, 33, 100, 257, 600, 2500}) {
    const Operand norm_weight = make_random_operand(f32, {width}, 2);
    EXPECT_EQ(
        check_kernel(device, {Op::softmax, {make_random_operand(f32, {3, width}).transposed()}})
            .name,
        "row_teams");
    check_kernel(device, {Op::layer_norm,
                          {make_random_operand(f32, {3, width}), norm_weight, norm_weight},
                          {.epsilon = 1e-6F}});
  }
}

TEST(Quantized, RaggedTilesOnEveryMmaAtom) {
  for (const std::string_view device_name : {"6.0", "6.1", "7.5", "8.0"}) {
    GpuDevice device = open_simulated_gpu(device_name);
    check_kernel(device, {Op::linear,
                          {make_random_operand(q8_activation, {41, 160}),
                           make_random_operand(q5_1, {83, 160}, 2)}});
    check_kernel(device, {Op::linear,
                          {make_random_operand(q8_activation, {3, 2304}),
                           make_random_operand(q6_k, {5, 2304}, 2)}});
    check_kernel(device, {Op::linear,
                          {make_random_operand(q8_activation, {6, 0}),
                           make_random_operand(q4_0, {5, 0}, 2)}});
  }
}

TEST(CacheWrite, LastTokenWinsForDuplicateSlots) {
  GpuDevice device = open_simulated_gpu("6.1");
  Random random(5);
  for (const int64_t token_count : {0, 32, 33, 300}) {
    std::vector<double> slots(token_count);
    for (double& slot : slots) slot = static_cast<double>(random.next_in_range(-2, 25));
    for (const ElementType type : {f16, q8_0}) {
      check_kernel(device, {Op::cache_write,
                            {make_random_operand(type, {3, 2, 8, 32}),
                             make_random_operand(f32, {token_count, 2, 32}, 2),
                             make_operand({i32, {token_count}}, slots)}});
    }
  }
}

// Returns a case with two sequences of 160 positions, in pages of 20. At position 100 the second
// sequence has an out-of-range page index.
KernelTestCase make_attention_case(int64_t head_count, int64_t head_dim,
                                   const std::vector<double>& ranges) {
  const auto token_count = static_cast<int64_t>(ranges.size() / 3);
  return {Op::attention,
          {make_random_operand(f32, {token_count, head_count, head_dim}),
           make_random_operand(f16, {8, 2, 20, head_dim}, 2),
           make_random_operand(f16, {8, 2, 20, head_dim}, 3),
           make_operand({i32, {2, 8}}, {7, 6, 5, 4, 3, 2, 1, 0, 0, 2, 4, 6, 1, 8, 3, 5}),
           make_operand({i32, {token_count, 3}}, ranges)},
          {.scale = 0.25F}};
}

const std::vector<double> kRanges = {0, 0,  1,   0, 0,   70,  0, 60, 130, 0, 150, 160,
                                     1, 90, 100, 1, 95,  101, 1, 5,  5,   2, 0,   3,
                                     0, -1, 3,   0, 159, 161, 1, 9,  2,   1, 0,   33};

TEST(Attention, WindowsGroupsAndInvalidRanges) {
  GpuDevice device = open_simulated_gpu("7.5");
  for (const int64_t head_count : {2, 6, 40}) {
    EXPECT_EQ(check_kernel(device, make_attention_case(head_count, 8, kRanges)).name,
              "attention_flash_split");
    EXPECT_EQ(check_kernel(device, make_attention_case(head_count, 6, kRanges)).name, "portable");
  }
}

TEST(Attention, DecodingAtEachGroupSizeWithAndWithoutSplits) {
  for (const bool is_deterministic : {false, true}) {
    GpuDevice device = open_simulated_gpu("6.1", {.is_deterministic = is_deterministic});
    for (const auto& [head_count, head_dim] : {std::pair{2, 32}, {6, 72}, {14, 128}, {8, 256}}) {
      const KernelInfo kernel =
          check_kernel(device, make_attention_case(head_count, head_dim, kRanges));
      EXPECT_EQ(kernel.name, "attention_decode");
      EXPECT_EQ(kernel.launch_count, head_dim > 64 && !is_deterministic ? 2 : 1);
    }
  }
}

TEST(Attention, NothingOutsideARangeHasAnEffect) {
  GpuDevice device = open_simulated_gpu("8.0");
  for (const size_t head_dim : {8, 128}) {
    KernelTestCase test_case =
        make_attention_case(2, static_cast<int64_t>(head_dim), {0, 0, 10, 0, 0, 11});
    for (const size_t cache : {1, 2}) {
      std::vector<double> values = reference::decode(test_case.inputs[cache].tensor);
      values[(7 * 2 * 20 + 10) * head_dim] = NAN;
      test_case.inputs[cache] = make_operand(test_case.inputs[cache].tensor.type, values);
    }
    check_kernel(device, test_case);
    const std::vector<double> output = reference::decode(run_kernel(device, test_case).output);
    EXPECT_TRUE(std::isfinite(output[0]));
    EXPECT_TRUE(std::isnan(output[2 * head_dim]));
  }
}

TEST(Attention, TilesShrinkToFitSharedMemory) {
  for (const std::string_view device_name : {"6.1", "7.5", "12.0", "9.0"}) {
    GpuDevice device = open_simulated_gpu(device_name);
    EXPECT_THAT(check_kernel(device, make_attention_case(8, 512, {0, 25, 40, 0, 25, 41})).name,
                ::testing::StartsWith("attention_flash"));
  }
  GpuDevice device = open_simulated_gpu("6.1");
  EXPECT_EQ(check_kernel(device, make_attention_case(2, 2048, {0, 0, 3})).name, "portable");
}

}  // namespace
}  // namespace temper::gpu::testing
