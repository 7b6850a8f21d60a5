// HTTP/1.1 and WebSocket on one connection, with blocking calls. Only http.cc includes Boost.Beast.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "runtime/base/error.h"
#include "runtime/server/net/socket.h"

namespace temper::server {

inline constexpr std::string_view kJsonType = "application/json; charset=utf-8";
inline constexpr std::string_view kTextType = "text/plain; charset=utf-8";

// An error with an explicit HTTP status, for cases that no ErrorCode maps to.
class HttpError : public Error {
 public:
  HttpError(int status, const std::string& message)
      : Error(ErrorCode::invalid_argument, message), status_(status) {}

  int get_status() const { return status_; }

 private:
  int status_;
};

struct HttpLimits {
  uint32_t max_header_bytes = 32 * kKiB;
  uint64_t max_body_bytes = 16 * kMiB;  // Also limits a WebSocket message.
  // Timeout for the next request's header, and for each 64 KiB received or sent after it.
  Seconds io_timeout{30};
};

class WebSocket {
 public:
  virtual ~WebSocket() = default;

  // Returns the next message, or nullopt after the connection closes. Call it from one thread only.
  virtual std::optional<std::string> receive() = 0;
  // Thread-safe. If the write times out, the connection is closed.
  virtual void send(std::string_view text) = 0;
};

// One request and its response. Writes never throw: if the client has disconnected or times out,
// the connection is shut down, which triggers the disconnect token.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual std::string_view get_method() const = 0;
  // Returns the percent-decoded path, without the query string.
  virtual const std::string& get_path() const = 0;
  // Returns the value of header `name`, or an empty string if it is absent.
  virtual std::string_view get_header(std::string_view name) const = 0;
  virtual std::stop_token get_disconnect_token() const = 0;

  // These two throw HttpError. The body can be read only once.
  virtual std::string read_body() = 0;
  // Returns the next chunk of a body of any size, or an empty view at its end. The view is valid
  // until the next call.
  virtual std::string_view read_chunk() = 0;

  virtual void set_header(std::string_view name, std::string_view value) = 0;
  // Use exactly one of the next three functions for a response.
  virtual void respond(int status, std::string_view content_type, std::string_view body) = 0;
  // The first call sends status 200. The stream ends when the handler returns.
  virtual void write_stream_chunk(std::string_view content_type, std::string_view chunk) = 0;
  // Throws HttpError unless the request is a WebSocket handshake.
  virtual std::unique_ptr<WebSocket> upgrade_to_websocket() = 0;

  virtual bool has_responded() const = 0;
};

// Calls `handle` for each request on `socket`, until the connection closes.
void serve_http(const Socket& socket, const std::stop_token& disconnected, const HttpLimits& limits,
                const std::function<void(Exchange&)>& handle);

// Sends {"error": message} with `status`, without reading a request and without blocking.
void send_http_rejection(const Socket& socket, int status, std::string_view message);

struct Response {
  int status = 0;
  std::string body;
};

// Sends one request to `address` as a client. Throws `not_found` if there is no response.
Response send_http_request(const Address& address, std::string_view api_key,
                           std::string_view method, std::string_view path,
                           std::string_view body = "");

}  // namespace temper::server
