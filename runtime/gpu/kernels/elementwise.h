// Casts between scalar types, elementwise ops and RoPE.
#pragma once

#include "runtime/gpu/kernels/scalars.h"
#include "runtime/graph/integer_ops.h"

namespace temper::gpu::kernels {

TEMPER_DEVICE float apply_op(Op op, float x, float y) {
  constexpr float kSqrtTwoOverPi = 0.797884560802865F;
  constexpr float kSqrtHalf = 0.707106781186548F;
  switch (op) {
    case Op::add: return x + y;
    case Op::sub: return x - y;
    case Op::mul: return x * y;
    case Op::maximum: return get_maximum(x, y);
    case Op::minimum: return get_minimum(x, y);
    case Op::less: return x < y ? 1 : 0;
    case Op::relu: return x < 0 ? 0 : x;
    case Op::div: return x / y;
    case Op::exp: return expf(x);
    case Op::log: return logf(x);
    case Op::sqrt: return sqrtf(x);
    case Op::rsqrt: return 1 / sqrtf(x);
    case Op::tanh: return tanhf(x);
    case Op::sigmoid: return 1 / (1 + expf(-x));
    case Op::silu: return x / (1 + expf(-x));
    case Op::gelu_tanh: return x / 2 * (1 + tanhf(kSqrtTwoOverPi * (x + 0.044715F * x * x * x)));
    case Op::gelu_erf: return x / 2 * (1 + erff(x * kSqrtHalf));
    // There is no default case, so a new elementwise op does not compile until it is added here.
    case Op::input... Op::cast:
    case Op::where:
    case Op::softmax... kLastOp: break;
  }
  return x;
}

// For f32, f16 and bf16, and for copies of any scalar type. Each thread processes kVectorWidth
// consecutive elements at a time.
template <int kVectorWidth>
struct Elementwise {
  static constexpr int kMinSmVersion = 0;

  Op op;
  Source first;
  Source second;  // Its data is null unless the op is binary.
  Destination output;
  int64_t value_count;
  StridedAxes axes;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, value_count / kVectorWidth, [&](int64_t item) {
      const int64_t index = item * kVectorWidth;
      const StridedAxes::Offsets offsets = axes.get_offsets(index);
      if (op == Op::cast && first.type == output.type)
        return copy_bits(thread, index, offsets.first);
      auto x = load_floats<kVectorWidth>(thread, first, offsets.first);
      const bool is_binary = second.data != nullptr;
      const auto y = is_binary ? load_floats<kVectorWidth>(thread, second, offsets.second) : x;
      TEMPER_UNROLL
      for (int i = 0; i < kVectorWidth; ++i) x.values[i] = apply_op(op, x.values[i], y.values[i]);
      store_floats(thread, output, index, x);
    });
  }

  TEMPER_DEVICE void copy_bits(auto& thread, int64_t destination_index,
                               int64_t source_index) const {
    visit_element_type(output.type, [&]<class T>(std::type_identity<T>) {
      if constexpr (ScalarElement<T>) {
        store_pack(thread, output.data, destination_index,
                   load_pack<T, kVectorWidth>(thread, first.data, source_index));
      }
    });
  }
};

// Every other cast and elementwise op, with one thread per element.
struct ScalarElementwise {
  static constexpr int kMinSmVersion = 0;

  Op op;
  Source first;
  Source second;     // Equal to `first` for a unary op.
  Source condition;  // Of `where`, which selects between the other two.
  Destination output;
  int64_t value_count;
  StridedAxes axes;
  StridedAxes condition_axes;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, value_count, [&](int64_t index) {
      const StridedAxes::Offsets offsets = axes.get_offsets(index);
      if (op == Op::where) {
        const bool is_true =
            load_scalar<int32_t>(thread, condition, condition_axes.get_offsets(index).first) != 0;
        return store_bits(thread, output, index,
                          is_true ? load_bits(thread, first, offsets.first)
                                  : load_bits(thread, second, offsets.second));
      }
      if (uses_integer_arithmetic(op, first.type)) {
        return store_scalar(thread, output, index,
                            apply_integer_op(op, load_scalar<int32_t>(thread, first, offsets.first),
                                             load_scalar<int32_t>(thread, second, offsets.second)));
      }
      store_scalar(thread, output, index,
                   apply_op(op, load_scalar<float>(thread, first, offsets.first),
                            load_scalar<float>(thread, second, offsets.second)));
    });
  }
};

// Rotary position embedding, with one thread per output value.
struct Rope {
  static constexpr int kMinSmVersion = 0;

  const float* x;
  const float* cos_sin;
  float* output;
  int64_t value_count;
  int64_t head_count;
  int64_t head_dim;
  int64_t pair_count;
  RopePairing pairing;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, value_count, [&](int64_t index) {
      const int64_t column = index % head_dim;
      const float value = thread.load(x + index);
      if (column >= 2 * pair_count) return thread.store(output + index, value);
      const bool is_adjacent = pairing == RopePairing::adjacent;
      const bool is_second = is_adjacent ? column % 2 == 1 : column >= pair_count;
      const int64_t pair = is_adjacent ? column / 2 : column % pair_count;
      const int64_t distance = is_adjacent ? 1 : pair_count;
      const float partner = thread.load(x + (is_second ? index - distance : index + distance));
      const float* pair_cos_sin = cos_sin + (index / head_dim / head_count * pair_count + pair) * 2;
      const float sin_term = partner * thread.load(pair_cos_sin + 1);
      thread.store(output + index,
                   fmaf(value, thread.load(pair_cos_sin), is_second ? sin_term : -sin_term));
    });
  }
};

}  // namespace temper::gpu::kernels
