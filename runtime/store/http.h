// HTTP requests, through libcurl.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

namespace temper {

// The conditions that abort a transfer, and the delay before its first retry.
struct TransferOptions {
  std::chrono::seconds stall_timeout{30};
  std::stop_token cancel;
  std::chrono::milliseconds initial_backoff{1000};

  // Throws `cancelled` if `cancel` was requested.
  void throw_if_cancelled() const;
};

struct HttpResponse;

// Returns a new bearer token for the 401 `response`, or an empty string if there is none.
using TokenRenewer = std::function<std::string(const HttpResponse& response)>;

struct HttpRequest {
  std::string url;
  std::string token;  // Bearer token. Not sent after a redirect to another host, port or scheme.
  uint64_t start_offset = 0;  // Offset of the first byte requested.
  // Receives the body of a successful response in chunks. `offset` is the position in the complete
  // resource, and starts at 0 if the server ignores the range. If it is null, the request is a
  // HEAD.
  std::function<void(uint64_t offset, std::string_view bytes)> receive;
  TransferOptions transfer_options = {};
  std::string accept = {};        // Media type for the Accept header.
  TokenRenewer renew_token = {};  // May be null.
};

struct HttpResponse {
  long status = 0;
  // Names are in lower case. The "x-" headers of redirects are included, unless the final response
  // repeats them.
  std::map<std::string, std::string, std::less<>> headers;
  std::string failure;          // The transport error, if there was one.
  bool is_unreachable = false;  // No connection was established.

  bool is_success() const { return failure.empty() && status / 100 == 2; }
  // Returns true if a retry might succeed.
  bool is_transient() const {
    return !failure.empty() || status == 408 || status == 429 || status >= 500;
  }
  std::string get_header(std::string_view name) const;
  // Returns the delay that an exhausted RateLimit header or a Retry-After header requests.
  std::optional<std::chrono::seconds> get_requested_delay() const;
  // Returns the transport error, or the status and the server's message.
  std::string describe_failure() const;
};

// Sends `request` once. Follows redirects, but never from HTTPS to HTTP. Throws only `cancelled`
// and the exceptions of `request.receive`.
HttpResponse send_request(const HttpRequest& request);

// Percent-encodes `path`, except for slashes and unreserved characters.
std::string escape_path(std::string_view path);

}  // namespace temper
