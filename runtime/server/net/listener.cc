#include "runtime/server/net/listener.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <cerrno>
#include <thread>

#include "runtime/base/file.h"
#include "runtime/base/log.h"
#include "runtime/server/net/workers.h"

namespace temper::server {
namespace {

constexpr uint64_t kListenerId = 0;

}  // namespace

Listener::Listener(Address address)
    : address_(std::move(address)),
      socket_(listen_on(address_)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (epoll_.get_descriptor() < 0 || fcntl(socket_.get_descriptor(), F_SETFL, O_NONBLOCK) != 0) {
    throw_file_error("listen on", address_.to_string());
  }
  add_to_epoll(socket_.get_descriptor(), EPOLLIN, kListenerId);
}

void Listener::add_to_epoll(int descriptor, uint32_t events, uint64_t id) const {
  epoll_event event{.events = events, .data = {.u64 = id}};
  if (epoll_ctl(epoll_.get_descriptor(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
    throw_file_error("watch a socket of", address_.to_string());
  }
}

std::shared_ptr<Listener::Connection> Listener::accept_connection(uint64_t id) {
  Socket accepted(accept4(socket_.get_descriptor(), nullptr, nullptr, SOCK_CLOEXEC));
  if (accepted.get_descriptor() < 0) {
    if (errno == EMFILE || errno == ENFILE) throw_file_error("accept on", address_.to_string());
    return nullptr;
  }
  const int on = 1;
  setsockopt(accepted.get_descriptor(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(accepted.get_descriptor(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  add_to_epoll(accepted.get_descriptor(), EPOLLRDHUP | EPOLLONESHOT, id);
  const auto connection = std::make_shared<Connection>();
  connection->socket = std::move(accepted);
  const std::scoped_lock lock(mutex_);
  return connections_[id] = connection;
}

void Listener::remove_connection(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  connections_.erase(id);
}

void Listener::run(const Callbacks& callbacks, size_t max_connections,
                   const std::stop_token& stop) {
  Workers workers(max_connections);
  const auto start_connection = [&](uint64_t id) {
    const std::shared_ptr<Connection> connection = accept_connection(id);
    if (!connection) return;
    const auto serve = [this, &callbacks, connection, id] {
      try {
        callbacks.serve(connection->socket, connection->disconnected.get_token());
      } catch (const std::exception& error) {
        log(LogLevel::warning, "dropped a connection: {}", error.what());
      }
      remove_connection(id);
    };
    if (workers.try_start(serve)) return;
    remove_connection(id);
    callbacks.reject(connection->socket);
  };

  const std::stop_callback wake(stop, [&] { socket_.shut_down(); });
  for (uint64_t last_id = kListenerId; !stop.stop_requested();) {
    epoll_event event{};
    if (epoll_wait(epoll_.get_descriptor(), &event, 1, -1) != 1) continue;
    if (const uint64_t id = event.data.u64; id != kListenerId) {
      const std::scoped_lock lock(mutex_);
      if (connections_.contains(id)) connections_[id]->disconnected.request_stop();
      continue;
    }
    try {
      start_connection(++last_id);
    } catch (const std::exception& error) {
      log(LogLevel::warning, "{}", error.what());
      // Back off: a resource is exhausted.
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }

  // Shut down only the read side, so that each running request can send its final record.
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, connection] : connections_) {
    connection->disconnected.request_stop();
    shutdown(connection->socket.get_descriptor(), SHUT_RD);
  }
}

}  // namespace temper::server
