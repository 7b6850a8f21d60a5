// Replaces the CUDA driver in a build without nvcc.
#include "runtime/base/error.h"
#include "runtime/gpu/cuda/cuda_driver.h"

namespace temper::gpu::cuda {
namespace {

[[noreturn]] void throw_cuda_not_built() {
  fail(ErrorCode::not_found,
       "this Temper was built without CUDA; to use an NVIDIA GPU, install the CUDA Toolkit and "
       "configure again with -DTEMPER_CUDA=ON");
}

}  // namespace

int get_gpu_count() { throw_cuda_not_built(); }

std::unique_ptr<Driver> open_gpu(int /*ordinal*/, const GpuOptions& /*options*/) {
  throw_cuda_not_built();
}

}  // namespace temper::gpu::cuda
