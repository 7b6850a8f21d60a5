// The fields that each JSON object of a request may have, so that none is ignored unread.
#pragma once

#include <string_view>

#include "runtime/formats/json.h"

namespace temper::server {

// Each member is a list of field names, separated by spaces.
struct RequestSchema {
  std::string_view implemented;  // The route reads these.
  std::string_view inert;        // These cannot change a result.
  std::string_view unsupported;  // These are rejected if they are set.
  std::string_view shared = {};  // More implemented fields, which several routes have.
};

// The fields that read_request_options() reads.
inline constexpr std::string_view kModelFields = "model name options keep_alive priority truncate";

// Returns false for null, false, zero, and an empty string, list or object, which is what clients
// send for a field that they do not use.
bool is_field_set(Json value);

// Throws, naming the field, if `object` has one that would not have its intended effect:
// - a field in `schema.unsupported`, or a generation setting of another server, that is set;
// - a model parameter outside `options`, or a known name in other letter case.
// Any other name is not defined by Ollama or OpenAI, has no effect there, and is only logged.
void check_fields(Json object, const RequestSchema& schema);

}  // namespace temper::server
