// The ps and stop commands, which are clients of a running server.
#include <cmath>
#include <ctime>
#include <memory>

#include "cli/commands.h"
#include "cli/server_address.h"
#include "cli/table.h"
#include "cli/time_span.h"
#include "runtime/formats/json.h"
#include "runtime/formats/json_writer.h"
#include "runtime/formats/printable.h"
#include "runtime/server/net/http.h"

namespace temper::cli {
namespace {

// Sends one request to `host` and returns the response body. Throws unless the status is 200.
std::string call_server(const ServerAddress& host, std::string_view method, std::string_view path,
                        std::string_view body = "") {
  server::Response response = server::send_http_request(
      host.get_address(), ServerAddress::get_api_key(), method, path, body);
  if (response.status == 200) return std::move(response.body);
  const JsonDocument error_document(response.body,
                                    fmt::format("a response with status {}", response.status));
  fail(response.status == 404 ? ErrorCode::not_found : ErrorCode::invalid_argument, "{}",
       make_printable(error_document.get_root()["error"].get_string()));
}

// Formats the shares of `bytes` that are in host and GPU memory, as `ollama handle_ps` does.
std::string format_processor_split(int64_t bytes, int64_t gpu_bytes) {
  if (gpu_bytes <= 0 || bytes <= 0) return "100% CPU";
  const int64_t host_percent =
      std::llround(100 * (1 - static_cast<double>(gpu_bytes) / static_cast<double>(bytes)));
  return host_percent == 0 ? "100% GPU"
                           : fmt::format("{}%/{}% CPU/GPU", host_percent, 100 - host_percent);
}

// Formats the RFC 3339 time `expires_at` relative to now.
std::string format_expiry(const std::string& expires_at) {
  tm calendar_time{};
  if (strptime(expires_at.c_str(), "%FT%T", &calendar_time) == nullptr) return expires_at;
  const std::chrono::seconds remaining(timegm(&calendar_time) - time(nullptr));
  if (remaining > std::chrono::years(100)) return "forever";
  return remaining.count() < 1 ? "now" : format_time_span(remaining) + " from now";
}

void print_loaded_models(std::string_view response_body, bool as_json) {
  const JsonDocument document(response_body, "the server's response");
  Table rows = {{"NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"}};
  for (const Json model : document.get_root()["models"]) {
    const int64_t bytes = model["size"].get_integer();
    rows.push_back({std::string(model["name"].get_string()),
                    std::string(model["digest"].get_string().substr(0, 12)), format_bytes(bytes),
                    format_processor_split(bytes, model["size_vram"].get_integer()),
                    std::to_string(model["context_length"].get_integer()),
                    format_expiry(std::string(model["expires_at"].get_string()))});
  }
  as_json ? fmt::print("{}\n", response_body) : print_table(rows);
}

}  // namespace

void add_ps_command(Command& root) {
  struct Flags {
    ServerAddress host;
    bool json = false;
  };
  const auto flags = std::make_shared<Flags>();
  Command command = root.add_command("ps", "List the models that a server has loaded", "--json");
  flags->host.add_to(command);
  command.add_flag("--json", flags->json, "Print the server's response to /api/ps");
  command.set_action([flags] {
    print_loaded_models(call_server(flags->host, "GET", "/api/ps"), flags->json);
    return ExitStatus::ok;
  });
}

void add_stop_command(Command& root) {
  struct Flags {
    ServerAddress host;
    std::string model;
  };
  const auto flags = std::make_shared<Flags>();
  Command command =
      root.add_command("stop", "Unload a model after its running requests finish", "terse");
  command.add_option("MODEL", flags->model, "A name in the server's store",
                     Command::Presence::required);
  flags->host.add_to(command);
  command.set_action([flags] {
    call_server(flags->host, "POST", "/api/generate",
                JsonObjectText{{"model", flags->model}, {"keep_alive", 0}}.get_text());
    return ExitStatus::ok;
  });
}

}  // namespace temper::cli
