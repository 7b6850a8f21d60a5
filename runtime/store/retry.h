// The retry policy for HTTP requests, which follows huggingface_hub's.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "runtime/store/http.h"

namespace temper {

// Returns how long to wait after the transient failure `response`, or nullopt to give up.
// `retry_count` is the number of retries since the transfer last made progress.
std::optional<std::chrono::milliseconds> compute_retry_delay(const HttpResponse& response,
                                                             int retry_count,
                                                             const TransferOptions& options);

// Sends the request that `make_request` returns. Retries after a transient failure, and after a 401
// if the request can renew its token. Progress, seen as a larger start offset, resets the count.
HttpResponse send_with_retries(const std::function<HttpRequest()>& make_request);

}  // namespace temper
