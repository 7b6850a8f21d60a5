#include "reference/models/stored_tensors.h"

#include <array>
#include <vector>

#include "runtime/base/error.h"

namespace temper::reference {
namespace {

void check_shape(bool is_valid, const std::string& name, const Extents& shape) {
  if (is_valid) return;
  fail(ErrorCode::invalid_model, "tensor '{}' has the unexpected shape {}", name, to_string(shape));
}

}  // namespace

StoredTensor select_entries(const StoredTensor& tensor, size_t axis, int64_t first, int64_t count,
                            int64_t step) {
  const Extents& shape = tensor.type.shape;
  check_shape(axis < shape.size() && count > 0 && first + (count - 1) * step < shape[axis],
              tensor.name, shape);
  StoredTensor result = tensor;
  result.name += step == 1 ? fmt::format("[{}:{}]", first, first + count)
                           : fmt::format("[{}::{}]", first, step);
  result.type.shape[axis] = count;
  result.read = [=] {
    const SharedBytes source = tensor.read();
    const int64_t entry_count = shape.first(axis + 1).get_product();
    const size_t entry_size = source.span.size() / entry_count;
    std::string bytes;
    for (int64_t start = 0; start < entry_count; start += shape[axis]) {
      for (int64_t index = 0; index < count; ++index) {
        bytes += source.as_text().substr((start + first + index * step) * entry_size, entry_size);
      }
    }
    return SharedBytes::from_container(std::move(bytes));
  };
  return result;
}

StoredTensor stack_matrices(const ModelFile& file, const std::string& prefix,
                            const std::string& suffix, int64_t count) {
  const TensorType type = file.get_tensor(prefix + "0" + suffix).type;
  std::vector<StoredTensor> matrices;
  for (int64_t index = 0; index < count; ++index) {
    matrices.push_back(file.get_tensor(fmt::format("{}{}{}", prefix, index, suffix)));
    const StoredTensor& matrix = matrices.back();
    check_shape(matrix.type == type && type.get_rank() == 2, matrix.name, matrix.type.shape);
  }
  return {prefix + "*" + suffix, {type.element, {count, type.shape[0], type.shape[1]}}, [matrices] {
            std::string bytes;
            for (const StoredTensor& matrix : matrices) bytes += matrix.read().as_text();
            return SharedBytes::from_container(std::move(bytes));
          }};
}

StoredTensor transpose_matrices(const StoredTensor& tensor) {
  const Extents& shape = tensor.type.shape;
  check_shape(shape.size() == 3 && is_float(tensor.type.element), tensor.name, shape);
  return {tensor.name + ".T", {tensor.type.element, {shape[0], shape[2], shape[1]}}, [=] {
            const SharedBytes source = tensor.read();
            const int64_t size = get_block_bytes(tensor.type.element);
            std::string bytes;
            for (int64_t row = 0; row < shape[0] * shape[2]; ++row) {
              for (int64_t column = 0; column < shape[1]; ++column) {
                const int64_t source_row = row / shape[2] * shape[1] + column;
                bytes +=
                    source.as_text().substr((source_row * shape[2] + row % shape[2]) * size, size);
              }
            }
            return SharedBytes::from_container(std::move(bytes));
          }};
}

StoredTensor assemble_mxfp4(const ModelFile& file, const std::string& name) {
  const ByteTensor codes = file.get_byte_tensor(name + "_blocks");
  const ByteTensor scales = file.get_byte_tensor(name + "_scales");
  const Extents& shape = scales.shape;
  check_shape(shape.size() == 3 && codes.bytes.span.size() == 16 * scales.bytes.span.size(), name,
              shape);
  return {name, {ElementType::mxfp4, {shape[0], shape[1], 32 * shape[2]}}, [=] {
            std::vector<std::byte> bytes;
            for (size_t block = 0; block < scales.bytes.span.size(); ++block) {
              // The even value of each pair is in the low half of its byte.
              std::array<std::byte, 32> values{};
              for (size_t index = 0; index < values.size(); ++index) {
                values[index] =
                    codes.bytes.span[16 * block + index / 2] >> (index % 2 * 4) & std::byte{15};
              }
              bytes.push_back(scales.bytes.span[block]);
              for (size_t index = 0; index < 16; ++index) {
                bytes.push_back(values[index] | values[index + 16] << 4);
              }
            }
            return SharedBytes::from_container(std::move(bytes));
          }};
}

}  // namespace temper::reference
