#include "fuzz/generate/text_cases.h"

#include <fmt/core.h>

#include "fuzz/case/vocabulary.h"
#include "fuzz/generate/extents.h"
#include "fuzz/generate/random_choices.h"

namespace temper::fuzz {
namespace {

using reference::SamplerSettings;

// Generated text lacks the letters 'k' and 'w', so no merge forms one of these. Some are prefixes
// of others.
constexpr std::string_view kAddedContents[] = {"<|kw",        "<|kwk|>", "<|kwk_start|>",
                                               "<|kwk_end|>", "[kwk]",   "kwwk",
                                               "wkkw\u4e2d",  "\t\t",    "<wkw>"};

void draw_penalties(Random& random, SamplerSettings& settings) {
  settings.repeat_last_n = random.next_bool(0.5) ? pick_one<int64_t>(random, {-1, -1, 0, 1, 64})
                                                 : draw_log_uniform(random, 1, 8192);
  if (random.next_bool(0.6)) settings.repeat_penalty = pick_one(random, {1.1, 1.5, 3.0, 0.5});
  if (random.next_bool(0.4)) settings.presence_penalty = pick_one(random, {0.5, 2.0, -1.0});
  if (random.next_bool(0.4)) settings.frequency_penalty = pick_one(random, {0.01, 0.3, 1.0, -0.01});
}

// The time of one draw, in nanoseconds.
double estimate_draw_cost(const SamplerSettings& settings, int64_t vocabulary_size,
                          int64_t history_length) {
  const int64_t candidate_count =
      settings.top_k > 0 ? std::min(4 * settings.top_k, vocabulary_size) : vocabulary_size;
  const bool is_sorted = settings.top_p < 1 || settings.typical_p < 1 || settings.top_k > 0;
  const int64_t penalized_count = settings.repeat_last_n < 0
                                      ? history_length
                                      : std::min(history_length, settings.repeat_last_n);
  return 100 + multiply_extents(vocabulary_size, 6) +
         multiply_extents(candidate_count, is_sorted ? 100 : 20) +
         multiply_extents(penalized_count, 30);
}

std::vector<reference::AddedTokenSettings> draw_added_tokens(Random& random) {
  std::vector<reference::AddedTokenSettings> tokens;
  const double probability = pick_one(random, {0.0, 0.3, 0.8});
  for (const std::string_view content : kAddedContents) {
    if (!random.next_bool(probability)) continue;
    tokens.push_back({std::string(content)});
    for (const AddedTokenFlag& flag : kAddedTokenFlags)
      tokens.back().*flag.value = random.next_bool(0.2);
    tokens.back().is_special = content != "\t\t" && random.next_bool(0.6);
  }
  // Llama 3 reserves hundreds of special tokens.
  for (int64_t index = random.next_bool(0.05) ? draw_log_uniform(random, 8, 300) : 0; index > 0;
       --index) {
    tokens.push_back({fmt::format("<|kwk_reserved_special_token_number_{}|>", index), true});
  }
  return tokens;
}

// Real text has repeated words, long runs of one character, and long words.
std::string draw_text(Random& random, const TokenizerCase& tokenizer, int64_t size) {
  std::string text;
  const int64_t max_part_length = std::max<int64_t>(size >> pick_one(random, {0, 3, 6}), 8);
  while (std::ssize(text) < size) {
    const auto length = static_cast<uint64_t>(
        draw_log_uniform(random, 1, std::min(max_part_length, size - std::ssize(text))));
    const uint64_t kind = random.next_below(8);
    if (kind < 2 && !tokenizer.added_tokens.empty()) {
      text += pick_one(random, {"", " ", "\n ", "\u3000"});
      text += random.choose(tokenizer.added_tokens).content;
      text += pick_one(random, {"", " ", " \n", "\u00a0"});
    } else if (kind == 2) {
      const std::string unit = generate_text(random, pick_one(random, {1, 1, 2, 6}));
      for (uint64_t count = length / unit.size() + 1; count > 0; --count) text += unit;
    } else if (kind == 3) {
      for (uint64_t count = length; count > 0; --count)
        text += pick_one(random, {'e', 't', 'a', 's'});
    } else {
      text += generate_text(random, length);
    }
  }
  return text;
}

}  // namespace

SamplerSettings draw_sampler_settings(Random& random, int64_t vocabulary_size) {
  SamplerSettings settings;
  if (random.next_bool(0.9))
    settings.temperature = pick_one(random, {0.05, 0.3, 0.8, 1.0, 1.0, 1.5, 10.0});
  if (random.next_bool(0.6)) {
    settings.top_k = random.next_bool(0.3) ? 40 : draw_log_uniform(random, 1, vocabulary_size + 1);
  }
  if (random.next_bool(0.25)) settings.typical_p = pick_one(random, {0.2, 0.5, 0.9, 0.99});
  if (random.next_bool(0.5)) settings.top_p = pick_one(random, {0.01, 0.5, 0.9, 0.95, 0.999});
  if (random.next_bool(0.3)) settings.min_p = pick_one(random, {0.001, 0.05, 0.5, 1.0});
  if (random.next_bool(0.5)) draw_penalties(random, settings);
  for (int64_t count = random.next_bool(0.2)
                           ? draw_log_uniform(random, 1, std::min<int64_t>(vocabulary_size, 300))
                           : 0;
       count > 0; --count) {
    const int64_t token = vocabulary_size - draw_log_uniform(random, 1, vocabulary_size);
    settings.logit_bias[token] = pick_one(random, {-100.0, -1.5, 2.0, 12.0, 100.0});
  }
  return settings;
}

SamplerCase draw_sampler_case(Random& random, double budget) {
  SamplerCase sampler;
  sampler.pattern =
      static_cast<LogitPattern>(random.next_below(static_cast<uint64_t>(kLastLogitPattern) + 1));
  sampler.logit_scale = pick_one(random, {0.1, 1.0, 1.0, 3.0, 3.0, 50.0});
  sampler.logit_offset = pick_one(random, {0.0, 0.0, 0.0, -30.0, 100.0, -1000.0});
  // One draw before and two after, two from new samplers, and the reference.
  constexpr double kMinDrawCount = 8;
  constexpr double kMaxLogitCost = 70;
  int64_t vocabulary_size = 0;
  int64_t history_length = 0;
  draw_extents(random,
               {{&vocabulary_size, &RealExtents::kVocabularySizes, 270'000},
                {&history_length, &RealExtents::kContextLengths, 140'000}},
               budget,
               [&] { return multiply_extents(vocabulary_size + history_length, kMaxLogitCost); });
  // Many draws need a small vocabulary.
  if (budget < 1e6 && random.next_bool(0.6)) vocabulary_size = draw_log_uniform(random, 1, 100);
  double draw_count = 0;
  // Sorting an entire vocabulary may be too slow, and then other settings are drawn.
  for (int attempt = 0; attempt < 8 && draw_count < kMinDrawCount / 2; ++attempt) {
    sampler.settings = draw_sampler_settings(random, vocabulary_size);
    draw_count = budget / estimate_draw_cost(sampler.settings, vocabulary_size, history_length);
  }
  sampler.vocabulary_size = static_cast<uint64_t>(vocabulary_size);
  sampler.history_length = static_cast<uint64_t>(history_length) - 1;
  sampler.draw_count =
      static_cast<uint64_t>(std::clamp(draw_count / 2 - kMinDrawCount / 2, 2.0, 20'000.0));
  return sampler;
}

TokenizerCase draw_tokenizer_case(Random& random, double budget) {
  using enum reference::TokenizerFamily;
  using enum reference::Normalization;
  using enum VocabularySource;
  TokenizerCase tokenizer;
  tokenizer.family =
      pick_one(random, {gpt2, smollm, llama3, qwen2, sentence_piece, sentence_piece, word_piece});
  tokenizer.source = pick_one(random, {gguf, gguf, json, converted});
  tokenizer.merge_count = static_cast<uint64_t>(draw_log_uniform(random, 32, 400));
  if (random.next_bool(0.4))
    tokenizer.normalization = pick_one(random, {nfc, nfc, nfd, nfkc, nfkd, lowercase});
  if (tokenizer.family == word_piece && random.next_bool(0.5)) tokenizer.normalization = lowercase;
  tokenizer.adds_prefix_space = random.next_bool(0.4);
  tokenizer.added_tokens = draw_added_tokens(random);
  int64_t filler_count = 0;
  int64_t text_size = 0;
  draw_extents(random,
               {{&filler_count, &RealExtents::kVocabularySizes, 270'000},
                {&text_size, &RealExtents::kContextLengths, 1 << 20, 1, 64}},
               budget, [&] {
                 return multiply_extents(filler_count, tokenizer.source == gguf ? 700 : 1500) +
                        multiply_extents(text_size, 1000);
               });
  tokenizer.filler_count = static_cast<uint64_t>(filler_count) - 1;
  tokenizer.text = draw_text(random, tokenizer, text_size);
  return tokenizer;
}

}  // namespace temper::fuzz
