// The elementwise functions, reductions, selections, `dense_attention` and `indexed_linear`.
#include "runtime/cpu/testing.h"

namespace temper::cpu {
namespace {

using enum ElementType;

constexpr ElementType kScalarTypes[] = {f32, f16, bf16, f8_e4m3, f8_e5m2, i32, boolean};
constexpr Storage kStorages[] = {Storage::contiguous, Storage::reversed_axes, Storage::padded};

class TensorOps : public KernelTest {
 protected:
  // For integers the special values become 0 and the extremes.
  Input make_input(ElementType type, const Extents& shape, double special_fraction = 0.1) {
    return {make_special_value_tensor(type, shape, special_fraction), random_.choose(kStorages)};
  }

  // Returns a tensor of `type` with every `step`th bit pattern.
  static Tensor make_bit_patterns(ElementType type, uint64_t step) {
    const auto bytes = static_cast<size_t>(get_block_bytes(type));
    Tensor tensor;
    for (uint64_t bits = 0; bits >> 8 * bytes == 0; bits += step) {
      const auto* first = reinterpret_cast<const std::byte*>(&bits);
      tensor.bytes.insert(tensor.bytes.end(), first, first + bytes);
    }
    tensor.type = {type, {static_cast<int64_t>(tensor.bytes.size() / bytes)}};
    return tensor;
  }
};
TEMPER_TEST_EVERY_INSTRUCTION_SET(TensorOps);

TEST_P(TensorOps, CastsBetweenAllScalarTypes) {
  for (const ElementType from : kScalarTypes) {
    const int64_t bytes = get_block_bytes(from);
    const Tensor x = make_bit_patterns(from, bytes == 1 ? 1 : (bytes == 2 ? 8 : 1'000'003));
    for (const ElementType to : kScalarTypes) {
      check_op(Op::cast, {x}, {.type = to});
      check_op(Op::cast, {make_input(from, {5, 7})}, {.type = to});
    }
  }
}

TEST_P(TensorOps, FunctionsMeetTheirBoundsAtEveryExponent) {
  const Tensor sweep = make_bit_patterns(f32, 200'003);
  const Tensor near_one = make_normal_tensor(f32, {4000});
  for (auto index = static_cast<uint8_t>(Op::exp); Op{index} <= Op::sigmoid; ++index) {
    check_op(Op{index}, {sweep});
    check_op(Op{index}, {near_one});
    for (const ElementType type : kScalarTypes)
      check_op(Op{index}, {make_input(type, {3, 21}, 0.5)});
  }
}

TEST_P(TensorOps, BinaryOpsAndWhereBroadcastEveryType) {
  for (const ElementType type : kScalarTypes) {
    const Input left = make_input(type, {3, 1, 600}, 0.4);
    const Input right = make_input(type, {2, 600}, 0.4);
    for (const Op op : {Op::add, Op::sub, Op::mul, Op::div, Op::maximum, Op::minimum, Op::less}) {
      if (op != Op::sub || type != boolean) check_op(op, {left, right});
    }
    if (type != boolean) check_op(Op::relu, {left});
    check_op(Op::where, {make_input(boolean, {3, 2, 1}, 0.9), left, right});
  }
}

TEST_P(TensorOps, ReducesAndScansAlongAnyAxes) {
  for (const ElementType type : kScalarTypes) {
    for (const Extents& shape : {Extents{3, 2, 530}, Extents{530, 1, 3}}) {
      const Input x = make_input(type, shape, 0.001);
      for (const Extents& axes :
           {Extents{}, Extents{0}, Extents{-1}, Extents{2, 0}, Extents{0, 1, 2}}) {
        for (const Op op : {Op::sum, Op::mean, Op::max}) check_op(op, {x}, {.axes = axes});
      }
      for (const int64_t axis : {0, 1, -1}) check_op(Op::cumsum, {x}, {.axis = axis});
    }
    for (const Op op : {Op::sum, Op::mean}) check_op(op, {make_input(type, {2, 0})}, {.axes = {1}});
  }
}

TEST_P(TensorOps, SelectsElementsOfEveryType) {
  for (const ElementType type : kScalarTypes) {
    const Input x = make_input(type, {2, 1100});
    for (const int64_t k : {1, 9, 1100}) check_op(Op::top_k, {x}, {.k = k});
    check_op(Op::concat, {make_input(type, {2, 1}), make_input(type, {2, 0}), x}, {.axis = 1});
    check_op(Op::concat, {x, make_input(type, {1, 1100})}, {.axis = 0});
    check_op(Op::take_along_axis,
             {x, make_i32_tensor({1, 6}, {0, 1099, 1100, -1100, -1101, INT32_MIN})}, {.axis = 1});
  }
}

TEST_P(TensorOps, DenseAttentionTakesMasksSoftcapAndSinks) {
  for (const ElementType type : {f32, f16, f8_e4m3}) {
    for (const int64_t head_dim : {1, 40}) {
      std::vector<Input> inputs = {make_input(type, {2, 4, 19, head_dim}, 0),
                                   make_input(type, {1, 2, 45, head_dim}, 0),
                                   make_input(type, {1, 2, 45, 7}, 0)};
      check_op(Op::dense_attention, inputs, {.scale = 0.2F});
      inputs.push_back(make_input(f32, {19, 45}, 0.01));
      check_op(Op::dense_attention, inputs, {.scale = 0.2F, .softcap = 1.5F});
      inputs.back() = make_input(boolean, {2, 1, 19, 1}, 0.9);
      inputs.push_back(make_input(f32, {4}, 0));
      check_op(Op::dense_attention, inputs, {.scale = 0.2F});
    }
  }
}

TEST_P(TensorOps, PagedAttentionTakesSoftcapAndSinksInAnyBatch) {
  constexpr int64_t kTokenCount = 20;
  std::vector<double> ranges;
  for (int token = 0; token < kTokenCount; ++token)
    ranges.insert(ranges.end(), {0, 3, 280.0 + token});
  std::vector<Input> inputs = {
      make_normal_tensor(f32, {kTokenCount, 4, 16}), make_normal_tensor(f16, {1, 2, 300, 16}),
      make_normal_tensor(f16, {1, 2, 300, 16}),      make_i32_tensor({1, 1}, {0}),
      make_i32_tensor({kTokenCount, 3}, ranges),     make_normal_tensor(f32, {4}, 4)};
  const Attributes attributes{.scale = 0.5F, .softcap = 3};
  const Tensor batch = check_op(Op::attention, inputs, attributes);
  for (Tensor* tensor : {&inputs[0].tensor, &inputs[4].tensor}) {
    tensor->type.shape[0] = 1;
    tensor->bytes.resize(tensor->type.get_size_bytes());
  }
  const Tensor single = check_op(Op::attention, inputs, attributes);
  EXPECT_TRUE(std::equal(single.bytes.begin(), single.bytes.end(), batch.bytes.begin()));
}

// The two experts get 201 and 67 tokens: batches that end in a partial tile, over several K blocks.
TEST_P(TensorOps, IndexedLinearTilesLargeBatches) {
  std::vector<double> ids(268);
  for (size_t token = 0; token < ids.size(); token += 4) ids[token] = 1;
  for (const ElementType type : {q4_k, q6_k, q8_0}) {
    check_op(Op::indexed_linear, {make_normal_tensor(q8_activation, {268, 1280}),
                                  Input(make_weights(type, {2, 21, 1280}), Storage::weights),
                                  make_i32_tensor({268, 1}, ids)});
  }
}

// Expert 0 gets two batches or a tiled one, expert 1 none, expert 2 one token and expert 3 an odd
// number.
TEST_P(TensorOps, IndexedLinearHasTheBitsOfLinear) {
  std::vector<double> ids(42);
  std::ranges::copy(std::array{2, 3, 3, 3, -1, 4}, ids.end() - 6);
  for (const ElementType type : get_weight_types()) {
    const int64_t row_count = type == q4_k || type == f16 ? 150 : 21;
    const Input experts(make_weights(type, {4, row_count, 256}), Storage::weights);
    const ElementType x_type = is_float(type) ? f32 : q8_activation;
    check_op(Op::indexed_linear,
             {make_normal_tensor(x_type, {14, 3, 256}), experts, make_i32_tensor({14, 3}, ids)});
    const Tensor x = make_normal_tensor(x_type, {42, 256});
    const Tensor output = check_op(Op::indexed_linear, {x, experts, make_i32_tensor({42, 1}, ids)});
    const Tensor all_products = run_unchecked(
        Op::linear,
        {x, Input(Tensor{flatten_to_matrix(experts.tensor.type), experts.tensor.bytes},
                  Storage::weights)},
        {});
    for (int64_t token = 0; token < 40; ++token) {
      const int64_t bytes = row_count * 4;
      const auto expert = static_cast<int64_t>(ids[token]);
      EXPECT_EQ(std::memcmp(&output.bytes[token * bytes],
                            &all_products.bytes[(4 * token + expert) * bytes], bytes),
                0)
          << get_name(type) << ", token " << token;
    }
  }
}

}  // namespace
}  // namespace temper::cpu
