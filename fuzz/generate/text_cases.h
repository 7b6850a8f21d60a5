// Generates cases for the sampler and for tokenizers.
#pragma once

#include "fuzz/case/text_case.h"
#include "runtime/base/random.h"

namespace temper::fuzz {

reference::SamplerSettings draw_sampler_settings(Random& random, int64_t vocabulary_size);

// These return a case that takes about `budget` nanoseconds.
SamplerCase draw_sampler_case(Random& random, double budget);
TokenizerCase draw_tokenizer_case(Random& random, double budget);

}  // namespace temper::fuzz
