#include "runtime/server/server.h"

#include <algorithm>
#include <array>

#include "runtime/base/log.h"
#include "runtime/formats/printable.h"
#include "runtime/server/routes.h"

namespace temper::server {
namespace {

Api get_api(const Exchange& exchange) {
  if (exchange.get_path().starts_with("/v1/messages")) return Api::anthropic;
  if (exchange.get_path().starts_with("/v1/responses")) return Api::responses;
  return exchange.get_path().starts_with("/v1/") ? Api::openai : Api::ollama;
}

template <void (*kRoute)(Service&, Call&)>
void handle_json_route(Service& service, Exchange& exchange) {
  HttpCall call(exchange, get_api(exchange));
  kRoute(service, call);
}

struct Route {
  bool matches_path(std::string_view requested) const {
    return path.size() > 1 && path.ends_with('/') ? requested.starts_with(path) : requested == path;
  }
  bool matches_method(std::string_view requested) const {
    return requested == method || (requested == "HEAD" && method == "GET");
  }

  std::string_view method;
  std::string_view path;  // A path that ends in a slash matches as a prefix.
  void (*handler)(Service&, Exchange&);
  bool requires_api_key = true;
};

constexpr auto kRoutes = std::to_array<Route>({
    {"GET", "/", routes::handle_root, false},
    {"GET", "/health", routes::handle_health, false},
    {"GET", "/metrics", routes::handle_metrics},
    {"GET", "/api/version", routes::handle_version},
    {"GET", "/api/ps", routes::handle_ps},
    {"GET", "/api/ws", routes::handle_websocket},
    {"POST", "/api/generate", handle_json_route<routes::handle_generate>},
    {"POST", "/api/chat", handle_json_route<routes::handle_chat>},
    {"POST", "/api/embed", handle_json_route<routes::handle_embed>},
    {"POST", "/api/embeddings", handle_json_route<routes::handle_legacy_embeddings>},
    {"GET", "/api/tags", routes::handle_tags},
    {"POST", "/api/show", handle_json_route<routes::handle_show>},
    {"POST", "/api/create", handle_json_route<routes::handle_create>},
    {"POST", "/api/pull", handle_json_route<routes::handle_pull>},
    {"POST", "/api/copy", routes::handle_copy},
    {"DELETE", "/api/delete", routes::handle_delete},
    {"HEAD", routes::kBlobsPath, routes::handle_head_blob},
    {"POST", routes::kBlobsPath, routes::handle_upload_blob},
    {"POST", "/v1/chat/completions", handle_json_route<routes::handle_chat_completions>},
    {"POST", "/v1/completions", handle_json_route<routes::handle_completions>},
    {"POST", "/v1/embeddings", handle_json_route<routes::handle_embeddings>},
    {"POST", "/v1/responses", handle_json_route<routes::handle_responses>},
    {"POST", "/v1/messages", handle_json_route<routes::handle_messages>},
    {"POST", "/v1/messages/count_tokens", handle_json_route<routes::handle_count_tokens>},
    {"GET", "/v1/models", routes::handle_list_models},
    {"GET", routes::kModelsPath, routes::handle_get_model},
});

const Route& find_route(Exchange& exchange) {
  std::string methods;
  for (const Route& route : kRoutes) {
    if (!route.matches_path(exchange.get_path())) continue;
    if (route.matches_method(exchange.get_method())) return route;
    methods.append(methods.empty() ? "" : ", ").append(route.method);
  }
  const std::string path = make_printable(exchange.get_path());
  if (methods.empty()) fail(ErrorCode::not_found, "Temper has no route {}", path);
  exchange.set_header("Allow", methods);
  throw HttpError(405, fmt::format("{} takes only {}", path, methods));
}

}  // namespace

Server::Server(const ServerOptions& options)
    : max_connections_(options.max_connections),
      limits_(options.http),
      access_policy_(options.access, options.address),
      service_(options.service, options.pool, options.store),
      listener_(options.address) {}

void Server::run(const std::stop_token& stop) {
  const auto serve = [this](const Socket& socket, const std::stop_token& disconnected) {
    serve_http(socket, disconnected, limits_,
               [this](Exchange& exchange) { handle_request(exchange); });
  };
  const auto reject_connection = [this](const Socket& socket) {
    send_http_rejection(socket, 503,
                        fmt::format("the server is busy: it has {} connections", max_connections_));
    service_.get_metrics().record_request("other", 503);
  };
  listener_.run({serve, reject_connection}, max_connections_, stop);
}

void Server::handle_request(Exchange& exchange) {
  const Stopwatch stopwatch;
  std::string_view name = "other";
  const std::optional<HttpError> error = catch_http_error([&] {
    access_policy_.check_host_and_origin(exchange);
    if (exchange.get_method() == "OPTIONS") return exchange.respond(204, "", "");
    const Route& route = find_route(exchange);
    name = route.path;
    if (route.requires_api_key) access_policy_.check_api_key(exchange);
    route.handler(service_, exchange);
  });
  const int status = error ? error->get_status() : 200;
  service_.get_metrics().record_request(name, status);
  if (error) send_error(exchange, get_api(exchange), *error);
  log(status == 500 ? LogLevel::warning : LogLevel::debug, "{} {}: {} after {:.3f} s{}{}",
      exchange.get_method(), name, status, stopwatch.get_elapsed().count(), error ? ": " : "",
      error ? make_printable(error->what()) : "");
}

}  // namespace temper::server
