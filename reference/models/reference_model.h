// The building blocks of the reference's architectures. Activations are [token_count, hidden_size].
#pragma once

#include <array>
#include <span>
#include <string>

#include "reference/array.h"
#include "reference/models/forward.h"
#include "reference/models/hyperparameters.h"
#include "reference/models/rope.h"

namespace temper::reference {

// The tensors that the decoders have in common.
inline constexpr FormatNames kEmbedding{"token_embd", "embed_tokens"};
inline constexpr FormatNames kAttentionNorm{"attn_norm", "input_layernorm"};
inline constexpr FormatNames kQuery{"attn_q", "self_attn.q_proj"};
inline constexpr FormatNames kKey{"attn_k", "self_attn.k_proj"};
inline constexpr FormatNames kValue{"attn_v", "self_attn.v_proj"};
inline constexpr FormatNames kQueryNorm{"attn_q_norm", "self_attn.q_norm"};
inline constexpr FormatNames kKeyNorm{"attn_k_norm", "self_attn.k_norm"};
inline constexpr FormatNames kAttentionOutput{"attn_output", "self_attn.o_proj"};
inline constexpr FormatNames kFeedForwardNorm{"ffn_norm", "post_attention_layernorm"};
inline constexpr FormatNames kOutputNorm{"output_norm", "norm"};

struct Attention {
  int64_t head_dim;
  double scale;
  int64_t window = 0;  // Positions that a token attends to, including its own; 0 means all.
  bool is_causal = true;
  double softcap = 0;         // See apply_softcap().
  std::vector<double> sinks;  // For each head, a further score whose value is zero. May be empty.
};

// The tensors under one name prefix: a model's or a layer's. Each is decoded on use, a matrix in
// chunks of rows.
class ReferenceModel {
 public:
  ReferenceModel(const ModelFile& file, std::span<const int32_t> tokens, ForwardHook* hook,
                 ThreadPool* pool, const ForwardSettings& settings);

  const ModelFile& get_file() const { return file_; }
  const Hyperparameters& get_hyperparameters() const { return hyperparameters_; }
  std::span<const int32_t> get_tokens() const { return tokens_; }
  int64_t get_context_length() const;
  const std::string& get_prefix() const { return prefix_; }
  // Returns the scope of layer `index`. `list` is the name component that precedes the index.
  ReferenceModel get_layer(int64_t index, const FormatNames& list = {"blk", "layers"}) const;

  Index get_output_count() const;
  std::string get_tensor_name(const FormatNames& name, std::string_view suffix) const;
  bool has_matrix(const FormatNames& name) const;

  // Returns the rows of the embedding `table` with the indices `rows`.
  Array gather_rows(const FormatNames& table, std::span<const int32_t> rows) const;
  Array multiply(const Array& x, const StoredTensor& matrix) const;
  // Returns a row for each entry of `experts`: the product of that expert's entry of `matrices` and
  // a row of `x`, which has one row for each entry or for each token.
  Array multiply_by_experts(const Array& x, const StoredTensor& matrices,
                            std::span<const int32_t> experts) const;
  // Multiplies `x` by `matrix`, and adds its bias if the file has one.
  Array linear(const Array& x, const FormatNames& matrix) const;
  // Returns the queries, keys and values, from the matrix `fused` if the layer has it.
  std::array<Array, 3> project_heads(const Array& x, int64_t head_dim,
                                     const FormatNames& fused = {"attn_qkv",
                                                                 "self_attn.qkv_proj"}) const;
  // down(activation(gate(x)) * up(x))
  Array apply_gated_ffn(const Array& x, Array (*activation)(const Array&)) const;
  // Multiplies `x` by the output matrix, or by the embedding matrix if the two are tied.
  Array compute_logits(const Array& x) const;

  // Normalizes each group of as many values as `norm_weight` has: a row, or a head.
  Array rms_norm(const Array& x, const FormatNames& norm_weight, double epsilon,
                 double norm_weight_offset = 0) const;
  Array layer_norm(const Array& x, const FormatNames& norm_weight, double epsilon) const;

  // Applies RoPE to each head of `x`. Row p is at position p.
  Array apply_rope(Array x, int64_t head_dim, const RopeSpec& rope) const;
  Array attend(Array queries, Array keys, Array values, const Attention& attention) const;
  // Passes the routing to ForwardSettings::on_routing, which may change `experts`.
  void report_routing(const Array& scores, std::span<int32_t> experts) const;
  // Passes a layer's output `x` to the hook, and returns it.
  Array end_layer(Array x) const;

 private:
  // Returns whether the hook has filled `product`.
  bool call_matmul_hook(const Array& x, const StoredTensor& matrix, Array& product) const;
  Array add_bias(Array x, const FormatNames& name) const;

  const ModelFile& file_;
  Hyperparameters hyperparameters_;
  std::span<const int32_t> tokens_;
  ForwardHook* hook_;
  ThreadPool* pool_;
  const ForwardSettings& settings_;
  std::string prefix_;
  bool is_last_layer_ = false;
};

// Returns `cap` * tanh(`x` / `cap`), or `x` if `cap` is 0.
Array apply_softcap(Array x, double cap);

// One per architecture, each defined in the file of that name.
Array run_llama(const ReferenceModel& model);
Array run_mixtral(const ReferenceModel& model);
Array run_qwen2(const ReferenceModel& model);
Array run_qwen3(const ReferenceModel& model);
Array run_qwen3_moe(const ReferenceModel& model);
Array run_gemma2(const ReferenceModel& model);
Array run_gemma3(const ReferenceModel& model);
Array run_phi3(const ReferenceModel& model);
Array run_gpt_oss(const ReferenceModel& model);
Array run_bert(const ReferenceModel& model);
Array run_nomic_bert(const ReferenceModel& model);

}  // namespace temper::reference
