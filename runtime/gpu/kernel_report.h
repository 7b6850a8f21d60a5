// Reports which kernel a GPU selects for each kind of matmul, why, and how fast each applicable
// kernel is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "runtime/gpu/gpu_device.h"

namespace temper::gpu {

struct SampleMatmul {
  std::string type;
  // "MxKxN", as in "32x32x32", after the batch count if there is one. For attention, it is
  // "attention" and the tokens, heads and head dimension.
  std::string shape;
  KernelRequest request;
};

// Returns a dot of each type and precision and a quantized matmul, with M = N = K = `size`,
// followed by products of the same weights with 32 tokens and with one. `size` is a multiple of
// 256.
std::vector<SampleMatmul> make_sample_matmuls(int64_t size);
// Returns the same dots at a size below the threshold for cuBLASLt.
std::vector<SampleMatmul> make_small_sample_dots();
// Returns the other requests whose kernel depends on the GPU: a batch of small ragged dots in each
// type and precision, and a prompt's products with float weights and its attention.
std::vector<SampleMatmul> make_batch_samples(int64_t size);
// Returns requests on both sides of each size in thresholds.h.
std::vector<SampleMatmul> make_threshold_samples(int64_t size);

// Returns bytes that input `index` of the sample `request` consists of, if they are repeated:
// pseudorandom normal numbers in every type, or the page table and causal ranges of attention.
std::vector<std::byte> make_input_pattern(const KernelRequest& request, size_t index);
// Returns the size of input `index` of `request` in GPU memory.
size_t get_input_bytes(const KernelRequest& request, size_t index);

// Returns the next preferred kernel for `request` and the feature that `device` is missing for it:
// "dot_mma_tf32 requires ampere_mma".
std::string explain_selection(const GpuDevice& device, const KernelRequest& request);

struct KernelTiming {
  std::string kernel;
  double seconds;  // Per launch.
  double operations_per_second;
};

// Times every applicable kernel for `request` in order of preference, then those that only a
// threshold excludes, and cuBLASLt if it is not among them.
std::vector<KernelTiming> benchmark_kernels(GpuDevice& device, const KernelRequest& request);

}  // namespace temper::gpu
