#include "runtime/server/net/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <climits>
#include <functional>
#include <memory>
#include <system_error>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"

namespace temper::server {
namespace {

bool poll_until(int descriptor, int16_t events, Clock::time_point deadline) {
  pollfd watched{descriptor, events, 0};
  while (true) {
    const auto remaining = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    const int timeout_ms = static_cast<int>(std::clamp<int64_t>(remaining.count(), 0, INT_MAX));
    if (poll(&watched, 1, timeout_ms) > 0) return true;
    if (timeout_ms == 0) return false;
  }
}

bool should_retry() { return errno == EAGAIN || errno == EINTR; }

// Returns a socket for the first resolved address on which `try_address` succeeds. Otherwise throws
// `code`, naming `action`.
Socket open_socket(const Address& address, ErrorCode code, std::string_view action,
                   const std::function<bool(int, const addrinfo&)>& try_address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int error = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    fail(code, "cannot {} {}: {}", action, address.to_string(), gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  int error = 0;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    Socket opened(socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (opened.get_descriptor() >= 0 && try_address(opened.get_descriptor(), *entry)) return opened;
    error = errno;
  }
  fail(code, "cannot {} {}: {}", action, address.to_string(),
       std::generic_category().message(error));
}

}  // namespace

Clock::time_point make_deadline(Seconds timeout) {
  if (timeout > std::chrono::years(100)) return kNever;
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::pair<Socket, Socket> Socket::make_connected_pair() {
  std::array<int, 2> descriptors{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, descriptors.data()) != 0) {
    fail(ErrorCode::out_of_memory, "cannot make a socket: {}",
         std::generic_category().message(errno));
  }
  return {Socket(descriptors[0]), Socket(descriptors[1])};
}

bool Socket::wait_for_input(Clock::time_point deadline) const {
  return poll_until(descriptor_, POLLIN, deadline);
}

size_t Socket::receive(std::span<char> buffer, Clock::time_point deadline) const {
  while (true) {
    const ssize_t count = recv(descriptor_, buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (count >= 0) return static_cast<size_t>(count);
    if (!should_retry() || !wait_for_input(deadline)) return 0;
  }
}

bool Socket::send(std::string_view bytes, Clock::time_point deadline) const {
  while (!bytes.empty()) {
    const ssize_t count =
        ::send(descriptor_, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count >= 0) {
      bytes.remove_prefix(static_cast<size_t>(count));
    } else if (!should_retry() || !poll_until(descriptor_, POLLOUT, deadline)) {
      return false;
    }
  }
  return true;
}

void Socket::shut_down() const { shutdown(descriptor_, SHUT_RDWR); }

void Socket::linger(Clock::time_point deadline) const {
  shutdown(descriptor_, SHUT_WR);
  std::array<char, 16 * kKiB> discarded;
  while (Clock::now() < deadline && receive(discarded, deadline) > 0) {
  }
}

Address Address::parse(std::string_view text) {
  std::string_view host = text;
  if (host.starts_with("http://")) host.remove_prefix(7);
  if (host.ends_with('/')) host.remove_suffix(1);
  Address address;
  bool is_valid = true;
  if (const size_t colon = host.rfind(':'); colon != std::string_view::npos && host.back() != ']') {
    const char* end = host.data() + host.size();
    const auto [stop, error] = std::from_chars(host.data() + colon + 1, end, address.port);
    is_valid = error == std::errc() && stop == end;
    host = host.substr(0, colon);
  }
  const bool is_bracketed = host.starts_with('[') && host.ends_with(']');
  if (is_bracketed) host = host.substr(1, host.size() - 2);
  if (!is_valid || host.find_first_of(is_bracketed ? "/@ " : "/@ :") != std::string_view::npos) {
    fail(ErrorCode::invalid_argument,
         "'{}' is not an address such as 127.0.0.1:11434 or [::1]:11434", make_printable(text));
  }
  if (!host.empty()) address.host = host;
  return address;
}

std::string Address::to_string() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

bool Address::is_loopback() const {
  in_addr ipv4{};
  in6_addr ipv6{};
  return strcasecmp(host.c_str(), "localhost") == 0 ||
         (inet_pton(AF_INET, host.c_str(), &ipv4) == 1 && ntohl(ipv4.s_addr) >> 24 == 127) ||
         (inet_pton(AF_INET6, host.c_str(), &ipv6) == 1 && IN6_IS_ADDR_LOOPBACK(&ipv6));
}

Socket listen_on(Address& address) {
  Socket listener = open_socket(
      address, ErrorCode::invalid_argument, "listen on", [](int descriptor, const addrinfo& entry) {
        const int on = 1;
        return setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
               bind(descriptor, entry.ai_addr, entry.ai_addrlen) == 0 &&
               listen(descriptor, SOMAXCONN) == 0;
      });
  sockaddr_in6 bound{};  // The port has the same offset in both address families.
  socklen_t size = sizeof bound;
  getsockname(listener.get_descriptor(), reinterpret_cast<sockaddr*>(&bound), &size);
  address.port = ntohs(bound.sin6_port);
  return listener;
}

Socket connect_to(const Address& address) {
  return open_socket(address, ErrorCode::not_found, "reach a server at",
                     [](int descriptor, const addrinfo& entry) {
                       return connect(descriptor, entry.ai_addr, entry.ai_addrlen) == 0;
                     });
}

}  // namespace temper::server
