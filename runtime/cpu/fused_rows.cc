#include "runtime/cpu/fused_rows.h"

#include "runtime/cpu/norm.h"

namespace temper::cpu {
namespace {

int64_t choose_part_size(const Fusion& fusion) {
  constexpr int64_t kElementwisePartSize = 2048;
  const bool has_norm =
      fusion.has_role(FusionRole::input_norm) || fusion.has_role(FusionRole::row_norm);
  return has_norm ? fusion.nodes[0].request.output.shape.back() : kElementwisePartSize;
}

}  // namespace

RowPrologue::RowPrologue(const Fusion& fusion, Processor processor)
    : routines_(get_vector_routines(processor.set)),
      value_count_(
          fusion.get_prologue_size() > 0 ? fusion.nodes[0].request.output.get_element_count() : 0),
      part_size_(choose_part_size(fusion)),
      scratch_(get_byte_count(ElementType::f32, std::min(part_size_, value_count_)),
               processor.thread_count,
               divide_rounding_up(value_count_, part_size_ * get_elementwise_grain(part_size_))) {
  for (const FusedNode& node : std::span(fusion.nodes).first(fusion.get_prologue_size())) {
    steps_.push_back({node.role, node.value_input, node.request.attributes.epsilon,
                      routines_.get_elementwise_loop(node.request.op)});
  }
}

void RowPrologue::run(std::span<const Operands> nodes, ThreadPool& pool) const {
  if (steps_.empty()) return;
  scratch_.for_each(pool, nodes[0].workspace, divide_rounding_up(value_count_, part_size_),
                    get_elementwise_grain(part_size_), [&](int64_t part, std::byte* buffer) {
                      const int64_t offset = part * part_size_;
                      run_part(nodes, offset, std::min(part_size_, value_count_ - offset),
                               pointer_cast<float>(buffer));
                    });
}

// A value that is not stored passes through `buffer`.
void RowPrologue::run_part(std::span<const Operands> nodes, int64_t offset, int64_t count,
                           float* buffer) const {
  const float* value = pointer_cast<float>(nodes[0].inputs[steps_[0].value_input]) + offset;
  for (size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    const Operands& operands = nodes[index];
    if (step.role == FusionRole::input_quantization) {
      constexpr ElementType kType = ElementType::q8_activation;
      return routines_.convert_from_f32(kType, value, count,
                                        operands.output + get_byte_count(kType, offset));
    }
    float* result =
        operands.output == nullptr ? buffer : pointer_cast<float>(operands.output) + offset;
    if (step.loop.binary != nullptr) {
      const float* other = pointer_cast<float>(operands.inputs[1 - step.value_input]) + offset;
      step.loop.binary(value, other, count, result);
    } else if (step.loop.unary != nullptr) {
      step.loop.unary(value, count, result);
    } else {
      normalize_row(routines_, {value, static_cast<size_t>(count)}, 0, step.epsilon,
                    pointer_cast<float>(operands.inputs[1]), result);
    }
    value = result;
  }
}

}  // namespace temper::cpu
