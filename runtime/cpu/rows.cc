// The ops that work on one row of the last axis at a time: softmax, the norms and RoPE.
#include <cmath>
#include <limits>

#include "runtime/cpu/kernel.h"
#include "runtime/cpu/norm.h"
#include "runtime/cpu/strided.h"

namespace temper::cpu {
namespace {

class RowKernel : public CpuKernel {
 public:
  RowKernel(const KernelRequest& request, InstructionSet set)
      : CpuKernel(std::string(get_name(request.op))),
        routines_(get_vector_routines(set)),
        width_(request.output.shape.back()),
        row_count_(request.output.get_element_count() / width_) {}

  void run(const Operands& operands, ThreadPool& pool) const final {
    pool.parallel_for(row_count_, get_elementwise_grain(width_), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) run_row(operands, row);
    });
  }

 protected:
  virtual void run_row(const Operands& operands, int64_t row) const = 0;

  const VectorRoutines& routines_;
  int64_t width_;
  int64_t row_count_;
};

class Softmax final : public RowKernel {
 public:
  Softmax(const KernelRequest& request, InstructionSet set)
      : RowKernel(request, set),
        type_(request.output.element),
        reader_(routines_, type_, request.inputs[0].strides.back()),
        row_iterator_(request.output.shape.first(request.output.get_rank() - 1),
                      request.inputs[0].strides, {}) {}

 private:
  static constexpr int64_t kChunk = FloatReader::kChunkSize;

  void run_row(const Operands& operands, int64_t row) const override {
    alignas(64) float buffer[kChunk];
    const int64_t start = row_iterator_.get_offsets(row)[0];
    const auto for_each_chunk = [&](const auto& visit) {
      for (int64_t done = 0; done < width_; done += kChunk) {
        const int64_t count = std::min(kChunk, width_ - done);
        visit(reader_.read(operands.inputs[0], start + done * reader_.get_stride(), count, buffer),
              count, operands.output + get_byte_count(type_, row * width_ + done));
      }
    };

    // The maximum may ignore a NaN, but the sum propagates it.
    float maximum = -std::numeric_limits<float>::infinity();
    for_each_chunk([&](const float* values, int64_t count, std::byte* /*out*/) {
      maximum = std::max(maximum, routines_.reduce_max(values, count));
    });
    const bool is_f32 = type_ == ElementType::f32;
    float total = 0;
    for_each_chunk([&](const float* values, int64_t count, std::byte* out) {
      total += routines_.exponentiate(values, count, maximum,
                                      is_f32 ? pointer_cast<float>(out) : buffer);
    });
    if (is_f32) {
      float* out = pointer_cast<float>(operands.output) + row * width_;
      return routines_.shift_and_scale(out, width_, 0, 1 / total, out);
    }
    // A narrower result must be rounded only once, so the exponentials are recomputed and not
    // stored in it.
    for_each_chunk([&](const float* values, int64_t count, std::byte* out) {
      routines_.exponentiate(values, count, maximum, buffer);
      routines_.shift_and_scale(buffer, count, 0, 1 / total, buffer);
      routines_.convert_from_f32(type_, buffer, count, out);
    });
  }

  ElementType type_;
  FloatReader reader_;
  StridedIterator row_iterator_;
};

class Norm final : public RowKernel {
 public:
  Norm(const KernelRequest& request, InstructionSet set)
      : RowKernel(request, set),
        is_centred_(request.op == Op::layer_norm),
        epsilon_(request.attributes.epsilon) {}

 private:
  void run_row(const Operands& operands, int64_t row) const override {
    const float* in = pointer_cast<float>(operands.inputs[0]) + row * width_;
    float* out = pointer_cast<float>(operands.output) + row * width_;
    const auto count = static_cast<float>(width_);
    const float mean = is_centred_ ? routines_.reduce_sum(in, width_) / count : 0;
    normalize_row(routines_, {in, static_cast<size_t>(width_)}, mean, epsilon_,
                  pointer_cast<float>(operands.inputs[1]), out);
    if (is_centred_) routines_.add(out, pointer_cast<float>(operands.inputs[2]), width_, out);
  }

  bool is_centred_;
  float epsilon_;
};

class Rope final : public RowKernel {
 public:
  Rope(const KernelRequest& request, InstructionSet set)
      : RowKernel(request, set),
        rotate_(request.attributes.pairing == RopePairing::adjacent ? routines_.rotate_adjacent
                                                                    : routines_.rotate_halves),
        head_count_(request.output.shape[1]),
        pair_count_(request.inputs[1].shape[1]) {}

 private:
  void run_row(const Operands& operands, int64_t row) const override {
    const float* in = pointer_cast<float>(operands.inputs[0]) + row * width_;
    float* out = pointer_cast<float>(operands.output) + row * width_;
    rotate_(in, pointer_cast<float>(operands.inputs[1]) + row / head_count_ * 2 * pair_count_,
            pair_count_, out);
    std::copy(in + 2 * pair_count_, in + width_, out + 2 * pair_count_);
  }

  VectorRoutines::Rotate rotate_;
  int64_t head_count_;
  int64_t pair_count_;
};

}  // namespace

KernelPointer prepare_softmax(const KernelRequest& request, InstructionSet set) {
  return std::make_unique<Softmax>(request, set);
}

KernelPointer prepare_norm(const KernelRequest& request, InstructionSet set) {
  return std::make_unique<Norm>(request, set);
}

KernelPointer prepare_rope(const KernelRequest& request, InstructionSet set) {
  return std::make_unique<Rope>(request, set);
}

}  // namespace temper::cpu
