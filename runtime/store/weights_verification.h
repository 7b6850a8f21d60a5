// Hashes a stored model's weights on a background thread, so that the first token need not wait.
#pragma once

#include <functional>
#include <future>
#include <stop_token>
#include <thread>

namespace temper {

// ModelStore::open_weights() schedules the work. The owner must call wait(), or get true from
// poll(), before it reports a result as complete. The destructor cancels the work.
class WeightsVerification {
 public:
  // `verify` throws if the weights are corrupted. It does not start until poll() or wait().
  void schedule(std::function<void(const std::stop_token&)> verify);

  // Returns true if the weights are verified, and throws if they are corrupted. Does not block.
  bool poll();
  // Blocks until the weights are verified, and throws if they are corrupted.
  void wait();
  // Runs `work`. If that throws `invalid_model` and the weights are corrupted, throws that cause.
  void explain_invalid_model(const std::function<void()>& work);

 private:
  void start_if_scheduled();

  std::packaged_task<void(const std::stop_token&)> task_;
  std::shared_future<void> result_;
  std::jthread thread_;
};

}  // namespace temper
