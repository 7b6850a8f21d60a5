// The interface between the backend and one GPU. cuda/ and sim/ implement it, and fault_injector.h
// wraps it.
//
// A driver is thread-safe, but each stream is used by one thread at a time. Any function that is
// not noexcept may throw Error. The error of queued work may be thrown by a later call on its
// stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "runtime/gpu/properties.h"

namespace temper::gpu {

struct Command;
struct Gemm;

// Opaque handles. Each driver derives its own types from these two.
struct DriverStream {};
class CapturedGraph {
 public:
  virtual ~CapturedGraph() = default;
};

struct DeviceId {
  const void* system;  // GPUs with the same `system` can wait for each other's streams.
  int ordinal;
};

class Driver {
 public:
  // The alignment of every device allocation, in bytes.
  static constexpr size_t kAlignment = 256;

  virtual ~Driver() = default;

  virtual DeviceId get_id() const = 0;
  virtual Properties get_properties() const = 0;
  // Returns whether a launch with `bytes` of shared memory would be accepted.
  virtual bool supports_shared_memory(int bytes) const = 0;
  // Returns whether cuBLASLt is installed and has an algorithm for `gemm`, whose pointers are
  // ignored.
  virtual bool supports_gemm(const Gemm& gemm) const = 0;

  virtual uint64_t get_free_memory() const = 0;
  virtual std::byte* allocate(size_t bytes) = 0;
  virtual void release(std::byte* memory, size_t bytes) noexcept = 0;
  // Allocates page-locked host memory, which asynchronous copies can use without blocking.
  virtual std::byte* allocate_pinned(size_t bytes) = 0;
  virtual void release_pinned(std::byte* memory, size_t bytes) noexcept = 0;

  virtual DriverStream* create_stream() = 0;
  // Waits for the queued work of `stream`, then destroys it.
  virtual void destroy_stream(DriverStream* stream) noexcept = 0;
  // Records an event on `other` and makes `stream` wait for it.
  virtual void wait_for_stream(DriverStream* stream, DriverStream* other) = 0;
  // Waits for the queued work of `stream`. The stream is empty afterwards, even if this throws.
  virtual void synchronize(DriverStream* stream) = 0;

  virtual void upload(DriverStream* stream, std::byte* destination, const std::byte* source,
                      size_t bytes) = 0;
  virtual void download(DriverStream* stream, std::byte* destination, const std::byte* source,
                        size_t bytes) = 0;
  // Returns whether the GPU reports that it can copy directly from GPU `ordinal` of the same
  // system.
  virtual bool enable_peer_access(int ordinal) = 0;
  virtual void copy_from_peer(DriverStream* stream, std::byte* destination, int ordinal,
                              const std::byte* source, size_t bytes) = 0;

  virtual void submit(DriverStream* stream, const Command& command) = 0;
  // Captures `commands` as a graph that can be launched repeatedly on `stream` only. The graph must
  // outlive its launches. Returns null if capture fails; the caller then submits the commands
  // individually.
  virtual std::unique_ptr<CapturedGraph> capture_graph(DriverStream* stream,
                                                       std::span<const Command> commands) = 0;
  virtual void launch_graph(DriverStream* stream, const CapturedGraph& graph) = 0;
};

struct StreamDeleter {
  Driver* driver;
  void operator()(DriverStream* stream) const noexcept { driver->destroy_stream(stream); }
};
using OwnedStream = std::unique_ptr<DriverStream, StreamDeleter>;

inline OwnedStream open_stream(Driver& driver) { return {driver.create_stream(), {&driver}}; }

}  // namespace temper::gpu
