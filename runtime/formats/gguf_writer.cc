#include <algorithm>

#include "runtime/base/arithmetic.h"
#include "runtime/base/bulk_file.h"
#include "runtime/base/error.h"
#include "runtime/base/mapped_file.h"
#include "runtime/formats/chunked_reader.h"
#include "runtime/formats/encoding.h"
#include "runtime/formats/gguf.h"
#include "runtime/formats/gguf_types.h"

namespace temper {
namespace {

using encoding::append_value;

size_t round_up_to_alignment(size_t bytes) { return round_up(bytes, gguf::kDefaultAlignment); }

uint32_t get_type_number(const StoredTensor& tensor) {
  for (const gguf::TensorTypeEntry& entry : gguf::kTensorTypes) {
    if (entry.type.element == tensor.type.element) return entry.number;
  }
  fail(ErrorCode::unsupported, "tensor '{}': GGUF has no type {}", tensor.name,
       get_name(tensor.type.element));
}

std::string encode_header(const ModelFile& model) {
  Metadata metadata = model.get_metadata();
  metadata.erase("general.alignment");
  std::string header(gguf::kMagic);
  append_value(header, uint32_t{3});
  append_value(header, uint64_t{model.get_tensors().size()});
  append_value(header, uint64_t{metadata.get_entries().size()});
  const auto append_keys = [&](bool is_architecture_pass) {
    for (const auto& [key, value] : metadata.get_entries()) {
      if ((key == "general.architecture") != is_architecture_pass) continue;
      append_value(header, key);
      append_value(header, value.type);
      header += value.bytes.as_text();
    }
  };
  // Programs that look only at the start of a file expect the architecture there.
  append_keys(true);
  append_keys(false);

  uint64_t offset = 0;
  for (const StoredTensor& tensor : model.get_tensors()) {
    append_value(header, tensor.name);
    append_value(header, static_cast<uint32_t>(tensor.type.get_rank()));
    for (size_t axis = tensor.type.get_rank(); axis > 0; --axis) {
      append_value(header, tensor.type.shape[axis - 1]);
    }
    append_value(header, get_type_number(tensor));
    append_value(header, offset);
    offset += round_up_to_alignment(tensor.type.get_size_bytes());
  }
  header.resize(round_up_to_alignment(header.size()));
  return header;
}

}  // namespace

void write_gguf(const std::string& path, const ModelFile& model,
                const std::function<void(const StoredTensor&)>& before_tensor,
                const std::function<void(std::string_view)>& on_write) {
  model.check_tensor_types_supported();
  BulkFile file(path);
  uint64_t written_bytes = 0;
  const auto write_bytes = [&](std::string_view bytes) {
    if (on_write) on_write(bytes);
    file.write(bytes);
    written_bytes += bytes.size();
  };
  write_bytes(encode_header(model));
  for (const StoredTensor& tensor : model.get_tensors()) {
    if (before_tensor) before_tensor(tensor);
    const uint64_t start = written_bytes;
    if (const auto* chunked_reader = tensor.read.target<ChunkedReader>()) {
      chunked_reader->produce_chunks(write_bytes);
    } else {
      write_bytes(tensor.read().as_text());
    }
    const size_t size = tensor.type.get_size_bytes();
    if (written_bytes - start != size) {
      fail(ErrorCode::internal, "tensor '{}' produced {} bytes for the type {}", tensor.name,
           written_bytes - start, to_string(tensor.type));
    }
    write_bytes(std::string(round_up_to_alignment(size) - size, '\0'));
  }
  for (const SharedBytes& source : model.get_mapped_files()) check_file_unchanged(source);
  file.commit();
}

uint64_t compute_gguf_size(const ModelFile& model) {
  uint64_t bytes = encode_header(model).size();
  for (const StoredTensor& tensor : model.get_tensors())
    bytes += round_up_to_alignment(tensor.type.get_size_bytes());
  return bytes;
}

}  // namespace temper
