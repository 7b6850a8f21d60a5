// The interface through which subcommands declare flags. It hides CLI11, which is slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/units.h"

namespace CLI {
class App;
}

namespace temper::cli {

enum class ExitStatus {
  ok = 0,
  failed = 1,  // A finding or a failed job.
  usage = 2,   // A usage error or an unreadable file.
};

// A (sub)command. An option name with dashes ("-o,--out") is a flag; one without ("MODEL") is a
// positional argument. The initial value of an option's `target` is its default, and `target` must
// outlive the action.
class Command {
 public:
  enum class Presence { optional, required };

  Command(CLI::App& app, ExitStatus& status) : app_(&app), status_(&status) {}

  // Adds a subcommand. `example` is the argument list that its help text shows as an example.
  Command add_command(const std::string& name, const std::string& summary,
                      const std::string& example);
  // Adds a subcommand that is omitted from the help, for processes that Temper itself spawns.
  Command add_hidden_command(const std::string& name);

  // Adds an option whose parsed value is stored in `target`. T is std::string, uint64_t, int64_t,
  // double or Seconds, a std::optional of one of these, or std::vector<std::string>.
  template <class T>
  void add_option(const std::string& name, T& target, const std::string& help,
                  Presence presence = Presence::optional);
  void add_flag(const std::string& name, bool& target, const std::string& help);
  // Adds a flag that may have a value, as --NAME=VALUE. Without one, `target` becomes "true".
  void add_flag(const std::string& name, std::string& target, const std::string& help);
  // Returns whether the option `name` exists and was on the command line. Call it from the action.
  bool was_given(const std::string& name) const;

  // Sets the function that runs after parsing. An `Error` thrown by `run` is printed with its code;
  // `invalid_argument`, `invalid_model` and `not_found` exit with `usage`, other codes with
  // `failed`.
  void set_action(std::function<ExitStatus()> run);

 private:
  CLI::App* app_;
  ExitStatus* status_;
};

// Parses the arguments, runs the selected subcommand's action and returns the exit status.
int run_program(int argc, char** argv, const std::function<void(Command&)>& add_commands);

}  // namespace temper::cli
