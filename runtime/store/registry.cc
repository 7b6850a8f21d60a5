#include "runtime/store/registry.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/base/units.h"
#include "runtime/formats/json.h"
#include "runtime/formats/printable.h"
#include "runtime/store/blobs.h"

namespace temper {
namespace {

constexpr long kNotFound = 404;

// Returns attribute `name` of a challenge such as `Bearer realm="...",service="..."`.
std::string get_challenge_attribute(const std::string& challenge, std::string_view name) {
  const std::string prefix = fmt::format("{}=\"", name);
  const size_t offset = challenge.find(prefix);
  if (offset == std::string::npos) return "";
  const size_t start = offset + prefix.size();
  return challenge.substr(start, challenge.find('"', start) - start);
}

}  // namespace

Registry::Registry(const ModelName& name, bool is_plain_http, TransferOptions transfer_options)
    : name_(name),
      url_(fmt::format("{}://{}/v2/{}/{}", is_plain_http ? "http" : "https", name.host,
                       name.name_space, name.model)),
      transfer_options_(std::move(transfer_options)) {}

std::string Registry::fetch_manifest() {
  const std::string url = fmt::format("{}/manifests/{}", url_, name_.tag);
  std::string manifest;
  const HttpResponse response =
      fetch_text({.url = url,
                  .token = token_,
                  .transfer_options = transfer_options_,
                  .accept = std::string(kManifestType),
                  .renew_token = std::bind_front(&Registry::renew_token, this)},
                 Manifest::kMaxBytes, manifest);
  if (response.status == kNotFound) {
    fail(ErrorCode::not_found, "pull model manifest: file does not exist: {}", name_.to_string());
  }
  require_success(response, url);
  const std::string reported_digest = response.get_header("docker-content-digest");
  if (is_digest(reported_digest) && reported_digest != compute_digest(manifest)) {
    fail(ErrorCode::invalid_model, "{}: the manifest is corrupted: its digest is {}, not {}", url,
         compute_digest(manifest), reported_digest);
  }
  return manifest;
}

Download Registry::make_blob_download(const Layer& layer) {
  return {.url = fmt::format("{}/blobs/{}", url_, layer.digest),
          .token = token_,
          .size = layer.size,
          .digest = std::string(get_digest_hex(layer.digest)),
          .transfer_options = transfer_options_,
          .renew_token = std::bind_front(&Registry::renew_token, this)};
}

// Fetches an anonymous bearer token, which many registries require even for public models.
std::string Registry::renew_token(const HttpResponse& unauthorized_response) {
  const std::string challenge = unauthorized_response.get_header("www-authenticate");
  if (!to_lower_case(challenge).starts_with("bearer ")) return "";
  const std::string realm = get_challenge_attribute(challenge, "realm");
  if (!realm.starts_with("https://") &&
      !(realm.starts_with("http://") && url_.starts_with("http://"))) {
    fail(ErrorCode::not_found, "{} asks for a token from '{}', which is not an HTTPS address",
         name_.host, make_printable(realm));
  }
  const std::string url = fmt::format("{}{}service={}&scope=repository:{}/{}:pull", realm,
                                      realm.find('?') == std::string::npos ? '?' : '&',
                                      escape_path(get_challenge_attribute(challenge, "service")),
                                      name_.name_space, name_.model);
  std::string body;
  require_success(fetch_text({.url = url, .transfer_options = transfer_options_}, kMiB, body),
                  make_printable(url));
  const JsonDocument response(body, make_printable(url));
  const Json token =
      response.get_root()[response.get_root()["token"].is_null() ? "access_token" : "token"];
  token_ = token.get_string();
  if (std::ranges::any_of(token_, [](unsigned char byte) { return byte <= ' '; })) {
    token.throw_invalid("is not a valid header value");
  }
  return token_;
}

}  // namespace temper
