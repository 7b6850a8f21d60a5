// The `thread` of kernels/device_intrinsics.h on a simulated GPU, and the launch that runs it.
//
// Anything that is an error or undefined behavior on a real GPU throws `internal` with the thread
// and the cause.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "runtime/base/float16.h"
#include "runtime/gpu/command.h"
#include "runtime/gpu/sim/device_model.h"
#include "runtime/gpu/sim/memory.h"
#include "runtime/gpu/sim/tensor_core.h"

namespace temper::gpu::sim {

class AccessProfiler;

// The GPU, memory and access context of one stream operation.
struct LaunchContext {
  const DeviceModel& device_model;
  int ordinal;
  SimulatedMemory& memory;
  AccessContext accessor;  // Its `time` is the operation's latest timestamp.
  AccessProfiler* profiler = nullptr;
};

class Block;

class Thread {
 public:
  template <class T>
  using SharedArray = kernels::SharedArray<T>;

  int get_index() const { return index_; }
  int get_thread_count() const { return thread_count_; }
  int get_block_index() const { return block_index_; }
  int get_block_count() const { return block_count_; }

  template <class T>
  const T& load(const T* pointer) {
    return *static_cast<const T*>(access_global(pointer, sizeof(T), alignof(T), Access::read));
  }
  template <class T>
  void store(T* pointer, const std::type_identity_t<T>& value) {
    *static_cast<T*>(access_global(pointer, sizeof(T), alignof(T), Access::write)) = value;
  }
  template <class T>
  T load_streaming(const T* pointer) {
    return load(pointer);
  }
  // Only checks the alignment and bounds.
  void prefetch(const void* pointer, int bytes) const;
  void atomic_max(int32_t* pointer, int32_t value);

  template <class T>
  T load(SharedArray<T> array, int index) {
    return *access_shared_element<T, 1>(array, index, Access::read);
  }
  template <class T>
  void store(SharedArray<T> array, int index, const std::type_identity_t<T>& value) {
    *access_shared_element<T, 1>(array, index, Access::write) = value;
  }
  template <class T>
  kernels::Vec4<T> load_vec4(SharedArray<T> array, int index) {
    const T* first = access_shared_element<T, 4>(array, index, Access::read);
    return {{first[0], first[1], first[2], first[3]}};
  }
  template <class T>
  void store_vec4(SharedArray<T> array, int index, const kernels::Vec4<T>& vec4) {
    T* first = access_shared_element<T, 4>(array, index, Access::write);
    for (int i = 0; i < 4; ++i) first[i] = vec4.values[i];
  }

  // The bytes are copied at once, but any access to them before wait_for_copies() is an error.
  template <int kCount>
  void copy_async(SharedArray<uint32_t> array, int index,
                  const kernels::Pack<uint32_t, kCount>* source, bool is_read) {
    static_assert(kCount == 1 || kCount == 4);
    start_copy(array, index, is_read ? load(source).values : nullptr, kCount);
  }
  void wait_for_copies();

  kernels::Vec4<uint32_t> load_matrices(SharedArray<uint32_t> array, int index) {
    return run_ldmatrix(kernels::Intrinsic::load_matrices, array, index);
  }
  kernels::Vec4<uint32_t> load_transposed_matrices(SharedArray<uint32_t> array, int index) {
    return run_ldmatrix(kernels::Intrinsic::load_transposed_matrices, array, index);
  }

  // Between these two calls, earlier kernels count as still running, on every capability.
  void launch_dependents() { is_before_dependency_wait_ = true; }
  void wait_for_dependencies() { is_before_dependency_wait_ = false; }

  void barrier(int line = __builtin_LINE());
  bool arrive_last(int32_t* counter, int block_count, int line = __builtin_LINE());
  float shuffle_xor(float value, int mask);

  static float f16_to_f32(Float16 value) { return to_float(value); }
  static Float16 f32_to_f16(float value) { return from_float<Float16>(value); }
  static uint32_t pack_f16(float low, float high) {
    return f32_to_f16(low).bits | uint32_t{f32_to_f16(high).bits} << 16;
  }
  static float exp2(float value) { return value < -126 ? 0 : std::exp2(value); }
  uint32_t to_tf32(float value) const;
  int dp4a(uint32_t left, uint32_t right, int sum) const;

  template <class Shape>
  void mma(Shape /*shape*/, const uint32_t* left, const uint32_t* right,
           typename Shape::Accumulator* sums) {
    run_warp_collective(static_cast<kernels::Intrinsic>(Shape::kId), {left, right, sums});
  }

 private:
  friend class Block;

  Thread(Block& block, int index);

  template <class T, int kCount>
  T* access_shared_element(SharedArray<T> array, int index, Access access) {
    static_assert(sizeof(T) % 4 == 0);
    return static_cast<T*>(
        access_shared(array.offset, array.size, index, sizeof(T), kCount, access));
  }

  void* access_global(const void* pointer, size_t bytes, size_t alignment, Access access);
  void* access_shared(int offset, int size, int index, int element_bytes, int count, Access access);
  void record_shared_access(int first, int end, Access access);
  // A null `words` copies zeros.
  void start_copy(SharedArray<uint32_t> array, int index, const uint32_t* words, int count);
  kernels::Vec4<uint32_t> run_ldmatrix(kernels::Intrinsic intrinsic, SharedArray<uint32_t> array,
                                       int index);
  void run_warp_collective(kernels::Intrinsic intrinsic, Fragments operands);

  Block& block_;
  int index_;
  int thread_count_;
  int block_index_;
  int block_count_;
  bool is_before_dependency_wait_ = false;
};

using KernelBody = void (*)(const void* kernel, Thread& thread);
void run_threads(LaunchContext& context, Grid grid, int min_sm_version, KernelBody body,
                 const void* kernel, int first_block = 0);

// Runs the blocks of `launch` from `first_block` on. Blocks are independent, so tests can run only
// the end of a grid that is too large to simulate.
void run_launch(LaunchContext& context, const KernelLaunch& launch, int first_block = 0);

}  // namespace temper::gpu::sim
