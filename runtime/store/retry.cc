#include "runtime/store/retry.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "runtime/base/log.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

constexpr int kMaxRetryCount = 5;
constexpr int kMaxBackoffFactor = 8;
// Twice the hub's rate-limit window. A longer delay is reported as an error.
constexpr std::chrono::minutes kMaxRequestedDelay{10};

void sleep_unless_cancelled(std::chrono::milliseconds delay, const TransferOptions& options) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, options.cancel, delay, [] { return false; });
  options.throw_if_cancelled();
}

}  // namespace

std::optional<std::chrono::milliseconds> compute_retry_delay(const HttpResponse& response,
                                                             int retry_count,
                                                             const TransferOptions& options) {
  if (retry_count >= kMaxRetryCount) return std::nullopt;
  if (const std::optional<std::chrono::seconds> delay = response.get_requested_delay()) {
    if (*delay > kMaxRequestedDelay) return std::nullopt;
    return *delay + options.initial_backoff;  // The server's value is rounded to seconds.
  }
  return options.initial_backoff * std::min(1 << retry_count, kMaxBackoffFactor);
}

HttpResponse send_with_retries(const std::function<HttpRequest()>& make_request) {
  std::string renewed_token;
  bool is_token_fresh = false;
  bool has_reached_server = false;
  for (int retry_count = 0;;) {
    HttpRequest request = make_request();
    if (!renewed_token.empty()) request.token = renewed_token;
    HttpResponse response = send_request(request);
    if (response.status == 401 && request.renew_token && !is_token_fresh) {
      renewed_token = request.renew_token(response);
      if (renewed_token.empty()) return response;
      is_token_fresh = true;
      continue;
    }
    if (!response.is_transient()) return response;
    is_token_fresh = false;
    has_reached_server = has_reached_server || !response.is_unreachable;
    if (make_request().start_offset > request.start_offset) {
      retry_count = 0;
      continue;
    }
    // A mistyped host, or a machine that is offline, should not take the whole schedule to report.
    if (!has_reached_server && retry_count > 0) return response;
    const auto delay = compute_retry_delay(response, retry_count++, request.transfer_options);
    if (!delay) return response;
    log(LogLevel::warning, "{}: {}; retrying in {:.3g} s", make_printable(request.url),
        response.describe_failure(), std::chrono::duration<double>(*delay).count());
    sleep_unless_cancelled(*delay, request.transfer_options);
  }
}

}  // namespace temper
