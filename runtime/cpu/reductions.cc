// `sum`, `mean`, `max` and `cumsum`. Each computes in `Value`, which is float or int32_t. One
// thread computes an output, in an order that depends only on the extents and strides of the
// reduced axes.
#include <cmath>
#include <limits>
#include <numeric>

#include "runtime/cpu/kernel.h"
#include "runtime/cpu/strided.h"
#include "runtime/graph/scalar_conversion.h"
#include "runtime/graph/strided_problems.h"

namespace temper::cpu {
namespace {

using Offsets = StridedIterator::Offsets;

constexpr int64_t kChunkSize = 512;

// Calls visit(index, offsets, count) for runs of at most kChunkSize that cover [begin, end).
template <class Visitor>
void for_each_chunk(const StridedIterator& iterator, int64_t begin, int64_t end,
                    const Visitor& visit) {
  const Offsets strides = iterator.get_run_strides();
  iterator.for_each_run(begin, end, [&](int64_t index, Offsets offsets, int64_t count) {
    for (int64_t done = 0; done < count; done += kChunkSize) {
      visit(index + done, Offsets{offsets[0] + done * strides[0], offsets[1] + done * strides[1]},
            std::min(kChunkSize, count - done));
    }
  });
}

// The operation of a reduction: a maximum or a sum.
template <class Value>
class Accumulator {
 public:
  static constexpr bool kIsFloat = std::is_same_v<Value, float>;

  Accumulator(const VectorRoutines& routines, Op op)
      : routines_(routines),
        is_max_(op == Op::max),
        loop_(routines.get_elementwise_loop(is_max_ ? Op::maximum : Op::add).binary) {}

  Value get_identity() const {
    using Limits = std::numeric_limits<Value>;
    return is_max_ ? (kIsFloat ? -Limits::infinity() : Limits::lowest()) : 0;
  }

  // Combines each of `totals` with the entry of `values` at the same index.
  void combine_each(const Value* values, int64_t count, Value* totals) const {
    if constexpr (kIsFloat) {
      loop_(totals, values, count, totals);
    } else {
      for (int64_t index = 0; index < count; ++index)
        totals[index] = combine(totals[index], values[index]);
    }
  }

  // Returns `total` combined with all `values`.
  Value combine_all(Value total, const Value* values, int64_t count) const {
    if constexpr (kIsFloat) {
      if (!is_max_) return total + routines_.reduce_sum(values, count);
      // reduce_max() may ignore a NaN. A sum of squares is NaN only if a value is.
      const float squares = routines_.reduce_sum_of_squares(values, count, 0);
      return combine(total, std::isnan(squares) ? squares : routines_.reduce_max(values, count));
    } else {
      return std::accumulate(values, values + count, total,
                             [&](Value left, Value right) { return combine(left, right); });
    }
  }

 private:
  Value combine(Value left, Value right) const {
    return is_max_ ? get_maximum(left, right) : add_scalars(left, right);
  }

  const VectorRoutines& routines_;
  bool is_max_;
  VectorRoutines::Binary loop_;
};

template <class Value>
class Reduction final : public CpuKernel {
 public:
  Reduction(const KernelRequest& request, const Extents& reduced, const VectorRoutines& routines)
      : CpuKernel(std::string(get_name(request.op))),
        routines_(routines),
        accumulator_(routines, request.op),
        outputs_(request.output.shape, request.inputs[0].strides, {}),
        terms_(reduced, request.inputs[0].strides, {}),
        reads_across_outputs_(keeps_innermost_axis(request.inputs[0].shape, reduced)),
        reader_(routines, request.inputs[0].element,
                (reads_across_outputs_ ? outputs_ : terms_).get_run_strides()[0]),
        type_(request.output.element),
        is_mean_(request.op == Op::mean) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    const int64_t grain = std::max<int64_t>(get_elementwise_grain(terms_.size()),
                                            reads_across_outputs_ ? kChunkSize / 4 : 1);
    pool.parallel_for(outputs_.size(), grain, [&](int64_t begin, int64_t end) {
      for_each_chunk(outputs_, begin, end, [&](int64_t index, Offsets offsets, int64_t count) {
        alignas(64) Value totals[kChunkSize];
        std::fill_n(totals, count, accumulator_.get_identity());
        if (terms_.size() > 0) accumulate(operands.inputs[0], offsets[0], count, totals);
        for (int64_t output = 0; is_mean_ && output < count; ++output) {
          totals[output] /= static_cast<Value>(terms_.size());
        }
        store_values(routines_, totals, count, type_, operands.output, index);
      });
    });
  }

 private:
  // Computes the `totals` of a run of `output_count` outputs, whose first term is at `start`.
  void accumulate(const std::byte* input, int64_t start, int64_t output_count,
                  Value* totals) const {
    alignas(64) Value buffer[kChunkSize];
    if (reads_across_outputs_) {
      terms_.for_each_run(0, terms_.size(), [&](int64_t, Offsets offsets, int64_t count) {
        for (int64_t term = 0; term < count; ++term) {
          const int64_t offset = start + offsets[0] + term * terms_.get_run_strides()[0];
          accumulator_.combine_each(reader_.read(input, offset, output_count, buffer), output_count,
                                    totals);
        }
      });
      return;
    }
    for (int64_t output = 0; output < output_count; ++output) {
      const int64_t first = start + output * outputs_.get_run_strides()[0];
      for_each_chunk(terms_, 0, terms_.size(), [&](int64_t, Offsets offsets, int64_t count) {
        totals[output] = accumulator_.combine_all(
            totals[output], reader_.read(input, first + offsets[0], count, buffer), count);
      });
    }
  }

  const VectorRoutines& routines_;
  Accumulator<Value> accumulator_;
  StridedIterator outputs_;
  StridedIterator terms_;  // Of one output.
  bool reads_across_outputs_;
  ValueReader<Value> reader_;
  ElementType type_;
  bool is_mean_;
};

// A line is the elements that differ only in their index along the axis.
template <class Value>
class Cumsum final : public CpuKernel {
 public:
  Cumsum(const KernelRequest& request, size_t axis, const VectorRoutines& routines)
      : CpuKernel("cumsum"),
        routines_(routines),
        accumulator_(routines, Op::sum),
        lines_(make_line_iterator(request, axis)),
        length_(request.output.shape[axis]),
        input_stride_(request.inputs[0].strides[axis]),
        output_stride_(request.output.strides[axis]),
        reader_(routines, request.inputs[0].element,
                output_stride_ == 1 ? input_stride_ : lines_.get_run_strides()[0]),
        type_(request.output.element) {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    const int64_t grain =
        std::max<int64_t>(get_elementwise_grain(length_), output_stride_ == 1 ? 1 : kChunkSize / 4);
    pool.parallel_for(lines_.size(), grain, [&](int64_t begin, int64_t end) {
      if (output_stride_ == 1) {
        for (; begin < end; ++begin) scan_line(operands, lines_.get_offsets(begin));
        return;
      }
      for_each_chunk(lines_, begin, end, [&](int64_t, Offsets offsets, int64_t count) {
        scan_adjacent_lines(operands, offsets, count);
      });
    });
  }

 private:
  static StridedIterator make_line_iterator(const KernelRequest& request, size_t axis) {
    Extents shape = request.output.shape;
    shape[axis] = 1;
    return {shape, request.inputs[0].strides, request.output.strides};
  }

  void scan_line(const Operands& operands, Offsets start) const {
    alignas(64) Value buffer[kChunkSize];
    Value total = 0;
    for (int64_t done = 0; done < length_; done += kChunkSize) {
      const int64_t count = std::min(kChunkSize, length_ - done);
      const Value* values =
          reader_.read(operands.inputs[0], start[0] + done * input_stride_, count, buffer);
      for (int64_t index = 0; index < count; ++index) {
        buffer[index] = total = add_scalars(total, values[index]);
      }
      store_values(routines_, buffer, count, type_, operands.output, start[1] + done);
    }
  }

  void scan_adjacent_lines(const Operands& operands, Offsets start, int64_t count) const {
    alignas(64) Value buffer[kChunkSize];
    alignas(64) Value totals[kChunkSize];
    std::fill_n(totals, count, 0);
    for (int64_t step = 0; step < length_; ++step) {
      accumulator_.combine_each(
          reader_.read(operands.inputs[0], start[0] + step * input_stride_, count, buffer), count,
          totals);
      store_values(routines_, totals, count, type_, operands.output,
                   start[1] + step * output_stride_);
    }
  }

  const VectorRoutines& routines_;
  Accumulator<Value> accumulator_;
  StridedIterator lines_;
  int64_t length_;
  int64_t input_stride_;
  int64_t output_stride_;
  ValueReader<Value> reader_;
  ElementType type_;
};

template <template <class> class KernelForValue, class Axes>
KernelPointer make_kernel(const KernelRequest& request, const Axes& axes, InstructionSet set) {
  if (is_integral(request.output.element)) {
    return std::make_unique<KernelForValue<int32_t>>(request, axes, get_vector_routines(set));
  }
  return std::make_unique<KernelForValue<float>>(request, axes, get_vector_routines(set));
}

}  // namespace

KernelPointer prepare_reduction(const KernelRequest& request, InstructionSet set) {
  return make_kernel<Reduction>(
      request, get_reduced_extents(request.inputs[0].shape, request.attributes.axes), set);
}

KernelPointer prepare_cumsum(const KernelRequest& request, InstructionSet set) {
  return make_kernel<Cumsum>(request,
                             resolve_axis(request.attributes.axis, request.output.get_rank()), set);
}

}  // namespace temper::cpu
