#include "runtime/gpu/sim/tensor_core.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <initializer_list>

#include "runtime/base/float16.h"

namespace temper::gpu::sim {
namespace {

using kernels::kWarpSize;
using kernels::MmaId;

// Sentinel exponents outside the range of any product. Zeros are ignored, and non-finite values
// bypass the model.
constexpr int kZeroExponent = -4096;
constexpr int kNonFiniteExponent = 16384;

int get_exponent(float value, int min_exponent) {
  if (value == 0) return kZeroExponent;
  const int biased = static_cast<int>(std::bit_cast<uint32_t>(value) >> 23 & 0xffU);
  return biased == 0xff ? kNonFiniteExponent : std::max(biased - 127, min_exponent);
}

double make_power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

float truncate_to_float(double value) {
  if (std::abs(value) >= 0x1p128) return value > 0 ? kernels::kInfinity : -kernels::kInfinity;
  if (std::abs(value) < 0x1p-126) return static_cast<float>(std::trunc(value * 0x1p149) * 0x1p-149);
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(value) >> 29 << 29));
}

// A fragment layout in CuTe's notation: the thread index and the value index are split into
// mixed-radix digits, whose strides sum to a column-major matrix index. The strides are from
// CUTLASS's MMA_Traits. The kernels compute their indices independently.
struct Digit {
  int base;
  int stride;
};

struct FragmentLayout {
  int value_count = 1;
  std::array<uint8_t, kWarpSize> by_thread{};
  std::array<uint8_t, 8> by_value{};

  constexpr FragmentLayout(std::initializer_list<Digit> thread,
                           std::initializer_list<Digit> value) {
    const auto offset = [](std::initializer_list<Digit> digits, int number) {
      int sum = 0;
      for (const Digit digit : digits) {
        sum += number % digit.base * digit.stride;
        number /= digit.base;
      }
      return static_cast<uint8_t>(sum);
    };
    for (const Digit digit : value) value_count *= digit.base;
    for (int i = 0; i < kWarpSize; ++i) by_thread[i] = offset(thread, i);
    for (int i = 0; i < value_count; ++i) by_value[i] = offset(value, i);
  }

  constexpr int get_index(int thread, int value) const {
    return by_thread[thread] + by_value[value];
  }
};

// The left operand is m x k, the right operand n x k, and the accumulators m x n.
struct MmaLayout {
  int m;
  int n;
  int k;
  FragmentLayout left;
  FragmentLayout right;
  FragmentLayout sums;
};

constexpr FragmentLayout k8x4Volta({{8, 1}}, {{4, 8}});
constexpr FragmentLayout k8x8Volta({{2, 1}, {2, 16}, {2, 4}}, {{2, 8}, {2, 2}, {2, 32}});
constexpr FragmentLayout k8x8({{4, 16}, {8, 1}}, {{2, 8}});
constexpr FragmentLayout k8x16({{4, 32}, {8, 1}}, {{4, 8}});
constexpr FragmentLayout k16x8({{4, 32}, {8, 1}}, {{2, 16}, {2, 8}});

constexpr MmaLayout kM8n8k4{8, 8, 4, k8x4Volta, k8x4Volta, k8x8Volta};
constexpr MmaLayout kM16n8k8{16, 8, 8, k16x8, k8x8, k16x8};
constexpr MmaLayout kM16n8k16{16,
                              8,
                              16,
                              {{{4, 32}, {8, 1}}, {{2, 16}, {2, 8}, {2, 128}}},
                              {{{4, 16}, {8, 1}}, {{2, 8}, {2, 64}}},
                              k16x8};
constexpr MmaLayout kM16n8k8Tf32{
    16, 8, 8, {{{4, 16}, {8, 1}}, {{2, 8}, {2, 64}}}, {{{4, 8}, {8, 1}}, {{2, 32}}}, k16x8};
constexpr MmaLayout kM8n8k16S8{8, 8, 16, k8x16, k8x16, k8x8};
constexpr MmaLayout kM16n8k16S8{16, 8, 16, {{{4, 64}, {8, 1}}, {{4, 16}, {2, 8}}}, k8x16, k16x8};

// decode(registers, value) returns an Element. dot(left, right, sum) returns `sum` plus the dot of
// two rows.
template <class Element, class Sum, class Decode, class Dot>
void multiply_fragments(const MmaLayout& layout, std::span<const Fragments> threads, Decode decode,
                        Dot dot) {
  Element left[16][16];
  Element right[8][16];
  const auto count = static_cast<int>(threads.size());
  for (int thread = 0; thread < count; ++thread) {
    for (int value = 0; value < layout.left.value_count; ++value) {
      const int index = layout.left.get_index(thread, value);
      left[index % layout.m][index / layout.m] = decode(threads[thread].left, value);
    }
    for (int value = 0; value < layout.right.value_count; ++value) {
      const int index = layout.right.get_index(thread, value);
      right[index % layout.n][index / layout.n] = decode(threads[thread].right, value);
    }
  }
  for (int thread = 0; thread < count; ++thread) {
    for (int value = 0; value < layout.sums.value_count; ++value) {
      const int index = layout.sums.get_index(thread, value);
      Sum& sum = static_cast<Sum*>(threads[thread].sums)[value];
      sum = dot(std::span<const Element>(left[index % layout.m], layout.k),
                std::span<const Element>(right[index / layout.m], layout.k), sum);
    }
  }
}

void multiply_floats(const MmaLayout& layout, OperandFormat format, Capability capability,
                     std::span<const Fragments> threads) {
  const TensorCore tensor_core(capability, format);
  const auto decode = [&](const uint32_t* registers, int value) {
    if (format == OperandFormat::tf32)
      return tensor_core.decode(std::bit_cast<float>(registers[value]));
    const auto bits = static_cast<uint16_t>(registers[value / 2] >> value % 2 * 16);
    return tensor_core.decode(format == OperandFormat::f16 ? to_float(Float16{bits})
                                                           : to_float(BFloat16{bits}));
  };
  multiply_fragments<TensorCore::Term, float>(
      layout, threads, decode,
      [&](auto left, auto right, float sum) { return tensor_core.dot(left, right, sum); });
}

void multiply_bytes(const MmaLayout& layout, std::span<const Fragments> threads) {
  const auto decode = [](const uint32_t* registers, int value) {
    return static_cast<int8_t>(registers[value / 4] >> value % 4 * 8);
  };
  multiply_fragments<int8_t, int32_t>(layout, threads, decode,
                                      [](auto left, auto right, int32_t sum) {
                                        int32_t dot = 0;
                                        for (size_t k = 0; k < left.size(); ++k)
                                          dot += left[k] * right[k];
                                        return static_cast<int32_t>(int64_t{sum} + dot);
                                      });
}

}  // namespace

TensorCore::TensorCore(Capability capability, OperandFormat format) : format_(format) {
  if (capability.get_sm_version() < 90) {
    block_size_ = capability.get_sm_version() < 75 ? 4 : 8;
    extra_bit_count_ = capability.get_sm_version() < 75 ? 0 : 1;
  }
  if (format == OperandFormat::tf32) block_size_ /= 2;
}

TensorCore::Term TensorCore::decode(float value) const {
  if (format_ == OperandFormat::tf32)
    value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xffffe000U);
  return {value, get_exponent(value, format_ == OperandFormat::f16 ? -14 : -126)};
}

float TensorCore::dot(std::span<const Term> left, std::span<const Term> right, float sum) const {
  for (size_t first = 0; first < left.size(); first += block_size_) {
    sum = add_block(&left[first], &right[first], std::min(block_size_, left.size() - first), sum);
  }
  return sum;
}

float TensorCore::add_block(const Term* left, const Term* right, size_t count, float sum) const {
  // A product's exponent is the sum of its operands' exponents, even if its significand is 2 or
  // more.
  int max_exponent = get_exponent(sum, -126);
  for (size_t k = 0; k < count; ++k)
    max_exponent = std::max(max_exponent, left[k].exponent + right[k].exponent);
  if (max_exponent < kZeroExponent / 2) return 0;
  if (max_exponent > kNonFiniteExponent / 2) {
    double special = sum;
    for (size_t k = 0; k < count; ++k) special += double{left[k].value} * right[k].value;
    return static_cast<float>(special);
  }
  const int shift = 23 + extra_bit_count_ - max_exponent;
  const double scale = make_power_of_two(shift);
  auto total = static_cast<int64_t>(sum * scale);
  for (size_t k = 0; k < count; ++k)
    total += static_cast<int64_t>(left[k].value * scale * right[k].value);
  return truncate_to_float(static_cast<double>(total) * make_power_of_two(-shift));
}

void run_mma(MmaId shape, Capability capability, std::span<const Fragments, kWarpSize> lanes) {
  switch (shape) {
    case MmaId::m8n8k4_f16:
      for (size_t first = 0; first < 16; first += 4) {
        std::array<Fragments, 8> pair{};
        for (size_t thread = 0; thread < 8; ++thread)
          pair[thread] = lanes[first + thread % 4 + thread / 4 * 16];
        multiply_floats(kM8n8k4, OperandFormat::f16, capability, pair);
      }
      return;
    case MmaId::m16n8k8_f16:
      return multiply_floats(kM16n8k8, OperandFormat::f16, capability, lanes);
    case MmaId::m16n8k16_f16:
      return multiply_floats(kM16n8k16, OperandFormat::f16, capability, lanes);
    case MmaId::m16n8k16_bf16:
      return multiply_floats(kM16n8k16, OperandFormat::bf16, capability, lanes);
    case MmaId::m16n8k8_tf32:
      return multiply_floats(kM16n8k8Tf32, OperandFormat::tf32, capability, lanes);
    case MmaId::m8n8k16_s8: return multiply_bytes(kM8n8k16S8, lanes);
    case MmaId::m16n8k16_s8: return multiply_bytes(kM16n8k16S8, lanes);
  }
}

}  // namespace temper::gpu::sim
