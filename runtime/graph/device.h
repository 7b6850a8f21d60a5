// The scheduler's interface to a device. The CPU and GPU backends implement it.
//
// Every function may throw Error. After any code except `device_lost`, the object is still usable
// and has leaked nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/graph/op.h"

namespace temper {

// An address in one device's memory. Only the host device's may be dereferenced.
using DevicePointer = std::byte*;

// Describes one computation, without its data. The op is never a leaf or a view, the layouts have
// passed its shape rule, and the output is contiguous and not empty. Inputs may be empty.
struct KernelRequest {
  Op op;
  Attributes attributes;
  Precision precision = Precision::ieee;  // The lowest precision permitted.
  std::vector<Layout> inputs;
  Layout output;
  bool reads_packed_weights = false;  // Whether the matrix of a `linear` or `gather` is `weights`.
};

// How a `linear` or `attention` kernel rounds its operands for tensor cores. An operand that
// already has the 16-bit type is unchanged, and sums stay in f32. No other op may round.
enum class OperandRounding : uint8_t {
  none,
  // Each row is divided by a power of two, and rounded to the nearest f16. The divisor is 1 if the
  // row's largest finite magnitude is in [2^-10, 2^15), and otherwise brings it into [2^14, 2^15).
  // `attention` treats each query so. It rounds keys, values and softmax terms with no divisor, and
  // computes in IEEE f32 where that overflows.
  scaled_f16,
  // Each value becomes the sum of two bf16 terms, which keep its first 16 significant bits.
  bf16_pair,
};

struct KernelInfo {
  std::string name;
  Precision precision = Precision::ieee;  // The precision that the kernel uses.
  bool uses_tensor_cores = false;         // Tensor cores truncate sums instead of rounding them.
  size_t workspace_bytes = 0;
  // A string literal that distinguishes kernels with the same name. Empty if the name is unique.
  std::string_view family;
  uint32_t launch_count = 1;  // Device launches for one run of the kernel.
  OperandRounding operand_rounding = OperandRounding::none;

  bool operator==(const KernelInfo&) const = default;
};

// The code that a device selected for one KernelRequest. It is immutable and owns no device
// resource, so threads can share it, and any device of the same kind and properties can launch it.
class Kernel {
 public:
  explicit Kernel(KernelInfo info) : info_(std::move(info)) {}
  virtual ~Kernel() = default;

  const KernelInfo& get_info() const { return info_; }

 private:
  KernelInfo info_;
};

struct Fusion;

// The code that a device selected for a Fusion (fusion.h). Each node meets its op's contract.
struct FusedKernel {
  std::unique_ptr<const Kernel> kernel;  // Null if the device has none.
  // Bit i is set if the kernel passes the value of node i through that node's output.
  uint32_t stored_node_mask = 0;
};

// The unfinished packing of one matrix, created by Device::defer_packing(). The device's kernels
// give the same results however much of it is done.
class DeferredPacking {
 public:
  virtual ~DeferredPacking() = default;

  // Packs at least `row_count` more rows, or all remaining rows, and returns their source bytes.
  // `row_count` is positive. No kernel may be reading the matrix.
  virtual std::span<const std::byte> pack_rows(int64_t row_count) = 0;
  virtual bool is_complete() const = 0;
};

// Each pointer addresses the tensor's first element: an aligned address plus its Layout's offset.
// The pointer of an empty tensor may be null. Output and workspace are uninitialized.
struct Operands {
  std::span<const DevicePointer> inputs;
  DevicePointer output = nullptr;
  DevicePointer workspace = nullptr;
  const DeferredPacking* deferred_packing = nullptr;  // Of the `weights` input, if any.
};

class Device;

// An in-order work queue. Work may run after the call returns, so all memory passed to it,
// including host memory, must stay valid until synchronize(). Used by one thread at a time. Sizes
// are never 0. The destructor waits for queued work.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual void launch(const Kernel& kernel, const Operands& operands) = 0;
  // Launches a FusedKernel with the operands of each of its nodes, which all have one workspace. A
  // value that is neither read later nor in `stored_node_mask` has a null pointer, except in a
  // traced run. The kernel stores each value whose pointer is not null, which changes no result.
  virtual void launch_fused(const Kernel& kernel, std::span<const Operands> nodes) = 0;
  virtual void upload(DevicePointer to, const std::byte* from, size_t bytes) = 0;
  virtual void download(std::byte* to, DevicePointer from, size_t bytes) = 0;
  // Requires can_copy_from(source).
  virtual void copy_from_peer(DevicePointer to, Device& source, DevicePointer from,
                              size_t bytes) = 0;
  virtual void fill(DevicePointer to, std::byte value, size_t bytes) = 0;

  // Makes later work on this stream wait for the work now queued on `other`, which may belong to
  // any device. other.synchronize() is always a valid implementation.
  virtual void wait_for(Stream& other) = 0;
  // When it returns or throws, no queued work accesses memory any more.
  virtual void synchronize() = 0;
};

// Thread-safe. Outlives its streams and its memory.
class Device {
 public:
  virtual ~Device() = default;

  // Returns the name used in messages: "cpu", "gpu 3 (simulated 6.1)".
  virtual std::string get_name() const = 0;

  // Returns the alignment of every allocation and planned tensor, a power of two.
  virtual size_t get_alignment() const = 0;
  // Returns the number of bytes that can still be allocated.
  virtual uint64_t get_available_memory() const = 0;
  // Allocates exactly `bytes` (never 0) of uninitialized memory. Throws `out_of_memory`.
  virtual DevicePointer allocate(size_t bytes) = 0;
  // No queued work may still use the memory.
  virtual void release(DevicePointer memory, size_t bytes) noexcept = 0;

  // Selects a kernel for `request`. Every device has a kernel for every request, and the kernel's
  // result depends only on its inputs.
  virtual std::unique_ptr<const Kernel> prepare(const KernelRequest& request) const = 0;
  // Selects a kernel that computes all nodes of `fusion`, if the device has one. If not, the
  // scheduler requests fewer nodes.
  virtual FusedKernel prepare_fused(const Fusion& /*fusion*/) const { return {}; }
  // Returns each token count above which prepare() switches to another kernel. A smaller batch may
  // need more workspace than a larger one, so a model reserves memory for each.
  virtual std::vector<int64_t> get_batch_thresholds() const { return {}; }
  virtual std::unique_ptr<Stream> open_stream() = 0;
  // Returns whether peer copies from the GPU `source` work. If not, copies are staged through the
  // host.
  virtual bool can_copy_from(Device& source) = 0;

  // pack_weights() converts a non-empty `matrix` from row-major blocks at `rows`, a host address
  // with any alignment, to the layout that this device's kernels read. It is synchronous, and
  // writes get_packed_bytes() bytes to `to`.
  virtual size_t get_packed_bytes(const TensorType& matrix) const = 0;
  virtual void pack_weights(const TensorType& matrix, const std::byte* rows, DevicePointer to) = 0;
  // Like pack_weights(), but a device whose kernels can read `rows` may leave the work to the
  // result. Returns null if it has packed the matrix.
  virtual std::unique_ptr<DeferredPacking> defer_packing(const TensorType& matrix,
                                                         const std::byte* rows, DevicePointer to) {
    pack_weights(matrix, rows, to);
    return nullptr;
  }
};

// Owns one allocation, or none if its size is 0.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(Device& device, size_t bytes)
      : memory_(bytes == 0 ? nullptr : device.allocate(bytes), Deleter{&device, bytes}) {}

  DevicePointer get() const { return memory_.get(); }
  size_t size() const { return memory_ ? memory_.get_deleter().bytes : 0; }

 private:
  struct Deleter {
    Device* device;
    size_t bytes;
    void operator()(DevicePointer memory) const noexcept { device->release(memory, bytes); }
  };
  std::unique_ptr<std::byte, Deleter> memory_;
};

}  // namespace temper
