#include "cli/command.h"

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <sstream>
#include <type_traits>
#include <utility>

#include "cli/activity.h"
#include "runtime/base/error.h"
#include "runtime/base/suggestion.h"

namespace temper::cli {
namespace {

// Parses and formats an option value of type T. CLI11's own conversion would wrap "-1" around to a
// large unsigned value, and parse "010" as octal.
template <class T>
struct OptionTraits {
  static constexpr const char* kTypeName = std::is_integral_v<T> ? "N" : "NUMBER";
  static T parse(const std::string& text) {
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value)) {
      fail(ErrorCode::invalid_argument, "'{}' is not {} in range", text,
           std::is_integral_v<T> ? "an integer" : "a number");
    }
    return value;
  }
  static std::string format(T value) { return value == 0 ? "" : fmt::format("{}", value); }
};

template <>
struct OptionTraits<std::string> {
  static constexpr const char* kTypeName = "TEXT";
  static std::string parse(const std::string& text) { return text; }
  static std::string format(const std::string& value) { return value; }
};

template <>
struct OptionTraits<Seconds> {
  static constexpr const char* kTypeName = "DURATION";
  static Seconds parse(const std::string& text) { return parse_duration(text); }
  static std::string format(Seconds value) { return fmt::format("{}s", value.count()); }
};

template <class T>
struct OptionTraits<std::optional<T>> : OptionTraits<T> {
  static std::string format(const std::optional<T>& value) {
    return value ? OptionTraits<T>::format(*value) : "";
  }
};

template <class T>
CLI::Option* bind_option(CLI::App& app, const std::string& name, T& target) {
  const auto store_value = [&target, name](const std::string& text) {
    try {
      target = OptionTraits<T>::parse(text);
    } catch (const Error& error) {
      throw CLI::ValidationError(name, error.what());
    }
  };
  return app.add_option_function<std::string>(name, store_value)
      ->type_name(OptionTraits<T>::kTypeName)
      ->default_str(OptionTraits<T>::format(target));
}

CLI::Option* bind_option(CLI::App& app, const std::string& name, std::vector<std::string>& target) {
  // With allow_extra_args, a flag would consume the values after its own, and CLI11 would split a
  // value such as "[a,b]" into a list.
  CLI::Option* option = app.add_option(name, target);
  // A positional argument consumes values up to its minimum count, which take_all() does not
  // enforce.
  constexpr int kMaxPositionalCount = 1 << 20;
  if (!name.starts_with('-')) option->take_all()->expected(kMaxPositionalCount, -1);
  return option->allow_extra_args(false);
}

ExitStatus get_exit_status(ErrorCode code) {
  const bool is_usage_error = code == ErrorCode::invalid_argument ||
                              code == ErrorCode::invalid_model || code == ErrorCode::not_found;
  return is_usage_error ? ExitStatus::usage : ExitStatus::failed;
}

// Returns the visible subcommands of `app` or, if it has none, its flags.
std::vector<std::string> list_completions(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands(nullptr)) {
    if (!command->get_group().empty()) names.push_back(command->get_name());
  }
  if (!names.empty()) return names;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_snames()) names.push_back("-" + name);
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  return names;
}

// Adds the hidden `names` command, which the shell completion scripts call.
void add_names_command(CLI::App& app) {
  CLI::App* names_command = app.add_subcommand("names")->group("")->prefix_command();
  names_command->callback([&app, names_command] {
    const std::vector<std::string> words = names_command->remaining();
    const CLI::App* selected_command = words.empty() ? &app : nullptr;
    for (const CLI::App* command : std::as_const(app).get_subcommands(nullptr)) {
      if (!words.empty() && command->get_name() == words.front()) selected_command = command;
    }
    if (selected_command == nullptr) return;
    for (const std::string& name : list_completions(*selected_command)) fmt::print("{}\n", name);
  });
}

// Formats `error`. An unknown argument is reported instead, since it is the likeliest root cause.
std::string format_parse_error(const CLI::App* root, const CLI::Error& error) {
  const std::vector<CLI::App*> subcommands = root->get_subcommands();
  const CLI::App& app = subcommands.empty() ? *root : *subcommands.front();
  const std::string help =
      fmt::format("See `temper {}--help`.\n", subcommands.empty() ? "" : app.get_name() + " ");
  const std::vector<std::string> unknown = root->remaining(/*recurse=*/true);
  if (unknown.empty()) return fmt::format("temper: {}\n{}", error.what(), help);
  const std::string word = unknown.front().substr(0, unknown.front().find('='));
  const std::vector<std::string> names = list_completions(app);
  const char* kind = subcommands.empty() ? "command" : "argument";
  return fmt::format(
      "temper: unknown {} '{}'{}\n{}", word.starts_with('-') ? "flag" : kind, word,
      format_suggestion(word, std::vector<std::string_view>(names.begin(), names.end())), help);
}

// Runs the action that the arguments select, which sets `status`, or prints help or a usage error.
void parse_and_run(CLI::App& app, int argc, char** argv, ExitStatus& status) {
  try {
    translate_bad_alloc([&] { app.parse(argc, argv); });
    if (app.get_subcommands().empty()) {
      fmt::print(stderr, "{}", app.help());
      status = ExitStatus::usage;
    }
  } catch (const CLI::ParseError& error) {
    // CLI11 would ignore a failed write to std::cout.
    std::ostringstream help;
    status = app.exit(error, help) == 0 ? ExitStatus::ok : ExitStatus::usage;
    fmt::print("{}", help.str());
  }
}

}  // namespace

Command Command::add_command(const std::string& name, const std::string& summary,
                             const std::string& example) {
  CLI::App& command = *app_->add_subcommand(name, summary);
  command.footer(fmt::format("Example:\n  temper {} {}", name, example));
  return {command, *status_};
}

Command Command::add_hidden_command(const std::string& name) {
  return {*app_->add_subcommand(name)->group(""), *status_};
}

template <class T>
void Command::add_option(const std::string& name, T& target, const std::string& help,
                         Presence presence) {
  bind_option(*app_, name, target)->description(help)->required(presence == Presence::required);
}

using Text = const std::string&;
template void Command::add_option(Text, std::string&, Text, Presence);
template void Command::add_option(Text, uint64_t&, Text, Presence);
template void Command::add_option(Text, int64_t&, Text, Presence);
template void Command::add_option(Text, double&, Text, Presence);
template void Command::add_option(Text, Seconds&, Text, Presence);
template void Command::add_option(Text, std::optional<std::string>&, Text, Presence);
template void Command::add_option(Text, std::optional<uint64_t>&, Text, Presence);
template void Command::add_option(Text, std::optional<int64_t>&, Text, Presence);
template void Command::add_option(Text, std::optional<double>&, Text, Presence);
template void Command::add_option(Text, std::optional<Seconds>&, Text, Presence);
template void Command::add_option(Text, std::vector<std::string>&, Text, Presence);

void Command::add_flag(const std::string& name, bool& target, const std::string& help) {
  app_->add_flag(name, target, help);
}

void Command::add_flag(const std::string& name, std::string& target, const std::string& help) {
  app_->add_flag(name, target, help);
}

bool Command::was_given(const std::string& name) const {
  const CLI::Option* option = app_->get_option_no_throw(name);
  return option != nullptr && option->count() > 0;
}

void Command::set_action(std::function<ExitStatus()> run) {
  app_->callback([status = status_, run = std::move(run)] { *status = run(); });
}

int run_program(int argc, char** argv, const std::function<void(Command&)>& add_commands) {
  CLI::App app("An LLM runtime, an independent reference, and a harness that compares them.",
               "temper");
  app.set_version_flag("--version", "temper " TEMPER_VERSION);
  app.require_subcommand(0, 1);
  ExitStatus status = ExitStatus::ok;
  Command root(app, status);
  add_commands(root);
  add_names_command(app);
  app.failure_message(format_parse_error);
  try {
    parse_and_run(app, argc, argv, status);
    flush_stdout();
  } catch (const Error& error) {
    fmt::print(stderr, "temper: {}: {}\n", get_name(error.code()), error.what());
    status = get_exit_status(error.code());
  } catch (const std::exception& error) {
    fmt::print(stderr, "temper: {}\n", error.what());
    status = ExitStatus::failed;
  }
  return static_cast<int>(status);
}

}  // namespace temper::cli
