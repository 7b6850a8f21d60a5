// The parts of a case that test the sampler or a tokenizer instead of graphs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "reference/text/settings.h"

namespace temper::reference {

std::string_view get_name(TokenizerFamily family);
std::string_view get_name(Normalization normalization);

}  // namespace temper::reference

namespace temper::fuzz {

// The distribution from which the logits of a SamplerCase are drawn, given the seed.
enum class LogitPattern : uint8_t {
  normal,
  peaked,      // Normal values, and a few tokens far above them, as a trained model has.
  ties,        // Normal values, rounded to integers.
  ascending,   // Each logit is above all earlier ones.
  descending,  // Each logit is below all earlier ones.
};
inline constexpr LogitPattern kLastLogitPattern = LogitPattern::descending;

std::string_view get_name(LogitPattern pattern);

// Repeated draws from one row of seeded logits.
struct SamplerCase {
  reference::SamplerSettings settings;
  uint64_t vocabulary_size = 1;
  LogitPattern pattern = LogitPattern::normal;
  // Each value x of the pattern becomes x * logit_scale + logit_offset.
  double logit_scale = 1;
  double logit_offset = 0;
  uint64_t history_length = 0;  // The number of earlier tokens, which the penalties read.
  uint64_t draw_count = 1;

  bool operator==(const SamplerCase&) const = default;
};

// How the runtime gets a vocabulary.
enum class VocabularySource : uint8_t {
  gguf,
  json,       // A tokenizer.json.
  converted,  // A tokenizer.json that the runtime has converted to a GGUF file.
};
inline constexpr VocabularySource kLastVocabularySource = VocabularySource::converted;

std::string_view get_name(VocabularySource source);

// A seeded vocabulary, and a text to encode with it.
struct TokenizerCase {
  reference::TokenizerFamily family = reference::TokenizerFamily::gpt2;
  VocabularySource source = VocabularySource::gguf;
  uint64_t merge_count = 0;
  // Tokens that no text contains. They give the other tokens large ids and ranks.
  uint64_t filler_count = 0;
  reference::Normalization normalization = reference::Normalization::none;
  bool adds_prefix_space = false;
  std::vector<reference::AddedTokenSettings> added_tokens;
  std::string text;  // Valid UTF-8.

  bool operator==(const TokenizerCase&) const = default;
};

// A real-valued member of SamplerSettings, so that the reader, writer and reducer can iterate over
// all of them.
struct SamplerField {
  std::string_view name;
  double reference::SamplerSettings::* value;
};
inline constexpr SamplerField kSamplerFields[] = {
    {"repeat_penalty", &reference::SamplerSettings::repeat_penalty},
    {"presence_penalty", &reference::SamplerSettings::presence_penalty},
    {"frequency_penalty", &reference::SamplerSettings::frequency_penalty},
    {"typical_p", &reference::SamplerSettings::typical_p},
    {"top_p", &reference::SamplerSettings::top_p},
    {"min_p", &reference::SamplerSettings::min_p},
    {"temperature", &reference::SamplerSettings::temperature},
};

// A flag of AddedTokenSettings, with its name in tokenizer.json.
struct AddedTokenFlag {
  std::string_view name;
  bool reference::AddedTokenSettings::* value;
};
inline constexpr AddedTokenFlag kAddedTokenFlags[] = {
    {"special", &reference::AddedTokenSettings::is_special},
    {"lstrip", &reference::AddedTokenSettings::strips_left},
    {"rstrip", &reference::AddedTokenSettings::strips_right},
    {"single_word", &reference::AddedTokenSettings::is_single_word},
};

}  // namespace temper::fuzz
