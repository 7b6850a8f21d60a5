#include "fuzz/check/model_layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

namespace temper::fuzz {
namespace {

// Each operation applies to every layer: its arguments are the ends of tensor names.
class TensorRewriter {
 public:
  explicit TensorRewriter(std::vector<StoredTensor> tensors) {
    for (StoredTensor& tensor : tensors) insert(std::move(tensor));
  }

  std::vector<StoredTensor> take_tensors() && {
    std::vector<StoredTensor> tensors;
    tensors.reserve(tensors_.size());
    for (auto& entry : tensors_) tensors.push_back(std::move(entry.second));
    return tensors;
  }

  void rename(const std::string& from, const std::string& to) {
    for (const std::string& prefix : list_prefixes(from)) {
      const StoredTensor tensor = take(prefix + from);
      insert({prefix + to, tensor.type, tensor.read});
    }
  }

  // Stores each expert's matrix as `list_name`.INDEX`suffix`.
  void unstack(const std::string& from, const std::string& list_name, const std::string& suffix) {
    for (const std::string& prefix : list_prefixes(from)) {
      const StoredTensor stack = take(prefix + from);
      const SharedBytes bytes = stack.read();
      const TensorType type{stack.type.element, {stack.type.shape[1], stack.type.shape[2]}};
      const size_t size = type.get_size_bytes();
      for (int64_t expert = 0; expert < stack.type.shape[0]; ++expert) {
        insert({fmt::format("{}{}.{}{}", prefix, list_name, expert, suffix), type,
                [=] { return bytes.subspan(expert * size, size); }});
      }
    }
  }

  // Joins `parts` along `axis`, unless a mix gave them different types, or the layer has no tensor
  // `required`.
  void merge(const std::vector<std::string>& parts, size_t axis, const std::string& to,
             const std::string& required = "") {
    for (const std::string& prefix : list_prefixes(parts.front())) {
      TensorType type = tensors_.at(prefix + parts.front()).type;
      const auto has_same_type = [&](const std::string& part) {
        return tensors_.at(prefix + part).type.element == type.element;
      };
      if (!std::ranges::all_of(parts, has_same_type)) continue;
      if (!required.empty() && !tensors_.contains(prefix + required)) continue;
      type.shape[axis] = 0;
      std::string data;
      for (const std::string& part : parts) {
        const StoredTensor tensor = take(prefix + part);
        type.shape[axis] += tensor.type.shape[axis];
        data += tensor.read().as_text();
      }
      insert({prefix + to, type,
              [bytes = SharedBytes::from_container(std::move(data))] { return bytes; }});
    }
  }

  void swap_matrix_extents(const std::string& name) {
    for (const std::string& prefix : list_prefixes(name)) {
      Extents& shape = tensors_.at(prefix + name).type.shape;
      std::swap(shape[1], shape[2]);
    }
  }

 private:
  std::vector<std::string> list_prefixes(const std::string& suffix) const {
    std::vector<std::string> prefixes;
    for (const auto& [name, tensor] : tensors_) {
      if (name.ends_with('.' + suffix))
        prefixes.push_back(name.substr(0, name.size() - suffix.size()));
    }
    return prefixes;
  }

  StoredTensor take(const std::string& name) { return std::move(tensors_.extract(name).mapped()); }
  void insert(StoredTensor tensor) {
    std::string name = tensor.name;
    tensors_.emplace(std::move(name), std::move(tensor));
  }

  std::map<std::string, StoredTensor> tensors_;
};

struct ExpertMatrix {
  std::string name;
  std::string mixtral_name;
};
const ExpertMatrix kExpertMatrices[] = {{"gate", "w1"}, {"up", "w3"}, {"down", "w2"}};

// As transformers 5 saves experts.
void merge_expert_matrices(TensorRewriter& tensors) {
  tensors.merge({"experts.gate_proj.weight", "experts.up_proj.weight"}, 1, "experts.gate_up_proj");
  tensors.rename("experts.down_proj.weight", "experts.down_proj");
}

void apply_directory_layout(const ModelCase& model, TensorRewriter& tensors) {
  if (model.architecture == "gpt-oss") {
    merge_expert_matrices(tensors);
    tensors.swap_matrix_extents("experts.gate_up_proj");
    tensors.swap_matrix_extents("experts.down_proj");
    tensors.merge({"experts.gate_proj.bias", "experts.up_proj.bias"}, 1,
                  "experts.gate_up_proj_bias");
    tensors.rename("experts.down_proj.bias", "experts.down_proj_bias");
    tensors.rename("sinks.weight", "sinks");
  } else if (model.has_alternative_layout) {
    merge_expert_matrices(tensors);
    tensors.rename("block_sparse_moe.gate.weight", "mlp.gate.weight");
  } else {
    for (const auto& [name, mixtral_name] : kExpertMatrices) {
      const std::string stack_name = fmt::format("mlp.experts.{}_proj.weight", name);
      if (model.architecture == "llama") {
        tensors.unstack(stack_name, "block_sparse_moe.experts",
                        fmt::format(".{}.weight", mixtral_name));
      } else {
        tensors.unstack(stack_name, "mlp.experts", fmt::format(".{}_proj.weight", name));
      }
    }
  }
}

// Ollama's gpt-oss, and Mixtral from before April 2024.
void apply_alternative_gguf_layout(const ModelCase& model, TensorRewriter& tensors) {
  if (model.architecture == "gpt-oss") {
    tensors.rename("attn_sinks.weight", "attn_sinks");
    tensors.rename("post_attention_norm.weight", "ffn_norm.weight");
    tensors.rename("attn_output.weight", "attn_out.weight");
    tensors.rename("attn_output.bias", "attn_out.bias");
    tensors.merge({"attn_q.weight", "attn_k.weight", "attn_v.weight"}, 0, "attn_qkv.weight");
    tensors.merge({"attn_q.bias", "attn_k.bias", "attn_v.bias"}, 0, "attn_qkv.bias",
                  "attn_qkv.weight");
    tensors.merge({"ffn_gate_exps.weight", "ffn_up_exps.weight"}, 1, "ffn_gate_up_exps.weight");
    tensors.merge({"ffn_gate_exps.bias", "ffn_up_exps.bias"}, 1, "ffn_gate_up_exps.bias",
                  "ffn_gate_up_exps.weight");
  } else if (model.architecture == "llama") {
    for (const ExpertMatrix& matrix : kExpertMatrices) {
      tensors.unstack(fmt::format("ffn_{}_exps.weight", matrix.name), "ffn_" + matrix.name,
                      ".weight");
    }
  }
}

}  // namespace

std::vector<StoredTensor> apply_layout(const ModelCase& model, std::vector<StoredTensor> tensors) {
  TensorRewriter rewriter(std::move(tensors));
  if (model.is_directory) {
    apply_directory_layout(model, rewriter);
  } else if (model.has_alternative_layout) {
    apply_alternative_gguf_layout(model, rewriter);
  }
  return std::move(rewriter).take_tensors();
}

}  // namespace temper::fuzz
