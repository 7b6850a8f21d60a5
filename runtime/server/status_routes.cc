#include "runtime/server/fields.h"
#include "runtime/server/routes.h"

namespace temper::server::routes {
namespace {

// The version whose API is served, and tested against. Clients compare it with a minimum.
constexpr std::string_view kOllamaVersion = "0.24.0";

std::string format_expiry(Clock::time_point expires) {
  if (expires == kNever) return "9999-01-01T00:00:00Z";
  return format_time(std::chrono::system_clock::now() + (expires - Clock::now()));
}

}  // namespace

// Some clients check for Ollama's exact text.
void handle_root(Service& /*service*/, Exchange& exchange) {
  exchange.respond(200, kTextType, "Ollama is running");
}

void handle_version(Service& /*service*/, Exchange& exchange) {
  exchange.respond(
      200, kJsonType,
      JsonObjectText{{"version", kOllamaVersion}, {"temper_version", TEMPER_VERSION}}.get_text());
}

void handle_ps(Service& service, Exchange& exchange) {
  std::vector<JsonText> entries;
  for (const RunnerStatus& runner : service.get_status().loaded) {
    const Footprint& memory = runner.footprint;
    entries.push_back(JsonObjectText{{"name", runner.model.name},
                                     {"model", runner.model.name},
                                     {"size", memory.host_bytes + memory.gpu_bytes},
                                     {"digest", runner.model.digest},
                                     {"details", details_to_json(runner.model.details)},
                                     {"expires_at", format_expiry(runner.expires)},
                                     {"size_vram", memory.gpu_bytes},
                                     {"context_length", runner.context_length}});
  }
  exchange.respond(200, kJsonType,
                   JsonObjectText{{"models", JsonText::make_array(entries)}}.get_text());
}

void handle_health(Service& service, Exchange& exchange) {
  if (const PoolStatus status = service.get_status(); status.is_stalled) {
    throw HttpError(503, fmt::format("{} requests are waiting, one for {:.0f} s, and none moves",
                                     status.waiting_count, status.longest_wait.count()));
  }
  exchange.respond(200, kJsonType, JsonObjectText{{"status", "ok"}}.get_text());
}

void handle_metrics(Service& service, Exchange& exchange) {
  exchange.respond(200, "text/plain; version=0.0.4",
                   service.get_metrics().format_report(service.get_status()));
}

}  // namespace temper::server::routes
