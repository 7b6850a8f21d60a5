// Runs one intrinsic on given register values, to compare a GPU with its simulation.
#pragma once

#include <bit>

#include "runtime/base/float16.h"
#include "runtime/gpu/kernels/device_intrinsics.h"

namespace temper::gpu::kernels {

// The instructions that kernels use beyond standard C++. The first entries are in the order of
// MmaId.
enum class Intrinsic : uint8_t {
  mma_m8n8k4_f16,
  mma_m16n8k8_f16,
  mma_m16n8k16_f16,
  mma_m16n8k16_bf16,
  mma_m16n8k8_tf32,
  mma_m8n8k16_s8,
  mma_m16n8k16_s8,
  shuffle,
  f16_to_f32,
  f32_to_f16,
  dp4a,
  to_tf32,
  pack_f16,
  load_matrices,
  load_transposed_matrices,
  copy_async_4,
  copy_async_16,
};
inline constexpr Intrinsic kLastIntrinsic = Intrinsic::copy_async_16;

struct alignas(16) LaneRegisters {
  uint32_t a[4];
  uint32_t b[2];
  uint32_t c[8];  // Replaced by the result.
};

// Must be launched with complete warps, and one thread for each lane. It is compiled for every
// target and traps on an intrinsic that the target does not support.
struct Probe {
  static constexpr int kMinSmVersion = 0;

  Intrinsic intrinsic;
  LaneRegisters* lanes;
  int64_t lane_count;

  static constexpr SharedArray<uint32_t> get_rows() { return {0, 4 * kMaxThreadsPerBlock}; }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, lane_count, [&](int64_t index) {
      LaneRegisters lane = thread.load(lanes + index);
      run_intrinsic(thread, lanes + index, lane);
      thread.store(lanes + index, lane);
    });
  }

  TEMPER_DEVICE void run_intrinsic(auto& thread, const LaneRegisters* source,
                                   LaneRegisters& lane) const {
    const auto value = std::bit_cast<float>(lane.a[0]);
    uint32_t& result = lane.c[0];
    switch (intrinsic) {
      case Intrinsic::mma_m8n8k4_f16: return run_mma<M8n8k4F16>(thread, lane);
      case Intrinsic::mma_m16n8k8_f16: return run_mma<M16n8k8F16>(thread, lane);
      case Intrinsic::mma_m16n8k16_f16: return run_mma<M16n8k16F16>(thread, lane);
      case Intrinsic::mma_m16n8k16_bf16: return run_mma<M16n8k16Bf16>(thread, lane);
      case Intrinsic::mma_m16n8k8_tf32: return run_mma<M16n8k8Tf32>(thread, lane);
      case Intrinsic::mma_m8n8k16_s8: return run_mma<M8n8k16S8>(thread, lane);
      case Intrinsic::mma_m16n8k16_s8: return run_mma<M16n8k16S8>(thread, lane);
      case Intrinsic::shuffle:
        for (int bit = 0; bit < 5; ++bit) {
          lane.c[bit] = std::bit_cast<uint32_t>(thread.shuffle_xor(value, 1 << bit));
        }
        break;
      case Intrinsic::f16_to_f32:
        result =
            std::bit_cast<uint32_t>(thread.f16_to_f32(Float16{static_cast<uint16_t>(lane.a[0])}));
        break;
      case Intrinsic::f32_to_f16: result = thread.f32_to_f16(value).bits; break;
      case Intrinsic::dp4a:
        result = thread.dp4a(lane.a[0], lane.b[0], static_cast<int>(result));
        break;
      case Intrinsic::to_tf32: result = thread.to_tf32(value); break;
      case Intrinsic::pack_f16:
        result = thread.pack_f16(value, std::bit_cast<float>(lane.a[1]));
        break;
      case Intrinsic::load_matrices:
      case Intrinsic::load_transposed_matrices: return run_ldmatrix(thread, lane);
      case Intrinsic::copy_async_4: return run_copy<1>(thread, source, lane);
      case Intrinsic::copy_async_16: return run_copy<4>(thread, source, lane);
    }
  }

  TEMPER_DEVICE void run_ldmatrix(auto& thread, LaneRegisters& lane) const {
    thread.store_vec4(get_rows(), 4 * thread.get_index(),
                      {{lane.a[0], lane.a[1], lane.a[2], lane.a[3]}});
    thread.barrier();
    const int row = 4 * (thread.get_index() ^ 13);
    const Vec4<uint32_t> matrices = intrinsic == Intrinsic::load_matrices
                                        ? thread.load_matrices(get_rows(), row)
                                        : thread.load_transposed_matrices(get_rows(), row);
    for (int i = 0; i < 4; ++i) lane.c[i] = matrices.values[i];
  }

  // Every third thread copies zeros.
  template <int kCount>
  static TEMPER_DEVICE void run_copy(auto& thread, const LaneRegisters* source,
                                     LaneRegisters& lane) {
    thread.copy_async(get_rows(), 4 * thread.get_index(),
                      reinterpret_cast<const Pack<uint32_t, kCount>*>(source),
                      thread.get_index() % 3 != 0);
    thread.wait_for_copies();
    thread.barrier();
    for (int i = 0; i < kCount; ++i)
      lane.c[i] = thread.load(get_rows(), 4 * (thread.get_index() ^ 1) + i);
  }

  template <class Shape>
  static TEMPER_DEVICE void run_mma(auto& thread, LaneRegisters& lane) {
    typename Shape::Accumulator sums[Shape::kAccumulatorCount];
    for (int i = 0; i < Shape::kAccumulatorCount; ++i)
      sums[i] = std::bit_cast<typename Shape::Accumulator>(lane.c[i]);
    thread.mma(Shape{}, lane.a, lane.b, sums);
    for (int i = 0; i < Shape::kAccumulatorCount; ++i) lane.c[i] = std::bit_cast<uint32_t>(sums[i]);
  }
};

}  // namespace temper::gpu::kernels
