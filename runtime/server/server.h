// Serves the store's models over Ollama's and OpenAI's APIs.
//
// Each connection has a worker thread that runs a route handler synchronously: it reads the
// request, acquires a runner from the pool, builds the prompt, and relays the runner process's
// output.
#pragma once

#include <cstdint>
#include <stop_token>

#include "runtime/server/access_policy.h"
#include "runtime/server/net/listener.h"
#include "runtime/server/service.h"

namespace temper::server {

struct ServerOptions {
  Address address;
  uint64_t max_connections = 1024;
  HttpLimits http;
  AccessOptions access;
  ServiceOptions service;
  PoolOptions pool;
  StoreOptions store;
};

class Server {
 public:
  // Starts listening. Connections are queued until run() accepts them.
  explicit Server(const ServerOptions& options);

  const Address& get_address() const { return listener_.get_address(); }

  // Serves until `stop` is requested. It then cancels the running requests and returns.
  void run(const std::stop_token& stop);

 private:
  void handle_request(Exchange& exchange);

  uint64_t max_connections_;
  HttpLimits limits_;
  AccessPolicy access_policy_;
  Service service_;
  Listener listener_;
};

}  // namespace temper::server
