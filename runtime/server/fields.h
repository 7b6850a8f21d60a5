// Parsers and formatters for the JSON fields that several routes share.
#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/formats/json.h"
#include "runtime/formats/json_writer.h"
#include "runtime/server/request_schema.h"
#include "runtime/server/service.h"

namespace temper::server {

inline constexpr int64_t kMaxPriority = 10;
inline constexpr size_t kMaxInputCount = 2048;

// Returns the field `model`, or its deprecated alias `name`.
std::string read_model_name(Json body);
// Reads the fields `model`, `options`, `keep_alive`, `priority` and `truncate` of `body`.
RequestOptions read_request_options(Json body);
// Parses the `options` object. Rejects a name that Ollama never had, and `mirostat`.
Parameters read_model_parameters(Json options);
// Parses a string or a list of strings. Null gives an empty list.
std::vector<std::string> read_texts(Json texts);
// Parses a list of token ids. Null gives an empty list.
std::vector<Token> read_tokens(Json tokens);
// Parses a string, an array of token ids, or a list of either. An empty value gives no inputs.
std::vector<TextOrTokens> read_inputs(Json inputs);

// Parses a Go duration: "0", "90s", "1h30m", "-1s". A negative duration means infinity.
Seconds parse_keep_alive(std::string_view text);

// The fields `input` and `dimensions` of an embedding request.
class EmbeddingInputs {
 public:
  void read(Json body);
  // Embeds the inputs, truncates each vector to `dimensions` and normalizes it.
  EmbeddingResult embed(Service& service, const RequestOptions& request_options,
                        const std::stop_token& cancel) const;
  bool is_empty() const { return inputs_.empty(); }

 private:
  std::vector<TextOrTokens> inputs_;
  size_t dimension_count_ = 0;  // 0 keeps every dimension.
};

// Formats `time` in RFC 3339, with nanoseconds.
std::string format_time(std::chrono::system_clock::time_point time);
int64_t to_unix_seconds(std::chrono::system_clock::time_point time);
JsonText details_to_json(const ModelDetails& details);
// Adds the field `truncated` to `record` if `dropped` counts any tokens.
void add_truncation_field(JsonObjectText& record, const Truncation& dropped);

// Adds `truncated` and `windows` to `response`, if an input of `result` was truncated or split.
void add_overflow_fields(JsonObjectText& response, const EmbeddingResult& result);

}  // namespace temper::server
