// The stages of every tokenizer, in the order of Hugging Face `tokenizers`: match added tokens,
// normalize the gaps, match normalized added tokens, split into words, and encode each word.
#include "runtime/text/tokenizer.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/text/added_token_matcher.h"
#include "runtime/text/normalizer.h"
#include "runtime/text/pre_tokenizer.h"
#include "runtime/text/segmenter.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

// Offsets within a word have 32 bits, and conversion to the alphabet may triple its size.
constexpr uint64_t kMaxTextBytes = kGiB;
// Bounds the search at each byte of a text. Real added tokens stay under 100.
constexpr size_t kMaxAddedTokenBytes = 1024;

// Model files often list only one of the tokens with which the model ends a completion.
constexpr auto kStopTokenTexts = std::to_array<std::string_view>(
    {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<end_of_turn>",
     "<|end|>", "<|return|>", "<|call|>"});

void check_text_size(std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    fail(ErrorCode::limit_exceeded, "cannot tokenize {} at once; the limit is {}",
         format_bytes(text.size()), format_bytes(kMaxTextBytes));
  }
}

// Adds EOS and the tokens of kStopTokenTexts to the stop tokens of `vocabulary`.
void complete_stop_tokens(Vocabulary& vocabulary) {
  std::vector<Token>& stop_tokens = vocabulary.special.stop_tokens;
  if (vocabulary.special.eos) stop_tokens.push_back(*vocabulary.special.eos);
  for (Token id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const std::string_view text = vocabulary.tokens[id];
    if (!text.starts_with('<') || std::ranges::count(kStopTokenTexts, text) == 0) continue;
    if (vocabulary.kinds[id] == TokenKind::normal) {
      // Some GGUF converters marked these as normal tokens. In RoBERTa's tokenizer.json one really
      // is.
      if (vocabulary.model_token_count) continue;
      vocabulary.added_tokens.push_back({id});
    }
    stop_tokens.push_back(id);
    vocabulary.kinds[id] = TokenKind::control;
  }
  // <|end|> ends Phi's turn, but only one message of a turn in gpt-oss, which has <|return|>.
  const auto has_text = [&](std::string_view text) {
    return [&vocabulary, text](Token id) { return vocabulary.tokens[id] == text; };
  };
  if (std::ranges::any_of(stop_tokens, has_text("<|return|>")))
    std::erase_if(stop_tokens, has_text("<|end|>"));
  std::ranges::sort(stop_tokens);
  stop_tokens.erase(std::ranges::unique(stop_tokens).begin(), stop_tokens.end());
}

Vocabulary read_vocabulary(const ModelFile& model) {
  Vocabulary vocabulary = model.get_format() == ModelFormat::gguf
                              ? read_gguf_vocabulary(model.get_metadata())
                              : read_hugging_face_vocabulary(model);
  complete_stop_tokens(vocabulary);
  return vocabulary;
}

// Returns `text` with kEscapeMarker after each character at which `needs_marker(suffix)` is true.
template <class Predicate>
std::string insert_markers(std::string_view text, const Predicate& needs_marker) {
  std::string result;
  while (!text.empty()) {
    const size_t size = unicode::decode_first_character(text).bytes;
    result += text.substr(0, size);
    if (needs_marker(text)) result += kEscapeMarker;
    text.remove_prefix(size);
  }
  return result;
}

class VocabularyTokenizer final : public Tokenizer {
 public:
  explicit VocabularyTokenizer(const ModelFile& model)
      : vocabulary_(read_vocabulary(model)),
        normalizer_(vocabulary_.pipeline.normalizer),
        pre_tokenizer_(vocabulary_.pipeline.pre_tokenizer),
        segmenter_(vocabulary_.algorithm == Vocabulary::Algorithm::word_piece
                       ? make_word_piece(vocabulary_)
                       : make_pair_merger(vocabulary_)) {
    for (const AddedToken& token : vocabulary_.added_tokens) {
      const std::string_view text = vocabulary_.tokens[token.id];
      if (text.size() > kMaxAddedTokenBytes) {
        fail(ErrorCode::invalid_model, "{}: the added token {} has {} bytes; the limit is {}",
             model.get_name(), token.id, text.size(), kMaxAddedTokenBytes);
      }
      const bool is_control = is_control_token(token.id);
      if (token.normalized) {
        normalized_matcher_.add_token(normalizer_.normalize_text(text), token, is_control);
      } else {
        raw_matcher_.add_token(text, token, is_control);
      }
    }
  }

  std::vector<Token> encode(std::string_view text, ControlTokens control) const override {
    check_text_size(text);
    std::vector<Token> tokens;
    raw_matcher_.encode_text(text, control, tokens, [&](std::string_view gap) {
      const bool is_first = gap.data() == text.data();
      encode_raw_gap(gap, is_first ? unicode::decode_first_character(gap).bytes : 0, control,
                     tokens);
    });
    return tokens;
  }

  std::string escape_control_tokens(std::string_view text) const override {
    const std::string plain_text = unicode::replace_all(text, kEscapeMarker, "");
    std::string escaped = insert_markers(plain_text, [&](std::string_view suffix) {
      return raw_matcher_.starts_with_control_token(suffix);
    });
    // Normalization can turn other text into a control token, at an offset that is not known.
    if (!has_normalized_control_token(escaped)) return escaped;
    return insert_markers(plain_text, [](std::string_view) { return true; });
  }

  std::string decode_token(Token token) const override {
    if (token < 0 || token >= size() || vocabulary_.kinds[token] == TokenKind::unused) return "";
    return is_control_token(token) ? std::string(vocabulary_.tokens[token])
                                   : segmenter_->decode_token(token);
  }

  bool is_control_token(Token token) const override {
    return token >= 0 && token < size() &&
           (vocabulary_.kinds[token] == TokenKind::control ||
            vocabulary_.kinds[token] == TokenKind::unknown);
  }

  int64_t size() const override { return std::ssize(vocabulary_.tokens); }
  const SpecialTokens& get_special_tokens() const override { return vocabulary_.special; }

 private:
  bool has_normalized_control_token(std::string_view text) const {
    if (!normalized_matcher_.has_control_tokens()) return false;
    const std::string normalized = normalizer_.normalize_text(text);
    for (std::string_view suffix = normalized; !suffix.empty(); suffix.remove_prefix(1)) {
      if (normalized_matcher_.starts_with_control_token(suffix)) return true;
    }
    return false;
  }

  // Encodes `text`, which contains no added token that is matched before normalization.
  // Its first `origin_size` bytes are the first character of the input.
  void encode_raw_gap(std::string_view text, size_t origin_size, ControlTokens control,
                      std::vector<Token>& tokens) const {
    // Markers are removed as early as possible, because normalizer steps can see them.
    const bool is_escaped = control == ControlTokens::parsed_unless_escaped;
    const bool keeps_markers = is_escaped && normalized_matcher_.has_control_tokens();
    std::string buffer;
    if (is_escaped && !keeps_markers) text = buffer = unicode::replace_all(text, kEscapeMarker, "");
    if (!normalizer_.empty()) text = buffer = normalizer_.normalize_text(text, &origin_size);
    normalized_matcher_.encode_text(text, control, tokens, [&](std::string_view gap) {
      const auto offset = static_cast<size_t>(gap.data() - text.data());
      const size_t gap_origin_size = origin_size - std::min(origin_size, offset);
      if (!keeps_markers) return encode_words(gap, gap_origin_size, tokens);
      encode_words(unicode::replace_all(gap, kEscapeMarker, ""), gap_origin_size, tokens);
    });
  }

  void encode_words(std::string_view text, size_t origin_size, std::vector<Token>& tokens) const {
    if (text.empty()) return;
    check_text_size(text);
    segmenter_->encode_words(pre_tokenizer_.split_text(text, origin_size).words, tokens);
  }

  Vocabulary vocabulary_;
  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  std::unique_ptr<Segmenter> segmenter_;
  AddedTokenMatcher raw_matcher_;
  AddedTokenMatcher normalized_matcher_;
};

}  // namespace

std::vector<Token> Tokenizer::encode_prompt(std::string_view text, ControlTokens control) const {
  std::vector<Token> tokens = encode(text, control);
  const SpecialTokens& special = get_special_tokens();
  const bool needs_eos = special.add_eos && (tokens.empty() || tokens.back() != special.eos);
  if (special.add_bos) ensure_bos(tokens);
  if (needs_eos && special.eos) tokens.push_back(*special.eos);
  return tokens;
}

void Tokenizer::ensure_bos(std::vector<Token>& tokens) const {
  const std::optional<Token> bos = get_special_tokens().bos;
  if (bos && (tokens.empty() || tokens.front() != *bos)) tokens.insert(tokens.begin(), *bos);
}

std::string Tokenizer::decode(std::span<const Token> tokens) const {
  std::string text;
  for (const Token token : tokens) text += decode_token(token);
  return text;
}

bool Tokenizer::is_stop_token(Token token) const {
  return std::ranges::binary_search(get_special_tokens().stop_tokens, token);
}

bool has_tokenizer(const ModelFile& model) {
  return model.get_metadata().contains("tokenizer.ggml.tokens") ||
         model.find_auxiliary_file("tokenizer.json") ||
         model.find_auxiliary_file("tokenizer.model");
}

std::unique_ptr<const Tokenizer> load_tokenizer(const ModelFile& model) {
  return translate_bad_alloc([&] { return std::make_unique<VocabularyTokenizer>(model); });
}

}  // namespace temper
