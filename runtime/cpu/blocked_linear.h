// A `linear` whose output blocks can be computed one at a time, so that a fused kernel can run
// several in one parallel loop and finish each block while it is in the cache.
#pragma once

#include <memory>

#include "runtime/cpu/kernel.h"
#include "runtime/cpu/scratch.h"

namespace temper::cpu {

// Rows of floats, `stride` values apart.
struct FloatRows {
  float* data;
  int64_t stride;

  float* get_row(int64_t index) const { return data + index * stride; }
};

struct LinearBlocking {
  int64_t token_count;
  int64_t row_count;
  int64_t block_tokens;
  int64_t block_rows;
  int64_t grain;          // In blocks.
  int64_t scratch_bytes;  // Per thread.
  size_t staged_bytes = 0;

  int64_t get_token_block_count() const { return divide_rounding_up(token_count, block_tokens); }
  int64_t get_row_block_count() const { return divide_rounding_up(row_count, block_rows); }
  int64_t get_block_count() const { return get_token_block_count() * get_row_block_count(); }
};

class BlockedLinear : public CpuKernel {
 public:
  struct Block {
    const std::byte* staged;  // As stage_activations() wrote it.
    int64_t first_token;      // These two are multiples of the block's extents.
    int64_t first_row;
    FloatRows output;  // Starts at the block's first value. Padding is not written.
    std::byte* scratch;
  };

  const LinearBlocking& get_blocking() const { return blocking_; }

  // Converts the activations to what multiply_block() reads. The result serves every kernel for
  // that input and weight type.
  virtual void stage_activations(const Operands& /*operands*/, std::byte* /*staged*/,
                                 ThreadPool& /*pool*/) const {}
  virtual void multiply_block(const Operands& operands, const Block& block) const = 0;

  void run(const Operands& operands, ThreadPool& pool) const final {
    std::byte* staged = operands.workspace + scratch_.get_size_bytes();
    stage_activations(operands, staged, pool);
    const int64_t row_block_count = blocking_.get_row_block_count();
    scratch_.for_each(
        pool, operands.workspace, blocking_.get_block_count(), blocking_.grain,
        [&](int64_t index, std::byte* scratch) {
          const int64_t token = index / row_block_count * blocking_.block_tokens;
          const int64_t row = index % row_block_count * blocking_.block_rows;
          float* output = pointer_cast<float>(operands.output) + token * blocking_.row_count + row;
          multiply_block(operands, {staged, token, row, {output, blocking_.row_count}, scratch});
        });
  }

 protected:
  BlockedLinear(std::string name, const LinearBlocking& blocking, size_t thread_count)
      : CpuKernel(std::move(name),
                  make_scratch(blocking, thread_count).get_size_bytes() + blocking.staged_bytes),
        blocking_(blocking),
        scratch_(make_scratch(blocking, thread_count)) {}

 private:
  static ThreadScratch make_scratch(const LinearBlocking& blocking, size_t thread_count) {
    return {blocking.scratch_bytes, thread_count,
            divide_rounding_up(blocking.get_block_count(), blocking.grain)};
  }

  LinearBlocking blocking_;
  ThreadScratch scratch_;
};

// Returns null for a `request` with float weights that is not bound by memory.
std::unique_ptr<const BlockedLinear> prepare_streamed_float_linear(const KernelRequest& request,
                                                                   Processor processor);
std::unique_ptr<const BlockedLinear> prepare_quantized_linear(const KernelRequest& request,
                                                              Processor processor);

}  // namespace temper::cpu
