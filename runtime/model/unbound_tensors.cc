#include "runtime/model/unbound_tensors.h"

#include <algorithm>
#include <cstring>

#include "runtime/base/error.h"
#include "runtime/base/mapped_file.h"
#include "runtime/formats/chunked_reader.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

bool can_slice(const TensorType& type, size_t axis) {
  return axis + (is_scalar(type.element) ? 0 : 1) < type.get_rank();
}

// Returns the `count` entries `first`, `first` + `step`, ... along `axis` of `source`.
StoredTensor slice_tensor(const StoredTensor& source, size_t axis, int64_t first, int64_t count,
                          int64_t step) {
  const Extents& shape = source.type.shape;
  TensorType type = source.type;
  type.shape[axis] = count;
  const Extents entry_shape(std::span(shape.begin() + axis + 1, shape.end()));
  const size_t entry_bytes = TensorType{type.element, entry_shape}.get_size_bytes();
  const auto read = [=, outer_count = shape.first(axis).get_product(), extent = shape[axis]] {
    const SharedBytes input = source.read();
    if (outer_count == 1 && step == 1) {
      return input.subspan(first * entry_bytes, count * entry_bytes);
    }
    std::vector<char> output;
    output.reserve(type.get_size_bytes());
    for (int64_t index = 0; index < outer_count * count; ++index) {
      const int64_t entry = index / count * extent + first + index % count * step;
      const std::string_view bytes = input.as_text().substr(entry * entry_bytes, entry_bytes);
      output.insert(output.end(), bytes.begin(), bytes.end());
    }
    return SharedBytes::from_container(std::move(output));
  };
  return {step == 1 ? fmt::format("{}[{}:{}]", source.name, first, first + count)
                    : fmt::format("{}[{}::{}]", source.name, first, step),
          type, read};
}

// Transposes each of the matrices of `shape` in `input`, in strips that stay in the CPU cache.
template <class Element>
SharedBytes transpose_matrices(const SharedBytes& input, const Extents& shape) {
  constexpr int64_t kStripRowCount = 32;
  const int64_t row_count = shape[1];
  const int64_t column_count = shape[2];
  std::vector<Element> output(shape.get_product());
  for (int64_t start = 0; start < shape.get_product(); start += row_count * column_count) {
    for (int64_t first_row = 0; first_row < row_count; first_row += kStripRowCount) {
      const int64_t end_row = std::min(first_row + kStripRowCount, row_count);
      for (int64_t column = 0; column < column_count; ++column) {
        for (int64_t row = first_row; row < end_row; ++row) {
          std::memcpy(&output[start + column * row_count + row],
                      &input.span[(start + row * column_count + column) * sizeof(Element)],
                      sizeof(Element));
        }
      }
    }
  }
  return SharedBytes::from_container(std::move(output));
}

constexpr size_t kMxfp4CodeBytes = 16;

// Byte i of `codes` has the values 2i and 2i + 1 of its block. In GGUF's layout a block starts with
// its scale, and byte i has the values i and i + 16.
SharedBytes repack_mxfp4(const SharedBytes& codes, const SharedBytes& scales) {
  constexpr size_t kHalf = kMxfp4CodeBytes / 2;
  std::vector<std::byte> output(codes.span.size() + scales.span.size());
  for (size_t block = 0; block < scales.span.size(); ++block) {
    const std::byte* from = &codes.span[block * kMxfp4CodeBytes];
    std::byte* to = &output[block * (kMxfp4CodeBytes + 1)];
    to[0] = scales.span[block];
    for (size_t index = 0; index < kHalf; ++index) {
      to[1 + 2 * index] = (from[index] & std::byte{0x0f}) | from[kHalf + index] << 4;
      to[2 + 2 * index] = from[index] >> 4 | (from[kHalf + index] & std::byte{0xf0});
    }
  }
  if (codes.is_mapped) release_pages(codes.span);
  return SharedBytes::from_container(std::move(output));
}

}  // namespace

UnboundTensors::UnboundTensors(const ModelFile& file) : file_(file) {
  for (const StoredTensor& tensor : file.get_tensors()) tensors_.emplace(tensor.name, tensor);
}

bool UnboundTensors::contains(std::string_view name) const {
  const std::string full_name = get_full_name(name);
  return tensors_.contains(full_name) || file_.has_unsupported_tensor(full_name);
}

StoredTensor UnboundTensors::take(std::string_view name) {
  const std::string full_name = get_full_name(name);
  auto entry = tensors_.extract(full_name);
  if (entry) return std::move(entry.mapped());
  file_.find_tensor(full_name);  // Throws if its type is not supported.
  fail(ErrorCode::invalid_model, "{}: tensor '{}' is missing", file_.get_name(), full_name);
}

StoredTensor UnboundTensors::take(std::string_view name, const Extents& shape) {
  StoredTensor tensor = take(name);
  if (tensor.type.shape != shape) throw_invalid(tensor, to_string(shape));
  return tensor;
}

void UnboundTensors::insert(std::string_view name, StoredTensor tensor) {
  const auto [entry, is_new] = tensors_.try_emplace(get_full_name(name), tensor);
  if (is_new) return;
  fail(ErrorCode::invalid_model, "{}: the tensors '{}' and '{}' have the same role",
       file_.get_name(), make_printable(entry->second.name), make_printable(tensor.name));
}

void UnboundTensors::throw_invalid(const StoredTensor& tensor, std::string_view expected) const {
  fail(ErrorCode::invalid_model, "{}: tensor '{}' has the shape {}, but the model's keys imply {}",
       file_.get_name(), tensor.name, to_string(tensor.type.shape), expected);
}

void UnboundTensors::rename(std::string_view from, std::string_view to) {
  if (contains(from) && !contains(to)) insert(to, take(from));
}

void UnboundTensors::split(std::string_view name, size_t axis, std::span<const Part> parts) {
  const StoredTensor source = take(name);
  int64_t total = 0;
  for (const Part& part : parts) total += part.extent;
  if (!can_slice(source.type, axis) || source.type.shape[axis] != total) {
    throw_invalid(source, fmt::format("an extent of {} on axis {}", total, axis));
  }
  for (int64_t first = 0; const Part& part : parts) {
    insert(part.name, slice_tensor(source, axis, first, part.extent, 1));
    first += part.extent;
  }
}

void UnboundTensors::deinterleave(std::string_view name, std::string_view even_name,
                                  std::string_view odd_name) {
  const StoredTensor source = take(name);
  if (!can_slice(source.type, 1) || source.type.shape[1] % 2 != 0) {
    throw_invalid(source, "an even extent on axis 1");
  }
  insert(even_name, slice_tensor(source, 1, 0, source.type.shape[1] / 2, 2));
  insert(odd_name, slice_tensor(source, 1, 1, source.type.shape[1] / 2, 2));
}

void UnboundTensors::stack(std::string_view pattern, int64_t count, std::string_view to) {
  const auto get_part_name = [&](int64_t index) {
    return std::string(pattern).replace(pattern.find('*'), 1, std::to_string(index));
  };
  if (!contains(get_part_name(0))) return;
  std::vector<StoredTensor> parts = {take(get_part_name(0))};
  const Extents shape = parts.front().type.shape;
  if (shape.size() != 2) throw_invalid(parts.front(), "a matrix");
  while (std::ssize(parts) < count) parts.push_back(take(get_part_name(std::ssize(parts)), shape));
  insert(to, concatenate_tensors(get_full_name(pattern), {count, shape[0], shape[1]},
                                 std::move(parts)));
}

void UnboundTensors::transpose(std::string_view name) {
  const StoredTensor source = take(name);
  const auto& [element, shape] = source.type;
  if (shape.size() != 3 || !is_float(element)) throw_invalid(source, "floats of rank 3");
  const auto transpose =
      element == ElementType::f32 ? transpose_matrices<uint32_t> : transpose_matrices<uint16_t>;
  insert(name, {source.name + ".T", {element, {shape[0], shape[2], shape[1]}}, [source, transpose] {
                  return transpose(source.read(), source.type.shape);
                }});
}

void UnboundTensors::merge_mxfp4(std::string_view name) {
  const std::string full_name = get_full_name(name);
  const ByteTensor codes = file_.get_byte_tensor(full_name + "_blocks");
  const ByteTensor scales = file_.get_byte_tensor(full_name + "_scales");
  const Extents& shape = scales.shape;
  if (shape.size() != 3 ||
      codes.shape != Extents{shape[0], shape[1], shape[2], int64_t{kMxfp4CodeBytes}}) {
    fail(ErrorCode::invalid_model,
         "{}: tensor '{}_blocks' has the shape {}, and its scales {}; expected [experts, rows, "
         "blocks, 16] and [experts, rows, blocks]",
         file_.get_name(), full_name, to_string(codes.shape), to_string(shape));
  }
  const int64_t column_count = shape[2] * get_block_size(ElementType::mxfp4);
  insert(name, {full_name,
                {ElementType::mxfp4, {shape[0], shape[1], column_count}},
                [codes, scales] { return repack_mxfp4(codes.bytes, scales.bytes); }});
}

StoredTensor concatenate_tensors(std::string name, const Extents& shape,
                                 std::vector<StoredTensor> parts) {
  const TensorType type{parts.front().type.element, shape};
  for (const StoredTensor& part : parts) {
    if (part.type.element == type.element) continue;
    fail(ErrorCode::unsupported, "tensor '{}' is {}, and must have the type of '{}', which is {}",
         part.name, get_name(part.type.element), parts.front().name, get_name(type.element));
  }
  const auto shared_parts = std::make_shared<const std::vector<StoredTensor>>(std::move(parts));
  const auto produce = [shared_parts](const ChunkedReader::Sink& sink) {
    for (const StoredTensor& part : *shared_parts) sink(part.read().as_text());
  };
  return {std::move(name), type, ChunkedReader{type.get_size_bytes(), produce}};
}

}  // namespace temper
