#include "runtime/cpu/testing.h"

namespace temper::cpu {
namespace {

using enum ElementType;
using enum Storage;

using VectorOps = KernelTest;
TEMPER_TEST_EVERY_INSTRUCTION_SET(VectorOps);

TEST_P(VectorOps, ElementwiseAtUnalignedSizesWithAnyStrides) {
  for (const ElementType type : kFloatTypes) {
    for (const Extents& shape : {Extents{}, {1}, {7}, {33}, {3, 1, 5, 2}, {2, 1030}}) {
      for (const Storage storage : {contiguous, reversed_axes, padded}) {
        const Input values(make_special_value_tensor(type, shape, 0.2), storage);
        for (const Op op : {Op::silu, Op::gelu_tanh, Op::gelu_erf}) check_op(op, {values});
        for (const Op op : {Op::add, Op::mul})
          check_op(op, {make_special_value_tensor(type, shape, 0.2), values});
        for (const ElementType to : kFloatTypes) check_op(Op::cast, {values}, {.type = to});
      }
    }
  }
}

TEST_P(VectorOps, BroadcastsAcrossThreads) {
  check_op(Op::add, {make_normal_tensor(f32, {37, 1, 501}), make_normal_tensor(f32, {3, 1})});
  check_op(Op::mul,
           {make_normal_tensor(bf16, {}), {make_normal_tensor(bf16, {211, 170}), reversed_axes}});
  check_op(Op::cast, {{make_normal_tensor(i32, {300, 250}, 1e6), reversed_axes}}, {.type = i32});
}

TEST_P(VectorOps, ActivationsOverTheirFullRange) {
  for (const Op op : {Op::silu, Op::gelu_tanh, Op::gelu_erf}) {
    for (const double scale : {1e-3, 2.0, 40.0, 1e10})
      check_op(op, {make_normal_tensor(f32, {20'000}, scale)});
  }
}

TEST_P(VectorOps, QuantizesActivations) {
  for (const double scale : {0.0, 1e-38, 1e-35, 1.0, 9e37}) {
    check_op(Op::cast, {make_normal_tensor(f32, {20, 1056}, scale)}, {.type = q8_activation});
  }
  check_op(Op::cast, {{make_special_value_tensor(f32, {50, 64}, 0.03), reversed_axes}},
           {.type = q8_activation});
}

TEST_P(VectorOps, Softmax) {
  for (const ElementType type : kFloatTypes) {
    for (const int64_t width : {1, 5, 64, 2500}) {
      check_op(Op::softmax, {make_normal_tensor(type, {2, 4, width}, 20)});
      check_op(Op::softmax,
               {{make_special_value_tensor(type, {9, width}, 1.0 / static_cast<double>(width)),
                 padded}});
    }
  }
}

TEST_P(VectorOps, Norms) {
  for (const int64_t width : {1, 13, 64, 2049}) {
    for (const Tensor& rows :
         {make_normal_tensor(f32, {11, width}),
          make_special_value_tensor(f32, {11, width}, 0.5 / static_cast<double>(width))}) {
      const Tensor norm_weight = make_normal_tensor(f32, {width});
      check_op(Op::rms_norm, {rows, norm_weight}, {.epsilon = 1e-5F});
      check_op(Op::layer_norm, {rows, norm_weight, make_normal_tensor(f32, {width})},
               {.epsilon = 1e-12F});
    }
  }
}

TEST_P(VectorOps, Rope) {
  for (const RopePairing pairing : {RopePairing::adjacent, RopePairing::halves}) {
    for (const int64_t pair_count : {0, 1, 19, 32}) {
      check_op(Op::rope,
               {make_special_value_tensor(f32, {70, 4, 65}, 0.01),
                make_normal_tensor(f32, {70, pair_count, 2})},
               {.pairing = pairing});
    }
  }
}

TEST_P(VectorOps, GatherReadsEveryFormat) {
  const Tensor ids = make_i32_tensor({7}, {0, 36, 17, -1, 37, 17, INT32_MAX});
  for (const ElementType type : get_weight_types()) {
    check_op(Op::gather, {{make_weights(type, {37, 1536}), Storage::weights}, ids});
    check_op(Op::gather, {{make_weights(type, {0, 256}), Storage::weights}, ids});
  }
  for (const ElementType type : kFloatTypes)
    check_op(Op::gather, {make_special_value_tensor(type, {37, 21}, 0.2), ids});
}

TEST_P(VectorOps, CacheWriteSkipsInvalidSlotsAndLastDuplicateWins) {
  const Tensor slots = make_i32_tensor({8}, {14, 0, -1, 15, 6, 6, INT32_MAX, 7});
  for (const ElementType type : {f32, f16, bf16, q8_0}) {
    for (const Tensor& rows : {make_special_value_tensor(f32, {8, 3, 1056}, 0.02),
                               make_normal_tensor(f32, {8, 3, 1056}, 1e-5)}) {
      check_op(Op::cache_write, {make_normal_tensor(type, {3, 3, 5, 1056}), rows, slots});
    }
  }
}

}  // namespace
}  // namespace temper::cpu
