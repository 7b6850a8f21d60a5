#include "runtime/server/metrics.h"

namespace temper::server {

void Metrics::record_request(std::string_view route, int status) {
  const std::scoped_lock lock(mutex_);
  ++request_counts_[{route, status}];
}

void Metrics::record_completion(const Ending& ending) {
  const std::scoped_lock lock(mutex_);
  prompt_token_count_ += ending.prompt_token_count;
  reused_token_count_ += ending.reused_token_count;
  completion_token_count_ += ending.tokens.size();
  prompt_time_ += ending.prompt_time;
  completion_time_ += ending.completion_time;
}

std::string Metrics::format_report(const PoolStatus& pool) const {
  std::string text;
  const auto declare_metric = [&](std::string_view name, std::string_view help) {
    text += fmt::format("# HELP temper_{0} {1}\n# TYPE temper_{0} {2}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge");
  };
  const auto add_metric = [&](std::string_view name, auto value, std::string_view help) {
    declare_metric(name, help);
    text += fmt::format("temper_{} {}\n", name, value);
  };
  Footprint total_footprint;
  for (const RunnerStatus& runner : pool.loaded) {
    total_footprint.host_bytes += runner.footprint.host_bytes;
    total_footprint.gpu_bytes += runner.footprint.gpu_bytes;
  }
  add_metric("requests_waiting", pool.waiting_count, "Requests in the queue.");
  add_metric("requests_running", pool.running_count, "Requests running on a model.");
  add_metric("longest_wait_seconds", pool.longest_wait.count(),
             "Age of the oldest request in the queue.");
  add_metric("runners", pool.process_count, "Runner processes.");
  add_metric("host_memory_bytes", total_footprint.host_bytes, "Host memory of the loaded models.");
  add_metric("gpu_memory_bytes", total_footprint.gpu_bytes, "GPU memory of the loaded models.");
  add_metric("loads_total", pool.load_count, "Models loaded.");
  add_metric("evictions_total", pool.eviction_count, "Models evicted for another model.");
  add_metric("runner_failures_total", pool.failure_count, "Runners that died or could not load.");

  const std::scoped_lock lock(mutex_);
  add_metric("prompt_tokens_total", prompt_token_count_, "Prompt tokens of finished completions.");
  add_metric("reused_tokens_total", reused_token_count_,
             "Prompt tokens that were found in a cache.");
  add_metric("reply_tokens_total", completion_token_count_,
             "Generated tokens of finished completions.");
  add_metric("prompt_seconds_total", prompt_time_.count(),
             "Time to the first token of finished completions.");
  add_metric("reply_seconds_total", completion_time_.count(),
             "Time from the first to the last token of finished completions.");
  declare_metric("requests_total", "Requests, by route and final status.");
  for (const auto& [key, count] : request_counts_) {
    text += fmt::format("temper_requests_total{{route=\"{}\",status=\"{}\"}} {}\n", key.first,
                        key.second, count);
  }
  return text;
}

}  // namespace temper::server
