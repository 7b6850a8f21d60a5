// Reduction passes over a case's sampler or tokenizer.

#include "fuzz/reduce/search.h"
#include "reference/text/characters.h"

namespace temper::fuzz {
namespace {

// Removes ever shorter runs of characters from the text.
void shrink_text(Search& search) {
  std::u32string text = reference::decode_utf8(search.get_best_case().tokenizer->text);
  for (size_t length = text.size(); length > 0 && !search.is_stopped(); length /= 2) {
    for (size_t start = 0; start < text.size() && !search.is_stopped();) {
      const std::u32string shorter = std::u32string(text).erase(start, length);
      if (search.try_change([&](Case& candidate) {
            candidate.tokenizer->text = reference::encode_utf8(shorter);
          })) {
        text = shorter;
      } else {
        start += length;
      }
    }
  }
}

}  // namespace

void simplify_sampler_settings(
    Search& search, const std::function<reference::SamplerSettings&(Case&)>& get_settings) {
  if (search.try_change([&](Case& candidate) { get_settings(candidate) = {}; })) return;
  const reference::SamplerSettings defaults;
  const auto try_default = [&](auto member) {
    search.try_change([&](Case& candidate) { get_settings(candidate).*member = defaults.*member; });
  };
  try_default(&reference::SamplerSettings::logit_bias);
  try_default(&reference::SamplerSettings::repeat_last_n);
  try_default(&reference::SamplerSettings::top_k);
  for (const SamplerField& field : kSamplerFields) try_default(field.value);
}

void shrink_sampler(Search& search) {
  simplify_sampler_settings(search,
                            [](Case& candidate) -> auto& { return candidate.sampler->settings; });
  search.try_change([](Case& candidate) { candidate.sampler->pattern = LogitPattern::normal; });
  search.try_change([](Case& candidate) { candidate.sampler->logit_scale = 1; });
  search.try_change([](Case& candidate) { candidate.sampler->logit_offset = 0; });
  for (const auto count :
       {&SamplerCase::vocabulary_size, &SamplerCase::history_length, &SamplerCase::draw_count}) {
    search.minimize_number(
        count == &SamplerCase::history_length ? 0 : 1, (*search.get_best_case().sampler).*count,
        [&](Case& candidate, uint64_t value) { (*candidate.sampler).*count = value; });
  }
}

void shrink_tokenizer(Search& search) {
  search.try_change([](Case& candidate) { candidate.tokenizer->source = VocabularySource::gguf; });
  search.try_change([](Case& candidate) { candidate.tokenizer->normalization = {}; });
  search.try_change([](Case& candidate) { candidate.tokenizer->adds_prefix_space = false; });
  for (ptrdiff_t index = std::ssize(search.get_best_case().tokenizer->added_tokens); index-- > 0;) {
    search.try_change([&](Case& candidate) {
      candidate.tokenizer->added_tokens.erase(candidate.tokenizer->added_tokens.begin() + index);
    });
  }
  for (const auto count : {&TokenizerCase::filler_count, &TokenizerCase::merge_count}) {
    search.minimize_number(
        0, (*search.get_best_case().tokenizer).*count,
        [&](Case& candidate, uint64_t value) { (*candidate.tokenizer).*count = value; });
  }
  shrink_text(search);
}

}  // namespace temper::fuzz
