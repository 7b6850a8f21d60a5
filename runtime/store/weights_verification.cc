#include "runtime/store/weights_verification.h"

#include <chrono>

#include "runtime/base/error.h"

namespace temper {

void WeightsVerification::schedule(std::function<void(const std::stop_token&)> verify) {
  task_ = decltype(task_)(std::move(verify));
  result_ = task_.get_future();
}

void WeightsVerification::start_if_scheduled() {
  if (task_.valid()) thread_ = std::jthread(std::move(task_));
}

bool WeightsVerification::poll() {
  start_if_scheduled();
  if (result_.valid() && result_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    return false;
  }
  wait();
  return true;
}

void WeightsVerification::wait() {
  start_if_scheduled();
  if (result_.valid()) result_.get();
}

void WeightsVerification::explain_invalid_model(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::invalid_model) wait();
    throw;
  }
}

}  // namespace temper
