#include "runtime/text/tokenizer_config.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "runtime/text/tokenizer_json.h"

namespace temper {
namespace {

// In the order in which transformers adds them.
constexpr auto kStandardTokenNames = std::to_array<std::string_view>(
    {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"});

// Returns the defaults of `tokenizer_class` for kStandardTokenNames.
std::array<std::string_view, kStandardTokenNames.size()> get_default_tokens(
    TokenizerClass tokenizer_class) {
  constexpr std::string_view kEnd = "<|endoftext|>";
  switch (tokenizer_class) {
    case TokenizerClass::llama: return {"<s>", "</s>", "<unk>"};
    case TokenizerClass::gemma: return {"<bos>", "<eos>", "<unk>", "", "<pad>", "", "<mask>"};
    case TokenizerClass::qwen2: return {"", kEnd, kEnd, "", kEnd};
    case TokenizerClass::gpt2: return {kEnd, kEnd, kEnd};
    case TokenizerClass::roberta: return {"<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"};
    case TokenizerClass::bert: return {"", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"};
    case TokenizerClass::generic:
    case TokenizerClass::other: break;
  }
  return {};
}

TokenizerClass parse_class(std::string_view name) {
  constexpr auto kClasses = std::to_array<std::pair<std::string_view, TokenizerClass>>({
      {"PreTrainedTokenizer", TokenizerClass::generic},
      {"TokenizersBackend", TokenizerClass::generic},
      {"LlamaTokenizer", TokenizerClass::llama},
      {"GemmaTokenizer", TokenizerClass::gemma},
      {"Qwen2Tokenizer", TokenizerClass::qwen2},
      {"GPT2Tokenizer", TokenizerClass::gpt2},
      {"RobertaTokenizer", TokenizerClass::roberta},
      {"BertTokenizer", TokenizerClass::bert},
      {"DistilBertTokenizer", TokenizerClass::bert},
      {"ElectraTokenizer", TokenizerClass::bert},
  });
  if (name.ends_with("Fast")) name.remove_suffix(4);
  for (const auto& [class_name, tokenizer_class] : kClasses) {
    if (class_name == name) return tokenizer_class;
  }
  return TokenizerClass::other;
}

TokenizerClass get_default_class(std::string_view model_type) {
  if (model_type == "qwen2" || model_type == "qwen3") return TokenizerClass::qwen2;
  if (model_type.starts_with("gemma")) return TokenizerClass::gemma;
  if (model_type == "gpt2") return TokenizerClass::gpt2;
  if (model_type == "roberta") return TokenizerClass::roberta;
  return model_type == "bert" ? TokenizerClass::bert : TokenizerClass::generic;
}

Json get_empty_object() {
  static const JsonDocument kDocument("{}", "tokenizer_config.json");
  return kDocument.get_root();
}

// Unlike operator[], finds a member whose value is null.
std::optional<Json> find_member(Json object, std::string_view key) {
  for (const Json member : object) {
    if (member.get_key() == key) return member;
  }
  return std::nullopt;
}

// Returns the list of special tokens without a name in `config`, under its current or former key.
Json get_extra_token_list(Json config) {
  const Json extra = config["extra_special_tokens"];
  const bool is_list = extra.get_kind() == Json::Kind::list;
  if (extra.size() > 0 || !find_member(config, "additional_special_tokens")) {
    return is_list ? extra : get_empty_object();
  }
  return config["additional_special_tokens"];
}

// Returns whether `step` only replaces spaces by kSpaceMark or prepends one.
bool is_metaspace_equivalent(const NormalizerStep& step) {
  return step.content == kSpaceMark &&
         (step.kind == NormalizerStep::Kind::prepend || step.pattern == PatternSource{" ", false});
}

// Reads a `token` of special_tokens_map.json, which is a string or an object.
TokenDeclaration read_map_token(Json token) {
  if (token.get_kind() == Json::Kind::string) return read_token_declaration(token);
  return {token["content"].get_string(), true, read_added_token_flags(token, true)};
}

}  // namespace

Json open_auxiliary_json(const ModelFile& model, std::string_view file, Vocabulary& vocabulary) {
  const std::optional<std::string> path = model.find_auxiliary_file(file);
  if (!path) return get_empty_object();
  const std::shared_ptr<const JsonDocument> document(
      new JsonDocument(JsonDocument::parse_file(*path)));
  vocabulary.owners.push_back(document);
  return document->get_root();
}

TokenDeclaration read_token_declaration(Json token) {
  if (token.get_kind() == Json::Kind::string)
    return {.text = token.get_string(), .is_plain_text = true};
  const bool is_special = token["special"].get_boolean_or(false);
  return {token["content"].get_string(), is_special, read_added_token_flags(token, is_special)};
}

TokenizerConfig::TokenizerConfig(const ModelFile& model, Vocabulary& vocabulary,
                                 bool has_byte_level_step)
    : config_(open_auxiliary_json(model, "tokenizer_config.json", vocabulary)),
      special_tokens_map_(config_["added_tokens_decoder"].is_null()
                              ? open_auxiliary_json(model, "special_tokens_map.json", vocabulary)
                              : get_empty_object()),
      added_tokens_(config_["added_tokens_decoder"].is_null()
                        ? open_auxiliary_json(model, "added_tokens.json", vocabulary)
                        : get_empty_object()) {
  check_supported_options();
  resolve_class(model.get_metadata(), has_byte_level_step);
  read_named_tokens();
  read_extra_tokens();
}

void TokenizerConfig::check_supported_options() const {
  for (const std::string_view key :
       {"split_special_tokens", "fix_mistral_regex",
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"}) {
    if (config_[key].get_boolean_or(false)) throw_unsupported_key(config_[key], "true");
  }
  // These select another vocabulary than that of the standard files.
  for (const std::string_view key : {"init_inputs", "fast_tokenizer_files"}) {
    if (config_[key].size() > 0) throw_unsupported_key(config_[key], "this option");
  }
}

void TokenizerConfig::resolve_class(const Metadata& model_config, bool has_byte_level_step) {
  const auto model_type = model_config.get_or<std::string_view>("model_type", "");
  const std::string_view name = config_["tokenizer_class"].get_string_or(
      model_config.get_or<std::string_view>("tokenizer_class", ""));
  is_class_declared_ = !name.empty();
  // transformers disregards the declared class for these model types.
  const bool is_overridden = model_type == "qwen2" || model_type == "mistral";
  class_ = is_class_declared_ && !is_overridden ? parse_class(name) : get_default_class(model_type);
  if (class_ == TokenizerClass::llama && has_byte_level_step) class_ = TokenizerClass::generic;
}

void TokenizerConfig::read_named_tokens() {
  const auto defaults = get_default_tokens(class_);
  for (size_t index = 0; index < defaults.size(); ++index) {
    const std::string_view name = kStandardTokenNames[index];
    if (const auto mapped = find_member(special_tokens_map_, name)) {
      if (!mapped->is_null()) named_tokens_.emplace_back(name, read_map_token(*mapped));
    } else if (const auto token = find_member(config_, name)) {
      if (!token->is_null()) named_tokens_.emplace_back(name, read_token_declaration(*token));
    } else if (!defaults[index].empty()) {
      named_tokens_.emplace_back(
          name,
          TokenDeclaration{.text = defaults[index], .is_plain_text = true, .is_default = true});
    }
  }
  const auto add_model_specific_token = [&](Json token) {
    const std::string_view name = token.get_key();
    const bool is_token =
        token.get_kind() == Json::Kind::string || token.get_kind() == Json::Kind::object;
    if (is_token && std::ranges::count(kStandardTokenNames, name) == 0) {
      named_tokens_.emplace_back(name, read_token_declaration(token));
    }
  };
  for (const Json source : {config_, special_tokens_map_}) {
    for (const Json member : source) {
      if (member.get_key().ends_with("_token")) add_model_specific_token(member);
    }
    for (const std::string_view key : {"extra_special_tokens", "model_specific_special_tokens"}) {
      if (source[key].get_kind() != Json::Kind::object) continue;
      for (const Json member : source[key]) add_model_specific_token(member);
    }
  }
}

void TokenizerConfig::read_extra_tokens() {
  const Json list = get_extra_token_list(config_);
  for (const Json token : list) extra_tokens_.push_back(read_token_declaration(token));
  const bool has_list = list.get_kind() == Json::Kind::list;
  const bool has_map_list =
      special_tokens_map_["extra_special_tokens"].get_kind() == Json::Kind::list;
  has_extra_token_list_ = has_list || has_map_list;
  // Under the former key, the map's list counts only if the configuration has none.
  if (has_list && !has_map_list) return;
  for (const Json token : get_extra_token_list(special_tokens_map_)) {
    extra_tokens_.push_back(read_token_declaration(token));
    extra_tokens_.back().is_special = true;
  }
}

std::map<Token, TokenDeclaration> TokenizerConfig::read_added_tokens() const {
  std::map<Token, TokenDeclaration> tokens;
  for (const Json token : config_["added_tokens_decoder"]) {
    const std::string_view digits = token.get_key();
    Token id = -1;
    std::from_chars(digits.data(), digits.data() + digits.size(), id);
    if (id < 0 || id >= Vocabulary::kMaxTokenCount) token.throw_invalid("is not a token id");
    tokens[id] = read_token_declaration(token);
  }
  std::set<std::string_view> special_texts;
  for (const auto& [name, token] : named_tokens_) special_texts.insert(token.text);
  for (const TokenDeclaration& token : extra_tokens_) special_texts.insert(token.text);
  for (const Json id : added_tokens_) {
    const bool is_special = special_texts.contains(id.get_key());
    tokens[read_token_id(id)] = {id.get_key(), is_special, {.normalized = !is_special}};
  }
  return tokens;
}

void TokenizerConfig::apply_bert_options(Pipeline& pipeline, bool use_defaults) const {
  for (NormalizerStep& step : pipeline.normalizer) {
    if (step.kind != NormalizerStep::Kind::bert) continue;
    const bool was_lowercase = step.lowercase;
    step.lowercase = config_["do_lower_case"].get_boolean_or(use_defaults || step.lowercase);
    const bool follows_case = use_defaults || step.lowercase != was_lowercase;
    step.strip_accents =
        config_["strip_accents"].get_boolean_or(follows_case ? step.lowercase : step.strip_accents);
    step.handle_chinese_chars =
        config_["tokenize_chinese_chars"].get_boolean_or(use_defaults || step.handle_chinese_chars);
  }
}

void TokenizerConfig::apply_byte_level_options(Pipeline& pipeline, bool use_defaults) const {
  const Json add_prefix_space = config_["add_prefix_space"];
  if (!pipeline.is_byte_level() || (add_prefix_space.is_null() && !use_defaults)) return;
  pipeline.pre_tokenizer.back().prepend_scheme =
      add_prefix_space.get_boolean_or(false) ? PrependScheme::always : PrependScheme::never;
}

void TokenizerConfig::apply_llama_options(Pipeline& pipeline) const {
  PreTokenizerStep metaspace = {PreTokenizerStep::Kind::metaspace};
  if (config_["add_prefix_space"].get_boolean_or(true)) {
    const bool is_legacy = config_["legacy"].get_boolean_or(false);
    metaspace.prepend_scheme = is_legacy ? PrependScheme::always : PrependScheme::first;
  }
  std::erase_if(pipeline.normalizer, is_metaspace_equivalent);
  std::vector<PreTokenizerStep>& steps = pipeline.pre_tokenizer;
  const auto existing = std::ranges::find(steps, metaspace.kind, &PreTokenizerStep::kind);
  if (existing == steps.end()) {
    steps.insert(steps.begin(), metaspace);
  } else {
    *existing = metaspace;
  }
}

void TokenizerConfig::apply_class_options(Pipeline& pipeline) const {
  switch (class_) {
    case TokenizerClass::generic:
    case TokenizerClass::gemma: return;
    case TokenizerClass::llama: return apply_llama_options(pipeline);
    case TokenizerClass::bert: return apply_bert_options(pipeline, is_class_declared_);
    case TokenizerClass::qwen2:
    case TokenizerClass::gpt2:
    case TokenizerClass::roberta: return apply_byte_level_options(pipeline, is_class_declared_);
    case TokenizerClass::other: break;
  }
  // It is not known which options another class reads, so they must agree with tokenizer.json.
  Pipeline configured = pipeline;
  apply_bert_options(configured, false);
  apply_byte_level_options(configured, false);
  if (configured != pipeline) {
    throw_unsupported_key(config_["tokenizer_class"],
                          "overriding tokenizer.json with the options of this class");
  }
}

}  // namespace temper
