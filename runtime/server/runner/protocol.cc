#include "runtime/server/runner/protocol.h"

#include <cstring>
#include <tuple>
#include <type_traits>

namespace temper::server {
namespace {

constexpr uint64_t kMaxMessageBytes = kGiB;

// The fields of each message type that is not trivially copyable.
auto tie_members(LoadSpec& m) {
  return std::tie(m.name, m.weights_path, m.context_length, m.sequence_count, m.gpu_layers,
                  m.cache_type, m.pre_tokenizer);
}
auto tie_members(EstimateMemory& m) { return std::tie(m.spec, m.budget); }
auto tie_members(Constraints& m) { return std::tie(m.grammar, m.logit_biases, m.visible_tokens); }
auto tie_members(Generate& m) {
  return std::tie(m.id, m.prompt, m.sampling, m.max_tokens, m.stop_strings, m.constraints,
                  m.top_logprob_count);
}
auto tie_members(Embed& m) { return std::tie(m.id, m.texts); }
auto tie_members(Text& m) { return std::tie(m.id, m.text, m.logprobs); }
auto tie_members(Ending& m) {
  return std::tie(m.reason, m.error, m.prompt_token_count, m.reused_token_count, m.tokens,
                  m.prompt_time, m.completion_time, m.stop_string);
}
auto tie_members(Finished& m) { return std::tie(m.id, m.ending, m.embeddings); }
auto tie_members(Fatal& m) { return std::tie(m.error); }

// One traversal serves both directions: `copy` serializes in Writer and deserializes in Reader.
struct Writer {
  void copy(const void* data, size_t size) { bytes.append(static_cast<const char*>(data), size); }
  void expect(size_t /*size*/) const {}

  std::string bytes;
};

struct Reader {
  void copy(void* data, size_t size) {
    expect(size);
    std::memcpy(data, bytes.data(), size);
    bytes.remove_prefix(size);
  }
  void expect(size_t size) const {
    if (size > bytes.size()) fail(ErrorCode::internal, "a runner's message is truncated");
  }

  std::string_view bytes;
};

template <class Archive, class Value>
void serialize(Archive& archive, Value& value) {
  if constexpr (std::is_trivially_copyable_v<Value>) {
    archive.copy(&value, sizeof value);
  } else if constexpr (std::is_same_v<Value, std::optional<Error>>) {
    std::optional<ErrorCode> code = value ? std::optional(value->code()) : std::nullopt;
    std::string message = value ? value->what() : "";
    serialize(archive, code);
    serialize(archive, message);
    if (code) value.emplace(*code, message);
  } else if constexpr (requires { value.resize(0); }) {
    size_t size = value.size();
    serialize(archive, size);
    archive.expect(size);
    value.resize(size);
    for (auto& element : value) serialize(archive, element);
  } else {
    std::apply([&](auto&... member) { (serialize(archive, member), ...); }, tie_members(value));
  }
}

struct Header {
  uint64_t kind;
  uint64_t bytes;
};

template <size_t kKind = 0>
Message make_empty_message(size_t kind) {
  if constexpr (kKind == std::variant_size_v<Message>) {
    fail(ErrorCode::internal, "a runner's message is of the unknown kind {}", kind);
  } else {
    return kind == kKind ? Message(std::in_place_index<kKind>)
                         : make_empty_message<kKind + 1>(kind);
  }
}

bool receive_all(const Socket& socket, std::span<char> buffer, Clock::time_point deadline) {
  while (!buffer.empty()) {
    const size_t count = socket.receive(buffer, deadline);
    if (count == 0) return false;
    buffer = buffer.subspan(count);
  }
  return true;
}

}  // namespace

std::string encode_message(Message message) {
  Writer writer{std::string(sizeof(Header), '\0')};
  std::visit([&](auto& content) { serialize(writer, content); }, message);
  const Header header{message.index(), writer.bytes.size() - sizeof(Header)};
  std::memcpy(writer.bytes.data(), &header, sizeof header);
  return std::move(writer.bytes);
}

std::optional<Message> receive_message(const Socket& socket, Clock::time_point deadline) {
  Header header{};
  if (!receive_all(socket, {reinterpret_cast<char*>(&header), sizeof header}, deadline)) return {};
  if (header.bytes > kMaxMessageBytes) {
    fail(ErrorCode::internal, "a runner's message claims {} bytes", header.bytes);
  }
  Message message = make_empty_message(header.kind);
  std::string bytes(header.bytes, '\0');
  if (!receive_all(socket, bytes, deadline)) return {};
  Reader reader{bytes};
  std::visit([&](auto& content) { serialize(reader, content); }, message);
  return message;
}

}  // namespace temper::server
