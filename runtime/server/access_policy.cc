#include "runtime/server/access_policy.h"

#include <openssl/crypto.h>
#include <strings.h>

#include <algorithm>
#include <array>

#include "runtime/formats/printable.h"

namespace temper::server {
namespace {

// Origin schemes of desktop applications. No web page can have one.
constexpr auto kLocalSchemes = std::to_array<std::string_view>(
    {"app://", "file://", "tauri://", "vscode-file://", "vscode-webview://"});

bool is_listed(const std::vector<std::string>& list, const std::string& name) {
  return std::ranges::any_of(list, [&](const std::string& entry) {
    return entry == "*" || strcasecmp(entry.c_str(), name.c_str()) == 0;
  });
}

std::optional<Address> parse_authority(std::string_view text) {
  if (text.empty() || text.starts_with(':') || text.find('/') != std::string_view::npos) return {};
  try {
    return Address::parse(text);
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool is_local(const std::optional<Address>& address) {
  return address && (address->is_loopback() || address->host == "0.0.0.0" ||
                     address->host.ends_with(".localhost"));
}

}  // namespace

AccessPolicy::AccessPolicy(AccessOptions options, const Address& address)
    : options_(std::move(options)), is_loopback_(address.is_loopback()) {
  if (!is_loopback_ && options_.api_key.empty() && !options_.allow_unauthenticated) {
    fail(ErrorCode::invalid_argument,
         "anyone who can reach {} could use, replace and delete models; set TEMPER_API_KEY, or "
         "pass --open to allow that",
         address.to_string());
  }
}

bool AccessPolicy::allows_host(std::string_view host) const {
  // Browsers always send Host, so a request without it is not from a web page.
  if (!is_loopback_ || host.empty()) return true;
  const std::optional<Address> address = parse_authority(host);
  return is_local(address) || (address && is_listed(options_.hosts, address->host));
}

bool AccessPolicy::allows_origin(std::string_view origin) const {
  const auto has_scheme = [&](std::string_view scheme) { return origin.starts_with(scheme); };
  if (is_listed(options_.origins, std::string(origin))) return true;
  if (has_scheme("http://") || has_scheme("https://")) {
    return is_local(parse_authority(origin.substr(origin.find("//") + 2)));
  }
  return std::ranges::any_of(kLocalSchemes, has_scheme);
}

void AccessPolicy::check_host_and_origin(Exchange& exchange) const {
  if (const std::string_view host = exchange.get_header("Host"); !allows_host(host)) {
    throw HttpError(
        403, fmt::format("the host '{}' is not allowed; see --allow-host", make_printable(host)));
  }
  const std::string_view origin = exchange.get_header("Origin");
  if (origin.empty()) return;
  if (!allows_origin(origin)) {
    throw HttpError(403, fmt::format("the origin '{}' is not allowed; see --allow-origin",
                                     make_printable(origin)));
  }
  exchange.set_header("Access-Control-Allow-Origin", origin);
  exchange.set_header("Vary", "Origin");
  if (exchange.get_method() != "OPTIONS") return;
  exchange.set_header("Access-Control-Allow-Methods", "GET, HEAD, POST, DELETE");
  exchange.set_header("Access-Control-Allow-Headers",
                      exchange.get_header("Access-Control-Request-Headers"));
}

void AccessPolicy::check_api_key(Exchange& exchange) const {
  if (options_.api_key.empty()) return;
  const auto has_header = [&](const char* name, const std::string& expected) {
    const std::string_view actual = exchange.get_header(name);
    return actual.size() == expected.size() &&
           CRYPTO_memcmp(actual.data(), expected.data(), actual.size()) == 0;
  };
  // Anthropic's clients send the second.
  if (has_header("Authorization", "Bearer " + options_.api_key) ||
      has_header("X-Api-Key", options_.api_key))
    return;
  exchange.set_header("WWW-Authenticate", "Bearer");
  throw HttpError(401, "this server needs its API key, as 'Authorization: Bearer KEY'");
}

}  // namespace temper::server
