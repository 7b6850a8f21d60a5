#include "runtime/server/net/http.h"

#include <boost/asio/io_context.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <boost/beast/websocket/stream.hpp>
#include <charconv>
#include <mutex>

#include "runtime/formats/json_writer.h"

namespace temper::server {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
namespace websocket = beast::websocket;

constexpr size_t kChunkBytes = 64 * kKiB;
constexpr Seconds kLingerTimeout{2};

// Adapts a Socket to Beast's synchronous stream concept, and adds the timeouts that it is missing.
class Stream {
 public:
  using executor_type = asio::io_context::executor_type;
  executor_type get_executor() { return context_.get_executor(); }

  Stream(const Socket& socket, Seconds io_timeout) : socket_(socket), io_timeout_(io_timeout) {}

  const Socket& get_socket() const { return socket_; }
  // Restarts the timeout for the next read.
  void reset_read_deadline() { deadline_ = make_deadline(io_timeout_); }
  bool is_deadline_exceeded() const { return Clock::now() >= deadline_; }
  // After this call, a read waits without a timeout, and releases `mutex` (which its caller must
  // hold) while it waits.
  void share_with_writers(std::mutex& mutex) { writer_mutex_ = &mutex; }

  template <class Buffers>
  size_t read_some(const Buffers& buffers, beast::error_code& error) {
    error = {};
    const asio::mutable_buffer buffer = beast::buffers_front(buffers);
    if (buffer.size() == 0) return 0;
    if (writer_mutex_ != nullptr) {
      writer_mutex_->unlock();
      socket_.wait_for_input(kNever);
      writer_mutex_->lock();
    }
    const size_t count =
        socket_.receive({static_cast<char*>(buffer.data()), buffer.size()}, deadline_);
    if (count == 0) error = asio::error::eof;
    return count;
  }

  template <class Buffers>
  size_t write_some(const Buffers& buffers, beast::error_code& error) {
    output_.resize(std::min(asio::buffer_size(buffers), kChunkBytes));
    asio::buffer_copy(asio::buffer(output_), buffers);
    error = {};
    if (socket_.send(output_, make_deadline(io_timeout_))) return output_.size();
    socket_.shut_down();
    error = asio::error::broken_pipe;
    return 0;
  }

  // Beast's stream concept requires these declarations. They are never called.
  template <class Buffers>
  size_t read_some(const Buffers& buffers);
  template <class Buffers>
  size_t write_some(const Buffers& buffers);

 private:
  asio::io_context context_;  // Never run: Beast's WebSocket requires an executor.
  const Socket& socket_;
  Seconds io_timeout_;
  Clock::time_point deadline_ = kNever;
  std::mutex* writer_mutex_ = nullptr;
  std::string output_;
};

// Beast calls this through argument-dependent lookup when a WebSocket closes.
void teardown(beast::role_type /*role*/, Stream& stream, beast::error_code& error) {
  stream.get_socket().linger(make_deadline(kLingerTimeout));
  error = {};
}

using Parser = http::request_parser<http::buffer_body>;

class BeastWebSocket final : public WebSocket {
 public:
  BeastWebSocket(const Socket& socket, const HttpLimits& limits, const Parser& handshake)
      : stream_(socket, limits.io_timeout) {
    stream_.read_message_max(limits.max_body_bytes);
    stream_.auto_fragment(false);
    beast::error_code error;  // After an error, receive() returns nullopt.
    stream_.accept(handshake.get(), error);
    stream_.next_layer().share_with_writers(mutex_);
  }

  std::optional<std::string> receive() override {
    const std::scoped_lock lock(mutex_);
    beast::flat_buffer message;
    beast::error_code error;
    stream_.read(message, error);
    if (error) return std::nullopt;
    return std::string(static_cast<const char*>(message.data().data()), message.size());
  }

  void send(std::string_view text) override {
    const std::scoped_lock lock(mutex_);
    beast::error_code error;  // The next receive() reports a failed write.
    stream_.write(asio::const_buffer(text.data(), text.size()), error);
  }

 private:
  std::mutex mutex_;
  websocket::stream<Stream, /*deflateSupported=*/false> stream_;
};

std::string decode_path(std::string_view target) {
  target = target.substr(0, target.find('?'));
  std::string path;
  for (size_t index = 0; index < target.size(); ++index) {
    const char* digits = target.data() + index + 1;
    auto byte = static_cast<uint8_t>(target[index]);
    uint8_t decoded = 0;
    if (byte == '%' && index + 2 < target.size() &&
        std::from_chars(digits, digits + 2, decoded, 16).ptr == digits + 2) {
      byte = decoded;
      index += 2;
    }
    path += static_cast<char>(byte);
  }
  return path;
}

class BeastExchange final : public Exchange {
 public:
  BeastExchange(Stream& stream, beast::flat_buffer& input, std::stop_token disconnected,
                const HttpLimits& limits)
      : stream_(stream), input_(input), disconnected_(std::move(disconnected)), limits_(limits) {
    parser_.header_limit(limits.max_header_bytes);
    parser_.body_limit(UINT64_MAX);  // read_body() enforces the limit.
  }

  // Returns true if a valid request header was read. Responds to a malformed one with an error.
  bool read_header() {
    stream_.reset_read_deadline();
    http::read_header(stream_, input_, parser_, error_);
    if (error_ == http::error::header_limit) {
      send_http_rejection(
          stream_.get_socket(), 431,
          fmt::format("the header is larger than {}", format_bytes(limits_.max_header_bytes)));
    } else if (error_ && error_ != http::error::end_of_stream) {
      const HttpError cause = make_read_error();
      send_http_rejection(stream_.get_socket(), cause.get_status(), cause.what());
    }
    path_ = decode_path(parser_.get().target());
    response_.version(parser_.get().version());
    return !error_;
  }

  // Ends the response. Returns true if the connection can be reused.
  bool finish() {
    if (response_.chunked()) asio::write(stream_, http::make_chunk_last(), error_);
    return has_responded_ && !error_ && response_.keep_alive();
  }

  std::string_view get_method() const override { return parser_.get().method_string(); }
  const std::string& get_path() const override { return path_; }
  std::string_view get_header(std::string_view name) const override { return parser_.get()[name]; }
  std::stop_token get_disconnect_token() const override { return disconnected_; }
  bool has_responded() const override { return has_responded_; }

  std::string read_body() override {
    const auto check_body_size = [&](uint64_t bytes) {
      if (bytes <= limits_.max_body_bytes) return;
      throw HttpError(
          413, fmt::format("the body is larger than {}", format_bytes(limits_.max_body_bytes)));
    };
    check_body_size(parser_.content_length().value_or(0));
    std::string body;
    while (!parser_.is_done()) check_body_size((body += read_chunk()).size());
    return body;
  }

  std::string_view read_chunk() override {
    if (parser_.is_done()) return {};
    if (chunk_.empty() && beast::iequals(get_header("Expect"), "100-continue")) {
      write("HTTP/1.1 100 Continue\r\n\r\n");
    }
    chunk_.resize(kChunkBytes);
    input_.reserve(kChunkBytes);  // Beast reads at most the buffer's capacity at a time.
    http::buffer_body::value_type& body_buffer = parser_.get().body();
    body_buffer = {chunk_.data(), chunk_.size()};
    stream_.reset_read_deadline();
    http::read(stream_, input_, parser_, error_);
    if (error_ == http::error::need_buffer) error_ = {};
    if (error_) throw make_read_error();
    return {chunk_.data(), chunk_.size() - body_buffer.size};
  }

  void set_header(std::string_view name, std::string_view value) override {
    response_.set(name, value);
  }

  void respond(int status, std::string_view content_type, std::string_view body) override {
    if (status != 204) response_.content_length(body.size());
    write_header(status, content_type, /*has_known_end=*/true);
    if (get_method() != "HEAD") write(body);
  }

  void write_stream_chunk(std::string_view content_type, std::string_view chunk) override {
    if (!has_responded_) {
      response_.chunked(response_.version() >= 11);
      write_header(200, content_type, response_.chunked());
    }
    if (!response_.chunked()) {
      write(chunk);
    } else if (!chunk.empty()) {
      asio::write(stream_, http::make_chunk(asio::buffer(chunk)), error_);
    }
  }

  std::unique_ptr<WebSocket> upgrade_to_websocket() override {
    if (!websocket::is_upgrade(parser_.get())) {
      throw HttpError(426, "this route takes only WebSocket connections");
    }
    auto upgraded = std::make_unique<BeastWebSocket>(stream_.get_socket(), limits_, parser_);
    has_responded_ = true;
    response_.keep_alive(false);
    return upgraded;
  }

 private:
  HttpError make_read_error() const {
    if (stream_.is_deadline_exceeded()) return {408, "the request came too slowly"};
    return {400, "malformed HTTP: " + error_.message()};
  }

  void write(std::string_view bytes) { asio::write(stream_, asio::buffer(bytes), error_); }

  void write_header(int status, std::string_view content_type, bool has_known_end) {
    has_responded_ = true;
    response_.result(status);
    if (!content_type.empty()) response_.set(http::field::content_type, content_type);
    response_.keep_alive(has_known_end && parser_.is_done() && parser_.keep_alive());
    http::response_serializer<http::empty_body> serializer(response_);
    http::write_header(stream_, serializer, error_);
  }

  Stream& stream_;
  beast::flat_buffer& input_;
  std::stop_token disconnected_;
  const HttpLimits& limits_;
  Parser parser_;
  std::string path_;
  std::string chunk_;
  http::response<http::empty_body> response_;
  bool has_responded_ = false;
  beast::error_code error_;
};

}  // namespace

void serve_http(const Socket& socket, const std::stop_token& disconnected, const HttpLimits& limits,
                const std::function<void(Exchange&)>& handle) {
  Stream stream(socket, limits.io_timeout);
  beast::flat_buffer input(limits.max_header_bytes + kChunkBytes);
  for (bool is_open = true; is_open;) {
    BeastExchange exchange(stream, input, disconnected, limits);
    if (!exchange.read_header()) break;
    handle(exchange);
    is_open = exchange.finish();
  }
  socket.linger(make_deadline(kLingerTimeout));
}

void send_http_rejection(const Socket& socket, int status, std::string_view message) {
  const std::string body = JsonObjectText{{"error", message}}.get_text();
  const std::string_view reason = http::obsolete_reason(http::int_to_status(status));
  socket.send(fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nContent-Length: {}\r\n"
                          "Connection: close\r\n\r\n{}",
                          status, reason, kJsonType, body.size(), body),
              Clock::now());
}

Response send_http_request(const Address& address, std::string_view api_key,
                           std::string_view method, std::string_view path, std::string_view body) {
  const Socket socket = connect_to(address);
  const std::string authorization =
      api_key.empty() ? "" : fmt::format("Authorization: Bearer {}\r\n", api_key);
  socket.send(fmt::format("{} {} HTTP/1.1\r\nHost: {}\r\n{}Content-Length: {}\r\n\r\n{}", method,
                          path, address.to_string(), authorization, body.size(), body),
              kNever);
  Stream stream(socket, HttpLimits().io_timeout);
  beast::flat_buffer input;
  http::response_parser<http::string_body> parser;
  beast::error_code error;
  http::read(stream, input, parser, error);
  if (error)
    fail(ErrorCode::not_found, "no answer from {}: {}", address.to_string(), error.message());
  return {static_cast<int>(parser.get().result_int()), std::move(parser.get().body())};
}

}  // namespace temper::server
