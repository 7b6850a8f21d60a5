#include "runtime/gpu/cuda/entry_points.h"
#include "runtime/gpu/cuda/thread.cuh"

namespace temper::gpu::cuda {

// 0 leaves the choice to the compiler. The kernels' counts are for sm_80 and later; before that,
// code needs more registers.
template <class Kernel>
constexpr int get_min_block_count() {
  if constexpr (requires { Kernel::kMinBlocksPerMultiprocessor; }) {
    return kTargetSmVersion >= 80 ? Kernel::kMinBlocksPerMultiprocessor : 1;
  } else {
    return 0;
  }
}

// The launch bound keeps a block's register use within the limit of every GPU.
template <class Kernel>
__global__ void __launch_bounds__(kernels::kMaxThreadsPerBlock, get_min_block_count<Kernel>())
    run_kernel(const Kernel kernel) {
  if constexpr (kTargetSmVersion >= Kernel::kMinSmVersion) {
    Thread thread;
    kernels::run_thread(kernel, thread);
  } else {
    __trap();
  }
}

EntryPoint get_entry_point(const kernels::KernelVariant& kernel_variant) {
  return std::visit(
      []<class Kernel>(const Kernel& kernel) {
        return EntryPoint{reinterpret_cast<const void*>(&run_kernel<Kernel>), &kernel};
      },
      kernel_variant);
}

}  // namespace temper::gpu::cuda
