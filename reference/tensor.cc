#include "reference/tensor.h"

#include "reference/blocks.h"
#include "reference/scalars.h"
#include "runtime/base/error.h"

namespace temper::reference {

std::vector<double> decode(const TensorRef& tensor) {
  std::vector<double> values(tensor.type.get_element_count());
  decode(tensor, 0, values);
  return values;
}

void decode(const TensorRef& tensor, int64_t first, std::span<double> values) {
  const ElementType type = tensor.type.element;
  const int64_t block_size = get_block_size(type);
  const int64_t stride = get_block_bytes(type);
  if ((first + std::ssize(values)) / block_size * stride > std::ssize(tensor.bytes)) {
    fail(ErrorCode::internal, "the reference was given {} bytes for {}", tensor.bytes.size(),
         to_string(tensor.type));
  }
  const std::byte* source = tensor.bytes.data() + first / block_size * stride;
  if (is_scalar(type)) return read_scalars(type, source, values);
  Block block;
  for (size_t offset = 0; offset < values.size(); offset += block_size, source += stride) {
    unpack_block(type, source, block);
    block.get_values(&values[offset]);
  }
}

Tensor encode(const TensorType& type, std::span<const double> values) {
  if (std::ssize(values) != type.get_element_count() ||
      (is_quantized_weight(type.element) && type.element != ElementType::q8_0)) {
    fail(ErrorCode::internal, "the reference cannot encode {} values as {}", values.size(),
         to_string(type));
  }
  Tensor tensor{type, std::vector<std::byte>(type.get_size_bytes())};
  const int64_t block_size = get_block_size(type.element);
  const int64_t stride = get_block_bytes(type.element);
  std::byte* destination = tensor.bytes.data();
  for (size_t first = 0; first < values.size(); first += block_size, destination += stride) {
    if (is_scalar(type.element)) {
      write_scalar(type.element, destination, values[first]);
    } else {
      pack_q8(type.element, values.subspan(first, block_size), destination);
    }
  }
  return tensor;
}

}  // namespace temper::reference
