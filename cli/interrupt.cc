#include "cli/interrupt.h"

#include <pthread.h>

#include <csignal>
#include <optional>

#include "runtime/base/units.h"

namespace temper::cli {
namespace {

sigset_t make_stop_signal_set() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  return signals;
}

}  // namespace

Interrupt::Interrupt() {
  const sigset_t signals = make_stop_signal_set();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  signal_thread_ = std::jthread([this, signals](const std::stop_token& thread_stop) {
    std::optional<Stopwatch> since_first_signal;
    for (int signal_number = 0;
         sigwait(&signals, &signal_number) == 0 && !thread_stop.stop_requested();) {
      // `timeout` and job schedulers send one signal twice: to the process, and to its group.
      if (!since_first_signal) since_first_signal.emplace();
      if (signal_number == SIGINT && since_first_signal->get_elapsed() > Seconds{1})
        terminate_with_sigint();
      stop_source_.request_stop();
    }
  });
}

void Interrupt::terminate_with_sigint() {
  const sigset_t signals = make_stop_signal_set();
  std::signal(SIGINT, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  raise(SIGINT);
}

Interrupt::~Interrupt() {
  signal_thread_.request_stop();
  pthread_kill(signal_thread_.native_handle(), SIGINT);
  signal_thread_.join();
  const sigset_t signals = make_stop_signal_set();
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
}

}  // namespace temper::cli
