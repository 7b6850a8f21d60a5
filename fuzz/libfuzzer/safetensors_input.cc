// Fuzzes a Hugging Face model directory: config.json, and one safetensors file or several shards.

#include <array>

#include "fuzz/libfuzzer/file_invariants.h"
#include "fuzz/libfuzzer/input_files.h"
#include "runtime/formats/encoding.h"
#include "runtime/formats/safetensors.h"

namespace temper::fuzz {
namespace {

struct Tensor {
  std::string_view name;
  bool is_matrix;
};

// The tensors of a Llama model in which every extent is 2.
constexpr Tensor kTensors[] = {
    {"embed_tokens", true},
    {"norm", false},
    {"layers.0.input_layernorm", false},
    {"layers.0.post_attention_layernorm", false},
    {"layers.0.self_attn.q_proj", true},
    {"layers.0.self_attn.k_proj", true},
    {"layers.0.self_attn.v_proj", true},
    {"layers.0.self_attn.o_proj", true},
    {"layers.0.mlp.gate_proj", true},
    {"layers.0.mlp.up_proj", true},
    {"layers.0.mlp.down_proj", true},
};

std::string write_shard(Random& random, std::span<const Tensor> tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"},)"
                       R"("count)" +
                       std::to_string(tensors.size()) +
                       R"(":{"dtype":"I16","shape":[],"data_offsets":[0,2]})";
  size_t offset = 2;
  for (const auto& [name, is_matrix] : tensors) {
    const std::string_view type = random.choose(std::array{"F32", "F16", "BF16"});
    const size_t end = offset + size_t{is_matrix ? 4U : 2U} * (type == "F32" ? 4 : 2);
    header +=
        fmt::format(R"(,"model.{}.weight":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                    name, type, is_matrix ? "[2,2]" : "[2]", offset, end);
    offset = end;
  }
  std::string file;
  encoding::append_value(file, header + '}');
  return file + std::string(offset, '0');
}

std::string write_config(Random& random) {
  constexpr std::array kScalings = {
      "null", R"({"type":"linear","factor":2})",
      R"({"rope_type":"llama3","factor":8.0,"low_freq_factor":1,"high_freq_factor":4,)"
      R"("original_max_position_embeddings":4})"};
  return fmt::format(
      R"({{"model_type":"llama","architectures":["LlamaForCausalLM"],"hidden_size":2,)"
      R"("intermediate_size":2,"num_attention_heads":1,"num_hidden_layers":1,"vocab_size":2,)"
      R"("max_position_embeddings":8,"rms_norm_eps":1e-5,"tie_word_embeddings":true,)"
      R"("eos_token_id":[0,1],"notes":[[0.5,1],[true],[{{"a":"\u00e9"}}]],"rope_scaling":{}}})",
      random.choose(kScalings));
}

std::string make_safetensors_seed(Random& random) {
  const std::string config = write_config(random) + kFileSeparator;
  if (random.next_bool(0.5)) return config + write_shard(random, kTensors);
  const std::string first = write_shard(random, std::span(kTensors).first(1));
  return config + kFileSeparator +
         R"({"weight_map":{"model.embed_tokens.weight":"a.safetensors",)"
         R"("model.norm.weight":"b.safetensors"}})" +
         kFileSeparator + first + kFileSeparator +
         write_shard(random, std::span(kTensors).subspan(1));
}

InputResult run_safetensors(std::string_view input) {
  const InputFiles files(input, {"config.json", kSafetensorsFile, kSafetensorsIndex,
                                 "a.safetensors", "b.safetensors"});
  run_allowing_rejection([&] { list_shards(files / kSafetensorsIndex); });
  return run_allowing_rejection([&] {
    const ModelFile model = open_model_file(files.get_path());
    read_all_keys_and_tensors(model);
    load_and_run_model(model);
  });
}

}  // namespace

const InputKind kSafetensorsInput{"safetensors", make_safetensors_seed, run_safetensors};

}  // namespace temper::fuzz
