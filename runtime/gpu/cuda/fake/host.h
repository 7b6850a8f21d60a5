// For tests: simulated GPUs behind the C functions of the CUDA runtime and cuBLASLt, so that the
// CUDA driver runs without a GPU. The functions enforce the rules of NVIDIA's manuals and record
// each violation. This tests the driver against those rules, not against hardware.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/gpu/command.h"
#include "runtime/gpu/sim/sim_driver.h"

// What a cudaStream_t points to.
struct CUstream_st {
  int device;
  temper::gpu::OwnedStream queue;
  std::optional<std::vector<temper::gpu::Command>> capture;
  bool is_invalidated = false;
};

namespace temper::gpu::cuda::fake {

// The state of the fake machine. The C functions take no context, so they use the single instance.
// Not thread-safe.
struct FakeHost {
  explicit FakeHost(const std::vector<std::string_view>& gpu_names);
  FakeHost(const FakeHost&) = delete;
  ~FakeHost();

  static FakeHost& get_instance();
  static int get_current_device();

  // Runs `body` as the C function `function`. An Error from the simulator is recorded as a
  // violation and becomes a sticky error.
  cudaError_t run_api_call(std::string_view function, const std::function<cudaError_t()>& body);
  // Records a violation of `rule` and returns cudaErrorInvalidValue.
  cudaError_t reject_call(std::string rule);
  // Returns the calling thread's current GPU and marks it as initialized.
  Driver& activate_current_gpu();
  cudaError_t submit(cudaStream_t stream, const Command& command);
  void invalidate_captures(int device);

  std::vector<std::unique_ptr<Driver>> gpus;
  int driver_version = CUDART_VERSION;
  std::set<int> gpus_without_code;
  bool has_peer_access = true;
  std::map<std::string, cudaError_t, std::less<>> error_by_function;
  std::function<void(std::string_view function)> before_call;
  cudaError_t sticky_error = cudaSuccess;

  std::vector<std::string> violations;
  std::map<std::string, int, std::less<>> call_counts;
  std::set<int> initialized_gpus;
  int live_object_count = 0;
  int overlapping_launch_count = 0;

  std::set<cudaStream_t> streams;
  std::map<void*, std::pair<int, size_t>> allocations;       // The GPU ordinal and the size.
  std::map<std::pair<int, const void*>, int> shared_limits;  // By GPU and kernel.
  std::set<std::pair<int, int>> peers;
};

// Handles are counted, so that tests detect leaks.
template <class T>
T* create_handle(T object) {
  ++FakeHost::get_instance().live_object_count;
  return new T(std::move(object));
}

template <class T>
void destroy_handle(T* object) {
  --FakeHost::get_instance().live_object_count;
  delete object;
}

}  // namespace temper::gpu::cuda::fake
