// Checks the runtime's tokenizer against the reference's, and the streaming of its tokens' text.
#pragma once

#include <cstdint>

#include "fuzz/case/text_case.h"
#include "fuzz/check/result.h"

namespace temper::fuzz {

// Throws Failure, or the Error that stopped the runtime. Each token counts as a checked value in
// `result`.
void check_tokenizer(const TokenizerCase& tokenizer, uint64_t seed, Result& result);

}  // namespace temper::fuzz
