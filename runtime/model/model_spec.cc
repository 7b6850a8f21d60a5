#include "runtime/model/model_spec.h"

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/model/hyperparameters.h"
#include "runtime/model/unbound_tensors.h"

namespace temper {
namespace {

// Finds each role's tensors under the file's naming scheme.
class TensorMatcher {
 public:
  TensorMatcher(const ModelFile& file, ModelSpec& spec)
      : file_(file), spec_(spec), unbound_(file), is_gguf_(file.get_format() == ModelFormat::gguf) {
    const Architecture& architecture = spec.architecture;
    const std::string embedding = get_stored_name(architecture.tensors.front()) + ".weight";
    // The prefix of Hugging Face names depends on the model class: "model.", "bert.",
    // "language_model.model." or none.
    for (const StoredTensor& tensor : file.get_tensors()) {
      if (is_gguf_ || !tensor.name.ends_with(embedding)) continue;
      root_ = tensor.name.substr(0, tensor.name.size() - embedding.size());
    }
    layer_root_ = is_gguf_ ? "blk." : root_ + std::string(architecture.layer_prefix);
    const Extents& shape = file.get_tensor(root_ + embedding).type.shape;
    if (shape.size() != 2 || shape[0] < 1 || shape[0] > Hyperparameters::kMaxCount) {
      fail(ErrorCode::invalid_model, "{}: tensor '{}' has shape {}, and needs a row for each token",
           file.get_metadata().get_source(), root_ + embedding, to_string(shape));
    }
    spec.config.vocabulary_size = shape[0];
  }

  void bind_model_tensors() {
    unbound_.set_prefix(root_);
    for (const TensorRole& role : spec_.architecture.tensors) {
      bind_role(role, std::string(role.name));
    }
  }

  void bind_layer_tensors(int64_t layer) {
    const Architecture& architecture = spec_.architecture;
    unbound_.set_prefix(fmt::format("{}{}.", layer_root_, layer));
    for (const FusedTensor& fused : architecture.fused_tensors) split_fused_tensor(fused);
    if (architecture.rewrite_layer_tensors != nullptr) {
      architecture.rewrite_layer_tensors(unbound_, spec_.config);
    }
    for (const TensorRole& role : architecture.layer_tensors) {
      bind_role(role, make_layer_name(layer, role.name));
    }
  }

  // Binds the output matrix. Returns false if it is tied to the embedding matrix.
  bool bind_output_matrix() {
    const Metadata& metadata = file_.get_metadata();
    const std::string parent_prefix =
        root_.ends_with("model.") ? root_.substr(0, root_.size() - 6) : "";
    for (const std::string& prefix : {parent_prefix, std::string()}) {
      const std::string stem = prefix + get_stored_name(kOutputMatrix);
      if (file_.find_tensor(stem + ".weight") == nullptr) continue;
      if (is_copy_of_tied_embedding(file_.get_tensor(stem + ".weight"))) return false;
      unbound_.set_prefix(prefix);
      bind_role(kOutputMatrix, std::string(kOutputMatrix.name));
      return true;
    }
    if (!metadata.get_or<bool>("tie_word_embeddings", true)) {
      metadata.throw_invalid("tie_word_embeddings",
                             "is false, but tensor 'lm_head.weight' is missing");
    }
    return false;
  }

  // Throws for an unbound layer or output tensor. Other tensors may belong to a vision tower or a
  // classifier.
  void reject_unbound_tensors() const {
    for (const auto& [name, tensor] : unbound_.get_remaining()) {
      const bool is_model_tensor =
          tensor.name.starts_with(layer_root_) || tensor.name.starts_with("output") ||
          tensor.name.starts_with("token_embd") ||
          (is_gguf_ && tensor.name.starts_with("dense_")) || tensor.name.ends_with("lm_head.bias");
      if (!is_model_tensor) continue;
      if (tensor.name.ends_with("rotary_emb.inv_freq")) continue;  // Derived from the config.
      fail(ErrorCode::unsupported, "{}: tensor '{}' is not part of a {} model of {} layers",
           file_.get_metadata().get_source(), make_printable(tensor.name), spec_.architecture.name,
           spec_.config.layer_count);
    }
  }

 private:
  // Some checkpoints store the tied matrix twice. If the two differ, transformers uses both.
  bool is_copy_of_tied_embedding(const StoredTensor& output) const {
    const StoredTensor& embedding = spec_.tensors.at("token_embd.weight");
    return file_.get_metadata().get_or<bool>("tie_word_embeddings", false) &&
           output.type == embedding.type && output.read().as_text() == embedding.read().as_text();
  }

  // Returns whether the bias of `role`, which is named `bias_name`, must be bound.
  bool is_bias_used(const TensorRole& role, const std::string& bias_name) const {
    if (role.bias == Presence::absent || role.bias == Presence::required) {
      return role.bias == Presence::required;
    }
    const bool is_optional = role.bias == Presence::optional;
    const bool is_present = unbound_.contains(bias_name);
    if (is_gguf_) return is_present || !is_optional;
    const Hyperparameters hyperparameters(file_);
    const Key key{"", std::string(role.bias_key)};
    if (hyperparameters.find<bool>(key).value_or(!is_optional)) return is_present || !is_optional;
    if (!is_present) return false;
    // transformers ignores a bias tensor that config.json does not enable.
    hyperparameters.throw_invalid(key, fmt::format("is not true, but the model has the tensor '{}'",
                                                   unbound_.get_full_name(bias_name)));
  }

  template <class Role>
  std::string get_stored_name(const Role& role) const {
    return std::string(is_gguf_ ? role.name : role.hugging_face_name);
  }

  void split_fused_tensor(const FusedTensor& fused) {
    std::vector<UnboundTensors::Part> parts;
    for (const std::string_view name : fused.parts) {
      const TensorRole& role = spec_.architecture.get_layer_role(name);
      parts.push_back({get_stored_name(role) + ".weight", role.get_shape(spec_.config)[0]});
    }
    if (unbound_.contains(parts.front().name)) return;
    unbound_.split(get_stored_name(fused) + ".weight", 0, parts);
  }

  // Binds the tensors of `role` under the current prefix to the GGUF stem `name`.
  void bind_role(const TensorRole& role, const std::string& name) {
    const std::string stem = get_stored_name(role);
    // The original BERT checkpoints name a norm's tensors gamma and beta.
    unbound_.rename(stem + ".gamma", stem + ".weight");
    unbound_.rename(stem + ".beta", stem + ".bias");
    bind_tensor(name + ".weight", unbound_.take(stem + ".weight", role.get_shape(spec_.config)));
    if (!is_bias_used(role, stem + ".bias")) return;
    bind_tensor(name + ".bias", unbound_.take(stem + ".bias", role.get_bias_shape(spec_.config)));
  }

  void bind_tensor(std::string name, StoredTensor tensor) {
    if (!is_float(tensor.type.element) && !is_quantized_weight(tensor.type.element)) {
      fail(ErrorCode::unsupported, "{}: tensor '{}' is {}, which is not a weight format",
           file_.get_metadata().get_source(), tensor.name, get_name(tensor.type.element));
    }
    spec_.tensors.emplace(std::move(name), std::move(tensor));
  }

  const ModelFile& file_;
  ModelSpec& spec_;
  UnboundTensors unbound_;
  bool is_gguf_;
  std::string root_;
  std::string layer_root_;
};

}  // namespace

ModelConfig read_model_config(const ModelFile& file) {
  const Architecture architecture = find_architecture(file);
  const Hyperparameters hyperparameters(file);
  ModelConfig config = architecture.read_config(hyperparameters);
  config.embedding = read_embedding_config(hyperparameters, config);
  return config;
}

ModelSpec::ModelSpec(const ModelFile& file)
    : architecture(find_architecture(file)), config(read_model_config(file)) {
  TensorMatcher matcher(file, *this);
  matcher.bind_model_tensors();
  for (int64_t layer = 0; layer < config.layer_count; ++layer) matcher.bind_layer_tensors(layer);
  if (!config.is_encoder) config.tied_output = !matcher.bind_output_matrix();
  matcher.reject_unbound_tensors();
}

}  // namespace temper
