// Gives the vocabulary of a tokenizer case to the runtime, in one of its file formats.
#pragma once

#include <memory>

#include "fuzz/case/text_case.h"
#include "reference/text/tokenizer.h"
#include "runtime/text/tokenizer.h"

namespace temper::fuzz {

std::unique_ptr<const Tokenizer> load_runtime_tokenizer(const reference::TokenizerSpec& spec,
                                                        VocabularySource source);

}  // namespace temper::fuzz
