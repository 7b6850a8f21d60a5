#include "runtime/store/store_options.h"

#include "runtime/base/environment.h"
#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/base/letter_case.h"
#include "runtime/base/log.h"
#include "runtime/base/status_line.h"
#include "runtime/base/units.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

class ProgressPrinter {
 public:
  void operator()(const DownloadProgress& progress) {
    const std::string line =
        fmt::format("downloading {}: {} of {}", make_printable(progress.file),
                    format_bytes(progress.completed_bytes), format_bytes(progress.total_bytes));
    progress.completed_bytes < progress.total_bytes ? status_.show(line) : status_.finish(line);
  }

 private:
  StatusLine status_;
};

// Returns true if the environment variable `name` has a value that huggingface_hub reads as true.
bool is_hub_flag_set(const char* name) {
  const std::string value = to_lower_case(get_environment_variable(name));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

// Returns the contents of the file that `hf auth login` writes, or an empty string.
std::string read_hub_token_file(const std::string& home) {
  const std::string cache = get_environment_variable("XDG_CACHE_HOME", "~/.cache");
  const std::string hub_home = get_environment_variable("HF_HOME", cache + "/huggingface");
  std::string path = get_environment_variable("HF_TOKEN_PATH", hub_home + "/token");
  if (path.starts_with("~/")) path.replace(0, 1, home);
  try {
    return is_file(path) ? read_file(path, kMiB) : "";
  } catch (const Error& error) {
    log(LogLevel::warning, "continuing without a Hugging Face token: {}", error.what());
    return "";
  }
}

// Returns the token from the first source that has one, in huggingface_hub's order.
std::string find_hub_token(const std::string& home) {
  if (is_hub_flag_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::string token = get_environment_variable("HF_TOKEN");
  if (token.empty()) token = get_environment_variable("HUGGING_FACE_HUB_TOKEN");
  if (token.empty()) token = read_hub_token_file(home);
  // A token may end in a newline, which would corrupt the request header.
  std::erase_if(token, [](unsigned char character) { return character <= ' '; });
  return token;
}

}  // namespace

StoreOptions StoreOptions::from_environment() {
  const std::string home = get_environment_variable("HOME");
  const auto get_directory = [&](const char* variable, const char* path_in_home) {
    return get_environment_variable(variable, home.empty() ? "" : home + path_in_home);
  };
  StoreOptions options = {
      .directory = get_directory("TEMPER_MODELS", "/.temper/models"),
      .endpoint = get_environment_variable("HF_ENDPOINT", "https://huggingface.co"),
      .token = find_hub_token(home),
      .progress = ProgressPrinter(),
      .ollama_directory = get_directory("OLLAMA_MODELS", "/.ollama/models"),
      .registry = get_environment_variable("TEMPER_REGISTRY"),
      .is_hub_offline = is_hub_flag_set("HF_HUB_OFFLINE")};
  if (options.endpoint.ends_with('/')) options.endpoint.pop_back();
  return options;
}

}  // namespace temper
