// A thread pool for blocking tasks.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace temper::server {

// Tasks are never queued behind each other: the pool grows on demand up to its limit, and shrinks
// when threads are idle.
class Workers {
 public:
  explicit Workers(size_t max_task_count) : max_task_count_(max_task_count) {}
  // Waits for all tasks to finish.
  ~Workers();

  // Starts `task`, which must not throw. Returns false at the limit, or if a thread cannot be
  // created.
  bool try_start(std::function<void()> task);

 private:
  static constexpr size_t kMaxIdleThreads = 8;

  void run_worker(std::list<std::jthread>::iterator self);

  const size_t max_task_count_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  size_t active_task_count_ = 0;  // Unfinished tasks. There are at least as many threads.
  bool is_closing_ = false;
  std::list<std::jthread> threads_;
  std::jthread retired_;  // Each exiting thread joins the one that exited before it.
};

}  // namespace temper::server
