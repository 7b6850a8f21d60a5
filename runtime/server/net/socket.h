// Stream sockets with a deadline on every blocking call.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "runtime/base/units.h"

namespace temper::server {

using Clock = std::chrono::steady_clock;
inline constexpr Clock::time_point kNever = Clock::time_point::max();

// Returns the time `timeout` from now, or kNever if that is more than a century away.
Clock::time_point make_deadline(Seconds timeout);

// Owns a descriptor. One thread may receive while another sends.
class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  static std::pair<Socket, Socket> make_connected_pair();

  int get_descriptor() const { return descriptor_; }

  // Returns true when receive() would not block, or false at `deadline`.
  bool wait_for_input(Clock::time_point deadline) const;
  // Returns the number of bytes read, or 0 if the peer closed, on an error, or at `deadline`.
  size_t receive(std::span<char> buffer, Clock::time_point deadline) const;
  // Returns false unless all of `bytes` were sent by `deadline`.
  bool send(std::string_view bytes, Clock::time_point deadline) const;
  // Makes every current and future blocking call on this socket return, in any thread.
  void shut_down() const;
  // Shuts down the write side, and discards input until the peer closes or `deadline` passes.
  // Closing with unread input would reset the connection, which can lose a response in transit.
  void linger(Clock::time_point deadline) const;

 private:
  int descriptor_;
};

struct Address {
  static constexpr uint16_t kDefaultPort = 11434;

  std::string host = "127.0.0.1";
  uint16_t port = kDefaultPort;

  // Parses HOST, HOST:PORT, :PORT or [IPV6]:PORT, with an optional "http://". Throws
  // `invalid_argument`.
  static Address parse(std::string_view text);
  std::string to_string() const;
  // Recognizes "localhost" and numeric addresses, without a DNS lookup.
  bool is_loopback() const;
};

// Returns a listening socket. Port 0 selects a free port, which is written to `address`. Throws
// `invalid_argument`.
Socket listen_on(Address& address);
// Returns a connected socket. Throws `not_found`.
Socket connect_to(const Address& address);

}  // namespace temper::server
