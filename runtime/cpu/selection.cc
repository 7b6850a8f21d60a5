// The ops that select elements of strided tensors: `concat`, `top_k` and `take_along_axis`.
#include <functional>

#include "runtime/cpu/kernel.h"
#include "runtime/cpu/scratch.h"
#include "runtime/cpu/strided.h"
#include "runtime/graph/scalar_conversion.h"
#include "runtime/graph/strided_problems.h"

namespace temper::cpu {
namespace {

using Offsets = StridedIterator::Offsets;

class Concat final : public CpuKernel {
 public:
  explicit Concat(const KernelRequest& request)
      : CpuKernel("concat"), bytes_(get_block_bytes(request.output.element)) {
    const size_t axis = resolve_axis(request.attributes.axis, request.output.get_rank());
    int64_t output_offset = 0;
    for (const Layout& input : request.inputs) {
      parts_.push_back({{input.shape, input.strides, request.output.strides}, output_offset});
      output_offset += input.shape[axis] * request.output.strides[axis];
    }
  }

  void run(const Operands& operands, ThreadPool& pool) const override {
    for (size_t position = 0; position < parts_.size(); ++position) {
      const Part& part = parts_[position];
      if (part.iterator.size() == 0) continue;
      const Offsets strides = part.iterator.get_run_strides();
      const auto copy_run = [&](int64_t /*index*/, Offsets offsets, int64_t count) {
        copy_strided(operands.inputs[position] + offsets[0] * bytes_, bytes_, strides[0], count,
                     operands.output + (part.output_offset + offsets[1]) * bytes_, strides[1]);
      };
      pool.parallel_for(part.iterator.size(), 4 * kValuesPerGrain, [&](int64_t begin, int64_t end) {
        part.iterator.for_each_run(begin, end, copy_run);
      });
    }
  }

 private:
  struct Part {
    StridedIterator iterator;
    int64_t output_offset;
  };

  int64_t bytes_;
  std::vector<Part> parts_;
};

// Keeps the k largest rank keys of a row in a min-heap. Most values of a long row cost only one
// comparison with its root.
template <class Value>
class TopK final : public CpuKernel {
 public:
  TopK(const KernelRequest& request, const ThreadScratch& scratch, InstructionSet set)
      : CpuKernel("top_k", scratch.get_size_bytes()),
        scratch_(scratch),
        rows_(request.output.shape.first(request.output.get_rank() - 1), request.inputs[0].strides,
              {}),
        reader_(get_vector_routines(set), request.inputs[0].element,
                request.inputs[0].strides.back()),
        width_(request.inputs[0].shape.back()),
        k_(request.attributes.k) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    scratch_.for_each(pool, operands.workspace, rows_.size(), get_elementwise_grain(width_),
                      [&](int64_t row, std::byte* scratch) {
                        select_row(operands, row,
                                   {pointer_cast<uint64_t>(scratch), static_cast<size_t>(k_)});
                      });
  }

 private:
  void select_row(const Operands& operands, int64_t row, std::span<uint64_t> heap) const {
    constexpr int64_t kChunkSize = FloatReader::kChunkSize;
    alignas(64) Value buffer[kChunkSize];
    const int64_t start = rows_.get_offsets(row)[0];
    std::ranges::fill(heap, 0);
    for (int64_t done = 0; done < width_; done += kChunkSize) {
      const int64_t count = std::min(kChunkSize, width_ - done);
      const Value* values =
          reader_.read(operands.inputs[0], start + done * reader_.get_stride(), count, buffer);
      for (int64_t index = 0; index < count; ++index) {
        const uint64_t key = get_rank_key(get_sort_key(values[index]), done + index);
        if (key < heap.front()) continue;
        std::ranges::pop_heap(heap, std::greater{});
        heap.back() = key;
        std::ranges::push_heap(heap, std::greater{});
      }
    }
    std::ranges::sort_heap(heap, std::greater{});
    std::ranges::transform(heap, pointer_cast<int32_t>(operands.output) + row * k_,
                           get_index_of_rank_key);
  }

  ThreadScratch scratch_;
  StridedIterator rows_;
  ValueReader<Value> reader_;
  int64_t width_;
  int64_t k_;
};

// `Bits` is an unsigned integer of the size of an element.
template <class Bits>
class TakeAlongAxis final : public CpuKernel {
 public:
  explicit TakeAlongAxis(const KernelRequest& request)
      : TakeAlongAxis(request, resolve_axis(request.attributes.axis, request.output.get_rank())) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    const Bits* x = pointer_cast<Bits>(operands.inputs[0]);
    const int32_t* indices = pointer_cast<int32_t>(operands.inputs[1]);
    const Offsets strides = iterator_.get_run_strides();
    const auto take_run = [&](int64_t first, Offsets offsets, int64_t count) {
      Bits* out = pointer_cast<Bits>(operands.output) + first;
      for (int64_t step = 0; step < count; ++step) {
        int64_t index = indices[offsets[1] + step * strides[1]];
        if (index < 0) index += extent_;
        out[step] = index >= 0 && index < extent_
                        ? x[offsets[0] + step * strides[0] + index * stride_]
                        : out_of_range_value_;
      }
    };
    pool.parallel_for(iterator_.size(), kValuesPerGrain, [&](int64_t begin, int64_t end) {
      iterator_.for_each_run(begin, end, take_run);
    });
  }

 private:
  TakeAlongAxis(const KernelRequest& request, size_t axis)
      : CpuKernel("take_along_axis"),
        iterator_(request.output.shape,
                  get_take_strides(request.inputs[0], axis, request.output.shape),
                  get_broadcast_strides(request.inputs[1], request.output.shape)),
        extent_(request.inputs[0].shape[axis]),
        stride_(request.inputs[0].strides[axis]),
        out_of_range_value_(static_cast<Bits>(get_out_of_range_bits(request.output.element))) {}

  StridedIterator iterator_;
  int64_t extent_;
  int64_t stride_;
  Bits out_of_range_value_;
};

}  // namespace

KernelPointer prepare_concat(const KernelRequest& request) {
  return std::make_unique<Concat>(request);
}

KernelPointer prepare_top_k(const KernelRequest& request, Processor processor) {
  const int64_t k = request.attributes.k;
  const int64_t grain = get_elementwise_grain(request.inputs[0].shape.back());
  const ThreadScratch scratch(k * int64_t{sizeof(uint64_t)}, processor.thread_count,
                              divide_rounding_up(request.output.get_element_count() / k, grain));
  if (is_integral(request.inputs[0].element)) {
    return std::make_unique<TopK<int32_t>>(request, scratch, processor.set);
  }
  return std::make_unique<TopK<float>>(request, scratch, processor.set);
}

KernelPointer prepare_take_along_axis(const KernelRequest& request) {
  return make_kernel_for_element_size<TakeAlongAxis>(request);
}

}  // namespace temper::cpu
