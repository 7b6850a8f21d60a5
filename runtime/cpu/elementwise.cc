// Casts and the elementwise ops. Operands other than contiguous f32 are converted through small
// buffers, so each op needs only one inner loop.
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/strided.h"
#include "runtime/graph/integer_ops.h"

namespace temper::cpu {
namespace {

StridedIterator make_iterator(const KernelRequest& request) {
  const Extents& shape = request.output.shape;
  return {shape, get_broadcast_strides(request.inputs.front(), shape),
          get_broadcast_strides(request.inputs.back(), shape)};
}

// A cast to the same type preserves every bit, including NaN payloads.
class Copy final : public CpuKernel {
 public:
  explicit Copy(const KernelRequest& request)
      : CpuKernel("copy"),
        iterator_(make_iterator(request)),
        bytes_(get_block_bytes(request.output.element)) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    pool.parallel_for(iterator_.size(), 4 * kValuesPerGrain, [&](int64_t begin, int64_t end) {
      iterator_.for_each_run(
          begin, end, [&](int64_t index, StridedIterator::Offsets offsets, int64_t count) {
            copy_strided(operands.inputs[0] + offsets[0] * bytes_, bytes_,
                         iterator_.get_run_strides()[0], count, operands.output + index * bytes_);
          });
    });
  }

 private:
  StridedIterator iterator_;
  int64_t bytes_;
};

class Elementwise final : public CpuKernel {
 public:
  Elementwise(const KernelRequest& request, const VectorRoutines& routines)
      : CpuKernel(request.output.element == ElementType::q8_activation
                      ? "quantize"
                      : std::string(get_name(request.op))),
        routines_(routines),
        iterator_(make_iterator(request)),
        left_(routines, request.inputs[0].element, iterator_.get_run_strides()[0]),
        right_(routines, request.inputs[0].element, iterator_.get_run_strides()[1]),
        type_(request.output.element),
        loop_(routines.get_elementwise_loop(request.op)) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    pool.parallel_for(iterator_.size(), kValuesPerGrain, [&](int64_t begin, int64_t end) {
      iterator_.for_each_run(
          begin, end, [&](int64_t index, StridedIterator::Offsets offsets, int64_t count) {
            for (int64_t done = 0; done < count; done += kChunk) {
              run_chunk(
                  operands, index + done,
                  {offsets[0] + done * left_.get_stride(), offsets[1] + done * right_.get_stride()},
                  std::min(kChunk, count - done));
            }
          });
    });
  }

 private:
  static constexpr int64_t kChunk = FloatReader::kChunkSize;

  void run_chunk(const Operands& operands, int64_t index, StridedIterator::Offsets offsets,
                 int64_t count) const {
    alignas(64) float buffers[2][kChunk];
    const float* left = left_.read(operands.inputs[0], offsets[0], count, buffers[0]);
    if (loop_.unary == nullptr && loop_.binary == nullptr) {
      return routines_.convert_from_f32(type_, left, count,
                                        operands.output + get_byte_count(type_, index));
    }
    float* result =
        type_ == ElementType::f32 ? pointer_cast<float>(operands.output) + index : buffers[0];
    if (loop_.binary != nullptr) {
      loop_.binary(left, right_.read(operands.inputs[1], offsets[1], count, buffers[1]), count,
                   result);
    } else {
      loop_.unary(left, count, result);
    }
    if (type_ != ElementType::f32) {
      routines_.convert_from_f32(type_, result, count,
                                 operands.output + get_byte_count(type_, index));
    }
  }

  const VectorRoutines& routines_;
  StridedIterator iterator_;
  FloatReader left_;
  FloatReader right_;
  ElementType type_;
  VectorRoutines::ElementwiseLoop loop_;
};

// Calls visit(index, count) in parallel, for chunks of at most kChunkSize of `size` elements.
constexpr int64_t kChunkSize = 512;
template <class Visitor>
void for_each_chunk(ThreadPool& pool, int64_t size, const Visitor& visit) {
  pool.parallel_for(size, kValuesPerGrain, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kChunkSize) visit(begin, std::min(kChunkSize, end - begin));
  });
}

// Reads an input, broadcast to the shape of the output, bit for bit.
class BroadcastReader {
 public:
  BroadcastReader(const Layout& input, const Extents& shape)
      : iterator_(shape, get_broadcast_strides(input, shape), {}),
        bytes_(get_block_bytes(input.element)) {}

  // Copies the values for `count` outputs from `first` to `to`.
  void copy(const std::byte* tensor, int64_t first, int64_t count, void* to) const {
    iterator_.for_each_run(
        first, first + count, [&](int64_t index, StridedIterator::Offsets offsets, int64_t size) {
          copy_strided(tensor + offsets[0] * bytes_, bytes_, iterator_.get_run_strides()[0], size,
                       static_cast<std::byte*>(to) + (index - first) * bytes_);
        });
  }

 private:
  StridedIterator iterator_;
  int64_t bytes_;
};

class IntegerElementwise final : public CpuKernel {
 public:
  IntegerElementwise(const KernelRequest& request, const VectorRoutines& routines)
      : CpuKernel(std::string(get_name(request.op)) + "_i32"),
        routines_(routines),
        op_(request.op),
        left_(request.inputs.front(), request.output.shape),
        right_(request.inputs.back(), request.output.shape),
        output_(request.output) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    for_each_chunk(pool, output_.get_element_count(), [&](int64_t first, int64_t count) {
      int32_t left[kChunkSize];
      int32_t right[kChunkSize];
      left_.copy(operands.inputs.front(), first, count, left);
      right_.copy(operands.inputs.back(), first, count, right);
      for (int64_t index = 0; index < count; ++index) {
        left[index] = apply_integer_op(op_, left[index], right[index]);
      }
      store_values(routines_, left, count, output_.element, operands.output, first);
    });
  }

 private:
  const VectorRoutines& routines_;
  Op op_;
  BroadcastReader left_;
  BroadcastReader right_;
  TensorType output_;
};

// `Bits` is an unsigned integer of the size of an element.
template <class Bits>
class Where final : public CpuKernel {
 public:
  explicit Where(const KernelRequest& request)
      : CpuKernel("where"),
        conditions_(request.inputs[0], request.output.shape),
        if_true_(request.inputs[1], request.output.shape),
        if_false_(request.inputs[2], request.output.shape),
        size_(request.output.get_element_count()) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    for_each_chunk(pool, size_, [&](int64_t first, int64_t count) {
      uint8_t conditions[kChunkSize];
      Bits choices[2][kChunkSize];
      conditions_.copy(operands.inputs[0], first, count, conditions);
      if_true_.copy(operands.inputs[1], first, count, choices[1]);
      if_false_.copy(operands.inputs[2], first, count, choices[0]);
      Bits* out = pointer_cast<Bits>(operands.output) + first;
      for (int64_t index = 0; index < count; ++index) {
        out[index] = choices[conditions[index] != 0 ? 1 : 0][index];
      }
    });
  }

 private:
  BroadcastReader conditions_;
  BroadcastReader if_true_;
  BroadcastReader if_false_;
  int64_t size_;
};

}  // namespace

KernelPointer prepare_elementwise(const KernelRequest& request, InstructionSet set) {
  if (request.op == Op::cast && request.inputs[0].element == request.output.element) {
    return std::make_unique<Copy>(request);
  }
  if (request.op == Op::where) return make_kernel_for_element_size<Where>(request);
  if (uses_integer_arithmetic(request.op, request.inputs[0].element)) {
    return std::make_unique<IntegerElementwise>(request, get_vector_routines(set));
  }
  return std::make_unique<Elementwise>(request, get_vector_routines(set));
}

}  // namespace temper::cpu
