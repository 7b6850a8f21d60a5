// Decoders, views, and the ops that have one correct result.
#include <gmock/gmock.h>

#include <cmath>

#include "reference/testing.h"

namespace temper::reference {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using enum ElementType;

Tensor make_iota_tensor(const Extents& shape, ElementType type = f32) {
  Floats values(shape.get_product());
  for (size_t index = 0; index < values.size(); ++index) values[index] = static_cast<float>(index);
  return make_tensor(shape, values, type);
}

// The expected values are from the Python gguf package.
TEST(Decode, ReadsEveryBlockFormat) {
  struct KnownValues {
    ElementType type;
    float second;
    float last;
    double weighted_sum;
  };
  for (const KnownValues& known : {
           KnownValues{q4_0, 0.440185546875F, 4392.0F, 2971765.9350585938},
           KnownValues{q4_1, 2.84130859375F, 18876.12109375F, 68729158.23352051},
           KnownValues{q5_0, -0.440185546875F, -0.2427978515625F, -254.133544921875},
           KnownValues{q5_1, 5.482421875F, 183.20074462890625F, 288374.28033447266},
           KnownValues{q8_0, -31.253173828125F, 7686.0F, 4658242.81640625},
           KnownValues{q2_k, -119768.0F, -107640.0F, -10091043793.97168},
           KnownValues{q3_k, -665600.0F, -6277.5F, 1663811978.5},
           KnownValues{q4_k, 80.59375F, -9137.70703125F, -627289429.395752},
           KnownValues{q5_k, 221.453125F, -153738.0F, -5922895839.667805},
           KnownValues{q6_k, 0.19500446319580078F, -98820.0F, -24347855412.83266},
           KnownValues{mxfp4, 6.018531076210112e-36F, 134217728.0F, 47815065600.0},
           KnownValues{iq4_nl, 5.722412109375F, 51240.0F, 38079115.72631836},
           KnownValues{iq4_xs, -470.1181640625F, -44.7320556640625F, -2745415.9771118164},
       }) {
    SCOPED_TRACE(get_name(known.type));
    Tensor blocks{{known.type, {2, get_block_size(known.type)}}};
    for (size_t i = 0; i < blocks.type.get_size_bytes(); ++i) {
      blocks.bytes.push_back(static_cast<std::byte>((i * i * 7 + i * 37 + 11) % 251));
    }
    const Floats values = decode_floats(blocks);
    double weighted_sum = 0;
    double weight = 0;
    for (const float value : values) weighted_sum += value * ++weight;
    EXPECT_EQ(values[1], known.second);
    EXPECT_EQ(values.back(), known.last);
    EXPECT_DOUBLE_EQ(weighted_sum, known.weighted_sum);
  }
}

TEST(Encode, RoundsToNearestEvenWithSubnormals) {
  EXPECT_THAT(decode_floats(make_tensor({4}, {2049, 2051, 0x3p-25F, 65520}, f16)),
              ElementsAre(2048, 2052, 0x1p-23F, INFINITY));
  EXPECT_THAT(decode_floats(make_tensor({3}, {257, 259, 0x3p-134F}, bf16)),
              ElementsAre(256, 260, 0x1p-132F));
}

TEST(Views, FollowNumPy) {
  const Tensor x = make_iota_tensor({2, 3}, i32);
  const Tensor permuted = OperationTestCase{Op::permute, {x}, {.axes = {-1, 0}}}.compute_expected();
  EXPECT_EQ(permuted.type, (TensorType{i32, {3, 2}}));
  EXPECT_THAT(decode_floats(permuted), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(decode_floats(OperationTestCase{Op::slice, {x}, {.start = {-9, -2}, .stop = {9, 3}}}
                                .compute_expected()),
              ElementsAre(1, 2, 4, 5));
  EXPECT_EQ((OperationTestCase{Op::slice, {x}, {.start = {0, 2}, .stop = {2, 1}}}
                 .compute_expected()
                 .type.shape),
            (Extents{2, 0}));
  EXPECT_EQ(
      (OperationTestCase{Op::reshape, {x}, {.shape = {3, -1, 1}}}.compute_expected().type.shape),
      (Extents{3, 2, 1}));
}

TEST(CheckOutput, NamesTheFirstWrongElement) {
  const OperationTestCase add{Op::add, {make_iota_tensor({2, 1}), make_iota_tensor({3})}};
  EXPECT_EQ(add.check(Floats{0, 1, 2, 1, 2, 3}).stats.exact_count, 6);
  const Verdict verdict = add.check(Floats{0, 1, 2, 1, std::nextafter(2.0F, 3.0F), NAN});
  ASSERT_FALSE(verdict.passed());
  EXPECT_EQ(verdict.mismatch->index, (Extents{1, 1}));
  EXPECT_EQ(verdict.mismatch->message,
            "element [1, 1] is 2.00000024, expected 2 exactly (first of 2 wrong)");
  EXPECT_THAT(add.check(make_iota_tensor({3, 2})).mismatch->message,
              HasSubstr("expected f32[2, 3]"));
}

TEST(CheckOutput, RequiresIeeeArithmetic) {
  const OperationTestCase mul{Op::mul,
                              {make_tensor({4}, {-0.0F, 0x1p-100F, 3e38F, INFINITY}),
                               make_tensor({4}, {1, 0x1p-40F, 2, 0})}};
  EXPECT_TRUE(mul.accepts({-0.0F, 0x1p-140F, INFINITY, NAN}));
  EXPECT_FALSE(mul.accepts({0.0F, 0x1p-140F, INFINITY, NAN}));
  EXPECT_FALSE(mul.accepts({-0.0F, 0, INFINITY, NAN}));
  EXPECT_FALSE(mul.accepts({-0.0F, 0x1p-140F, NAN, NAN}));
  EXPECT_FALSE(mul.accepts({-0.0F, 0x1p-140F, INFINITY, 0}));

  const OperationTestCase cast{Op::cast, {make_tensor({}, {259})}, {.type = bf16}};
  EXPECT_TRUE(cast.accepts({260}));
  EXPECT_FALSE(cast.accepts({258}));
}

TEST(CheckOutput, AllocatesNothingForAnEmptyResult) {
  const Tensor empty{{f32, {int64_t{1} << 50, 0}}};
  EXPECT_TRUE((OperationTestCase{Op::softmax, {empty}}.accepts(empty)));
  EXPECT_TRUE((OperationTestCase{Op::permute, {empty}, {.axes = {0, 1}}}.accepts(empty)));
}

TEST(Activations, AreCheckedByScaleValueAndSums) {
  Random random(1);
  const OperationTestCase cast{
      Op::cast, {make_tensor({32}, make_normals(random, 32))}, {.type = q8_activation}};
  const Tensor correct = cast.compute_expected();
  EXPECT_TRUE(cast.accepts(correct));
  const auto get_message_after = [&](auto change) {
    Tensor wrong = correct;
    change(wrong.bytes);
    return cast.check(wrong).mismatch.value_or(Mismatch{}).message;
  };
  EXPECT_THAT(get_message_after([](auto& bytes) { bytes[0] ^= std::byte{8}; }), HasSubstr("scale"));
  EXPECT_THAT(get_message_after([](auto& bytes) { bytes[6] ^= std::byte{1}; }), HasSubstr("sums"));
  EXPECT_THAT(get_message_after([](auto& bytes) { std::swap(bytes[10], bytes[11]); }),
              HasSubstr("element [2] is"));
}

TEST(Activations, MayFlushToZeroOnlyWithASubnormalScale) {
  const Tensor zeros = make_tensor({32}, Floats(32), q8_activation);
  const auto cast = [](float value) {
    return OperationTestCase{
        Op::cast, {make_tensor({32}, Floats(32, value))}, {.type = q8_activation}};
  };
  EXPECT_TRUE(cast(1e-37F).accepts(zeros));
  EXPECT_FALSE(cast(1e-35F).accepts(zeros));
  EXPECT_FALSE(cast(INFINITY).accepts(zeros));
  for (const float value : {0.0F, 1e-44F, 1e-41F, 3.4e38F, INFINITY}) {
    EXPECT_TRUE(cast(value).accepts(cast(value).compute_expected())) << value;
  }
}

TEST(Gather, YieldsNanOutsideTheTable) {
  const OperationTestCase gather{
      Op::gather, {make_iota_tensor({3, 1}, f16), make_tensor({4}, {2, -1, 3, 1}, i32)}};
  EXPECT_TRUE(gather.accepts({2, NAN, NAN, 1}));
  EXPECT_FALSE(gather.accepts({2, NAN, 0, 1}));
}

TEST(CacheWrite, PreservesUnselectedRows) {
  const OperationTestCase write{Op::cache_write,
                                {make_tensor({2, 2, 2, 1}, Floats(8, 9), f16),
                                 make_iota_tensor({4, 2, 1}), make_tensor({4}, {3, 4, 0, 3}, i32)}};
  EXPECT_THAT(decode_floats(write.compute_expected()), ElementsAre(4, 9, 5, 9, 9, 6, 9, 7));
  EXPECT_TRUE(write.accepts(write.compute_expected()));
  EXPECT_FALSE(write.accepts({4, 9, 5, 9, 9, 0, 9, 1}));
  EXPECT_EQ(write.check(Floats{4, 9, 5, 9, 8, 6, 9, 7}).mismatch->index, (Extents{1, 0, 0, 0}));
}

TEST(CacheWrite, QuantizesByTheRoundedScale) {
  Random random(2);
  const Floats row = make_normals(random, 4096);
  const Extents shape{1, 1, 1, 4096};
  const OperationTestCase write{Op::cache_write,
                                {make_tensor(shape, Floats(4096), q8_0),
                                 make_tensor({1, 1, 4096}, row), make_tensor({1}, {0}, i32)}};
  Tensor cache = write.compute_expected();
  EXPECT_TRUE(write.accepts(cache));
  // The same scales, with the codes computed before the scales are rounded to f16.
  const Tensor finer = make_tensor(shape, row, q8_activation);
  for (int64_t block = 0; block < 128; ++block) {
    std::copy_n(finer.bytes.begin() + block * 40 + 8, 32, cache.bytes.begin() + block * 34 + 2);
  }
  EXPECT_FALSE(write.accepts(cache));
}

}  // namespace
}  // namespace temper::reference
