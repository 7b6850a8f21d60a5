// The `thread` of kernels/device_intrinsics.h on a real GPU. __CUDA_ARCH__ appears nowhere else.
//
// An instruction that the target does not support compiles to a trap, which kernel selection never
// reaches.
#pragma once

#include "runtime/base/float16.h"
#include "runtime/gpu/kernels/device_intrinsics.h"

namespace temper::gpu::cuda {

#ifdef __CUDA_ARCH__
inline constexpr int kTargetSmVersion = __CUDA_ARCH__ / 10;
#else
inline constexpr int kTargetSmVersion = 0;
#endif

extern __shared__ kernels::Vec4<uint32_t> shared_memory[];

class Thread {
 public:
  template <class T>
  using SharedArray = kernels::SharedArray<T>;

  TEMPER_DEVICE int get_index() const { return threadIdx.x; }
  TEMPER_DEVICE int get_thread_count() const { return blockDim.x; }
  TEMPER_DEVICE int get_block_index() const { return blockIdx.x; }
  TEMPER_DEVICE int get_block_count() const { return gridDim.x; }

  template <class T>
  TEMPER_DEVICE const T& load(const T* pointer) const {
    return *pointer;
  }
  template <class T>
  TEMPER_DEVICE void store(T* pointer, std::type_identity_t<T> value) const {
    *pointer = value;
  }
  // Marks the cache lines for early eviction, so that weights do not displace activations.
  template <int kCount>
  TEMPER_DEVICE kernels::Pack<uint32_t, kCount> load_streaming(
      const kernels::Pack<uint32_t, kCount>* pointer) const {
    if constexpr (kCount == 4) {
      const uint4 words = __ldcs(reinterpret_cast<const uint4*>(pointer));
      return {{words.x, words.y, words.z, words.w}};
    } else if constexpr (kCount == 2) {
      const uint2 words = __ldcs(reinterpret_cast<const uint2*>(pointer));
      return {{words.x, words.y}};
    } else {
      static_assert(kCount == 1);
      return {{__ldcs(pointer->values)}};
    }
  }
  // Starts to load `bytes` into L2. Both arguments are multiples of 16. A no-op before sm_90.
  TEMPER_DEVICE void prefetch(const void* pointer, int bytes) const {
    if constexpr (kTargetSmVersion >= 90) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(pointer), "r"(bytes));
    }
  }
  TEMPER_DEVICE void atomic_max(int32_t* pointer, int32_t value) const {
    atomicMax(pointer, value);
  }

  template <class T>
  TEMPER_DEVICE T load(SharedArray<T> array, int index) const {
    return get_data(array)[index];
  }
  template <class T>
  TEMPER_DEVICE void store(SharedArray<T> array, int index, std::type_identity_t<T> value) const {
    get_data(array)[index] = value;
  }
  template <class T>
  TEMPER_DEVICE kernels::Vec4<T> load_vec4(SharedArray<T> array, int index) const {
    return *reinterpret_cast<const kernels::Vec4<T>*>(get_data(array) + index);
  }
  template <class T>
  TEMPER_DEVICE void store_vec4(SharedArray<T> array, int index, kernels::Vec4<T> vec4) const {
    *reinterpret_cast<kernels::Vec4<T>*>(get_data(array) + index) = vec4;
  }

  template <int kCount>
  TEMPER_DEVICE void copy_async(SharedArray<uint32_t> array, int index,
                                const kernels::Pack<uint32_t, kCount>* source, bool is_read) const {
    const uint32_t destination = get_address(array, index);
    const size_t address = __cvta_generic_to_global(source);
    const int read_bytes = is_read ? 4 * kCount : 0;
    if constexpr (kTargetSmVersion < 80) {
      __trap();
    } else if constexpr (kCount == 4) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(address),
                   "r"(read_bytes)
                   : "memory");
    } else {
      static_assert(kCount == 1);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(address),
                   "r"(read_bytes)
                   : "memory");
    }
  }
  TEMPER_DEVICE void wait_for_copies() const {
    if constexpr (kTargetSmVersion >= 80) asm volatile("cp.async.wait_all;" ::: "memory");
  }

  TEMPER_DEVICE kernels::Vec4<uint32_t> load_matrices(SharedArray<uint32_t> array,
                                                      int index) const {
    return run_ldmatrix<false>(get_address(array, index));
  }
  TEMPER_DEVICE kernels::Vec4<uint32_t> load_transposed_matrices(SharedArray<uint32_t> array,
                                                                 int index) const {
    return run_ldmatrix<true>(get_address(array, index));
  }

  // These two are no-ops before sm_90, where kernels of a stream never overlap.
  TEMPER_DEVICE void launch_dependents() const {
    if constexpr (kTargetSmVersion >= 90) asm volatile("griddepcontrol.launch_dependents;");
  }
  TEMPER_DEVICE void wait_for_dependencies() const {
    if constexpr (kTargetSmVersion >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
  }

  TEMPER_DEVICE void barrier() const { __syncthreads(); }
  // The barriers extend the fences of thread 0 to its block, as in a cooperative grid barrier.
  TEMPER_DEVICE bool arrive_last(int32_t* counter, int block_count) const {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      is_last = atomicAdd(counter, 1) == block_count - 1;
      __threadfence();
    }
    return __syncthreads_or(is_last) != 0;
  }
  TEMPER_DEVICE float shuffle_xor(float value, int mask) const {
    return __shfl_xor_sync(0xffffffffU, value, mask);
  }

  TEMPER_DEVICE float f16_to_f32(Float16 half) const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits));
    return value;
  }
  TEMPER_DEVICE Float16 f32_to_f16(float value) const {
    Float16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
  }

  TEMPER_DEVICE uint32_t pack_f16(float low, float high) const {
    if constexpr (kTargetSmVersion >= 80) {
      uint32_t word;
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
      return word;
    } else {
      return f32_to_f16(low).bits | uint32_t{f32_to_f16(high).bits} << 16;
    }
  }
  TEMPER_DEVICE float exp2(float value) const {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }

  // Kernels also use the result as an f32, so the bits that tensor cores ignore are cleared.
  TEMPER_DEVICE uint32_t to_tf32(float value) const {
    uint32_t bits = 0;
    if constexpr (kTargetSmVersion >= 80) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    } else {
      __trap();
    }
    return bits & 0xffffe000U;
  }

  TEMPER_DEVICE int dp4a(uint32_t left, uint32_t right, int sum) const {
    if constexpr (kTargetSmVersion >= 61) {
      asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
    } else {
      __trap();
    }
    return sum;
  }

  template <class Shape>
  TEMPER_DEVICE void mma(Shape, const uint32_t* a, const uint32_t* b,
                         typename Shape::Accumulator* c) const {
    using kernels::MmaId;
    if constexpr (kTargetSmVersion < Shape::kMinSmVersion) {
      __trap();
    } else if constexpr (Shape::kId == MmaId::m8n8k4_f16) {
      asm volatile(
          "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 "
          "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, {%0,%1,%2,%3,%4,%5,%6,%7};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),
            "+f"(c[7])
          : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]));
    } else if constexpr (Shape::kId == MmaId::m16n8k8_f16) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[0]), "r"(a[1]), "r"(b[0]));
    } else if constexpr (Shape::kId == MmaId::m16n8k16_f16) {
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
          "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    } else if constexpr (Shape::kId == MmaId::m16n8k16_bf16) {
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
          "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    } else if constexpr (Shape::kId == MmaId::m16n8k8_tf32) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
          "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    } else if constexpr (Shape::kId == MmaId::m8n8k16_s8) {
      asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
                   : "+r"(c[0]), "+r"(c[1])
                   : "r"(a[0]), "r"(b[0]));
    } else {
      static_assert(Shape::kId == MmaId::m16n8k16_s8);
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
          "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
          : "r"(a[0]), "r"(a[1]), "r"(b[0]));
    }
  }

 private:
  static TEMPER_DEVICE uint32_t get_address(SharedArray<uint32_t> array, int index) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory)) + array.offset +
           4 * index;
  }

  template <bool kIsTransposed>
  static TEMPER_DEVICE kernels::Vec4<uint32_t> run_ldmatrix(uint32_t address) {
    kernels::Vec4<uint32_t> matrices{};
    uint32_t* words = matrices.values;
    if constexpr (kTargetSmVersion < 75) {
      __trap();
    } else if constexpr (kIsTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(address)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(address)
                   : "memory");
    }
    return matrices;
  }

  template <class T>
  static TEMPER_DEVICE T* get_data(SharedArray<T> array) {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(shared_memory) + array.offset);
  }
};

}  // namespace temper::gpu::cuda
