#include "fuzz/check/model_source.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "fuzz/check/model_directory.h"
#include "fuzz/check/model_layout.h"
#include "fuzz/check/model_settings.h"
#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/formats/gguf.h"
#include "runtime/model/synthetic/synthetic.h"

namespace temper::fuzz {
namespace {

constexpr uint64_t kGgufAlignment = 32;

ModelFile assemble_model_file(Metadata metadata, std::span<const StoredTensor> tensors) {
  ModelFile file(ModelFormat::gguf, std::move(metadata));
  for (const StoredTensor& tensor : tensors) file.add_tensor(tensor);
  return file;
}

ModelFile make_model(const ModelCase& model, uint64_t seed) {
  const auto narrow = [](uint64_t number) {
    return static_cast<uint32_t>(std::min<uint64_t>(number, UINT32_MAX));
  };
  const bool has_window =
      model.architecture.starts_with("gemma") || model.architecture == "gpt-oss";
  const SyntheticShape shape{
      .name = "case",
      .architecture = model.architecture,
      .layer_count = narrow(model.layer_count),
      .hidden_size = narrow(model.hidden_size),
      .intermediate_size = narrow(model.intermediate_size),
      .head_count = narrow(model.kv_head_count * model.group_size),
      .kv_head_count = narrow(model.kv_head_count),
      .head_dim = narrow(model.head_dim),
      .vocabulary_size = narrow(model.vocabulary_size),
      .context_length = narrow(model.context_length),
      .tied_output = model.has_tied_embeddings,
      .epsilon = 1e-5F,
      // Low, so that every pair rotates within a short text.
      .rope_base = 100,
      .window = has_window ? narrow(model.window_size) : 0,
      .expert_count = narrow(model.expert_count),
      .used_expert_count = narrow(std::min(model.used_expert_count, model.expert_count))};
  ModelFile file = make_synthetic_model(shape, model.type, seed);
  if (model.has_biases) add_optional_biases(seed, file);
  if (model.is_directory) return file;
  apply_gguf_settings(model, file.get_mutable_metadata());
  if (!model.has_alternative_layout) return file;
  if (model.corruption != ModelCorruption::none) {
    fail(ErrorCode::invalid_argument, "a model with `alternative_layout` cannot have a `flaw`");
  }
  return assemble_model_file(file.get_metadata(), apply_layout(model, {file.get_tensors().begin(),
                                                                       file.get_tensors().end()}));
}

void duplicate_token(Metadata& metadata, uint64_t token_index) {
  constexpr const char* kKey = "tokenizer.ggml.tokens";
  const auto stored = metadata.get<std::vector<std::string_view>>(kKey);
  std::vector<std::string> tokens(stored.begin(), stored.end());
  tokens.back() = tokens[token_index % (tokens.size() - 1)];
  metadata.set(kKey, tokens);
}

// Bytes of 0xff are NaN in every float type and in every block's scale.
StoredTensor add_nan_row(const StoredTensor& tensor) {
  return {tensor.name, tensor.type, [tensor] {
            std::string bytes(tensor.read().as_text());
            const auto row_count = static_cast<size_t>(tensor.type.shape[0]);
            std::fill_n(bytes.begin(), bytes.size() / row_count, '\xff');
            return SharedBytes::from_container(std::move(bytes));
          }};
}

StoredTensor double_row_count(const StoredTensor& tensor) {
  TensorType type = tensor.type;
  type.shape[0] *= 2;
  return {tensor.name, type, [type] {
            return SharedBytes::from_container(std::vector<std::byte>(type.get_size_bytes()));
          }};
}

}  // namespace

ModelSource::ModelSource(const ModelCase& model, uint64_t seed)
    : synthetic_(make_model(model, seed)),
      unmodified_(synthetic_),
      corrupted_(corrupt_contents(model)) {
  if (model.is_directory) {
    path_ = directory_.emplace().get_path();
    unmodified_ = write_model_directory(model, synthetic_, path_);
  } else if (model.part_count > 0 || model.corruption >= ModelCorruption::truncated_file) {
    write_files(model);
  }
}

ModelFile ModelSource::open() const { return directory_ ? open_model_file(path_) : corrupted_; }

ModelFile ModelSource::corrupt_contents(const ModelCase& model) {
  Metadata metadata = unmodified_.get_metadata();
  std::vector<StoredTensor> tensors(unmodified_.get_tensors().begin(),
                                    unmodified_.get_tensors().end());
  // Every layer weight is required, and affects every token.
  std::vector<ptrdiff_t> required_indices;
  for (ptrdiff_t index = 0; const StoredTensor& tensor : tensors) {
    if (tensor.name.starts_with("blk.") && tensor.name.ends_with(".weight"))
      required_indices.push_back(index);
    ++index;
  }
  const auto corrupted_tensor =
      tensors.begin() + required_indices[model.corruption_index % required_indices.size()];
  switch (model.corruption) {
    case ModelCorruption::duplicate_token: duplicate_token(metadata, model.corruption_index); break;
    case ModelCorruption::nan_weights: *corrupted_tensor = add_nan_row(*corrupted_tensor); break;
    case ModelCorruption::missing_tensor:
      expected_error_substring_ = corrupted_tensor->name;
      tensors.erase(corrupted_tensor);
      break;
    case ModelCorruption::misshapen_tensor:
      expected_error_substring_ = corrupted_tensor->name;
      *corrupted_tensor = double_row_count(*corrupted_tensor);
      break;
    default: break;
  }
  return assemble_model_file(std::move(metadata), tensors);
}

void ModelSource::write_files(const ModelCase& model) {
  const std::span<const StoredTensor> tensors = corrupted_.get_tensors();
  const size_t part_count = std::clamp<size_t>(
      model.part_count, model.corruption >= ModelCorruption::missing_part ? 2 : 1, tensors.size());
  const PartName name{directory_.emplace() / "model", 1, static_cast<int64_t>(part_count)};
  const auto get_first_tensor_index = [&](size_t part) {
    return tensors.size() * part / part_count;
  };
  std::vector<std::string> paths;
  for (size_t part = 0; part < part_count; ++part) {
    Metadata metadata = part == 0 ? corrupted_.get_metadata() : Metadata();
    if (part_count > 1) {
      metadata.set("split.no", static_cast<uint16_t>(part));
      metadata.set("split.count", static_cast<uint16_t>(part_count));
      metadata.set("split.tensors.count", static_cast<int32_t>(tensors.size()));
    }
    paths.push_back(name.format_for_part(static_cast<int64_t>(part) + 1));
    write_gguf(
        paths.back(),
        assemble_model_file(
            std::move(metadata),
            tensors.first(get_first_tensor_index(part + 1)).subspan(get_first_tensor_index(part))));
  }

  // A user may open a split model by any of its parts.
  const size_t corrupted_part = model.corruption_index % part_count;
  path_ = paths[(corrupted_part + 1) % part_count];
  if (model.corruption == ModelCorruption::truncated_file) {
    const uint64_t last_bytes =
        tensors[get_first_tensor_index(corrupted_part + 1) - 1].type.get_size_bytes();
    const uint64_t required_bytes =
        get_file_size(paths[corrupted_part]) - (round_up(last_bytes, kGgufAlignment) - last_bytes);
    const auto length =
        static_cast<off_t>(required_bytes - 1 - model.corruption_index % required_bytes);
    if (truncate(paths[corrupted_part].c_str(), length) != 0)
      throw_file_error("truncate", paths[corrupted_part]);
    expected_error_substring_ = paths[corrupted_part];
  } else if (model.corruption == ModelCorruption::missing_part) {
    remove_recursively(paths[corrupted_part]);
    expected_error_substring_ = paths[corrupted_part];
  } else if (model.corruption == ModelCorruption::joined_parts) {
    expected_error_substring_ = path_ = *directory_ / "joined.gguf";
    const File joined(path_, O_WRONLY | O_CREAT);
    for (const std::string& path : paths) joined.write(read_file(path));
  }
}

}  // namespace temper::fuzz
