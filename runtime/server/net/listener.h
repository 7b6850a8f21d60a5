// Accepts connections, runs each on a worker thread, and detects client disconnects immediately.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>

#include "runtime/server/net/socket.h"

namespace temper::server {

class Listener {
 public:
  struct Callbacks {
    // Serves one connection. The token is triggered when the client closes its side or the listener
    // stops.
    std::function<void(const Socket&, const std::stop_token& disconnected)> serve;
    // Called for a connection that exceeds the limit. It runs on the listener's thread, so it must
    // not block.
    std::function<void(const Socket&)> reject;
  };

  // Starts listening. Connections are queued until run() accepts them.
  explicit Listener(Address address);

  const Address& get_address() const { return address_; }

  // Accepts connections until `stop` is requested, and returns after all of them have closed.
  void run(const Callbacks& callbacks, size_t max_connections, const std::stop_token& stop);

 private:
  struct Connection {
    Socket socket;
    std::stop_source disconnected;
  };

  void add_to_epoll(int descriptor, uint32_t events, uint64_t id) const;
  std::shared_ptr<Connection> accept_connection(uint64_t id);
  void remove_connection(uint64_t id);

  Address address_;
  Socket socket_;
  Socket epoll_;  // An epoll instance.
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Connection>> connections_;
};

}  // namespace temper::server
