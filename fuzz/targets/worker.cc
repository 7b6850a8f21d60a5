#include "fuzz/targets/worker.h"

#include <execinfo.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <csignal>
#include <cstdio>
#include <iostream>

#include "fuzz/case/case_file.h"
#include "fuzz/check/check.h"
#include "fuzz/targets/external_target.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

void report_signal(int number) {
  std::array<void*, 48> frames{};
  backtrace_symbols_fd(frames.data(), backtrace(frames.data(), frames.size()), STDERR_FILENO);
  raise(number);
}

}  // namespace

// The supervisor sends SIGQUIT to a hanging process.
void install_fatal_signal_handlers() {
  // The first backtrace loads a library, which is not safe in a handler.
  void* frame = nullptr;
  backtrace(&frame, 1);
  // The handler must run even when the stack has overflowed.
  static std::array<std::byte, 256 * kKiB> handler_stack;
  stack_t stack{};
  if (sigaltstack(nullptr, &stack) == 0 && (stack.ss_flags & SS_DISABLE) != 0) {
    stack = {.ss_sp = handler_stack.data(), .ss_size = handler_stack.size()};
    sigaltstack(&stack, nullptr);
  }
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT, SIGQUIT}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    action.sa_handler = report_signal;
    action.sa_flags = static_cast<int>(SA_ONSTACK | SA_RESETHAND);
    sigaction(number, &action, nullptr);
  }
}

std::string get_executable_path() {
  constexpr const char* kLink = "/proc/self/exe";
  std::array<char, PATH_MAX> path{};
  if (realpath(kLink, path.data()) == nullptr) throw_file_error("follow", kLink);
  return path.data();
}

std::FILE* set_up_supervised_process() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core_files{};
  setrlimit(RLIMIT_CORE, &no_core_files);
  std::FILE* const results = fdopen(dup(STDOUT_FILENO), "w");
  if (results == nullptr || dup2(STDERR_FILENO, STDOUT_FILENO) < 0)
    throw_file_error("take", "stdout");
  return results;
}

TargetFactory find_target(const std::string& name, const ResourceLimits& limits,
                          const std::string& dump_directory) {
  if (name != "temper") {
    const std::string program = find_external_program(name);
    return [name, program, limits, dump_directory] {
      return open_external_target(name, {program}, limits, dump_directory);
    };
  }
  std::vector<std::string> command = {get_executable_path(), kWorkerCommand};
  if (!dump_directory.empty()) command.insert(command.end(), {"--dump", dump_directory});
  return [command, limits] { return open_program_target(command, limits); };
}

void serve_cases(const std::string& dump_directory) {
  std::FILE* const results = set_up_supervised_process();
  // Each case frees all its memory, and faulting those pages in again would cost more than the case
  // itself.
  mallopt(M_TRIM_THRESHOLD, 64 * kMiB);
  mallopt(M_MMAP_THRESHOLD, 16 * kMiB);
  install_fatal_signal_handlers();

  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    const Result result =
        check_case(parse_case(line), {.detect_host_leaks = true, .dump_directory = dump_directory});
    fmt::print(results, "{}\n", to_json(result).get_text());
    std::fflush(results);
  }
  std::fclose(results);
}

}  // namespace temper::fuzz
