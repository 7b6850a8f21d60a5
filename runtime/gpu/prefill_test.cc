// The kernels for prompts and for batches of matrices: rounded products, attention on tensor cores,
// small dots and split TF32.
#include <gmock/gmock.h>

#include <cfloat>
#include <cmath>

#include "runtime/gpu/kernel_report.h"
#include "runtime/gpu/sim/kernel_profile.h"
#include "runtime/gpu/testing.h"

namespace temper::gpu::testing {
namespace {

using enum ElementType;

// Returns `operand` with value i replaced by transform(i, value).
Operand transform_values(const Operand& operand,
                         const std::function<double(size_t, double)>& transform) {
  std::vector<double> values = reference::decode(operand.tensor);
  for (size_t i = 0; i < values.size(); ++i) values[i] = transform(i, values[i]);
  return make_operand(operand.tensor.type, values);
}

KernelTestCase make_linear(ElementType type, int64_t token_count, int64_t row_count,
                           int64_t depth) {
  return {Op::linear,
          {make_random_operand(is_float(type) ? f32 : q8_activation, {token_count, depth}),
           make_random_operand(type, {row_count, depth}, 2)}};
}

void expect_finite_output(Device& device, const KernelTestCase& test_case) {
  check_kernel(device, test_case);
  for (const double value : reference::decode(run_kernel(device, test_case).output))
    ASSERT_TRUE(std::isfinite(value));
}

class RoundedLinear : public ::testing::TestWithParam<ElementType> {};

TEST_P(RoundedLinear, RaggedExtentsInOneOrSeveralParts) {
  const int64_t depth = std::max<int64_t>(get_block_size(GetParam()), 8) + 512 + 256;
  for (const int64_t max_bytes : {int64_t{1} << 20, int64_t{1}}) {
    Thresholds thresholds = Thresholds::make_permissive();
    thresholds.max_converted_weight_bytes = max_bytes;
    GpuDevice device =
        open_simulated_gpu(max_bytes == 1 ? "t4" : "h100", {.thresholds = thresholds});
    EXPECT_EQ(check_kernel(device, make_linear(GetParam(), 33, 37, depth)).name,
              is_float(GetParam()) ? "linear_scaled_f16" : "quantized_cublaslt_f16");
  }
}

TEST_P(RoundedLinear, LoadsEachWeightOnceWithoutBankConflicts) {
  const GpuDevice device = open_simulated_gpu("h100");
  const KernelRequest request = make_linear(GetParam(), 512, 16, 256).make_request();
  const sim::KernelProfile profile = sim::profile_kernel(device, request);
  // f32 rows take two loads of each sector. Four warps each load a block's f16 factors.
  // The profiler's bytes are a scale beyond f16 in mxfp4, so its rows are converted a second time.
  const double pass_count = GetParam() == mxfp4 ? 2 : 1;
  EXPECT_LE(profile.sector_ratio, GetParam() == f32 ? 2 : 1.15 * pass_count);
  EXPECT_EQ(profile.bank_conflict_count, 0);
}

INSTANTIATE_TEST_SUITE_P(Prefill, RoundedLinear,
                         ::testing::ValuesIn(get_weight_types().begin(), get_weight_types().end()));

TEST(Prefill, FloatWeightsReachTensorCoresBy64Tokens) {
  for (const std::string_view name : {"7.0", "7.5", "8.6", "9.0", "12.0", "13.0"}) {
    GpuDevice device = open_simulated_gpu(name);
    for (const ElementType type : {f32, f16, bf16})
      EXPECT_TRUE(check_kernel(device, make_linear(type, 64, 9, 72)).uses_tensor_cores) << name;
  }
  GpuDevice without_tensor_cores = open_simulated_gpu("gtx1660");
  EXPECT_EQ(check_kernel(without_tensor_cores, make_linear(f16, 64, 9, 72)).name, "dot_fma");
}

// Gemma 3 has activations above 65504.
TEST(Prefill, ActivationsOutsideTheRangeOfF16KeepTheirPrecision) {
  GpuDevice converting = open_simulated_gpu("h100", {.thresholds = Thresholds::make_permissive()});
  GpuDevice splitting = open_simulated_gpu("h100");
  for (const ElementType type : {f32, f16, bf16, q4_k}) {
    KernelTestCase test_case = make_linear(type, 33, 19, 256);
    test_case.inputs[0] = transform_values(test_case.inputs[0], [](size_t index, double value) {
      const int token = static_cast<int>(index / 256);
      return index == 300 ? 800'000 : std::ldexp(value, token < 20 ? 10 * token - 100 : 0);
    });
    expect_finite_output(converting, test_case);
    if (type == bf16) expect_finite_output(splitting, test_case);
  }
}

TEST(Prefill, WeightsOutsideTheRangeOfF16KeepTheirPrecision) {
  Thresholds thresholds = Thresholds::make_permissive();
  thresholds.max_converted_weight_bytes = 1;
  GpuDevice device = open_simulated_gpu("h100", {.thresholds = thresholds});
  for (const ElementType type : {f32, bf16}) {
    KernelTestCase test_case = make_linear(type, 33, 21, 64);
    test_case.inputs[1] = transform_values(test_case.inputs[1], [](size_t index, double value) {
      return std::ldexp(value, 10 * static_cast<int>(index / 64) - 100);
    });
    expect_finite_output(device, test_case);
  }
  KernelTestCase quantized = make_linear(q8_0, 33, 21, 640);
  const std::span blocks(reinterpret_cast<blocks::Q8_0*>(quantized.inputs[1].tensor.bytes.data()),
                         size_t{21} * 20);
  blocks[59].scale = blocks[size_t{18} * 20].scale = from_float<Float16>(60000);
  expect_finite_output(device, quantized);
}

TEST(Prefill, SpecialActivationsStayInTheirTokens) {
  GpuDevice device = open_simulated_gpu("h100");
  const std::vector<double> specials = {HUGE_VAL, -HUGE_VAL, std::nan(""), FLT_MAX, 1e-45};
  for (const ElementType type : {f16, bf16}) {
    KernelTestCase test_case = make_linear(type, 33, 8, 64);
    test_case.inputs[0] = transform_values(test_case.inputs[0], [&](size_t index, double value) {
      return index % 65 == 0 && index / 65 < specials.size() ? specials[index / 65] : value;
    });
    check_kernel(device, test_case);
  }
}

struct AttentionShape {
  int64_t group_size = 4;
  int64_t head_dim = 64;
  int64_t page_size = 16;
  ElementType type = f16;
};

// Returns attention over two sequences of 192 positions that share pages in opposite orders.
KernelTestCase make_attention(const AttentionShape& shape, const std::vector<double>& ranges) {
  const int64_t token_count = std::ssize(ranges) / 3;
  const int64_t page_count = 192 / shape.page_size;
  std::vector<double> tables(2 * page_count);
  for (int64_t page = 0; page < page_count; ++page)
    tables[page] = tables[2 * page_count - 1 - page] = static_cast<double>(page);
  const Extents cache{page_count, 2, shape.page_size, shape.head_dim};
  return {
      Op::attention,
      {make_random_operand(f32, {token_count, 2 * shape.group_size, shape.head_dim}),
       make_random_operand(shape.type, cache, 2), make_random_operand(shape.type, cache, 3),
       make_operand({i32, {2, page_count}}, tables), make_operand({i32, {token_count, 3}}, ranges)},
      {.scale = 0.125F}};
}

// Returns the ranges of 35 tokens of one sequence from position `first` on.
std::vector<double> make_prompt_ranges(int first, int window = 192) {
  std::vector<double> ranges;
  for (int end = first + 1; end <= first + 35; ++end) {
    ranges.insert(ranges.end(),
                  {1, static_cast<double>(std::max(end - window, 0)), static_cast<double>(end)});
  }
  return ranges;
}

TEST(MmaAttention, EveryHeadDimensionGroupSizeAndCacheType) {
  GpuDevice device = open_simulated_gpu("h100");
  for (const AttentionShape& shape : {AttentionShape{4, 64, 16, f16},
                                      {1, 128, 64, f16},
                                      {3, 80, 1, bf16},
                                      {2, 96, 32, q8_0},
                                      {1, 256, 8, f16},
                                      {1, 136, 8, bf16}}) {
    EXPECT_EQ(check_kernel(device, make_attention(shape, make_prompt_ranges(50))).name,
              "attention_mma");
  }
}

TEST(MmaAttention, WindowsSequencesAndInvalidRanges) {
  GpuDevice device = open_simulated_gpu("8.0");
  std::vector<double> ranges = make_prompt_ranges(110, 20);
  ranges.insert(ranges.end(), {0, 0,  70, 1, 0, 9, 0, 5,   5,   2, 0,   4,   0, 190, 193,
                               0, -1, 3,  0, 0, 3, 0, 150, 192, 0, 100, 160, 0, 160, 161});
  KernelTestCase test_case = make_attention({.group_size = 3, .head_dim = 16}, ranges);
  EXPECT_EQ(check_kernel(device, test_case).name, "attention_mma");
  // The page of positions 128 to 143 of sequence 1 is invalid.
  test_case.inputs[3] = transform_values(
      test_case.inputs[3], [](size_t index, double page) { return index == 12 + 8 ? 12 : page; });
  check_kernel(device, test_case);
}

TEST(MmaAttention, SoftcapAndSinks) {
  GpuDevice device = open_simulated_gpu("8.0");
  KernelTestCase test_case = make_attention({2, 16}, make_prompt_ranges(40));
  test_case.attributes.softcap = 0.5F;
  EXPECT_EQ(check_kernel(device, test_case).name, "attention_mma");
  test_case.inputs.push_back(make_operand({f32, {4}}, {4, -1, 200, -HUGE_VAL}));
  expect_finite_output(device, test_case);
  test_case.attributes.softcap = 0;
  expect_finite_output(device, test_case);
}

TEST(MmaAttention, NothingOutsideARangeHasAnEffect) {
  GpuDevice device = open_simulated_gpu("8.0");
  for (const auto& [input, special] : {std::pair{1, NAN}, {2, NAN}, {2, INFINITY}}) {
    KernelTestCase test_case =
        make_attention({.group_size = 1, .head_dim = 16, .page_size = 64}, make_prompt_ranges(0));
    // Position 20 of sequence 1, in KV head 0.
    test_case.inputs[input] = transform_values(
        test_case.inputs[input], [replacement = special](size_t index, double value) {
          return index == size_t{4 * 64 + 20} * 16 ? replacement : value;
        });
    check_kernel(device, test_case);
    const std::vector<double> output = reference::decode(run_kernel(device, test_case).output);
    EXPECT_TRUE(std::isfinite(output[size_t{19} * 32]));
    EXPECT_FALSE(std::isfinite(output[size_t{20} * 32]));
  }
}

TEST(MmaAttention, OperandsOutsideTheRangeOfF16) {
  GpuDevice device = open_simulated_gpu("8.0");
  for (const auto& [query_exponent, cache_exponent] : {std::pair{100, 0}, {-100, 0}, {0, 20}}) {
    KernelTestCase test_case = make_attention({1, 16, 16, bf16}, make_prompt_ranges(0));
    for (const size_t input : {0, 1, 2}) {
      const int exponent = input == 0 ? query_exponent : cache_exponent;
      test_case.inputs[input] =
          transform_values(test_case.inputs[input],
                           [&](size_t, double value) { return std::ldexp(value, exponent); });
    }
    test_case.attributes.scale = std::ldexp(0.25F, -query_exponent - cache_exponent);
    expect_finite_output(device, test_case);
  }
}

TEST(MmaAttention, HasNoBankConflictsAndOnlyWideLoads) {
  const GpuDevice device = open_simulated_gpu("h100");
  for (const int64_t head_dim : {64, 128, 256}) {
    const sim::KernelProfile profile = sim::profile_kernel(
        device, make_attention({1, head_dim, 4}, make_prompt_ranges(0)).make_request());
    EXPECT_EQ(profile.kernel, "attention_mma");
    EXPECT_EQ(profile.bank_conflict_count, 0);
    EXPECT_EQ(profile.narrow_fraction, 0);
    EXPECT_GT(profile.sector_ratio, 0);
  }
}

TEST(SmallDot, RaggedBatchesInEachPrecisionAndLayout) {
  GpuDevice device = open_simulated_gpu("h100");
  for (const SampleMatmul& sample : make_small_sample_dots()) {
    const ElementType type = sample.request.inputs[0].element;
    const Operand left = make_random_operand(type, {8, 1, 13, 19});
    const Operand right = make_random_operand(type, {19, 35}, 2);
    for (const std::vector<Operand>& inputs :
         {std::vector{left, right},
          {left.transposed(), right.transposed()},
          {make_random_operand(type, {8, 41, 5}), make_random_operand(type, {8, 5, 6}, 2)}}) {
      const KernelTestCase test_case{Op::dot, inputs, {}, sample.request.precision};
      const KernelInfo kernel = check_kernel(device, test_case);
      EXPECT_EQ(kernel.name, "dot_small_batched");
      EXPECT_EQ(kernel.precision, sample.request.precision);
    }
  }
}

TEST(CublasLt, TakesLargeDotsAtAnyAlignment) {
  GpuDevice device = open_simulated_gpu("h100");
  const Operand left = make_random_operand(f16, {64, 129}).with_strides({131, 1}, 1);
  EXPECT_EQ(check_kernel(device, {Op::dot, {left, make_random_operand(f16, {129, 65}, 2)}}).name,
            "dot_cublaslt_wgmma");
}

TEST(CublasLt, SplitTf32KeepsTheLowTermsInEveryPartOfTheDepth) {
  Thresholds thresholds;
  thresholds.min_split_tf32_extent = 1;
  GpuDevice device = open_simulated_gpu("h100", {.thresholds = thresholds});
  const Operand left = make_random_operand(f32, {2, 35, 70});
  const Operand right = make_random_operand(f32, {70, 33}, 2);
  // Sums of these integers are exact, and TF32 cannot represent the left ones.
  const Operand long_left =
      transform_values(make_random_operand(f32, {3, 1030}),
                       [](size_t, double value) { return value > 0 ? 4097 : -2049; });
  const Operand long_right =
      transform_values(make_random_operand(f32, {1030, 2}, 2),
                       [](size_t, double value) { return value > 0 ? 1 : -1; });
  for (const std::vector<Operand>& inputs : {std::vector{left, right},
                                             {left.transposed(), right.transposed()},
                                             {long_left, long_right}}) {
    EXPECT_EQ(check_kernel(device, {Op::dot, inputs, {}, Precision::tf32x3}).name,
              "dot_cublaslt_tf32x3");
  }
}

TEST(Vec4Rope, EqualsThePortableKernel) {
  GpuDevice device = open_simulated_gpu("6.1");
  const Operand x = make_random_operand(f32, {3, 2, 20});
  const Operand cos_sin = make_random_operand(f32, {3, 8, 2}, 2);
  for (const RopePairing pairing : {RopePairing::adjacent, RopePairing::halves}) {
    const KernelResult aligned = run_kernel(device, {Op::rope, {x, cos_sin}, {.pairing = pairing}});
    const KernelResult misaligned = run_kernel(
        device, {Op::rope, {x.with_strides({40, 20, 1}, 1), cos_sin}, {.pairing = pairing}});
    EXPECT_EQ(aligned.kernel.name, "rope_vec4");
    EXPECT_EQ(misaligned.kernel.name, "portable");
    EXPECT_EQ(aligned.output.bytes, misaligned.output.bytes);
  }
}

}  // namespace
}  // namespace temper::gpu::testing
