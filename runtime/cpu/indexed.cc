// The ops that move rows by index: `gather` and `cache_write`.
#include <limits>

#include "runtime/cpu/deferred_packing.h"
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/packing.h"
#include "runtime/cpu/simd/routines.h"

namespace temper::cpu {
namespace {

class Gather final : public CpuKernel {
 public:
  Gather(const KernelRequest& request, InstructionSet set)
      : CpuKernel(request.reads_packed_weights ? "gather_packed" : "gather"),
        routines_(get_vector_routines(set)),
        table_(request.inputs[0], set),
        type_(request.inputs[0].element),
        is_packed_(request.reads_packed_weights),
        count_(request.output.shape[0]) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    const int64_t width = table_.get_width();
    pool.parallel_for(count_, get_elementwise_grain(width), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t id = pointer_cast<int32_t>(operands.inputs[1])[index];
        float* out = pointer_cast<float>(operands.output) + index * width;
        if (id < 0 || id >= table_.get_row_count()) {
          std::fill_n(out, width, std::numeric_limits<float>::quiet_NaN());
        } else if (is_packed_) {
          table_.decode_row(operands.inputs[0], get_unpacked_rows(operands), id, out);
        } else {
          routines_.convert_to_f32(type_, operands.inputs[0] + get_byte_count(type_, id * width),
                                   width, out);
        }
      }
    });
  }

 private:
  const VectorRoutines& routines_;
  PackedLayout table_;
  ElementType type_;
  bool is_packed_;
  int64_t count_;
};

class CacheWrite final : public CpuKernel {
 public:
  CacheWrite(const KernelRequest& request, InstructionSet set)
      : CpuKernel("cache_write"),
        routines_(get_vector_routines(set)),
        cache_(request.output),
        token_count_(request.inputs[1].shape[0]) {}

  // One thread writes all tokens of a head in order, so that the later of two equal slots is
  // stored.
  void run(const Operands& operands, ThreadPool& pool) const override {
    const int64_t head_count = cache_.shape[1];
    const int64_t page_size = cache_.shape[2];
    const int64_t width = cache_.shape[3];
    const int64_t row_bytes = get_byte_count(cache_.element, width);
    pool.parallel_for(
        head_count, get_elementwise_grain(token_count_ * width), [&](int64_t begin, int64_t end) {
          for (int64_t token = 0; token < token_count_; ++token) {
            const int64_t slot = pointer_cast<int32_t>(operands.inputs[2])[token];
            if (slot < 0 || slot / page_size >= cache_.shape[0]) continue;
            for (int64_t head = begin; head < end; ++head) {
              const int64_t row =
                  (slot / page_size * head_count + head) * page_size + slot % page_size;
              routines_.convert_from_f32(
                  cache_.element,
                  pointer_cast<float>(operands.inputs[1]) + (token * head_count + head) * width,
                  width, operands.output + row * row_bytes);
            }
          }
        });
  }

 private:
  const VectorRoutines& routines_;
  TensorType cache_;
  int64_t token_count_;
};

}  // namespace

KernelPointer prepare_gather(const KernelRequest& request, InstructionSet set) {
  return std::make_unique<Gather>(request, set);
}

KernelPointer prepare_cache_write(const KernelRequest& request, InstructionSet set) {
  return std::make_unique<CacheWrite>(request, set);
}

}  // namespace temper::cpu
