// Multiplexes calls on one WebSocket. A message is the body of an Ollama route, with a
// client-chosen "id" and a "type". Every record of its response has that id.
#include <map>
#include <mutex>

#include "runtime/server/net/workers.h"
#include "runtime/server/routes.h"

namespace temper::server::routes {
namespace {

constexpr size_t kMaxCalls = 64;
constexpr size_t kMaxIdBytes = 256;

using Route = void (*)(Service&, Call&);

// The running calls of one connection.
class WebSocketSession {
 public:
  WebSocketSession(Service& service, WebSocket& socket) : service_(service), socket_(socket) {}
  ~WebSocketSession() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, cancel] : calls_) cancel.request_stop();
  }

  void handle_message(std::string message);

 private:
  class SocketCall;

  void start_call(const std::string& id, Route route, std::string message);
  // Releases `id` and then sends the final `record`, so the client can reuse the id immediately.
  void finish_call(const std::string& id, JsonObjectText record);

  Service& service_;
  WebSocket& socket_;
  std::mutex mutex_;
  std::map<std::string, std::stop_source> calls_;
  // A finished call may still be sending its final record.
  Workers workers_{2 * kMaxCalls};
};

class WebSocketSession::SocketCall final : public Call {
 public:
  SocketCall(WebSocketSession& session, std::string id, std::string body, std::stop_token cancel)
      : Call(std::move(body), std::move(cancel)), session_(session), id_(std::move(id)) {}

  void send(JsonObjectText record) override {
    if (is_streaming()) session_.socket_.send(record.add_member("id", id_).get_text());
  }
  void finish(JsonObjectText record) override { session_.finish_call(id_, std::move(record)); }

 private:
  WebSocketSession& session_;
  std::string id_;
};

JsonObjectText error_to_json(const HttpError& error) {
  return {{"error", error.what()}, {"status", error.get_status()}};
}

// Returns the handler for the message `type`, or null for "cancel".
Route find_handler(Json type) {
  if (type.get_string() == "generate") return handle_generate;
  if (type.get_string() == "chat") return handle_chat;
  if (type.get_string() == "embed") return handle_embed;
  if (type.get_string() != "cancel")
    type.throw_invalid("is none of generate, chat, embed and cancel");
  return nullptr;
}

void WebSocketSession::handle_message(std::string message) {
  // Stays null unless the message starts a new call, so that no call gets two final records.
  JsonText error_id = nullptr;
  const std::optional<HttpError> error = catch_http_error([&] {
    std::string id;
    Route route = nullptr;
    read_json_body(message, [&](Json body) {
      id = body["id"].get_string();
      if (id.size() > kMaxIdBytes) body["id"].throw_invalid("is too long");
      const std::scoped_lock lock(mutex_);
      const auto running = calls_.find(id);
      if (running == calls_.end()) error_id = id;
      route = find_handler(body["type"]);
      if (running == calls_.end()) return;
      if (route != nullptr) body["id"].throw_invalid("names a call that has not ended");
      running->second.request_stop();
    });
    if (route != nullptr) start_call(id, route, std::move(message));
  });
  if (error) socket_.send(error_to_json(*error).add_member("id", error_id).get_text());
}

void WebSocketSession::start_call(const std::string& id, Route route, std::string message) {
  const std::stop_source cancel;
  const auto call = std::make_shared<SocketCall>(*this, id, std::move(message), cancel.get_token());
  const auto run = [this, id, route, call] {
    const std::optional<HttpError> error = catch_http_error([&] { route(service_, *call); });
    if (error) finish_call(id, error_to_json(*error));
    service_.get_metrics().record_request("/api/ws call", error ? error->get_status() : 200);
  };
  const std::scoped_lock lock(mutex_);
  if (calls_.size() == kMaxCalls || !workers_.try_start(run)) {
    throw HttpError(503, fmt::format("a connection may have {} calls at once", kMaxCalls));
  }
  calls_.emplace(id, cancel);
}

void WebSocketSession::finish_call(const std::string& id, JsonObjectText record) {
  {
    const std::scoped_lock lock(mutex_);
    calls_.erase(id);
  }
  socket_.send(record.add_member("id", id).get_text());
}

}  // namespace

void handle_websocket(Service& service, Exchange& exchange) {
  const std::unique_ptr<WebSocket> socket = exchange.upgrade_to_websocket();
  WebSocketSession session(service, *socket);
  while (std::optional<std::string> message = socket->receive())
    session.handle_message(*std::move(message));
}

}  // namespace temper::server::routes
