// Reads a vocabulary from tokenizer.json or tokenizer.model and the configuration files beside it,
// as transformers' AutoTokenizer does. An unsupported option is rejected, never skipped.
#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <set>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/text/sentence_piece_model.h"
#include "runtime/text/tokenizer_config.h"
#include "runtime/text/tokenizer_json.h"

namespace temper {
namespace {

void read_merges(Json merges, Vocabulary& vocabulary) {
  vocabulary.merges.reserve(merges.size());
  for (const Json merge : merges) {
    if (merge.get_kind() == Json::Kind::list && merge.size() == 2) {
      vocabulary.merges.push_back({(*merge.begin()).get_string(), (*++merge.begin()).get_string()});
      continue;
    }
    const std::string_view pair = merge.get_string();
    const size_t space = pair.find(' ', 1);
    if (space == std::string_view::npos)
      merge.throw_invalid("contains an entry that is not a pair");
    vocabulary.merges.push_back({pair.substr(0, space), pair.substr(space + 1)});
  }
}

// Decoding follows from the model and the pipeline, so `step` must be one that agrees with them.
// A step that only strips a leading space has no effect on text that continues a prompt.
void check_decoder_step(Json step, const Vocabulary& vocabulary) {
  const std::string_view type = step["type"].get_string();
  bool is_supported = type == "Fuse";
  if (vocabulary.algorithm == Vocabulary::Algorithm::word_piece) {
    is_supported = true;  // Models with WordPiece are encoders, and generate no text.
  } else if (vocabulary.pipeline.is_byte_level()) {
    is_supported |= type == "ByteLevel";
  } else if (type == "Replace") {
    is_supported = step["pattern"]["String"].get_string_or("") == kSpaceMark &&
                   step["content"].get_string() == " ";
  } else if (type == "Strip") {
    is_supported = step["content"].get_string() == " " && step["stop"].get_integer() == 0;
  } else {
    is_supported |= type == "ByteFallback" ||
                    (type == "Metaspace" && step["replacement"].get_string() == kSpaceMark);
  }
  if (!is_supported) throw_unsupported_key(step, fmt::format("this {} step", type));
}

// Sets `token`, which is BOS or EOS, to the id `value`, which the post-processor `step` adds.
void set_affix_token(Json step, Json value, const Vocabulary& vocabulary,
                     std::optional<Token>& token) {
  if (token) throw_unsupported_key(step, "more than one token before or after the text");
  token = read_token_id(value, std::ssize(vocabulary.tokens));
}

void read_template_processor(Json step, Vocabulary& vocabulary) {
  check_known_keys(step, {"type", "single", "pair", "special_tokens"});
  SpecialTokens& special = vocabulary.special;
  int sequence_count = 0;
  for (const Json piece : step["single"]) {
    const bool is_sequence = !piece["Sequence"].is_null();
    const Json fields = piece[is_sequence ? "Sequence" : "SpecialToken"];
    if (const Json type_id = fields["type_id"]; !type_id.is_null() && type_id.get_integer() != 0) {
      throw_unsupported_key(type_id, "a segment other than 0 in the post_processor");
    }
    if (is_sequence) {
      ++sequence_count;
      continue;
    }
    const Json ids = step["special_tokens"][fields["id"].get_string()]["ids"];
    if (ids.is_null()) ids.throw_invalid("is missing from the post_processor's special_tokens");
    for (const Json id : ids) {
      set_affix_token(step, id, vocabulary, sequence_count == 0 ? special.bos : special.eos);
    }
  }
  if (sequence_count != 1) throw_unsupported_key(step, "a template without exactly one $A");
}

// Sets BOS and EOS to the tokens that `post_processor` adds around a single text.
void read_post_processor(Json post_processor, Vocabulary& vocabulary) {
  SpecialTokens& special = vocabulary.special;
  for (const Json step : get_steps(post_processor, "processors")) {
    const std::string_view type = step["type"].get_string();
    if (type == "TemplateProcessing") {
      read_template_processor(step, vocabulary);
    } else if (type == "BertProcessing" || type == "RobertaProcessing") {
      check_known_keys(step, {"type", "cls", "sep", "trim_offsets", "add_prefix_space"});
      if (step["cls"].size() != 2 || step["sep"].size() != 2) {
        step.throw_invalid("is missing cls or sep");
      }
      set_affix_token(step, *++step["cls"].begin(), vocabulary, special.bos);
      set_affix_token(step, *++step["sep"].begin(), vocabulary, special.eos);
    } else if (type != "ByteLevel") {  // Which changes only offsets.
      throw_unsupported_key(step, type);
    }
  }
  special.add_bos = special.bos.has_value();
  special.add_eos = special.eos.has_value();
}

// Returns a regular expression that matches the longest of `texts`.
std::string make_alternation(std::vector<std::string_view> texts) {
  std::ranges::sort(texts, std::greater(), &std::string_view::size);
  std::string regex;
  for (const std::string_view text : texts) {
    if (!regex.empty()) regex += '|';
    for (const char byte : text) {
      if (std::string_view(R"(\^$.|?*+()[]{})").find(byte) != std::string_view::npos) regex += '\\';
      regex += byte;
    }
  }
  return regex;
}

class Reader {
 public:
  explicit Reader(const ModelFile& model) : model_(model) {}

  Vocabulary read_tokenizer_json() && {
    const Json root = open_auxiliary_json(model_, "tokenizer.json", vocabulary_);
    // transformers truncates and pads only on request, whatever the file says.
    check_known_keys(root, {"version", "truncation", "padding", "added_tokens", "normalizer",
                            "pre_tokenizer", "post_processor", "decoder", "model"});
    vocabulary_.pipeline = read_pipeline(root);
    read_model(root["model"]);
    for (const Json step : get_steps(root["decoder"], "decoders")) {
      check_decoder_step(step, vocabulary_);
    }
    std::map<Token, TokenDeclaration> declared;
    for (const Json token : root["added_tokens"]) {
      declared[read_token_id(token["id"])] = read_token_declaration(token);
    }
    const bool has_byte_level_step =
        vocabulary_.pipeline.is_byte_level() ||
        std::ranges::any_of(get_steps(root["post_processor"], "processors"),
                            [](Json step) { return step["type"].get_string() == "ByteLevel"; });
    const TokenizerConfig config(model_, vocabulary_, has_byte_level_step);
    config.apply_class_options(vocabulary_.pipeline);
    add_declared_tokens(config, std::move(declared));
    add_special_tokens(config);
    read_post_processor(root["post_processor"], vocabulary_);
    if (config.get_class() == TokenizerClass::bert && config.is_class_declared()) {
      use_bert_template();
    }
    return std::move(*this).finish_vocabulary();
  }

  Vocabulary read_tokenizer_model(const std::string& path) && {
    SentencePieceModel source = read_sentence_piece_model(path);
    vocabulary_ = std::move(source.vocabulary);
    index_model_tokens();
    const TokenizerConfig config(model_, vocabulary_, false);
    const bool is_generic =
        config.get_class() != TokenizerClass::llama && config.get_class() != TokenizerClass::gemma;
    const std::map<Token, TokenDeclaration> declared = config.read_added_tokens();
    for (const auto& [id, token] : declared) rename_piece(id, token.text);
    if (is_generic) isolate_user_defined_pieces();
    set_sentence_piece_pipeline(config, is_generic && source.add_dummy_prefix);
    for (auto [id, token] : declared) {
      if (is_generic && source.add_dummy_prefix) token.flags.normalized = false;
      add_token(token);
    }
    add_special_tokens(config, config.has_extra_token_list() ? std::vector<TokenDeclaration>()
                                                             : list_piece_tokens(is_generic));
    SpecialTokens& special = vocabulary_.special;
    for (const auto& [name, id] : {std::pair{"bos_token", std::exchange(special.bos, {})},
                                   {"eos_token", std::exchange(special.eos, {})},
                                   {"unk_token", vocabulary_.unknown}}) {
      if (id && special.named_tokens.emplace(name, vocabulary_.tokens[*id]).second) {
        added_tokens_.try_emplace(*id, AddedToken{*id});
      }
    }
    special.add_bos = config["add_bos_token"].get_boolean_or(false);
    special.add_eos = config["add_eos_token"].get_boolean_or(false);
    return std::move(*this).finish_vocabulary();
  }

 private:
  void read_model(Json model) {
    read_model_options(model, vocabulary_);
    read_merges(model["merges"], vocabulary_);
    if (model["vocab"].get_kind() != Json::Kind::object) {
      model["vocab"].throw_invalid("is not an object");
    }
    const bool has_byte_fallback = model["byte_fallback"].get_boolean_or(false);
    for (const Json id : model["vocab"]) {
      const std::string_view text = id.get_key();
      const bool is_byte = has_byte_fallback && text.size() == 6 && text.starts_with("<0x");
      vocabulary_.set_token(read_token_id(id), text, is_byte ? TokenKind::byte : TokenKind::normal);
    }
    index_model_tokens();
    if (const Json unknown = model["unk_token"]; !unknown.get_string_or("").empty()) {
      vocabulary_.unknown = find_token(unknown.get_string());
      // A byte-level model has a token for every byte.
      if (!vocabulary_.unknown && !vocabulary_.pipeline.is_byte_level()) {
        unknown.throw_invalid("is not in the vocabulary");
      }
    }
  }

  void index_model_tokens() {
    vocabulary_.model_token_count = static_cast<Token>(vocabulary_.tokens.size());
    id_by_text_.reserve(vocabulary_.tokens.size());
    for (Token id = 0; const std::string_view text : vocabulary_.tokens) id_by_text_[text] = id++;
    id_by_text_.erase("");
  }

  std::optional<Token> find_token(std::string_view text) const {
    const auto found = id_by_text_.find(text);
    return found == id_by_text_.end() ? std::nullopt : std::optional(found->second);
  }

  // Adds `token`, or updates its flags. As in `tokenizers`, a token that is not in the vocabulary
  // gets the next free id, whichever id its file gives.
  void add_token(TokenDeclaration token) {
    if (token.text.empty()) return;
    const auto next_id = static_cast<Token>(vocabulary_.tokens.size());
    const Token id = id_by_text_.try_emplace(token.text, next_id).first->second;
    const bool was_special = id < next_id && vocabulary_.kinds[id] == TokenKind::control;
    vocabulary_.set_token(
        id, token.text,
        token.is_special || was_special ? TokenKind::control : TokenKind::user_defined);
    token.flags.id = id;
    added_tokens_[id] = token.flags;
  }

  // Adds the tokens of tokenizer.json, which are `declared`, and those of the other files.
  void add_declared_tokens(const TokenizerConfig& config,
                           std::map<Token, TokenDeclaration> declared) {
    std::map<Token, TokenDeclaration> configured = config.read_added_tokens();
    // For one id, added_tokens_decoder supersedes tokenizer.json, which supersedes
    // added_tokens.json.
    if (config["added_tokens_decoder"].is_null()) {
      for (const auto& [id, token] : declared) configured[id] = token;
    }
    // A specific class starts without the added tokens of tokenizer.json.
    if (config.get_class() != TokenizerClass::generic)
      configured.merge(std::exchange(declared, {}));
    for (const auto& [id, token] : declared) add_token(token);
    for (const auto& [id, token] : configured) add_token(token);
  }

  // Adds the named and the extra special tokens, and then `piece_tokens`. A token that is already
  // added keeps its flags; otherwise its last distinct declaration decides.
  void add_special_tokens(const TokenizerConfig& config,
                          const std::vector<TokenDeclaration>& piece_tokens = {}) {
    std::set<std::string_view> declared_texts;
    for (const auto& [id, token] : added_tokens_) declared_texts.insert(vocabulary_.tokens[id]);
    std::set<std::string_view> plain_texts;
    const auto add_special_token = [&](const TokenDeclaration& token) {
      // Qwen2's class adds each special token again, without its flags.
      if (config.get_class() == TokenizerClass::qwen2) return add_token({token.text});
      if (token.is_plain_text && !plain_texts.insert(token.text).second) return;
      if (!declared_texts.contains(token.text)) add_token(token);
    };
    for (const auto& [name, token] : config.get_named_tokens()) {
      // A default that is not in the vocabulary has no embedding either.
      if (token.is_default && !find_token(token.text)) continue;
      add_special_token(token);
      if (const auto id = find_token(token.text)) vocabulary_.kinds[*id] = TokenKind::control;
      vocabulary_.special.named_tokens[std::string(name)] = token.text;
    }
    for (const TokenDeclaration& token : config.get_extra_tokens()) add_special_token(token);
    for (const TokenDeclaration& token : piece_tokens) add_special_token(token);
  }

  std::optional<Token> find_named_token(const std::string& name) const {
    const auto found = vocabulary_.special.named_tokens.find(name);
    return found == vocabulary_.special.named_tokens.end() ? std::nullopt
                                                           : find_token(found->second);
  }

  // BERT's class replaces the post-processor.
  void use_bert_template() {
    SpecialTokens& special = vocabulary_.special;
    if (const auto cls = find_named_token("cls_token")) special.bos = cls;
    if (const auto sep = find_named_token("sep_token")) special.eos = sep;
    special.add_bos = special.bos.has_value();
    special.add_eos = special.eos.has_value();
  }

  // Gives the reserved piece `id` of tokenizer.model the `text` that another file has for it.
  void rename_piece(Token id, std::string_view text) {
    if (id >= std::ssize(vocabulary_.tokens) || find_token(text)) return;
    id_by_text_.erase(vocabulary_.tokens[id]);
    id_by_text_[text] = id;
    vocabulary_.tokens[id] = text;
  }

  // Returns the control pieces of tokenizer.model, and unless `is_generic` its user-defined pieces.
  std::vector<TokenDeclaration> list_piece_tokens(bool is_generic) const {
    std::vector<TokenDeclaration> tokens;
    for (Token id = 0; id < *vocabulary_.model_token_count; ++id) {
      const TokenKind kind = vocabulary_.kinds[id];
      if (kind == TokenKind::control || (kind == TokenKind::user_defined && !is_generic)) {
        tokens.push_back({vocabulary_.tokens[id], kind == TokenKind::control});
      }
    }
    return tokens;
  }

  // Makes each user-defined piece of tokenizer.model a separate word.
  void isolate_user_defined_pieces() {
    std::vector<std::string_view> user_defined;
    for (size_t id = 0; id < vocabulary_.tokens.size(); ++id) {
      if (vocabulary_.kinds[id] == TokenKind::user_defined) {
        user_defined.push_back(vocabulary_.tokens[id]);
      }
    }
    if (user_defined.empty()) return;
    vocabulary_.ignore_merges = true;
    vocabulary_.pipeline.pre_tokenizer.push_back(
        {PreTokenizerStep::Kind::split, {make_alternation(std::move(user_defined))}});
  }

  void set_sentence_piece_pipeline(const TokenizerConfig& config, bool add_dummy_prefix) {
    Pipeline& pipeline = vocabulary_.pipeline;
    const std::string mark(kSpaceMark);
    pipeline.normalizer.push_back({NormalizerStep::Kind::replace, {" ", false}, mark});
    PreTokenizerStep metaspace = {PreTokenizerStep::Kind::metaspace};
    if (add_dummy_prefix && config["legacy"].get_boolean_or(true)) {
      // SentencePiece prepends a space to a leading space too, which Metaspace does not.
      pipeline.normalizer.push_back({NormalizerStep::Kind::replace, {"\\A" + mark}, mark + mark});
      metaspace.prepend_scheme = PrependScheme::always;
    } else if (add_dummy_prefix) {
      metaspace.prepend_scheme = PrependScheme::first;
    }
    pipeline.pre_tokenizer.insert(pipeline.pre_tokenizer.begin(), metaspace);
    config.apply_class_options(pipeline);
  }

  // Returns the ids under `key`. Configurations often keep another model's, so those out of range
  // are dropped.
  std::vector<Token> read_token_ids(const Metadata& source, std::string_view key) const {
    std::vector<Token> ids;
    for (const int64_t id : source.get_or<std::vector<int64_t>>(key, {})) {
      if (id >= 0 && id < std::ssize(vocabulary_.tokens)) ids.push_back(static_cast<Token>(id));
    }
    return ids;
  }

  // Returns the token that the tokenizer's files call `name`, or else the one that config.json
  // does.
  std::optional<Token> resolve_token(const std::string& name) const {
    if (const std::optional<Token> id = find_named_token(name)) return id;
    const std::vector<Token> ids = read_token_ids(model_.get_metadata(), name + "_id");
    return ids.empty() ? std::nullopt : std::optional(ids.front());
  }

  Vocabulary finish_vocabulary() && {
    SpecialTokens& special = vocabulary_.special;
    if (!special.bos) special.bos = resolve_token("bos_token");
    if (!special.eos) special.eos = resolve_token("eos_token");
    if (const auto eos = find_named_token("eos_token")) special.stop_tokens.push_back(*eos);
    for (const Metadata& source :
         {model_.get_metadata(), model_.read_auxiliary_metadata("generation_config.json")}) {
      for (const Token id : read_token_ids(source, "eos_token_id")) {
        special.stop_tokens.push_back(id);
      }
    }
    if (vocabulary_.unknown && vocabulary_.kinds[*vocabulary_.unknown] == TokenKind::control) {
      vocabulary_.kinds[*vocabulary_.unknown] = TokenKind::unknown;
    }
    for (const auto& [id, token] : added_tokens_) vocabulary_.added_tokens.push_back(token);

    std::vector<NormalizerStep>& normalizer = vocabulary_.pipeline.normalizer;
    if (model_.read_auxiliary_metadata("sentence_bert_config.json")
            .get_or<bool>("do_lower_case", false) &&
        std::ranges::count(normalizer, NormalizerStep::Kind::lowercase, &NormalizerStep::kind) ==
            0) {
      normalizer.insert(normalizer.begin(), {NormalizerStep::Kind::lowercase});
    }
    return std::move(vocabulary_);
  }

  const ModelFile& model_;
  Vocabulary vocabulary_;
  boost::unordered_flat_map<std::string_view, Token, std::hash<std::string_view>> id_by_text_;
  std::map<Token, AddedToken> added_tokens_;
};

}  // namespace

Vocabulary read_hugging_face_vocabulary(const ModelFile& model) {
  if (model.find_auxiliary_file("tokenizer.json")) return Reader(model).read_tokenizer_json();
  if (const auto path = model.find_auxiliary_file("tokenizer.model")) {
    return Reader(model).read_tokenizer_model(*path);
  }
  fail(ErrorCode::invalid_model,
       "{}: the directory has neither tokenizer.json nor tokenizer.model; {}", model.get_name(),
       kHowToGetTokenizerJson);
}

}  // namespace temper
