// What transformers' AutoTokenizer adds to a tokenizer from tokenizer_config.json,
// special_tokens_map.json and added_tokens.json.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/formats/json.h"
#include "runtime/text/vocabulary.h"

namespace temper {

// The tokenizer classes of transformers, grouped by the options that they read.
enum class TokenizerClass { generic, llama, gemma, qwen2, gpt2, roberta, bert, other };

// An added token as a file declares it.
struct TokenDeclaration {
  std::string_view text;
  bool is_special = true;
  AddedToken flags = {};
  bool is_plain_text = false;  // It is declared as a string, not as an object.
  bool is_default = false;     // The tokenizer class declares it, not a file.
};

// Reads an added token from `token`, which is its text or an object.
TokenDeclaration read_token_declaration(Json token);

class TokenizerConfig {
 public:
  // Throws `unsupported` for an option that would change results and is not implemented. The
  // documents are added to `vocabulary.owners`. `has_byte_level_step` says that tokenizer.json has
  // a ByteLevel step in any stage, which rules out Llama's class.
  TokenizerConfig(const ModelFile& model, Vocabulary& vocabulary, bool has_byte_level_step);

  TokenizerClass get_class() const { return class_; }
  // Returns whether a file names the class. Otherwise the model type implies it.
  bool is_class_declared() const { return is_class_declared_; }
  // Returns the member `key` of tokenizer_config.json, which is null if it is missing.
  Json operator[](std::string_view key) const { return config_[key]; }

  // Applies the options that the class reads, such as do_lower_case, to `pipeline`.
  void apply_class_options(Pipeline& pipeline) const;

  // Returns the tokens of added_tokens_decoder, or else of added_tokens.json, by id.
  std::map<Token, TokenDeclaration> read_added_tokens() const;
  // Returns bos_token, eos_token and the like by name, in the order in which they are added.
  const std::vector<std::pair<std::string_view, TokenDeclaration>>& get_named_tokens() const {
    return named_tokens_;
  }
  // Returns the special tokens without a name.
  const std::vector<TokenDeclaration>& get_extra_tokens() const { return extra_tokens_; }
  // Returns whether a file lists such tokens, even none. The list then replaces the control pieces
  // of tokenizer.model.
  bool has_extra_token_list() const { return has_extra_token_list_; }

 private:
  void resolve_class(const Metadata& model_config, bool has_byte_level_step);
  void check_supported_options() const;
  void read_named_tokens();
  void read_extra_tokens();
  void apply_bert_options(Pipeline& pipeline, bool use_defaults) const;
  void apply_byte_level_options(Pipeline& pipeline, bool use_defaults) const;
  void apply_llama_options(Pipeline& pipeline) const;

  Json config_;
  // These two are empty if `config_` has added_tokens_decoder, which supersedes them.
  Json special_tokens_map_;
  Json added_tokens_;
  TokenizerClass class_ = TokenizerClass::generic;
  bool is_class_declared_ = false;
  bool has_extra_token_list_ = false;
  std::vector<std::pair<std::string_view, TokenDeclaration>> named_tokens_;
  std::vector<TokenDeclaration> extra_tokens_;
};

// Parses `file` in the directory of `model`, adds it to `vocabulary.owners` and returns its root.
// A file that does not exist reads as an empty object.
Json open_auxiliary_json(const ModelFile& model, std::string_view file, Vocabulary& vocabulary);

}  // namespace temper
