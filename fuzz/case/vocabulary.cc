#include "fuzz/case/vocabulary.h"

#include <algorithm>
#include <set>

#include "reference/text/characters.h"
#include "runtime/base/error.h"

namespace temper::fuzz {
namespace {

using namespace std::string_view_literals;
using reference::TokenizerFamily;

constexpr std::string_view kCommonCharacters = "eeettaasl   ";
constexpr std::string_view kAsciiFragments[] = {
    "E",  "T",  "S",  "r",  "0",  "1",  "17",   "1707", "'",    "'s",   "'T", "'re", "'LL", "'ve",
    "'m", "'d", "\n", "\n", "\r", "\t", "\r\n", "  ",   " \n ", ".",    ",",  "!",   "-",   "/",
    "<|", "|>", "#",  "_",  "$",  "`",  "~",    "\x01", "\x7f", "\0"sv, "\"", "\\",  "\v"};
constexpr std::string_view kUnicodeFragments[] = {
    "\u00e9", "e\u0301", "\u00c9", "\u0323", "\u00df", "\u0130",     "\ufb01",    "\u00b2",
    "\u00bd", "\u0663",  "\u0416", "\u0436", "\u4e2d", "\u6587",     "\ud55c",    "\u3000",
    "\u00a0", "\u2028",  "\u0085", "\u200b", "\u00ad", "\u2014",     "\u20ac",    "\ufffd",
    "\u2581", "\uff21",  "\u212b", "\u3002", "\uf900", "\U0001f600", "\U00020000"};
// Each has been assigned for many versions of Unicode.
constexpr std::pair<int64_t, int64_t> kCodePointRanges[] = {
    {0x20, 0x7e},     {0xa0, 0x24f},    {0x300, 0x36f},   {0x400, 0x45f},     {0x3041, 0x3096},
    {0x3400, 0x4db5}, {0x4e00, 0x9fa5}, {0xac00, 0xd7a3}, {0x1f600, 0x1f640}, {0x2a700, 0x2b734}};
constexpr std::string_view kFillerLetters = "QXZJ";

// Returns `number` in bijective base 4, so that each word extends an earlier one by a letter.
std::string make_filler_word(uint64_t number) {
  std::string word;
  for (; number > 0; number = (number - 1) / kFillerLetters.size()) {
    word.insert(word.begin(), kFillerLetters[(number - 1) % kFillerLetters.size()]);
  }
  return word;
}

bool is_filler_word(std::string_view word) {
  return word.find_first_not_of(kFillerLetters) == std::string_view::npos;
}

// Merges random neighbours in a random text, so that frequent pairs tend to merge first.
class VocabularyTrainer {
 public:
  VocabularyTrainer(reference::TokenizerSpec& spec, Random random) : spec_(spec), random_(random) {
    for (const reference::AddedTokenSettings& added : spec.added_tokens) {
      added_contents_.insert(added.content);
    }
  }

  void add_base_tokens(const std::string& corpus) {
    for (int byte = 0; byte < 256 && spec_.family != TokenizerFamily::word_piece; ++byte) {
      add_token(is_byte_level(spec_.family)
                    ? split_into_symbols(std::string(1, static_cast<char>(byte)), spec_.family)[0]
                    : reference::format_byte_token(static_cast<uint8_t>(byte)));
    }
    if (spec_.family == TokenizerFamily::word_piece) {
      spec_.tokens.emplace_back(reference::kUnknownWordPiece);
    }
    for (const char letter : kFillerLetters) add_token({letter});
    symbols_ = split_into_symbols(corpus, spec_.family);
    for (const std::string& symbol : symbols_) add_token(symbol);
    const auto is_duplicate = [&](const std::string& content) {
      return known_.contains(content) || is_filler_word(content);
    };
    if (added_contents_.size() < spec_.added_tokens.size() ||
        std::ranges::any_of(added_contents_, is_duplicate)) {
      fail(ErrorCode::invalid_argument, "an added token is already in the vocabulary");
    }
  }

  void add_merges(uint64_t count) {
    for (; count > 0 && symbols_.size() > 1; --count) {
      const size_t index = random_.next_below(symbols_.size() - 1);
      std::string merged = symbols_[index] + symbols_[index + 1];
      if (added_contents_.contains(merged) || merged.starts_with("<0x") || is_filler_word(merged))
        continue;
      if (merges_.emplace(symbols_[index], symbols_[index + 1]).second) {
        spec_.merges.emplace_back(symbols_[index], symbols_[index + 1]);
      }
      add_token(merged);
      // The symbols need not stay in the order of the text.
      symbols_[index] = std::move(merged);
      std::swap(symbols_[index + 1], symbols_.back());
      symbols_.pop_back();
    }
  }

  void add_fillers(uint64_t count) {
    for (; count > 0; --count) {
      const std::string word = make_filler_word(next_filler_number_++);
      spec_.tokens.push_back(word);
      spec_.merges.emplace_back(word.substr(0, word.size() - 1), word.substr(word.size() - 1));
    }
  }

 private:
  void add_token(const std::string& token) {
    if (!known_.insert(token).second) return;
    if (spec_.family != TokenizerFamily::word_piece) return spec_.tokens.push_back(token);
    // The two markers would make a word piece ambiguous.
    if (token.find('#') != std::string::npos ||
        token.find(reference::kWordStartMark) != std::string::npos) {
      return;
    }
    if (random_.next_bool(0.95)) spec_.tokens.push_back(token);
    if (random_.next_bool(0.95)) spec_.tokens.push_back("##" + token);
  }

  reference::TokenizerSpec& spec_;
  Random random_;
  uint64_t next_filler_number_ = kFillerLetters.size() + 1;
  std::vector<std::string> symbols_;
  std::set<std::string> known_;
  std::set<std::string> added_contents_;
  std::set<std::pair<std::string, std::string>> merges_;
};

reference::TokenizerSpec select_expressible_settings(const TokenizerCase& tokenizer) {
  using enum reference::Normalization;
  const TokenizerFamily family = tokenizer.family;
  const bool is_gguf = tokenizer.source == VocabularySource::gguf;
  reference::TokenizerSpec spec{family, tokenizer.normalization};
  const bool is_uncased = family == TokenizerFamily::word_piece && spec.normalization == lowercase;
  if (is_gguf && spec.normalization != nfc && !is_uncased) spec.normalization = none;
  spec.adds_prefix_space =
      tokenizer.adds_prefix_space &&
      (family == TokenizerFamily::sentence_piece || (family == TokenizerFamily::gpt2 && !is_gguf));
  for (const reference::AddedTokenSettings& added : tokenizer.added_tokens) {
    spec.added_tokens.push_back(
        is_gguf ? reference::AddedTokenSettings{added.content, added.is_special} : added);
  }
  return spec;
}

}  // namespace

std::string generate_text(Random& random, uint64_t fragment_count) {
  std::string text;
  for (; fragment_count > 0; --fragment_count) {
    const uint64_t kind = random.next_below(20);
    if (kind < 13) {
      text += random.choose(kCommonCharacters);
    } else if (kind < 19) {
      text += kind < 17 ? random.choose(kAsciiFragments) : random.choose(kUnicodeFragments);
    } else {
      const auto [first, last] = random.choose(kCodePointRanges);
      text += reference::encode_utf8(
          std::u32string{static_cast<char32_t>(random.next_in_range(first, last))});
    }
  }
  return text;
}

reference::TokenizerSpec generate_vocabulary(const TokenizerCase& tokenizer, uint64_t seed) {
  reference::TokenizerSpec spec = select_expressible_settings(tokenizer);
  Random random(seed, "corpus");
  VocabularyTrainer trainer(spec, Random(seed, "merges"));
  trainer.add_base_tokens(' ' + generate_text(random, tokenizer.merge_count * 3 / 2 + 32));
  // The merges are spread over all ids and ranks, so that one that wraps changes their order.
  constexpr uint64_t kPartCount = 32;
  for (uint64_t part = 0; part < kPartCount; ++part) {
    trainer.add_fillers((tokenizer.filler_count + part) / kPartCount);
    trainer.add_merges((tokenizer.merge_count + part) / kPartCount);
  }
  const bool has_scores = tokenizer.family == TokenizerFamily::sentence_piece &&
                          tokenizer.source == VocabularySource::gguf;
  if (has_scores || tokenizer.family == TokenizerFamily::word_piece) spec.merges.clear();
  return spec;
}

}  // namespace temper::fuzz
