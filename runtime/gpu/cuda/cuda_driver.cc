#include "runtime/gpu/cuda/cuda_driver.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

#include "runtime/base/units.h"
#include "runtime/gpu/cuda/cublas.h"
#include "runtime/gpu/cuda/entry_points.h"
#include "runtime/gpu/cuda/status.h"
#include "runtime/gpu/features.h"

namespace temper::gpu::cuda {
namespace {

// Its address is the `system` of all CUDA GPUs in this process.
constexpr char kSystemId = 0;

// Returns how much of the reported free memory cannot be allocated. Loaded kernels and graphs use
// some, and each allocation is rounded up, which wastes more on GPUs with more memory.
uint64_t get_reserved_bytes(uint64_t total_bytes) { return 256 * kMiB + total_bytes / 64; }

template <auto kDestroy>
struct HandleDeleter {
  void operator()(auto* handle) const noexcept { is_success(kDestroy(handle)); }
};
template <class Handle, auto kDestroy>
using OwnedHandle = std::unique_ptr<std::remove_pointer_t<Handle>, HandleDeleter<kDestroy>>;

struct CudaStream : DriverStream {
  int ordinal = 0;
  OwnedHandle<cudaStream_t, cudaStreamDestroy> stream;
  // A wait captures the event's state at that time, so one event serves all waits.
  OwnedHandle<cudaEvent_t, cudaEventDestroy> event;
};

// The current device is per thread, so every call sets it. Releases do too: on a new thread they
// would otherwise create a context on GPU 0, which may belong to another program.
void set_device(int ordinal) { check_status(cudaSetDevice(ordinal), "selecting a GPU"); }
void set_device_noexcept(int ordinal) noexcept { is_success(cudaSetDevice(ordinal)); }

struct CudaGraph final : CapturedGraph {
  ~CudaGraph() override { set_device_noexcept(ordinal); }

  int ordinal = 0;
  OwnedHandle<cudaGraphExec_t, cudaGraphExecDestroy> graph;
};

cudaStream_t activate_stream(DriverStream* stream) {
  const auto& cuda_stream = static_cast<CudaStream&>(*stream);
  set_device(cuda_stream.ordinal);
  return cuda_stream.stream.get();
}

// If `allows_overlap`, the kernel may start before its predecessors finish, which requires code
// that waits for them. Graphs preserve this from CUDA 12.3 on.
cudaError_t launch_kernel(const KernelLaunch& launch, cudaStream_t stream, bool allows_overlap) {
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(launch.grid.block_count),
                                  .blockDim = static_cast<unsigned>(launch.grid.thread_count),
                                  .dynamicSmemBytes = static_cast<size_t>(launch.grid.shared_bytes),
                                  .stream = stream,
                                  .attrs = &overlap,
                                  .numAttrs = allows_overlap && CUDART_VERSION >= 12030 ? 1U : 0U};
  const EntryPoint entry = get_entry_point(launch.kernel);
  void* parameters[] = {const_cast<void*>(entry.parameter)};
  return cudaLaunchKernelExC(&config, entry.function, parameters);
}

cudaError_t set_max_shared_memory(const kernels::KernelVariant& kernel, int shared_bytes) {
  return cudaFuncSetAttribute(get_entry_point(kernel).function,
                              cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
}

class CudaDriver final : public Driver {
 public:
  CudaDriver(int ordinal, Properties properties, int opt_in_bytes)
      : ordinal_(ordinal), properties_(std::move(properties)), opt_in_bytes_(opt_in_bytes) {}
  ~CudaDriver() override { set_device_noexcept(ordinal_); }

  DeviceId get_id() const override { return {&kSystemId, ordinal_}; }
  Properties get_properties() const override { return properties_; }

  bool supports_shared_memory(int bytes) const override {
    if (bytes <= Features::kGuaranteedSharedBytes) return true;
    set_device(ordinal_);
    return bytes <= opt_in_bytes_ &&
           is_success(set_max_shared_memory(kernels::Probe{}, opt_in_bytes_));
  }

  bool supports_gemm(const Gemm& gemm) const override {
    set_device(ordinal_);
    return get_cublas() != nullptr && get_cublas()->has_algorithm(gemm);
  }

  uint64_t get_free_memory() const override {
    set_device(ordinal_);
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    check_status(cudaMemGetInfo(&free_bytes, &total_bytes), "querying free memory");
    const uint64_t used_bytes = std::min<uint64_t>(used_bytes_, properties_.memory_bytes);
    return std::min(free_bytes - std::min(free_bytes, get_reserved_bytes(total_bytes)),
                    properties_.memory_bytes - used_bytes);
  }

  std::byte* allocate(size_t bytes) override {
    set_device(ordinal_);
    void* memory = nullptr;
    const bool fits = (used_bytes_ += bytes) <= properties_.memory_bytes;
    const cudaError_t status = fits ? cudaMalloc(&memory, bytes) : cudaErrorMemoryAllocation;
    if (!is_success(status)) {
      used_bytes_ -= bytes;
      if (status != cudaErrorMemoryAllocation) check_status(status, "cudaMalloc");
      fail(ErrorCode::out_of_memory, "{} of its {} are free", format_bytes(get_free_memory()),
           format_bytes(properties_.memory_bytes));
    }
    return static_cast<std::byte*>(memory);
  }

  void release(std::byte* memory, size_t bytes) noexcept override {
    set_device_noexcept(ordinal_);
    is_success(cudaFree(memory));
    used_bytes_ -= bytes;
  }

  std::byte* allocate_pinned(size_t bytes) override {
    set_device(ordinal_);
    void* memory = nullptr;
    check_status(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault), "pinning host memory");
    return static_cast<std::byte*>(memory);
  }

  void release_pinned(std::byte* memory, size_t /*bytes*/) noexcept override {
    set_device_noexcept(ordinal_);
    is_success(cudaFreeHost(memory));
  }

  DriverStream* create_stream() override {
    set_device(ordinal_);
    auto cuda_stream = std::make_unique<CudaStream>();
    cuda_stream->ordinal = ordinal_;
    cudaStream_t stream = nullptr;
    check_status(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    cuda_stream->stream.reset(stream);
    cudaEvent_t event = nullptr;
    check_status(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    cuda_stream->event.reset(event);
    return cuda_stream.release();
  }

  // cudaStreamDestroy does not wait.
  void destroy_stream(DriverStream* stream) noexcept override {
    const std::unique_ptr<CudaStream> cuda_stream(static_cast<CudaStream*>(stream));
    set_device_noexcept(ordinal_);
    is_success(cudaStreamSynchronize(cuda_stream->stream.get()));
  }

  void wait_for_stream(DriverStream* stream, DriverStream* other) override {
    cudaEvent_t event = static_cast<CudaStream*>(other)->event.get();
    check_status(cudaEventRecord(event, activate_stream(other)), "recording an event");
    check_status(cudaStreamWaitEvent(activate_stream(stream), event, cudaEventWaitDefault),
                 "waiting for an event");
  }

  void synchronize(DriverStream* stream) override {
    check_status(cudaStreamSynchronize(activate_stream(stream)), properties_.model);
  }

  void upload(DriverStream* stream, std::byte* destination, const std::byte* source,
              size_t bytes) override {
    check_status(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyHostToDevice,
                                 activate_stream(stream)),
                 "an upload");
  }

  void download(DriverStream* stream, std::byte* destination, const std::byte* source,
                size_t bytes) override {
    check_status(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToHost,
                                 activate_stream(stream)),
                 "a download");
  }

  bool enable_peer_access(int ordinal) override {
    if (ordinal == ordinal_) return true;
    set_device(ordinal_);
    int can_access = 0;
    if (!is_success(cudaDeviceCanAccessPeer(&can_access, ordinal_, ordinal)) || can_access == 0)
      return false;
    const cudaError_t status = cudaDeviceEnablePeerAccess(ordinal, 0);
    return is_success(status) || status == cudaErrorPeerAccessAlreadyEnabled;
  }

  void copy_from_peer(DriverStream* stream, std::byte* destination, int ordinal,
                      const std::byte* source, size_t bytes) override {
    check_status(
        cudaMemcpyPeerAsync(destination, ordinal_, source, ordinal, bytes, activate_stream(stream)),
        "a peer copy");
  }

  void submit(DriverStream* stream, const Command& command) override {
    cudaStream_t cuda_stream = activate_stream(stream);
    if (const auto* fill = std::get_if<Fill>(&command.work)) {
      return check_status(cudaMemsetAsync(fill->destination, static_cast<int>(fill->value),
                                          fill->bytes, cuda_stream),
                          command.name);
    }
    if (const auto* gemm = std::get_if<Gemm>(&command.work)) return run_gemm(*gemm, cuda_stream);
    const auto& launch = std::get<KernelLaunch>(command.work);
    // Always set the GPU's maximum, so that one thread cannot lower the limit during another's
    // launch.
    if (launch.grid.shared_bytes > Features::kGuaranteedSharedBytes)
      check_status(set_max_shared_memory(launch.kernel, opt_in_bytes_), command.name);
    const bool allows_overlap = properties_.compiled_capability.get_sm_version() >= 90;
    check_status(launch_kernel(launch, cuda_stream, allows_overlap), command.name);
  }

  // Capture is in relaxed mode, because cuBLASLt and other threads may allocate meanwhile. It is
  // still invalidated when any thread synchronizes the device, as destroying a cuBLASLt handle
  // does. Failures here are therefore not errors: a real error recurs when the commands are
  // submitted.
  std::unique_ptr<CapturedGraph> capture_graph(DriverStream* stream,
                                               std::span<const Command> commands) override {
    auto captured_graph = std::make_unique<CudaGraph>();
    captured_graph->ordinal = ordinal_;
    cudaStream_t cuda_stream = activate_stream(stream);
    if (!is_success(cudaStreamBeginCapture(cuda_stream, cudaStreamCaptureModeRelaxed)))
      return nullptr;
    bool is_complete = true;
    try {
      for (const Command& command : commands) submit(stream, command);
    } catch (const std::exception&) {
      is_complete = false;
    }
    cudaGraph_t captured = nullptr;
    if (!is_success(cudaStreamEndCapture(cuda_stream, &captured))) return nullptr;
    const OwnedHandle<cudaGraph_t, cudaGraphDestroy> graph(captured);
    cudaGraphExec_t executable = nullptr;
    if (!is_complete || !is_success(cudaGraphInstantiateWithFlags(&executable, captured, 0)))
      return nullptr;
    captured_graph->graph.reset(executable);
    return captured_graph;
  }

  void launch_graph(DriverStream* stream, const CapturedGraph& captured_graph) override {
    check_status(cudaGraphLaunch(static_cast<const CudaGraph&>(captured_graph).graph.get(),
                                 activate_stream(stream)),
                 "a graph");
  }

 private:
  void run_gemm(const Gemm& gemm, cudaStream_t cuda_stream) const {
    try {
      if (get_cublas() == nullptr)
        fail(ErrorCode::out_of_memory, "cuBLASLt could not start on {}", properties_.model);
      get_cublas()->run(gemm, cuda_stream);
    } catch (const Error&) {
      // cuBLASLt statuses do not distinguish a lost device from a rejected launch, but the stream's
      // status does.
      check_status(cudaStreamSynchronize(cuda_stream), properties_.model);
      throw;
    }
  }

  // Loads cuBLASLt on first use, because it takes hundreds of megabytes. Returns null if it is
  // unavailable.
  const Cublas* get_cublas() const {
    std::call_once(cublas_opened_, [&] { cublas_ = Cublas::open(); });
    return cublas_.get();
  }

  int ordinal_;
  Properties properties_;
  int opt_in_bytes_;
  std::atomic<uint64_t> used_bytes_ = 0;
  mutable std::once_flag cublas_opened_;
  mutable std::unique_ptr<Cublas> cublas_;
};

void check_usable(cudaError_t status, std::string_view message_prefix) {
  if (is_success(status)) return;
  int driver = 0;
  cudaDriverGetVersion(&driver);
  fail(ErrorCode::not_found, "{}{}", message_prefix, explain_unusable_gpu(status, driver));
}

// Queries GPU `ordinal` and launches a probe kernel on it. Only the first member of cudaDeviceProp
// is read, because its layout differs between releases.
Properties query_properties(int ordinal) {
  std::string message_prefix = fmt::format("GPU {} is not usable: ", ordinal);
  const auto get_attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check_usable(cudaDeviceGetAttribute(&value, name, ordinal), message_prefix);
    return value;
  };
  cudaDeviceProp device_properties{};
  check_usable(cudaGetDeviceProperties(&device_properties, ordinal), message_prefix);
  Properties properties{.model = device_properties.name,
                        .capability = {get_attribute(cudaDevAttrComputeCapabilityMajor),
                                       get_attribute(cudaDevAttrComputeCapabilityMinor)},
                        .max_shared_bytes = get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                        .multiprocessor_count = get_attribute(cudaDevAttrMultiProcessorCount),
                        .warp_size = get_attribute(cudaDevAttrWarpSize),
                        .threads_per_block = get_attribute(cudaDevAttrMaxThreadsPerBlock)};
  // GPUs without shared memory opt-in may report 0.
  if (properties.capability.get_sm_version() < 70)
    properties.max_shared_bytes = get_attribute(cudaDevAttrMaxSharedMemoryPerBlock);

  // With a lane count of 0, the probe executes no instruction that could trap.
  message_prefix = fmt::format("GPU {} ({}, capability {}) is not usable: ", ordinal,
                               properties.model, to_string(properties.capability));
  const KernelLaunch probe{{}, kernels::Probe{}};
  cudaFuncAttributes function_attributes{};
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check_usable(cudaSetDevice(ordinal), message_prefix);
  check_usable(cudaFuncGetAttributes(&function_attributes, get_entry_point(probe.kernel).function),
               message_prefix);
  check_usable(launch_kernel(probe, cudaStreamPerThread, false), message_prefix);
  check_usable(cudaStreamSynchronize(cudaStreamPerThread), message_prefix);
  check_usable(cudaMemGetInfo(&free_bytes, &total_bytes), message_prefix);
  properties.compiled_capability = {function_attributes.ptxVersion / 10,
                                    function_attributes.ptxVersion % 10};
  properties.memory_bytes = total_bytes;
  return properties;
}

}  // namespace

int get_gpu_count() {
  int count = 0;
  check_usable(cudaGetDeviceCount(&count), "");
  if (count == 0) check_usable(cudaErrorNoDevice, "");
  return count;
}

std::unique_ptr<Driver> open_gpu(int ordinal, const GpuOptions& options) {
  if (const int count = get_gpu_count(); ordinal >= count) {
    fail(ErrorCode::not_found, "there is no GPU {}; the ordinals on this machine are 0 to {}",
         ordinal, count - 1);
  }
  Properties properties = query_properties(ordinal);
  const auto opt_in_bytes = static_cast<int>(properties.max_shared_bytes);
  properties.memory_bytes =
      std::min(properties.memory_bytes, options.memory_limit.value_or(UINT64_MAX));
  if (options.capability_limit) {
    if (*options.capability_limit > properties.capability) {
      fail(ErrorCode::not_found, "GPU {} has capability {}, below the requested limit {}", ordinal,
           to_string(properties.capability), to_string(*options.capability_limit));
    }
    properties.model += ", limited to " + to_string(*options.capability_limit);
    properties.capability = *options.capability_limit;
    properties.compiled_capability =
        std::min(properties.compiled_capability, properties.capability);
    properties.max_shared_bytes = Features::kGuaranteedSharedBytes;
  }
  return std::make_unique<CudaDriver>(ordinal, std::move(properties), opt_in_bytes);
}

}  // namespace temper::gpu::cuda
