#include "cli/terminal.h"

#include <editline/readline.h>

#include <clocale>
#include <csignal>
#include <cstdlib>
#include <memory>

namespace temper::cli {
namespace {

sigset_t make_sigint_set() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  return signals;
}

void set_sigint_mask(int how) {
  const sigset_t signals = make_sigint_set();
  pthread_sigmask(how, &signals, nullptr);
}

std::optional<std::string> read_line(const char* prompt) {
  set_sigint_mask(SIG_UNBLOCK);
  const std::unique_ptr<char, decltype(&std::free)> line(readline(prompt), &std::free);
  set_sigint_mask(SIG_BLOCK);
  if (!line) return std::nullopt;
  if (*line != '\0') add_history(line.get());
  return line.get();
}

}  // namespace

Terminal::Terminal() {
  std::setlocale(LC_CTYPE, "");  // Otherwise libedit drops non-ASCII input.
  set_sigint_mask(SIG_BLOCK);
}

Terminal::~Terminal() { set_sigint_mask(SIG_UNBLOCK); }

std::optional<std::string> Terminal::read_message() const {
  constexpr std::string_view kQuotes = R"(""")";
  std::optional<std::string> message = read_line(">>> ");
  if (!message || !message->starts_with(kQuotes)) return message;
  message->erase(0, kQuotes.size());
  while (!message->ends_with(kQuotes)) {
    const std::optional<std::string> line = read_line("... ");
    if (!line) return message;
    *message += "\n" + *line;
  }
  message->resize(message->size() - kQuotes.size());
  return message;
}

bool Terminal::was_interrupted() const {
  const sigset_t signals = make_sigint_set();
  const timespec zero_timeout{};
  return sigtimedwait(&signals, nullptr, &zero_timeout) == SIGINT;
}

}  // namespace temper::cli
