// Access control by Host, Origin and API key. A loopback peer is not trusted by itself: a web page
// can make a browser send requests to loopback, directly or through DNS rebinding.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/server/net/http.h"

namespace temper::server {

struct AccessOptions {
  std::string api_key;               // Empty if no key is required.
  std::vector<std::string> origins;  // Allowed in addition to local origins; "*" allows any.
  // Additional Host names of a loopback listener, such as a proxy's.
  std::vector<std::string> hosts;
  bool allow_unauthenticated = false;  // Allows a non-loopback address without an API key.
};

class AccessPolicy {
 public:
  // Throws `invalid_argument` if `address` is not loopback and `options` has neither an API key nor
  // that exemption.
  AccessPolicy(AccessOptions options, const Address& address);

  // Throws HttpError 403 for a disallowed Host or Origin header. Otherwise sets the CORS headers.
  void check_host_and_origin(Exchange& exchange) const;
  // Throws HttpError 401 unless the request has the configured API key.
  void check_api_key(Exchange& exchange) const;

  bool allows_host(std::string_view host) const;
  bool allows_origin(std::string_view origin) const;

 private:
  AccessOptions options_;
  bool is_loopback_;
};

}  // namespace temper::server
