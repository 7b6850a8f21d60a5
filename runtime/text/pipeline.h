// The steps that prepare text for a tokenizer's model, as Hugging Face `tokenizers` defines them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace temper {

// How SentencePiece writes a space, and how GGUF marks the start of a WordPiece word.
inline constexpr std::string_view kSpaceMark = "\u2581";

// GPT-2's pattern, which a ByteLevel step implies.
inline constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

struct PatternSource {
  std::string text;
  bool is_regex = true;  // In Oniguruma's syntax. Otherwise `text` is matched literally.

  bool operator==(const PatternSource&) const = default;
};

struct NormalizerStep {
  enum class Kind { nfc, nfd, nfkc, nfkd, lowercase, strip_accents, strip, prepend, replace, bert };

  Kind kind;
  PatternSource pattern = {};  // replace
  std::string content = {};    // prepend, replace
  bool strip_left = false;     // strip
  bool strip_right = false;
  bool clean_text = true;  // bert
  bool handle_chinese_chars = true;
  bool strip_accents = true;
  bool lowercase = true;

  bool operator==(const NormalizerStep&) const = default;
};

// What a split does with the matches of its pattern.
enum class SplitBehavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };

// Which words that do not start with a space get one. `first` is the word at the start of the
// input.
enum class PrependScheme { never, first, always };

struct PreTokenizerStep {
  // `byte_level` must be the last step.
  enum class Kind { split, byte_level, metaspace, bert };

  Kind kind;
  PatternSource pattern = {};  // split
  SplitBehavior behavior = SplitBehavior::isolated;
  bool invert = false;
  PrependScheme prepend_scheme = PrependScheme::never;  // byte_level, metaspace
  bool use_builtin_split = false;  // By kByteLevelPattern, or before each kSpaceMark.

  bool operator==(const PreTokenizerStep&) const = default;
};

struct Pipeline {
  std::vector<NormalizerStep> normalizer;
  std::vector<PreTokenizerStep> pre_tokenizer;

  // Returns whether tokens are written in GPT-2's alphabet of one character per byte.
  bool is_byte_level() const {
    return !pre_tokenizer.empty() &&
           pre_tokenizer.back().kind == PreTokenizerStep::Kind::byte_level;
  }

  bool operator==(const Pipeline&) const = default;
};

}  // namespace temper
