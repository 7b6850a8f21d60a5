#include "runtime/store/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>
#include <memory>

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

class Transfer {
 public:
  explicit Transfer(const HttpRequest& request) : request_(request) {
    if (!curl_) throw std::bad_alloc();
    set_option(CURLOPT_URL, request.url.c_str());
    set_option(CURLOPT_USERAGENT, "temper");
    set_option(CURLOPT_NOSIGNAL, 1L);
    set_option(CURLOPT_PROTOCOLS_STR, request.url.starts_with("http://") ? "http,https" : "https");
    set_option(CURLOPT_FOLLOWLOCATION, 1L);
    set_option(CURLOPT_MAXREDIRS, 10L);
    set_option(CURLOPT_CONNECTTIMEOUT,
               static_cast<long>(request.transfer_options.stall_timeout.count()));
    set_option(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set_option(CURLOPT_LOW_SPEED_TIME,
               static_cast<long>(request.transfer_options.stall_timeout.count()));
    set_option(CURLOPT_BUFFERSIZE, 512L << 10);
    set_option(CURLOPT_FAILONERROR, 1L);
    set_option(CURLOPT_NOBODY, request.receive ? 0L : 1L);
    set_option(CURLOPT_HEADERFUNCTION, &invoke_callback<&Transfer::on_header>);
    set_option(CURLOPT_HEADERDATA, this);
    set_option(CURLOPT_WRITEFUNCTION, &invoke_callback<&Transfer::on_body>);
    set_option(CURLOPT_WRITEDATA, this);
    set_option(CURLOPT_NOPROGRESS, 0L);
    set_option(CURLOPT_XFERINFOFUNCTION, &is_cancelled);
    set_option(CURLOPT_XFERINFODATA, this);
    if (!request.accept.empty()) {
      headers_.reset(curl_slist_append(nullptr, ("Accept: " + request.accept).c_str()));
      set_option(CURLOPT_HTTPHEADER, headers_.get());
    }
    if (request.start_offset > 0)
      set_option(CURLOPT_RANGE, fmt::format("{}-", request.start_offset).c_str());
    if (!request.token.empty()) {
      set_option(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set_option(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
    }
    // The variable that curl and Python clients use for a private certificate authority.
    if (const char* bundle = std::getenv("SSL_CERT_FILE")) set_option(CURLOPT_CAINFO, bundle);
  }

  HttpResponse perform() && {
    std::array<char, CURL_ERROR_SIZE> detail{};
    set_option(CURLOPT_ERRORBUFFER, detail.data());
    const CURLcode result = curl_easy_perform(curl_.get());
    set_option(CURLOPT_ERRORBUFFER, nullptr);
    if (callback_exception_) std::rethrow_exception(callback_exception_);
    request_.transfer_options.throw_if_cancelled();
    response_.status = get_status();
    if (result != CURLE_OK && result != CURLE_HTTP_RETURNED_ERROR) {
      response_.failure = detail[0] != '\0' ? detail.data() : curl_easy_strerror(result);
    }
    response_.is_unreachable =
        result == CURLE_COULDNT_RESOLVE_HOST || result == CURLE_COULDNT_RESOLVE_PROXY ||
        result == CURLE_COULDNT_CONNECT || result == CURLE_SSL_CONNECT_ERROR ||
        result == CURLE_PEER_FAILED_VERIFICATION;
    return std::move(response_);
  }

 private:
  template <class Value>
  void set_option(CURLoption option, Value value) {
    if (const CURLcode result = curl_easy_setopt(curl_.get(), option, value); result != CURLE_OK) {
      fail(ErrorCode::unsupported, "libcurl rejected an option: {}", curl_easy_strerror(result));
    }
  }

  // Calls `kHandler` and stores any exception, because exceptions must not propagate through
  // libcurl.
  template <void (Transfer::*kHandler)(std::string_view)>
  static size_t invoke_callback(char* data, size_t /*one*/, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    try {
      (transfer.*kHandler)({data, size});
      return size;
    } catch (...) {
      transfer.callback_exception_ = std::current_exception();
      return 0;
    }
  }

  static int is_cancelled(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return static_cast<Transfer*>(self)->request_.transfer_options.cancel.stop_requested() ? 1 : 0;
  }

  long get_status() const {
    long code = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  void on_header(std::string_view line) {
    const size_t colon = line.find(':');
    const size_t first = line.find_first_not_of(" \t\r\n", colon + 1);
    if (colon == std::string_view::npos || first == std::string_view::npos) return;
    const std::string name = to_lower_case(line.substr(0, colon));
    // A redirect's Content-Length and ETag do not describe the resource.
    if (get_status() / 100 == 3 && !name.starts_with("x-")) return;
    response_.headers[name] = line.substr(first, line.find_last_not_of(" \t\r\n") + 1 - first);
  }

  void on_body(std::string_view bytes) {
    if (!offset_) {
      offset_ = 0;
      constexpr std::string_view kUnit = "bytes ";
      const std::string range = response_.get_header("content-range");
      if (get_status() == 206 && range.starts_with(kUnit)) {
        std::from_chars(range.data() + kUnit.size(), range.data() + range.size(), *offset_);
      }
    }
    request_.receive(*offset_, bytes);
    *offset_ += bytes.size();
  }

  const HttpRequest& request_;
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  HttpResponse response_;
  std::optional<uint64_t> offset_;
  std::exception_ptr callback_exception_;
};

// Parses the digits after the first `prefix` in `text`.
std::optional<uint32_t> parse_number_after(std::string_view text, std::string_view prefix) {
  const size_t offset = text.find(prefix);
  uint32_t number = 0;
  if (offset == std::string_view::npos ||
      std::from_chars(text.data() + offset + prefix.size(), text.data() + text.size(), number).ec !=
          std::errc()) {
    return std::nullopt;
  }
  return number;
}

}  // namespace

void TransferOptions::throw_if_cancelled() const {
  if (cancel.stop_requested()) fail(ErrorCode::cancelled, "the download was cancelled");
}

std::string HttpResponse::get_header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<std::chrono::seconds> HttpResponse::get_requested_delay() const {
  // In `"api";r=0;t=55`, r is the number of requests left, and t the seconds until it is reset.
  std::string rate_limit = get_header("ratelimit");
  std::erase(rate_limit, ' ');
  const std::optional<uint32_t> reset_seconds = parse_number_after(rate_limit, ";t=");
  if (status == 429 && reset_seconds && parse_number_after(rate_limit, ";r=") == 0) {
    return std::chrono::seconds(*reset_seconds);
  }
  const std::string retry_after = get_header("retry-after");
  if (const auto seconds = parse_number_after(retry_after, ""))
    return std::chrono::seconds(*seconds);
  const time_t date = curl_getdate(retry_after.c_str(), nullptr);
  if (date < 0) return std::nullopt;
  return std::chrono::seconds(std::max<time_t>(date - std::time(nullptr), 0));
}

std::string HttpResponse::describe_failure() const {
  if (!failure.empty()) return make_printable(failure);
  const std::string message = get_header("x-error-message");
  return fmt::format("HTTP status {}{}", status,
                     message.empty() ? "" : fmt::format(" ({})", make_printable(message)));
}

HttpResponse send_request(const HttpRequest& request) { return Transfer(request).perform(); }

std::string escape_path(std::string_view path) {
  std::string escaped;
  for (const char character : path) {
    const auto byte = static_cast<uint8_t>(character);
    const bool is_unreserved = std::isalnum(byte) != 0 ||
                               std::string_view("/-._~").find(character) != std::string_view::npos;
    escaped += is_unreserved ? std::string(1, character) : fmt::format("%{:02X}", byte);
  }
  return escaped;
}

}  // namespace temper
