// The parts of tokenizer.json's schema that model directories and Temper's GGUF files share.
#pragma once

#include <initializer_list>
#include <string_view>

#include "runtime/formats/json.h"
#include "runtime/formats/json_writer.h"
#include "runtime/text/vocabulary.h"

namespace temper {

// Throws `unsupported`: "SOURCE: key 'KEY': FEATURE is not supported", for the key of `value`.
[[noreturn]] void throw_unsupported_key(Json value, std::string_view feature);

// Throws `unsupported` if `object` has a member that is not in `known_keys`.
void check_known_keys(Json object, std::initializer_list<std::string_view> known_keys);

// Returns the steps of a pipeline `stage`: null, one step, or a Sequence with its steps under
// `list_key`. Nested sequences are flattened.
std::vector<Json> get_steps(Json stage, std::string_view list_key);

// Returns `value` as a token id. Throws `invalid_model` unless it is below `token_count`.
Token read_token_id(Json value, int64_t token_count = Vocabulary::kMaxTokenCount);

// Read and write the members "normalizer" and "pre_tokenizer" of `root`.
Pipeline read_pipeline(Json root);
void write_pipeline(const Pipeline& pipeline, JsonObjectText& root);

// Reads the type and the options of `model` into `vocabulary`, but not its tokens or merges.
void read_model_options(Json model, Vocabulary& vocabulary);
JsonObjectText write_model_options(const Vocabulary& vocabulary);

// Returns the flags of the added `token`, with an id of 0. `is_special` decides the default of
// "normalized".
AddedToken read_added_token_flags(Json token, bool is_special);
JsonObjectText write_added_token(const AddedToken& token);

}  // namespace temper
