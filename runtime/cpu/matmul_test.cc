#include <algorithm>

#include "runtime/cpu/testing.h"

namespace temper::cpu {
namespace {

using enum ElementType;
using enum Storage;

using Matmul = KernelTest;
TEMPER_TEST_EVERY_INSTRUCTION_SET(Matmul);

ElementType get_activation_type(ElementType weights) {
  return is_float(weights) ? f32 : q8_activation;
}

TEST_P(Matmul, LinearInEveryFormatAtUnalignedSizes) {
  for (const ElementType type : get_weight_types()) {
    const int64_t width = is_float(type) ? 301 : 768;
    for (const auto& [token_count, row_count] :
         {std::pair{1, 1}, {1, 301}, {2, 70}, {3, 64}, {9, 35}, {32, 33}, {33, 65}, {270, 17}}) {
      check_op(Op::linear, {make_normal_tensor(get_activation_type(type), {token_count, width}),
                            {make_weights(type, {row_count, width}), Storage::weights}});
    }
    check_op(Op::linear, {make_normal_tensor(get_activation_type(type), {2, 0}),
                          {make_weights(type, {3, 0}), Storage::weights}});
  }
  for (const ElementType type : {f16, bf16}) {
    check_op(Op::linear, {make_normal_tensor(type, {2, 3, 70}),
                          {make_weights(type, {45, 70}), Storage::weights}});
  }
}

// Row blocks of several panels, the last one partial, over several K blocks and two token batches.
TEST_P(Matmul, LargeLinearUsesMultiPanelRowBlocks) {
  check_op(Op::linear, {make_normal_tensor(q8_activation, {261, 1280}),
                        {make_weights(q4_k, {1610, 1280}), Storage::weights}});
}

// Each block has streams of several panels. The last block ends within a panel.
TEST_P(Matmul, SmallBatchesReadStreamsOfSeveralPanels) {
  for (const ElementType type : {q4_k, q5_0}) {
    for (const int64_t token_count : {1, 5}) {
      check_op(Op::linear, {make_normal_tensor(q8_activation, {token_count, 256}),
                            {make_weights(type, {2213, 256}), Storage::weights}});
      check_op(Op::indexed_linear,
               {make_normal_tensor(q8_activation, {token_count, 256}),
                {make_weights(type, {2, 2213, 256}), Storage::weights},
                make_i32_tensor({token_count, 1}, std::vector<double>(token_count, 1))});
    }
  }
}

// The largest codes times the largest activations, of either sign, reach the limit of the 16-bit
// sums.
TEST_P(Matmul, IntegerDotsNeverSaturate) {
  for (const ElementType type : get_weight_types()) {
    if (is_float(type)) continue;
    for (const int64_t token_count : {1, 6, 36}) {
      for (const double sign : {1.0, -1.0}) {
        const std::vector<double> values(token_count * 256, sign);
        for (const uint8_t byte : {0x00, 0x7f, 0x80, 0xff}) {
          check_op(Op::linear, {reference::encode({q8_activation, {token_count, 256}}, values),
                                {make_weights(type, {3, 256}, byte), Storage::weights}});
        }
      }
    }
  }
}

TEST_P(Matmul, LinearGivesATokenTheSameBitsInAnyBatch) {
  for (const ElementType type : get_weight_types()) {
    const Input matrix(make_weights(type, {130, 768}), Storage::weights);
    Tensor tokens = make_normal_tensor(get_activation_type(type), {37, 768});
    const Tensor batched = check_op(Op::linear, {tokens, matrix});
    for (const int64_t count : {13, 1}) {
      tokens.type.shape[0] = count;
      tokens.bytes.resize(tokens.type.get_size_bytes());
      const Tensor smaller_batch = check_op(Op::linear, {tokens, matrix});
      EXPECT_TRUE(
          std::equal(smaller_batch.bytes.begin(), smaller_batch.bytes.end(), batched.bytes.begin()))
          << get_name(type) << " x " << count;
    }
  }
}

TEST_P(Matmul, SpecialValuesStayInTheirOwnRows) {
  for (const ElementType type : {f16, q4_0, q4_k}) {
    check_op(Op::linear, {make_special_value_tensor(get_activation_type(type), {21, 256}, 0.002),
                          {make_weights(type, {19, 256}), Storage::weights}});
  }
  check_op(Op::dot, {make_special_value_tensor(f32, {23, 40}, 0.01),
                     make_special_value_tensor(f32, {40, 37}, 0.01)});
}

TEST_P(Matmul, DotAtEveryRankWithAnyStrides) {
  const std::pair<Extents, Extents> shapes[] = {{{5}, {5}},
                                                {{600}, {600, 3}},
                                                {{2, 7, 9}, {9}},
                                                {{9}, {3, 9, 18}},
                                                {{3, 0}, {0, 2}},
                                                {{2, 16, 16}, {2, 16, 16}},
                                                {{9, 7}, {7, 48}},
                                                {{9, 7}, {7, 24}},
                                                {{4, 1, 13, 5}, {3, 5, 33}},
                                                {{20, 300}, {300, 140}}};
  for (const ElementType type : kFloatTypes) {
    for (const auto& [left, right] : shapes) {
      for (const Storage storage : {contiguous, reversed_axes, padded}) {
        check_op(Op::dot,
                 {{make_normal_tensor(type, left), storage}, make_normal_tensor(type, right)});
        check_op(Op::dot,
                 {make_normal_tensor(type, left), {make_normal_tensor(type, right), storage}});
      }
    }
  }
}

TEST_P(Matmul, LargeDotsPackTheRightMatrixOnce) {
  check_op(Op::dot, {make_normal_tensor(f32, {2, 291, 270}), make_normal_tensor(f32, {270, 67})});
  EXPECT_EQ(kernel_.name, "cpu_dot_packed");
  check_op(Op::dot, {make_normal_tensor(f16, {300, 130}),
                     {make_normal_tensor(f16, {2, 130, 131}), reversed_axes}});
  EXPECT_EQ(kernel_.name, "cpu_dot_packed");
  EXPECT_EQ(kernel_.precision, Precision::ieee);
}

// With more threads than panels, token batches and row blocks shrink.
TEST_P(Matmul, LinearDividesWorkAmongManyThreads) {
  set_thread_count(64);
  for (const ElementType type : {f16, q4_k}) {
    for (const int64_t token_count : {1, 5, 70}) {
      check_op(Op::linear, {make_normal_tensor(get_activation_type(type), {token_count, 512}),
                            {make_weights(type, {290, 512}), Storage::weights}});
    }
  }
}

}  // namespace
}  // namespace temper::cpu
