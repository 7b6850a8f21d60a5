#include "runtime/graph/persistent_tensor.h"

#include "runtime/base/error.h"

namespace temper {
namespace {

void check_size(const TensorType& type, size_t bytes) {
  if (bytes != type.get_size_bytes()) {
    fail(ErrorCode::invalid_argument, "{} has {} bytes, but {} were given", to_string(type),
         type.get_size_bytes(), bytes);
  }
}

template <class Transfer>
void transfer_synchronously(Device& device, Transfer transfer) {
  translate_bad_alloc([&] {
    const auto stream = device.open_stream();
    transfer(*stream);
    stream->synchronize();
  });
}

}  // namespace

size_t PersistentTensor::get_storage_bytes(Op op, const Device& device, const TensorType& type) {
  infer_result_type(op, {}, {.type = type.element, .shape = type.shape});
  return op == Op::weights && type.get_element_count() > 0
             ? device.get_packed_bytes(flatten_to_matrix(type))
             : type.get_size_bytes();
}

PersistentTensor::PersistentTensor(Op op, Device& device, const TensorType& type,
                                   DevicePointer address)
    : op_(op),
      device_(&device),
      type_(type),
      owned_(device, address == nullptr ? get_storage_bytes(op, device, type) : 0),
      memory_(address == nullptr ? owned_.get() : address) {}

PersistentTensor PersistentTensor::create_weights(Device& device, const TensorType& type,
                                                  std::span<const std::byte> rows,
                                                  DevicePointer address) {
  PersistentTensor tensor = create_unpacked_weights(device, type, rows, address);
  tensor.pack_rows(flatten_to_matrix(type).shape[0]);
  return tensor;
}

PersistentTensor PersistentTensor::create_unpacked_weights(Device& device, const TensorType& type,
                                                           std::span<const std::byte> rows,
                                                           DevicePointer address) {
  return translate_bad_alloc([&] {
    PersistentTensor tensor(Op::weights, device, type, address);
    check_size(type, rows.size());
    if (rows.empty()) return tensor;
    tensor.deferred_packing_ =
        device.defer_packing(flatten_to_matrix(type), rows.data(), tensor.memory_);
    return tensor;
  });
}

std::span<const std::byte> PersistentTensor::pack_rows(int64_t row_count) {
  if (is_packed() || row_count <= 0) return {};
  const auto source = translate_bad_alloc([&] { return deferred_packing_->pack_rows(row_count); });
  if (deferred_packing_->is_complete()) deferred_packing_.reset();
  return source;
}

PersistentTensor PersistentTensor::create_state(Device& device, const TensorType& type,
                                                DevicePointer address) {
  return translate_bad_alloc([&] { return PersistentTensor(Op::state, device, type, address); });
}

void PersistentTensor::write(std::span<const std::byte> bytes) {
  check_state_access(bytes.size());
  if (bytes.empty()) return;
  transfer_synchronously(
      *device_, [&](Stream& stream) { stream.upload(memory_, bytes.data(), bytes.size()); });
}

void PersistentTensor::read(std::span<std::byte> bytes) const {
  check_state_access(bytes.size());
  if (bytes.empty()) return;
  transfer_synchronously(
      *device_, [&](Stream& stream) { stream.download(bytes.data(), memory_, bytes.size()); });
}

void PersistentTensor::check_state_access(size_t bytes) const {
  if (op_ != Op::state) {
    fail(ErrorCode::invalid_argument, "weights cannot be read or written once they are packed");
  }
  check_size(type_, bytes);
}

}  // namespace temper
