// A request with a JSON body and its response, independent of the transport (HTTP or WebSocket).
#pragma once

#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "runtime/formats/json.h"
#include "runtime/formats/json_writer.h"
#include "runtime/server/net/http.h"

namespace temper::server {

// Parses `body`, which must be a JSON object, and passes it to `read_fields`. Malformed JSON or a
// field of the wrong type throws `invalid_argument`.
void read_json_body(std::string_view body, const std::function<void(Json)>& read_fields);

// A route handler ends a call with finish() or by throwing. The caller turns an exception into the
// final record, so every stream has exactly one.
class Call {
 public:
  Call(std::string body, std::stop_token cancel)
      : body_(std::move(body)), cancel_(std::move(cancel)) {}
  virtual ~Call() = default;

  // Passes the parsed body to `read_fields`. Call it once: it frees the body, because the request
  // may then be queued for a long time.
  void parse_body(const std::function<void(Json)>& read_fields) {
    read_json_body(std::exchange(body_, {}), read_fields);
  }
  const std::stop_token& get_cancel_token() const { return cancel_; }

  void set_streaming(bool is_streaming) { is_streaming_ = is_streaming; }
  bool is_streaming() const { return is_streaming_; }

  // Sends an intermediate record of a stream. Does nothing unless is_streaming().
  virtual void send(JsonObjectText record) = 0;
  // Sends the final record of a stream, or the complete response if not streaming.
  virtual void finish(JsonObjectText record) = 0;

 private:
  std::string body_;
  std::stop_token cancel_;
  bool is_streaming_ = false;
};

// Runs `route`. Returns the exception that it threw, mapped to an HTTP status, or nullopt.
std::optional<HttpError> catch_http_error(const std::function<void()>& route);

enum class Api : uint8_t { ollama, openai, responses, anthropic };

// Streams are NDJSON for Ollama's routes, and server-sent events for the others. In the
// Responses and Anthropic APIs, a record's first member is "type", which also names its event.
class HttpCall final : public Call {
 public:
  HttpCall(Exchange& exchange, Api api)
      : Call(exchange.read_body(), exchange.get_disconnect_token()),
        exchange_(exchange),
        api_(api) {}

  void send(JsonObjectText record) override;
  void finish(JsonObjectText record) override;

 private:
  Exchange& exchange_;
  Api api_;
};

// Sends `error` as the response, or as the final record if the stream has started.
void send_error(Exchange& exchange, Api api, const HttpError& error);

}  // namespace temper::server
