// The non-IEEE arithmetic of tensor cores, and the fragment layouts of mma.sync.
//
// A block of exact products and the accumulator are aligned to their largest exponent, each is
// truncated a few bits below the f32 ulp, and their sum is truncated to f32. The model is from
// Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores".
#pragma once

#include <cstdint>
#include <span>

#include "runtime/gpu/capability.h"
#include "runtime/gpu/kernels/device_intrinsics.h"

namespace temper::gpu::sim {

enum class OperandFormat : uint8_t { f16, bf16, tf32 };

class TensorCore {
 public:
  // An operand value with its exponent, extracted once for all of its products.
  struct Term {
    float value;
    int exponent;
  };

  TensorCore(Capability capability, OperandFormat format);

  // `value` must be representable in the format, except that tf32 drops the low 13 bits of any f32.
  Term decode(float value) const;
  // sum + left . right
  float dot(std::span<const Term> left, std::span<const Term> right, float sum) const;

 private:
  float add_block(const Term* left, const Term* right, size_t count, float sum) const;

  OperandFormat format_;
  size_t block_size_ = 16;
  int extra_bit_count_ = 2;
};

// One lane's registers. `sums` points to float or int32_t, depending on the shape.
struct Fragments {
  const uint32_t* left;
  const uint32_t* right;
  void* sums;
};

void run_mma(kernels::MmaId shape, Capability capability,
             std::span<const Fragments, kernels::kWarpSize> lanes);

}  // namespace temper::gpu::sim
