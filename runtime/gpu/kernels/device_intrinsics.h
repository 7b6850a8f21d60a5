// The C++ subset that kernels are written in, which both nvcc and the host compiler accept.
//
// A kernel is a struct of its arguments, with
//
//   static constexpr int kMinSmVersion;   the lowest PTX target that compiles it: 80 for sm_80
//   void operator()(auto& thread) const;  the code of one thread
//
// and optionally kMinBlocksPerMultiprocessor, which limits its registers as in __launch_bounds__.
//
// Grids and blocks are one-dimensional, and kernels use grid-stride loops, so no tensor extent
// meets a launch limit. All hardware access goes through `thread`, which is cuda/thread.cuh on a
// GPU and sim/thread.h in the simulator:
//
//   get_index(), get_thread_count(), get_block_index(), get_block_count()
//   load(pointer), store(pointer, value), atomic_max(pointer, value)      global memory
//   load_streaming(pointer), prefetch(pointer, bytes)    the same, for data that is read once
//   load(array, i), store(array, i, value), load_vec4, store_vec4         shared memory
//   barrier(), shuffle_xor(value, mask)                  all threads of the block, or of the warp
//   f16_to_f32(half), f32_to_f16(value), to_tf32(value), dp4a(a, b, sum), mma(Shape{}, a, b, sums)
//   pack_f16(low, high)                  rounds two floats to the halves of a word
//   exp2(x)                              to within 2 ULPs; a subnormal result may be 0
//   load_matrices(array, i), load_transposed_matrices(array, i)
//       ldmatrix.x4, by a whole warp: lane 8m + r gives the index of row r of 8 x 8 matrix m
//   copy_async(array, i, pointer, is_read), wait_for_copies()
//       cp.async of 4 or 16 bytes, or of zeros unless `is_read`. The issuing thread may access them
//       after its wait, and other threads after a barrier that follows that wait.
//   arrive_last(counter, block_count)
//       A barrier that increments `counter` once. It returns true in the block that makes it
//       `block_count`, which may then access what the other blocks did before they arrived.
//
// From capability 9.0, a kernel may start while earlier kernels of its stream still run
// (programmatic dependent launch), so each thread first calls thread.wait_for_dependencies(). A
// kernel that declares `static constexpr bool kWaitsExplicitly = true` makes that call itself, and
// before it may access only memory that no queued work writes: its weights.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#define TEMPER_DEVICE __device__ __forceinline__
#define TEMPER_UNROLL _Pragma("unroll")
#define TEMPER_NO_UNROLL _Pragma("unroll 1")
#else
#define TEMPER_DEVICE inline
#define TEMPER_UNROLL
#define TEMPER_NO_UNROLL
#endif

namespace temper::gpu::kernels {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxThreadsPerBlock = 256;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Values that one load or store instruction transfers. The hardware requires alignment to their
// total size.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T values[kCount];
};

template <class T>
using Vec4 = Pack<T, 4>;

// An array in the block's shared memory. sizeof(T) is a multiple of 4.
template <class T>
struct SharedArray {
  int offset = 0;  // In bytes; a multiple of 16.
  int size = 0;

  constexpr int get_end_offset() const {
    return offset + (size * static_cast<int>(sizeof(T)) + 15) / 16 * 16;
  }
};

// These take values, unlike std::min and std::max, because device code cannot bind a reference to a
// host constant.
template <class T>
constexpr T min_value(T left, T right) {
  return right < left ? right : left;
}

template <class T>
constexpr T max_value(T left, T right) {
  return left < right ? right : left;
}

constexpr bool is_finite(float value) { return value > -kInfinity && value < kInfinity; }

// Calls body(item) for items 0 to `count` - 1, distributed over all threads of the grid.
TEMPER_DEVICE void for_each_item(auto& thread, int64_t count, auto body) {
  const int64_t step = int64_t{thread.get_block_count()} * thread.get_thread_count();
  const int64_t first =
      int64_t{thread.get_block_index()} * thread.get_thread_count() + thread.get_index();
  for (int64_t item = first; item < count; item += step) body(item);
}

// Calls body(item) in every thread of a block, for items distributed over the blocks of the grid.
TEMPER_DEVICE void for_each_block_item(auto& thread, int64_t count, auto body) {
  for (int64_t item = thread.get_block_index(); item < count; item += thread.get_block_count()) {
    body(item);
  }
}

// Calls body(item) for items 0 to `count` - 1, distributed over the threads of one block.
TEMPER_DEVICE void for_each_in_block(auto& thread, int count, auto body) {
  for (int item = thread.get_index(); item < count; item += thread.get_thread_count()) body(item);
}

struct SplitIndex {
  int64_t quotient;
  int64_t remainder;
};

// Divides `index` by `count`, which is usually 1. A GPU takes dozens of instructions to divide.
constexpr SplitIndex split_index(int64_t index, int64_t count) {
  return count == 1 ? SplitIndex{index, 0} : SplitIndex{index / count, index % count};
}

// The entry point of one thread of `kernel`.
template <class Kernel>
TEMPER_DEVICE void run_thread(const Kernel& kernel, auto& thread) {
  thread.launch_dependents();
  if constexpr (!requires { Kernel::kWaitsExplicitly; }) thread.wait_for_dependencies();
  kernel(thread);
}

// The shapes of mma.sync. MmaShape gives the number of 32-bit registers per lane for each operand.
enum class MmaId : uint8_t {
  m8n8k4_f16,
  m16n8k8_f16,
  m16n8k16_f16,
  m16n8k16_bf16,
  m16n8k8_tf32,
  m8n8k16_s8,
  m16n8k16_s8,
};

template <MmaId kShape, int kSmVersion, class AccumulatorType, int kA, int kB, int kC>
struct MmaShape {
  static constexpr MmaId kId = kShape;
  static constexpr int kMinSmVersion = kSmVersion;
  static constexpr int kLeftWordCount = kA;
  static constexpr int kRightWordCount = kB;
  static constexpr int kAccumulatorCount = kC;
  using Accumulator = AccumulatorType;
};

using M8n8k4F16 = MmaShape<MmaId::m8n8k4_f16, 70, float, 2, 2, 8>;
using M16n8k8F16 = MmaShape<MmaId::m16n8k8_f16, 75, float, 2, 1, 4>;
using M16n8k16F16 = MmaShape<MmaId::m16n8k16_f16, 80, float, 4, 2, 4>;
using M16n8k16Bf16 = MmaShape<MmaId::m16n8k16_bf16, 80, float, 4, 2, 4>;
using M16n8k8Tf32 = MmaShape<MmaId::m16n8k8_tf32, 80, float, 4, 2, 4>;
using M8n8k16S8 = MmaShape<MmaId::m8n8k16_s8, 75, int32_t, 1, 1, 2>;
using M16n8k16S8 = MmaShape<MmaId::m16n8k16_s8, 80, int32_t, 2, 1, 4>;

}  // namespace temper::gpu::kernels
