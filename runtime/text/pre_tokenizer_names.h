// GGUF stores only the name of a byte-level vocabulary's pre-tokenizer, in tokenizer.ggml.pre.
#pragma once

#include <optional>
#include <string_view>

#include "runtime/formats/model_file.h"

namespace temper {

struct Vocabulary;

inline constexpr const char* kPreTokenizerHelp =
    "Pre-tokenizer for a BPE GGUF file that names none: gpt-2, llama-bpe, qwen2, smollm, ...";

// Throws `invalid_argument`, listing the known names, unless `name` is empty or one of them.
void check_pre_tokenizer_name(std::string_view name);

// Returns whether `model` is a byte-level BPE GGUF file that names no pre-tokenizer and whose
// vocabulary is not recognized. load_tokenizer() rejects such a model.
bool needs_pre_tokenizer(const ModelFile& model);

// Makes `model` use the pre-tokenizer `name`, unless that is empty. Throws `invalid_argument` if
// `name` is unknown or `model` does not select its pre-tokenizer by name.
void set_pre_tokenizer(ModelFile& model, std::string_view name);

// Sets the pipeline and the defaults of `vocabulary` for the pre-tokenizer that `metadata` names or
// implies. Throws `unsupported` if there is none or it is unknown.
void apply_named_pre_tokenizer(const Metadata& metadata, Vocabulary& vocabulary);

// Returns the name whose patterns are those of the byte-level `vocabulary`, if there is one.
std::optional<std::string_view> find_pre_tokenizer_name(const Vocabulary& vocabulary);

}  // namespace temper
