#include "runtime/quantize/quantize.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/formats/chunked_reader.h"
#include "runtime/formats/printable.h"
#include "runtime/quantize/codec.h"

namespace temper {
namespace {

size_t get_row_bytes(ElementType element, const Extents& shape) {
  return TensorType{element, {shape.back()}}.get_size_bytes();
}

[[noreturn]] void throw_value_too_large(const StoredTensor& source, ElementType element,
                                        int64_t first_row, std::span<const float> values) {
  const auto largest =
      std::ranges::max_element(values, {}, [](float value) { return std::abs(value); });
  fail(ErrorCode::invalid_model, "tensor '{}' holds {} in row {}, which is too large for {}",
       make_printable(source.name), *largest,
       first_row + (largest - values.begin()) / source.type.shape.back(), get_name(element));
}

// Encodes `source` as `element`, in row blocks that stay in the CPU cache until `sink` has written
// them.
void convert_tensor(const StoredTensor& source, ElementType element,
                    std::span<const float> importance, ThreadPool& pool,
                    const ChunkedReader::Sink& sink) {
  const SharedBytes input = source.read();
  if (element == source.type.element) {
    require_finite(source, input);
    return sink(input.as_text());
  }
  constexpr int64_t kRowsPerTask = 16;
  const int64_t column_count = source.type.shape.back();
  const int64_t row_count = source.type.get_element_count() / column_count;
  const size_t stride = get_row_bytes(element, source.type.shape);
  const size_t source_stride = get_row_bytes(source.type.element, source.type.shape);
  const WeightEncoder encoder(element);
  const auto block_row_count =
      static_cast<int64_t>(kRowsPerTask * std::max<size_t>(4 * pool.get_thread_count(),
                                                           2 * kMiB / (kRowsPerTask * stride)));
  const auto row_block =
      std::make_unique_for_overwrite<std::byte[]>(std::min(row_count, block_row_count) * stride);
  std::vector<std::vector<float>> values_by_worker(pool.get_thread_count());
  for (int64_t first_row = 0; first_row < row_count; first_row += block_row_count) {
    const int64_t count = std::min(block_row_count, row_count - first_row);
    pool.parallel_for_with_worker_index(
        count, kRowsPerTask, [&](int64_t begin, int64_t end, int64_t worker_index) {
          std::vector<float>& values = values_by_worker[worker_index];
          for (int64_t row = begin; row < end; row += kRowsPerTask) {
            values.resize(std::min(kRowsPerTask, end - row) * column_count);
            read_rows(source, input, first_row + row, values);
            const auto rest = input.span.subspan((first_row + row) * source_stride);
            const auto next = rest.subspan(std::min(kRowsPerTask * source_stride, rest.size()));
            const auto prefetch_bytes =
                next.first(std::min(kRowsPerTask * source_stride, next.size()));
            if (!encoder.encode(values, &row_block[row * stride], importance, prefetch_bytes))
              throw_value_too_large(source, element, first_row + row, values);
          }
        });
    sink({reinterpret_cast<const char*>(row_block.get()), count * stride});
  }
}

MixContext read_mix_context(const ModelFile& model) {
  const Metadata& metadata = model.get_metadata();
  const auto read_count = [&](std::string_view name, int64_t fallback) {
    const auto values = metadata.get_or<std::vector<int64_t>>(
        fmt::format("{}.{}", metadata.get<std::string_view>("general.architecture"), name), {});
    return values.empty()
               ? fallback
               : std::clamp<int64_t>(values.front(), std::min<int64_t>(fallback, 1), INT32_MAX);
  };
  const int64_t head_count = read_count("attention.head_count", 1);
  return {read_count("block_count", 1),
          head_count / read_count("attention.head_count_kv", head_count),
          !model.has_tensor("output.weight"), read_count("expert_count", 0)};
}

}  // namespace

bool is_convertible(const StoredTensor& tensor) {
  const std::string& name = tensor.name;
  return tensor.type.element != ElementType::i32 && tensor.type.get_rank() > 0 &&
         tensor.type.get_element_count() > 0 && !name.starts_with("v.") &&
         !name.starts_with("a.") && !name.starts_with("mm.");
}

void read_rows(const StoredTensor& tensor, const SharedBytes& bytes, int64_t first_row,
               std::span<float> values) {
  const TensorType& type = tensor.type;
  decode_weights(type.element, &bytes.span[first_row * get_row_bytes(type.element, type.shape)],
                 values);
  if (const size_t invalid_index = count_leading_finite(values); invalid_index < values.size()) {
    fail(ErrorCode::invalid_model, "tensor '{}' holds {} in row {}: the model is corrupted",
         make_printable(tensor.name), values[invalid_index],
         first_row + invalid_index / type.shape.back());
  }
}

void require_finite(const StoredTensor& tensor, const SharedBytes& bytes) {
  const auto finite_count =
      static_cast<int64_t>(count_leading_finite(tensor.type.element, bytes.span));
  if (finite_count == tensor.type.get_element_count()) return;
  std::vector<float> row(tensor.type.shape.back());
  read_rows(tensor, bytes, finite_count / std::ssize(row), row);
}

ModelFile convert_tensors(const ModelFile& model, std::span<const ElementType> types,
                          const Mix& mix, ThreadPool& pool, const Importance& importance) {
  model.check_tensor_types_supported();
  Metadata metadata = model.get_metadata();
  for (const char* key : {"split.no", "split.count", "split.tensors.count"}) metadata.erase(key);
  metadata.set("general.file_type", mix.file_type);
  metadata.set("general.quantization_version", uint32_t{2});
  ModelFile result(ModelFormat::gguf, std::move(metadata));
  result.add_mapped_files(model.get_mapped_files());
  for (size_t index = 0; const StoredTensor& tensor : model.get_tensors()) {
    const ElementType element = types[index++];
    if (is_convertible(tensor)) {
      const auto listed = importance.find(tensor.name);
      const std::vector<float> columns =
          listed == importance.end() ? std::vector<float>() : listed->second;
      if (!columns.empty() && std::ssize(columns) != tensor.type.shape.back()) {
        fail(ErrorCode::invalid_argument, "tensor '{}' has {} columns, and an importance for {}",
             make_printable(tensor.name), tensor.type.shape.back(), columns.size());
      }
      const TensorType type = {element, tensor.type.shape};
      const auto produce = [tensor, element, columns, &pool](const ChunkedReader::Sink& sink) {
        convert_tensor(tensor, element, columns, pool, sink);
      };
      result.add_tensor({tensor.name, type, ChunkedReader{type.get_size_bytes(), produce}});
    } else {
      result.add_tensor(tensor);
    }
  }
  return result;
}

ModelFile quantize(const ModelFile& model, const Mix& mix, ThreadPool& pool,
                   const Importance& importance) {
  const MixContext context = read_mix_context(model);
  std::vector<ElementType> types;
  for (const StoredTensor& tensor : model.get_tensors()) {
    const TensorType chosen{mix.choose_type(tensor.name, tensor.type.shape, context),
                            tensor.type.shape};
    // gpt-oss's experts were trained in MXFP4, so a larger block format could only add error.
    const bool is_kept = tensor.type.element == ElementType::mxfp4 &&
                         is_expert_matrix(tensor.name) && is_quantized_weight(chosen.element) &&
                         chosen.get_size_bytes() >= tensor.type.get_size_bytes();
    types.push_back(is_kept ? tensor.type.element : chosen.element);
  }
  return convert_tensors(model, types, mix, pool, importance);
}

}  // namespace temper
