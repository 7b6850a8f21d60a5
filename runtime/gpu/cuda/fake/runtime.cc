#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/gpu/cuda/entry_points.h"
#include "runtime/gpu/cuda/fake/host.h"
#include "runtime/gpu/features.h"

namespace temper::gpu::cuda {
namespace {

// A kernel's function handle is its entry in this table, which decodes the kernel's parameter.
using ParameterReader = kernels::KernelVariant (*)(const void* parameter);
constexpr auto kParameterReaders =
    []<class... Kernels>(std::type_identity<std::variant<Kernels...>>) {
      return std::array<ParameterReader, sizeof...(Kernels)>{[](const void* parameter) {
        return kernels::KernelVariant(*static_cast<const Kernels*>(parameter));
      }...};
    }(std::type_identity<kernels::KernelVariant>());

fake::FakeHost* host_instance = nullptr;
thread_local int current_ordinal = 0;

}  // namespace

EntryPoint get_entry_point(const kernels::KernelVariant& kernel_variant) {
  return {static_cast<const void*>(&kParameterReaders[kernel_variant.index()]),
          std::visit([](const auto& kernel) -> const void* { return &kernel; }, kernel_variant)};
}

namespace fake {

FakeHost::FakeHost(const std::vector<std::string_view>& gpu_names) {
  std::vector<sim::DeviceModel> models;
  for (const std::string_view name : gpu_names) {
    sim::DeviceModel& device_model = models.emplace_back(sim::find_device_model(name).value());
    device_model.compiled_capability = std::min(device_model.compiled_capability, Capability{9, 0});
  }
  gpus = sim::open_simulated_drivers(std::move(models), 1);
  host_instance = this;
  current_ordinal = 0;
}

FakeHost::~FakeHost() { host_instance = nullptr; }

FakeHost& FakeHost::get_instance() { return *host_instance; }

int FakeHost::get_current_device() { return current_ordinal; }

cudaError_t FakeHost::run_api_call(std::string_view function,
                                   const std::function<cudaError_t()>& body) {
  ++call_counts[std::string(function)];
  if (before_call) before_call(function);
  if (const auto found = error_by_function.find(function); found != error_by_function.end())
    return found->second;
  if (sticky_error != cudaSuccess) return sticky_error;
  try {
    return body();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::out_of_memory) return cudaErrorMemoryAllocation;
    reject_call(error.what());
    return sticky_error = cudaErrorIllegalAddress;
  }
}

cudaError_t FakeHost::reject_call(std::string rule) {
  violations.push_back(std::move(rule));
  return cudaErrorInvalidValue;
}

Driver& FakeHost::activate_current_gpu() {
  initialized_gpus.insert(current_ordinal);
  return *gpus[current_ordinal];
}

cudaError_t FakeHost::submit(cudaStream_t stream, const Command& command) {
  if (stream->device != current_ordinal) return reject_call("the stream's GPU must be current");
  if (stream->is_invalidated) return cudaErrorStreamCaptureInvalidated;
  if (stream->capture) {
    stream->capture->push_back(command);
  } else {
    activate_current_gpu().submit(stream->queue.get(), command);
  }
  return cudaSuccess;
}

void FakeHost::invalidate_captures(int device) {
  for (cudaStream_t stream : streams) {
    if (stream->device == device && stream->capture) stream->is_invalidated = true;
  }
}

}  // namespace fake
}  // namespace temper::gpu::cuda

using namespace temper::gpu;
using namespace temper::gpu::cuda::fake;

// An event is modelled as its own queue, which waits for the recorded stream.
struct CUevent_st : CUstream_st {};
struct CUgraph_st {
  std::vector<Command> commands;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

// Initializes the current GPU and runs `body`. Returns its status, or cudaSuccess if it returns
// void.
template <class Body>
cudaError_t run_device_call(Body body, std::string_view function = __builtin_FUNCTION()) {
  FakeHost& host = FakeHost::get_instance();
  return host.run_api_call(function, [&] {
    host.activate_current_gpu();
    if constexpr (std::is_void_v<decltype(body(host))>) {
      body(host);
      return cudaSuccess;
    } else {
      return body(host);
    }
  });
}

// Runs `body` for a function that only queries the machine and initializes no GPU.
template <class Body>
cudaError_t run_query(Body body, std::string_view function = __builtin_FUNCTION()) {
  return FakeHost::get_instance().run_api_call(function, [&] {
    body(FakeHost::get_instance());
    return cudaSuccess;
  });
}

// Runs `body` for a copy or a wait on `stream`. The driver never captures these in a graph.
template <class Body>
cudaError_t run_stream_call(cudaStream_t stream, Body body,
                            std::string_view function = __builtin_FUNCTION()) {
  const auto checked_body = [&](FakeHost& host) {
    if (stream->capture) return host.reject_call("only launches and fills are captured");
    body(*host.gpus[stream->device], stream->queue.get());
    return cudaSuccess;
  };
  return run_device_call(checked_body, function);
}

std::byte* to_byte_pointer(const void* pointer) {
  return static_cast<std::byte*>(const_cast<void*>(pointer));
}

int64_t get_attribute(const Properties& properties, cudaDeviceAttr name) {
  switch (name) {
    case cudaDevAttrComputeCapabilityMajor: return properties.capability.major;
    case cudaDevAttrComputeCapabilityMinor: return properties.capability.minor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return Features::kGuaranteedSharedBytes;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return properties.capability.major < 7 ? 0 : properties.max_shared_bytes;
    case cudaDevAttrMultiProcessorCount: return properties.multiprocessor_count;
    case cudaDevAttrWarpSize: return properties.warp_size;
    case cudaDevAttrMaxThreadsPerBlock: return properties.threads_per_block;
    default:
      return FakeHost::get_instance().reject_call("the fake does not implement this attribute");
  }
}

}  // namespace

cudaError_t cudaGetLastError() { return FakeHost::get_instance().sticky_error; }
const char* cudaGetErrorName(cudaError_t /*error*/) { return "cudaError"; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "the call failed"; }

cudaError_t cudaDriverGetVersion(int* version) {
  return run_query([&](FakeHost& host) { *version = host.driver_version; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (FakeHost::get_instance().driver_version / 1000 < CUDART_VERSION / 1000)
    return cudaErrorInsufficientDriver;
  if (FakeHost::get_instance().gpus.empty()) return cudaErrorNoDevice;
  return run_query([&](FakeHost& host) { *count = static_cast<int>(host.gpus.size()); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return run_query([&](FakeHost& host) {
    *properties = {};
    host.gpus[device]->get_properties().model.copy(properties->name, sizeof(properties->name) - 1);
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  return run_query([&](FakeHost& host) {
    *value = static_cast<int>(get_attribute(host.gpus[device]->get_properties(), name));
  });
}

cudaError_t cudaSetDevice(int device) {
  cuda::current_ordinal = device;
  return run_device_call([](FakeHost&) {});
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  return run_query(
      [&](FakeHost& host) { *can_access = host.has_peer_access && device != peer ? 1 : 0; });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return run_device_call([&](FakeHost& host) {
    if (!host.has_peer_access || peer == FakeHost::get_current_device() || flags != 0)
      return host.reject_call("peer access requires a GPU that can be a peer");
    const bool is_new = host.peers.emplace(FakeHost::get_current_device(), peer).second;
    return is_new ? cudaSuccess : cudaErrorPeerAccessAlreadyEnabled;
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return run_device_call([&](FakeHost& host) {
    *free = host.activate_current_gpu().get_free_memory();
    *total = host.activate_current_gpu().get_properties().memory_bytes;
  });
}

cudaError_t cudaMalloc(void** memory, size_t size) {
  return run_device_call([&](FakeHost& host) {
    *memory = host.activate_current_gpu().allocate(size);
    host.allocations[*memory] = {FakeHost::get_current_device(), size};
  });
}

cudaError_t cudaFree(void* memory) {
  return run_device_call([&](FakeHost& host) {
    const auto [device, size] = host.allocations.extract(memory).mapped();
    host.gpus[device]->release(to_byte_pointer(memory), size);
  });
}

cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned /*flags*/) {
  return run_device_call([&](FakeHost& host) {
    *memory = std::malloc(size);
    ++host.live_object_count;
  });
}

// Pinned memory and handles are released even after a sticky error, so that no test leaks.
cudaError_t cudaFreeHost(void* memory) {
  --FakeHost::get_instance().live_object_count;
  std::free(memory);
  return run_device_call([](FakeHost&) {});
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return run_device_call([&](FakeHost& host) {
    if (flags != cudaStreamNonBlocking) host.reject_call("a captured stream must be non-blocking");
    *stream = create_handle(
        CUstream_st{FakeHost::get_current_device(), open_stream(host.activate_current_gpu())});
    host.streams.insert(*stream);
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  FakeHost::get_instance().streams.erase(stream);
  destroy_handle(stream);
  return run_device_call([](FakeHost&) {});
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream == cudaStreamPerThread) return run_device_call([](FakeHost&) {});
  if (stream->capture) {
    stream->is_invalidated = true;
    return cudaErrorStreamCaptureUnsupported;
  }
  // A sticky error leaves no work queued either.
  if (FakeHost::get_instance().sticky_error != cudaSuccess)
    stream->queue = open_stream(*FakeHost::get_instance().gpus[stream->device]);
  return run_device_call(
      [&](FakeHost& host) { host.gpus[stream->device]->synchronize(stream->queue.get()); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return run_device_call([&](FakeHost& host) {
    *event = create_handle(
        CUevent_st{{FakeHost::get_current_device(), open_stream(host.activate_current_gpu())}});
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  destroy_handle(event);
  return run_device_call([](FakeHost&) {});
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->device != stream->device)
    return FakeHost::get_instance().reject_call("an event must be on its stream's GPU");
  return run_stream_call(stream, [&](Driver& driver, DriverStream* queue) {
    driver.wait_for_stream(event->queue.get(), queue);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return run_stream_call(stream, [&](Driver& driver, DriverStream* queue) {
    driver.wait_for_stream(queue, event->queue.get());
  });
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t count,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  return run_stream_call(stream, [&](Driver& driver, DriverStream* queue) {
    if (kind == cudaMemcpyHostToDevice)
      return driver.upload(queue, to_byte_pointer(destination), to_byte_pointer(source), count);
    driver.download(queue, to_byte_pointer(destination), to_byte_pointer(source), count);
  });
}

cudaError_t cudaMemcpyPeerAsync(void* destination, int destination_device, const void* source,
                                int source_device, size_t count, cudaStream_t stream) {
  if (destination_device != stream->device)
    return FakeHost::get_instance().reject_call("a copy must use a destination stream");
  return run_stream_call(stream, [&](Driver& driver, DriverStream* queue) {
    driver.copy_from_peer(queue, to_byte_pointer(destination), source_device,
                          to_byte_pointer(source), count);
  });
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t count, cudaStream_t stream) {
  return run_device_call([&](FakeHost& host) {
    return host.submit(
        stream,
        {Fill{to_byte_pointer(destination), static_cast<std::byte>(value), count}, "a fill"});
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  return run_device_call([&](FakeHost& host) {
    attributes->ptxVersion =
        host.activate_current_gpu().get_properties().compiled_capability.get_sm_version();
    const bool has_code = !host.gpus_without_code.contains(FakeHost::get_current_device());
    return has_code ? cudaSuccess : cudaErrorNoKernelImageForDevice;
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute name, int value) {
  return run_device_call([&](FakeHost& host) {
    if (name != cudaFuncAttributeMaxDynamicSharedMemorySize ||
        !host.activate_current_gpu().supports_shared_memory(value))
      return host.reject_call("the shared memory opt-in exceeds the GPU's limit");
    host.shared_limits[{FakeHost::get_current_device(), function}] = value;
    return cudaSuccess;
  });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** parameters) {
  return run_device_call([&](FakeHost& host) {
    if (config->numAttrs > 0) {
      if (host.activate_current_gpu().get_properties().compiled_capability < Capability{9, 0})
        return host.reject_call("overlapping launches require code that waits, from sm_90 on");
      ++host.overlapping_launch_count;
    }
    cudaStream_t stream = config->stream;
    const KernelLaunch launch{
        {config->gridDim.x, static_cast<int>(config->blockDim.x),
         static_cast<int>(config->dynamicSmemBytes)},
        (*static_cast<const cuda::ParameterReader*>(function))(parameters[0])};
    const auto limit = host.shared_limits.try_emplace({FakeHost::get_current_device(), function},
                                                      Features::kGuaranteedSharedBytes);
    if (launch.grid.shared_bytes > limit.first->second)
      return host.reject_call("shared memory above 48 KiB requires an opt-in on each GPU");
    if (stream != cudaStreamPerThread) return host.submit(stream, {launch, "a launch"});
    CUstream_st per_thread_stream{FakeHost::get_current_device(),
                                  open_stream(host.activate_current_gpu())};
    return host.submit(&per_thread_stream, {launch, "a launch"});
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return run_device_call([&](FakeHost& host) {
    if (stream->capture) host.reject_call("the stream is already capturing");
    stream->capture.emplace();
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return run_device_call([&](FakeHost&) {
    CUgraph_st captured{std::exchange(stream->capture, std::nullopt).value()};
    if (std::exchange(stream->is_invalidated, false)) return cudaErrorStreamCaptureInvalidated;
    *graph = create_handle(std::move(captured));
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return run_device_call([&](FakeHost&) { *executable = create_handle(CUgraphExec_st{*graph}); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return run_device_call([&](FakeHost& host) {
    for (const Command& command : executable->commands) host.submit(stream, command);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  destroy_handle(graph);
  return run_device_call([](FakeHost&) {});
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  destroy_handle(executable);
  return run_device_call([](FakeHost&) {});
}
