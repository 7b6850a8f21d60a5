// Generates the vocabulary of a tokenizer case, and text that it has merges for.
#pragma once

#include <cstdint>
#include <string>

#include "fuzz/case/text_case.h"
#include "reference/text/tokenizer.h"
#include "runtime/base/random.h"

namespace temper::fuzz {

// Returns `fragment_count` fragments of valid UTF-8: mostly a few letters and spaces, and otherwise
// what normalizers and pre-tokenizers treat specially.
std::string generate_text(Random& random, uint64_t fragment_count);

// Returns the vocabulary of `tokenizer`, which depends on `seed` and not on the text. Settings that
// the family or the source cannot express are left out. Throws `invalid_argument` if an added token
// is a duplicate.
reference::TokenizerSpec generate_vocabulary(const TokenizerCase& tokenizer, uint64_t seed);

}  // namespace temper::fuzz
