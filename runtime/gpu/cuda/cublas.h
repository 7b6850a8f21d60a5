// cuBLASLt, loaded at run time. Temper's own kernels are used where it is not installed.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "runtime/gpu/command.h"

namespace temper::gpu::cuda {

// Thread-safe. The GPU that was current in open() must be current in every call and at destruction,
// which synchronizes the device.
class Cublas {
 public:
  // Returns null if the library is missing or fails to initialize.
  static std::unique_ptr<Cublas> open();

  virtual ~Cublas() = default;

  virtual bool has_algorithm(const Gemm& gemm) const = 0;
  virtual void run(const Gemm& gemm, cudaStream_t stream) const = 0;
};

}  // namespace temper::gpu::cuda
