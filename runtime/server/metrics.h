// The server's counters and gauges, for Prometheus.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "runtime/server/pool/pool.h"

namespace temper::server {

// Thread-safe.
class Metrics {
 public:
  // Counts one request. `route` must be a string with static storage; `status` is the request's
  // final HTTP status.
  void record_request(std::string_view route, int status);
  void record_completion(const Ending& ending);

  // Returns all metrics in the Prometheus text exposition format.
  std::string format_report(const PoolStatus& pool) const;

 private:
  mutable std::mutex mutex_;
  std::map<std::pair<std::string_view, int>, uint64_t> request_counts_;
  uint64_t prompt_token_count_ = 0;
  uint64_t reused_token_count_ = 0;
  uint64_t completion_token_count_ = 0;
  Seconds prompt_time_{};
  Seconds completion_time_{};
};

}  // namespace temper::server
