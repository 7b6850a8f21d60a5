#include "fuzz/check/small_stack.h"

#include <pthread.h>

#include <cstring>
#include <exception>

#include "runtime/base/error.h"

namespace temper::fuzz {

void run_on_small_stack(const std::function<void()>& work) {
  struct Job {
    const std::function<void()>& work;
    std::exception_ptr exception;
  } job{work, nullptr};
  const auto run = [](void* argument) -> void* {
    Job& this_job = *static_cast<Job*>(argument);
    try {
      this_job.work();
    } catch (...) {
      this_job.exception = std::current_exception();
    }
    return nullptr;
  };

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kSmallStackBytes);
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, run, &job);
  pthread_attr_destroy(&attributes);
  if (error != 0) fail(ErrorCode::out_of_memory, "cannot start a thread: {}", std::strerror(error));
  pthread_join(thread, nullptr);
  if (job.exception) std::rethrow_exception(job.exception);
}

}  // namespace temper::fuzz
