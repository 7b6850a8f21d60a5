// Blocks run sequentially. Within a block, each warp runs as far as it can before the next one
// starts, which is the largest skew between warps that a GPU could produce. A thread occupies a
// fiber only while it is suspended; a thread that never suspends leaves its fiber to the next lane.
#include "runtime/gpu/sim/thread.h"

#include <algorithm>
#include <array>
#include <bit>
#include <exception>
#include <map>
#include <memory>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/gpu/sim/access_profiler.h"
#include "runtime/gpu/sim/fiber.h"

namespace temper::gpu::sim {
namespace {

using kernels::Intrinsic;
using kernels::kWarpSize;

// GPUs allow 1024, but the entry points declare this launch bound.
constexpr int kMaxThreadCount = kernels::kMaxThreadsPerBlock;
constexpr int64_t kMaxBlockCount = INT32_MAX;

// Thrown in suspended threads to unwind them after another thread has failed.
struct FiberCancelled {};

enum class State : uint8_t { ready, at_warp_instruction, at_barrier, finished };

struct Lane {
  State state;
  Fiber* fiber;
  int wait_id;  // The source line of a barrier, or an Intrinsic.
  Fragments operands;
  std::vector<int> pending_words;  // Of shared memory: the destinations of unfinished cp.async.
};

// Fibers and buffers that a host thread reuses across launches, because creating fibers takes
// system calls. No state carries over between launches.
struct FiberCache {
  std::vector<std::unique_ptr<Fiber>> fibers;
  std::vector<Lane> lanes;
  std::vector<kernels::Vec4<uint32_t>> shared;
  std::vector<ShadowWord> shared_shadow;
  std::vector<bool> is_word_pending;
};

// Lane 8m + r has row r of 8 x 8 matrix m in `left`. Lane 4g + t receives, from each matrix, values
// 2t and 2t + 1 of row g, or of column g if `is_transposed`.
void distribute_matrices(std::span<const Fragments, kWarpSize> lanes, bool is_transposed) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint32_t word = 0;
      for (int half = 0; half < 2; ++half) {
        int row = lane / 4;
        int column = lane % 4 * 2 + half;
        if (is_transposed) std::swap(row, column);
        word |= (lanes[8 * matrix + row].left[column / 2] >> column % 2 * 16 & 0xffffU)
                << 16 * half;
      }
      static_cast<uint32_t*>(lanes[lane].sums)[matrix] = word;
    }
  }
}

void check_instruction_supported(const DeviceModel& device_model, Intrinsic intrinsic) {
  const Instruction instruction = get_instruction(intrinsic);
  if (device_model.compiled_capability.get_sm_version() < instruction.min_sm_version) {
    fail(ErrorCode::internal,
         "illegal instruction: {} requires sm_{}, but the compiled target is sm_{}",
         instruction.ptx, instruction.min_sm_version,
         device_model.compiled_capability.get_sm_version());
  }
}

void check_launch(const DeviceModel& device_model, Grid grid, int min_sm_version) {
  if (grid.block_count < 1 || grid.block_count > kMaxBlockCount || grid.thread_count < 1 ||
      grid.thread_count > kMaxThreadCount) {
    fail(ErrorCode::internal, "invalid launch: {} blocks of {} threads", grid.block_count,
         grid.thread_count);
  }
  if (grid.shared_bytes < 0 || grid.shared_bytes > device_model.get_max_shared_bytes()) {
    fail(ErrorCode::internal, "invalid launch: {} bytes of shared memory, but the limit is {}",
         grid.shared_bytes, device_model.get_max_shared_bytes());
  }
  if (min_sm_version > device_model.compiled_capability.get_sm_version()) {
    fail(ErrorCode::internal,
         "the compiled target is sm_{}, which has no code for a kernel of sm_{}",
         device_model.compiled_capability.get_sm_version(), min_sm_version);
  }
}

}  // namespace

class Block {
 public:
  Block(LaunchContext& context, Grid grid, KernelBody body, const void* kernel, FiberCache& cache)
      : context_(context), grid_(grid), body_(body), kernel_(kernel), cache_(cache) {
    cache.lanes.resize(std::max<size_t>(cache.lanes.size(), grid.thread_count));
    const size_t vec4_count = divide_rounding_up(grid.shared_bytes, 16);
    cache.shared.resize(std::max(cache.shared.size(), vec4_count));
    cache.shared_shadow.assign(vec4_count * 4, {});
    cache.is_word_pending.assign(vec4_count * 4, false);
  }

  void run(int index) {
    index_ = index;
    next_thread_ = 0;
    used_fiber_count_ = 0;
    context_.accessor.block_start = next_time_ =
        std::max(next_time_, context_.accessor.operation_start);
    try {
      do {
        context_.accessor.phase_start = next_time_;
        next_time_ += grid_.thread_count;
        for (int first = 0; first < grid_.thread_count; first += kWarpSize) run_warp(first);
      } while (pass_barrier());
      if (context_.profiler != nullptr) context_.profiler->finish_block();
    } catch (...) {
      cancel_threads();
      finish();
      throw;
    }
    finish();
  }

 private:
  friend class Thread;

  void finish() {
    context_.accessor.time = next_time_;
    context_.accessor.acquired = {};
    acquired_.clear();
  }

  // Records that this block has arrived at `counter`. The last block acquires the work of all.
  void record_arrival(const int32_t* counter, bool is_last) {
    std::vector<TimeInterval>& arrivals = arrivals_by_counter_[counter];
    arrivals.push_back({context_.accessor.block_start, next_time_});
    is_last_arrival_ = is_last;
    if (!is_last) return;
    acquired_.insert(acquired_.end(), arrivals.begin(), arrivals.end());
    context_.accessor.acquired = acquired_;
    arrivals_by_counter_.erase(counter);
  }

  std::span<Lane> get_lanes(int first, int end) const {
    return std::span(cache_.lanes).subspan(first, end - first);
  }

  // Runs the warp that starts at thread `first` until each lane has finished or is at a barrier.
  void run_warp(int first) {
    warp_end_ = std::min(first + kWarpSize, grid_.thread_count);
    while (next_thread_ < warp_end_) start_threads();
    do {
      for (int index = first; index < warp_end_; ++index) {
        if (cache_.lanes[index].state == State::ready) resume(index);
      }
    } while (run_warp_instruction(get_lanes(first, warp_end_)));
  }

  void start_threads() {
    if (used_fiber_count_ == cache_.fibers.size())
      cache_.fibers.push_back(std::make_unique<Fiber>());
    const Fiber::Task task = [](Fiber& fiber, void* block) noexcept {
      static_cast<Block*>(block)->run_new_threads(fiber);
    };
    cache_.fibers[used_fiber_count_]->start(task, this);
    if (cache_.lanes[next_thread_ - 1].state != State::finished) ++used_fiber_count_;
    if (error_) std::rethrow_exception(error_);
  }

  // Runs unstarted lanes of the current warp on `fiber`. If one suspends, the remaining lanes start
  // on other fibers.
  void run_new_threads(Fiber& fiber) noexcept {
    do {
      const int index = next_thread_++;
      Lane& lane = cache_.lanes[index];
      lane.fiber = &fiber;
      lane.pending_words.clear();
      context_.accessor.time = context_.accessor.phase_start + index;
      try {
        Thread thread(*this, index);
        body_(kernel_, thread);
        // Otherwise the next kernel's wait would not cover this kernel's predecessors.
        if (thread.is_before_dependency_wait_) {
          fail(ErrorCode::internal, "the thread finished without its dependency wait");
        }
        if (!lane.pending_words.empty()) {
          fail(ErrorCode::internal, "the thread finished without its cp.async wait");
        }
      } catch (...) {
        if (!error_) error_ = add_thread_to_error(index);
      }
      lane.state = State::finished;
    } while (!error_ && next_thread_ < warp_end_);
  }

  // Returns the current exception with the index of `thread` and of the block added to its message.
  std::exception_ptr add_thread_to_error(int thread) const noexcept {
    try {
      try {
        throw;
      } catch (const Error& error) {
        fail(error.code(), "thread {} of block {}: {}", thread, index_, error.what());
      }
    } catch (...) {
      return std::current_exception();
    }
  }

  void resume(int index) {
    context_.accessor.time = context_.accessor.phase_start + index;
    cache_.lanes[index].fiber->resume();
    if (error_) std::rethrow_exception(error_);
  }

  // Executes the warp-level instruction that the lanes of `warp` wait at. Returns false if there is
  // none.
  bool run_warp_instruction(std::span<Lane> warp) const {
    const auto waiting = std::ranges::find(warp, State::at_warp_instruction, &Lane::state);
    if (waiting == warp.end()) return false;
    const auto intrinsic = static_cast<Intrinsic>(waiting->wait_id);
    std::array<Fragments, kWarpSize> operands{};
    size_t arrived_count = 0;
    for (const Lane& lane : warp) {
      if (lane.state == waiting->state && lane.wait_id == waiting->wait_id)
        operands[arrived_count++] = lane.operands;
    }
    if (arrived_count != kWarpSize) {
      fail(ErrorCode::internal, "a divergent warp in block {}: only {} lanes reach {}", index_,
           arrived_count, get_instruction(intrinsic).ptx);
    }
    check_instruction_supported(context_.device_model, intrinsic);
    if (intrinsic == Intrinsic::shuffle) {
      for (uint32_t lane = 0; lane < kWarpSize; ++lane) {
        *static_cast<uint32_t*>(operands[lane].sums) =
            *operands[(lane ^ *operands[lane].right) % kWarpSize].left;
      }
    } else if (intrinsic == Intrinsic::load_matrices ||
               intrinsic == Intrinsic::load_transposed_matrices) {
      distribute_matrices(operands, intrinsic == Intrinsic::load_transposed_matrices);
    } else {
      run_mma(static_cast<kernels::MmaId>(intrinsic), context_.device_model.capability, operands);
    }
    for (Lane& lane : warp) lane.state = State::ready;
    return true;
  }

  // Releases the threads that wait at a barrier. Returns false if the block has finished.
  bool pass_barrier() const {
    if (used_fiber_count_ == 0) return false;
    const std::span<Lane> block_lanes = get_lanes(0, grid_.thread_count);
    const auto waiting = std::ranges::find(block_lanes, State::at_barrier, &Lane::state);
    if (waiting == block_lanes.end()) return false;
    const auto arrived_count = std::ranges::count_if(block_lanes, [&](const Lane& lane) {
      return lane.state == State::at_barrier && lane.wait_id == waiting->wait_id;
    });
    if (arrived_count != grid_.thread_count) {
      fail(ErrorCode::internal,
           "a divergent barrier in block {}: only {} of {} threads reach line {}", index_,
           arrived_count, grid_.thread_count, waiting->wait_id);
    }
    for (Lane& lane : block_lanes) lane.state = State::ready;
    return true;
  }

  void cancel_threads() {
    if (!error_) error_ = std::current_exception();
    for (Lane& lane : get_lanes(0, next_thread_)) {
      if (lane.state != State::finished) lane.fiber->resume();
    }
  }

  // Suspends thread `index` in `state`. Must be called on that thread's fiber.
  void suspend_thread(int index, State state, int wait_id) {
    Lane& lane = cache_.lanes[index];
    lane.state = state;
    lane.wait_id = wait_id;
    lane.fiber->yield();
    if (error_) throw FiberCancelled();
  }

  LaunchContext& context_;
  Grid grid_;
  KernelBody body_;
  const void* kernel_;
  FiberCache& cache_;

  int index_ = 0;
  int next_thread_ = 0;  // The first that has not started.
  int warp_end_ = 0;
  size_t used_fiber_count_ = 0;
  uint64_t next_time_ = 0;
  std::exception_ptr error_;

  std::map<const int32_t*, std::vector<TimeInterval>> arrivals_by_counter_;
  std::vector<TimeInterval> acquired_;
  bool is_last_arrival_ = false;
};

Thread::Thread(Block& block, int index)
    : block_(block),
      index_(index),
      thread_count_(block.grid_.thread_count),
      block_index_(block.index_),
      block_count_(static_cast<int>(block.grid_.block_count)) {}

void* Thread::access_global(const void* pointer, size_t bytes, size_t alignment, Access access) {
  if ((std::bit_cast<uintptr_t>(pointer) & (alignment - 1)) != 0) {
    fail(ErrorCode::internal, "misaligned address: {} is not a multiple of {}", pointer, alignment);
  }
  LaunchContext& context = block_.context_;
  if (context.profiler != nullptr && access == Access::read) {
    context.profiler->record_global_load(index_, pointer, bytes, alignment);
  }
  context.accessor.is_before_dependency_wait = is_before_dependency_wait_;
  return context.memory.access_bytes(context.accessor, context.ordinal, pointer, bytes, access);
}

void Thread::prefetch(const void* pointer, int bytes) const {
  if (bytes <= 0 || (std::bit_cast<uintptr_t>(pointer) | bytes) % 16 != 0) {
    fail(ErrorCode::internal, "misaligned address: a prefetch of {} bytes at {}", bytes, pointer);
  }
  block_.context_.memory.check_range(block_.context_.ordinal, pointer, bytes);
}

void* Thread::access_shared(int start, int size, int index, int element_bytes, int count,
                            Access access) {
  if (index < 0 || index > size - count) {
    fail(ErrorCode::internal, "out of bounds: element {} of a shared array of {}", index, size);
  }
  const int first = start + index * element_bytes;
  const int end = first + count * element_bytes;
  if (end > block_.grid_.shared_bytes) {
    fail(ErrorCode::internal, "out of bounds: byte {} of {} of shared memory", end - 1,
         block_.grid_.shared_bytes);
  }
  if (count > 1 && first % (end - first) != 0) {
    fail(ErrorCode::internal, "misaligned address: {} bytes at byte {} of shared memory",
         end - first, first);
  }
  if (AccessProfiler* profiler = block_.context_.profiler) {
    profiler->record_shared_access(index_, start, first, end - first, access == Access::write);
  }
  record_shared_access(first, end, access);
  return reinterpret_cast<std::byte*>(block_.cache_.shared.data()) + first;
}

void Thread::record_shared_access(int first, int end, Access access) {
  const AccessContext& accessor = block_.context_.accessor;
  if (!accessor.detects_races) return;
  for (int offset = first; offset < end; offset += 4) {
    if (block_.cache_.is_word_pending[offset / 4]) {
      fail(ErrorCode::internal, "a {} of byte {} of shared memory before its cp.async wait",
           access == Access::read ? "read" : "write", offset);
    }
    ShadowWord& word = block_.cache_.shared_shadow[offset / 4];
    if (word.write.time < accessor.block_start) {
      if (access == Access::read)
        fail(ErrorCode::internal, "a read of unwritten shared memory, at byte {}", offset);
      word = {};
    }
    if (const AccessEpoch* other = accessor.record_access(word, 0xf, access)) {
      fail(ErrorCode::internal, "a race in shared memory: byte {} is also used by {}", offset,
           accessor.describe_conflict(*other));
    }
  }
}

void Thread::start_copy(SharedArray<uint32_t> array, int index, const uint32_t* words, int count) {
  check_instruction_supported(block_.context_.device_model,
                              count == 1 ? Intrinsic::copy_async_4 : Intrinsic::copy_async_16);
  auto* destination = static_cast<uint32_t*>(
      access_shared(array.offset, array.size, index, sizeof(uint32_t), count, Access::write));
  for (int i = 0; i < count; ++i) {
    destination[i] = words == nullptr ? 0 : words[i];
    const int word = array.offset / 4 + index + i;
    block_.cache_.is_word_pending[word] = true;
    block_.cache_.lanes[index_].pending_words.push_back(word);
  }
}

// The copies count as written now, so a barrier between a copy and its wait does not publish them.
void Thread::wait_for_copies() {
  std::vector<int>& pending_words = block_.cache_.lanes[index_].pending_words;
  for (const int word : pending_words) {
    block_.cache_.is_word_pending[word] = false;
    record_shared_access(4 * word, 4 * word + 4, Access::write);
  }
  pending_words.clear();
}

kernels::Vec4<uint32_t> Thread::run_ldmatrix(Intrinsic intrinsic, SharedArray<uint32_t> array,
                                             int index) {
  const kernels::Vec4<uint32_t> row = load_vec4(array, index);
  kernels::Vec4<uint32_t> matrices{};
  run_warp_collective(intrinsic, {row.values, nullptr, matrices.values});
  return matrices;
}

void Thread::atomic_max(int32_t* pointer, int32_t value) {
  int32_t& stored = *static_cast<int32_t*>(access_global(pointer, 4, 4, Access::atomic));
  stored = std::max(stored, value);
}

void Thread::barrier(int line) { block_.suspend_thread(index_, State::at_barrier, line); }

bool Thread::arrive_last(int32_t* counter, int block_count, int line) {
  barrier(line);
  if (index_ == 0) {
    int32_t& count = *static_cast<int32_t*>(access_global(counter, 4, 4, Access::atomic));
    if (count < 0 || count >= block_count) {
      fail(ErrorCode::internal, "an arrival counter of {} blocks is already {}", block_count,
           count);
    }
    block_.record_arrival(counter, ++count == block_count);
  }
  barrier(line);
  return block_.is_last_arrival_;
}

void Thread::run_warp_collective(Intrinsic intrinsic, Fragments operands) {
  block_.cache_.lanes[index_].operands = operands;
  block_.suspend_thread(index_, State::at_warp_instruction, static_cast<int>(intrinsic));
}

float Thread::shuffle_xor(float value, int mask) {
  const uint32_t operands[] = {std::bit_cast<uint32_t>(value), static_cast<uint32_t>(mask)};
  uint32_t result = 0;
  run_warp_collective(Intrinsic::shuffle, {operands, operands + 1, &result});
  return std::bit_cast<float>(result);
}

uint32_t Thread::to_tf32(float value) const {
  check_instruction_supported(block_.context_.device_model, Intrinsic::to_tf32);
  return (std::bit_cast<uint32_t>(value) + (kernels::is_finite(value) ? 0x1000U : 0)) & 0xffffe000U;
}

int Thread::dp4a(uint32_t left, uint32_t right, int sum) const {
  check_instruction_supported(block_.context_.device_model, Intrinsic::dp4a);
  int dot = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    dot += static_cast<int8_t>(left >> shift) * static_cast<int8_t>(right >> shift);
  }
  return static_cast<int>(int64_t{sum} + dot);
}

void run_threads(LaunchContext& context, Grid grid, int min_sm_version, KernelBody body,
                 const void* kernel, int first_block) {
  check_launch(context.device_model, grid, min_sm_version);
  thread_local FiberCache cache;
  Block block(context, grid, body, kernel, cache);
  for (int index = first_block; index < grid.block_count; ++index) block.run(index);
}

}  // namespace temper::gpu::sim
