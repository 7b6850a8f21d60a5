#include "runtime/model/convert/gguf_conversion.h"

#include <cstring>
#include <map>

#include "runtime/model/convert/gguf_keys.h"
#include "runtime/model/generation_config.h"
#include "runtime/model/model_spec.h"
#include "runtime/model/parameter.h"
#include "runtime/model/unbound_tensors.h"
#include "runtime/quantize/mix.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/vocabulary.h"

namespace temper {
namespace {

// Returns `tensor` in f32, as (value + `offset`) * `factor`.
StoredTensor convert_to_f32(const StoredTensor& tensor, float offset, float factor) {
  return {tensor.name, {ElementType::f32, tensor.type.shape}, [=] {
            std::vector<float> values = read_parameter(tensor);
            for (float& value : values) value = (value + offset) * factor;
            return SharedBytes::from_container(std::move(values));
          }};
}

// Hugging Face rotates value i of a head with value i + half; GGUF's Llama has the two adjacent.
StoredTensor interleave_rope_pairs(StoredTensor tensor, int64_t head_dim) {
  tensor.read = [source = tensor, head_dim] {
    const SharedBytes input = source.read();
    const int64_t row_count = source.type.shape[0];
    const size_t row_bytes = input.span.size() / row_count;
    std::vector<std::byte> output(input.span.size());
    for (int64_t row = 0; row < row_count; ++row) {
      const int64_t index = row % head_dim;
      const int64_t source_row = row - index + index / 2 + index % 2 * (head_dim / 2);
      std::memcpy(&output[row * row_bytes], &input.span[source_row * row_bytes], row_bytes);
    }
    return SharedBytes::from_container(std::move(output));
  };
  return tensor;
}

// `tensor` has its GGUF name already. For `query_factor`, see GgufKeys.
StoredTensor convert_tensor(StoredTensor tensor, const ModelSpec& spec, float query_factor) {
  const std::string name = tensor.name;
  // llama.cpp's elementwise kernels take norm weights and biases only in f32.
  if (!is_quantizable(name, tensor.type.shape)) {
    tensor =
        convert_to_f32(tensor, name.ends_with("norm.weight") ? spec.config.norm_weight_offset : 0,
                       name.ends_with(".attn_q_norm.weight") ? query_factor : 1);
  } else if (query_factor != 1 && spec.architecture.name == "gemma2" &&
             name.ends_with(".attn_q.weight")) {
    tensor = convert_to_f32(tensor, 0, query_factor);
  }
  const bool is_rotated =
      name.find(".attn_q.") != std::string::npos || name.find(".attn_k.") != std::string::npos;
  if (spec.architecture.name != "llama" || !is_rotated) return tensor;
  return interleave_rope_pairs(std::move(tensor), spec.config.head_dim);
}

using TensorMap = std::map<std::string, StoredTensor>;

// Replaces the parts of `fused` in `layer` by their concatenation, which llama.cpp expects.
void fuse_tensors(TensorMap& tensors, const ModelSpec& spec, const FusedTensor& fused,
                  int64_t layer) {
  std::vector<StoredTensor> parts;
  const Extents shape = spec.architecture.get_fused_shape(fused, spec.config);
  parts.reserve(fused.parts.size());
  for (const std::string_view part : fused.parts) {
    parts.push_back(std::move(tensors.extract(make_layer_name(layer, part) + ".weight").mapped()));
  }
  const std::string name = make_layer_name(layer, fused.name) + ".weight";
  tensors.emplace(name, concatenate_tensors(name, shape, std::move(parts)));
}

TensorMap convert_tensors(const ModelSpec& spec, float query_factor) {
  TensorMap tensors;
  for (const auto& [name, tensor] : spec.tensors) {
    tensors.emplace(name, convert_tensor({name, tensor.type, tensor.read}, spec, query_factor));
  }
  for (const FusedTensor& fused : spec.architecture.fused_tensors) {
    for (int64_t layer = 0; layer < spec.config.layer_count; ++layer)
      fuse_tensors(tensors, spec, fused, layer);
  }
  // llama.cpp requires the output matrix of this architecture.
  if (spec.architecture.name == "gpt-oss" && spec.config.tied_output) {
    const StoredTensor& embedding = tensors.at("token_embd.weight");
    tensors.emplace("output.weight", StoredTensor{"output.weight", embedding.type, embedding.read});
  }
  return tensors;
}

}  // namespace

ModelFile convert_to_gguf(const ModelFile& file) {
  if (file.get_format() == ModelFormat::gguf) return file;
  const ModelSpec spec(file);
  GgufKeys keys = convert_keys_to_gguf(file, spec.config);
  if (has_tokenizer(file)) {
    write_gguf_vocabulary(read_hugging_face_vocabulary(file), spec.config.vocabulary_size,
                          keys.metadata);
  }
  if (const auto source = find_chat_template(file)) {
    keys.metadata.set("tokenizer.chat_template", *source);
  }

  ModelFile result(ModelFormat::gguf, std::move(keys.metadata));
  result.add_mapped_files(file.get_mapped_files());
  for (const StoredTensor& divisors : keys.rope_divisors) result.add_tensor(divisors);
  for (auto& [name, tensor] : convert_tensors(spec, keys.query_factor))
    result.add_tensor(std::move(tensor));
  return result;
}

void check_model_metadata(const ModelFile& file) {
  const ModelConfig config = read_model_config(file);
  if (!config.is_encoder) read_generation_defaults(file);
  if (file.get_format() != ModelFormat::gguf) convert_keys_to_gguf(file, config);
}

}  // namespace temper
