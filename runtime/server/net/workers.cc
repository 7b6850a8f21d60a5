#include "runtime/server/net/workers.h"

#include <system_error>
#include <utility>

namespace temper::server {

Workers::~Workers() {
  std::unique_lock lock(mutex_);
  is_closing_ = true;
  changed_.notify_all();
  changed_.wait(lock, [&] { return threads_.empty(); });
}

bool Workers::try_start(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  if (active_task_count_ == max_task_count_) return false;
  if (active_task_count_ == threads_.size()) {
    const auto self = threads_.emplace(threads_.end());
    try {
      *self = std::jthread([this, self] { run_worker(self); });
    } catch (const std::system_error&) {
      threads_.erase(self);
      return false;
    }
  }
  tasks_.push_back(std::move(task));
  ++active_task_count_;
  changed_.notify_one();
  return true;
}

void Workers::run_worker(std::list<std::jthread>::iterator self) {
  std::jthread previous_retired;  // Joined after the lock is released.
  std::unique_lock lock(mutex_);
  while (threads_.size() <= active_task_count_ + kMaxIdleThreads) {
    changed_.wait(lock, [&] { return !tasks_.empty() || is_closing_; });
    if (tasks_.empty()) break;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    --active_task_count_;
  }
  previous_retired = std::exchange(retired_, std::move(*self));
  threads_.erase(self);
  if (is_closing_) changed_.notify_all();
}

}  // namespace temper::server
