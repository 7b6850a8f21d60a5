// Converts text to token ids and back. A tokenizer is immutable and thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/formats/model_file.h"

namespace temper {

using Token = int32_t;

// How the text of a control token, such as "<|im_end|>", is encoded.
enum class ControlTokens {
  as_text,
  parsed,
  parsed_unless_escaped,  // See Tokenizer::escape_control_tokens().
};

// The texts of special tokens by their names in chat templates, such as "bos_token".
using NamedTokens = std::map<std::string, std::string>;

struct SpecialTokens {
  std::optional<Token> bos;  // [CLS] in WordPiece.
  std::optional<Token> eos;  // [SEP] in WordPiece.
  bool add_bos = false;
  bool add_eos = false;
  // Whether a prompt from a Jinja template must start with BOS, as in llama.cpp. In transformers
  // the template alone decides.
  bool add_bos_to_chat = false;
  // Every token that ends a completion: EOS, end-of-turn and end-of-message tokens. Sorted.
  std::vector<Token> stop_tokens;
  NamedTokens named_tokens;
};

class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  // Returns the tokens of `text`, without BOS or EOS. `text` need not be valid UTF-8.
  virtual std::vector<Token> encode(std::string_view text, ControlTokens control) const = 0;

  // Returns `text` with a marker inside each control token, so that
  // ControlTokens::parsed_unless_escaped encodes those as text while it parses the control tokens
  // of the surrounding prompt.
  virtual std::string escape_control_tokens(std::string_view text) const = 0;

  // Returns the bytes of `token`, which may be a partial UTF-8 character; for a control token, its
  // text. An id outside the vocabulary, as a padded embedding matrix has, returns an empty string.
  virtual std::string decode_token(Token token) const = 0;
  virtual bool is_control_token(Token token) const = 0;

  virtual int64_t size() const = 0;
  virtual const SpecialTokens& get_special_tokens() const = 0;

  // Like encode(), but adds BOS and EOS if the model requires them and `text` does not contain
  // them.
  std::vector<Token> encode_prompt(std::string_view text, ControlTokens control) const;
  // Inserts BOS, if the model has one, at the start of `tokens`, unless it is there.
  void ensure_bos(std::vector<Token>& tokens) const;
  // Returns the concatenated bytes of `tokens`.
  std::string decode(std::span<const Token> tokens) const;
  bool is_stop_token(Token token) const;
};

// Returns whether `model` has a vocabulary. A synthetic model may not.
bool has_tokenizer(const ModelFile& model);

// Reads no tensors. The result does not refer to `model`.
std::unique_ptr<const Tokenizer> load_tokenizer(const ModelFile& model);

}  // namespace temper
