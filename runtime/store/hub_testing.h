// For tests: a scripted HTTP server on the loopback address.
#pragma once

#include <arpa/inet.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

namespace temper {

struct LoopbackRequest {
  std::string text;  // The request line and the headers.

  bool is_head() const { return text.starts_with("HEAD "); }
  std::string get_path() const { return get_word_after(" "); }
  bool contains(std::string_view part) const { return text.find(part) != std::string::npos; }
  // Returns the first byte offset of the Range header, or 0.
  size_t get_start_offset() const {
    return contains("Range: bytes=") ? std::stoul(get_word_after("Range: bytes=")) : 0;
  }

  // Returns a complete HTTP response. Each line of `headers` ends with CRLF.
  std::string make_response(int status, std::string_view body = "",
                            std::string_view headers = "") const {
    return fmt::format("HTTP/1.1 {} X\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}",
                       status, body.size(), headers, is_head() ? "" : body);
  }
  // Returns a response with the requested range of `contents`.
  std::string make_range_response(std::string_view contents, std::string_view headers = "") const {
    if (get_start_offset() == 0) return make_response(200, contents, headers);
    return make_response(206, contents.substr(get_start_offset()),
                         fmt::format("{}Content-Range: bytes {}-{}/{}\r\n", headers,
                                     get_start_offset(), contents.size() - 1, contents.size()));
  }

 private:
  std::string get_word_after(std::string_view marker) const {
    const size_t start = text.find(marker) + marker.size();
    return text.substr(start, text.find_first_of(" \r", start) - start);
  }
};

// Accepts one connection at a time, sends the bytes that `handler` returns, and closes it.
class LoopbackServer {
 public:
  explicit LoopbackServer(std::function<std::string(const LoopbackRequest&)> handler)
      : handler_(std::move(handler)) {
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    if (bind(socket_, generic, size) != 0 || listen(socket_, 16) != 0 ||
        getsockname(socket_, generic, &size) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot listen");
    }
    url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int client = 0; (client = accept(socket_, nullptr, nullptr)) >= 0; close(client))
        serve_connection(client);
    });
  }

  ~LoopbackServer() {
    shutdown(socket_, SHUT_RDWR);
    thread_.join();
    close(socket_);
  }

  const std::string& get_url() const { return url_; }
  std::vector<LoopbackRequest> get_requests() const {
    const std::scoped_lock lock(mutex_);
    return requests_;
  }

 private:
  void serve_connection(int client) {
    LoopbackRequest request;
    std::array<char, 4096> buffer{};
    while (!request.contains("\r\n\r\n")) {
      const ssize_t count = read(client, buffer.data(), buffer.size());
      if (count <= 0) return;
      request.text.append(buffer.data(), static_cast<size_t>(count));
    }
    {
      const std::scoped_lock lock(mutex_);
      requests_.push_back(request);
    }
    const std::string bytes = handler_(request);
    ::send(client, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }

  std::function<std::string(const LoopbackRequest&)> handler_;
  int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string url_;
  mutable std::mutex mutex_;
  std::vector<LoopbackRequest> requests_;
  std::thread thread_;
};

}  // namespace temper
