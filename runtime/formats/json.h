// A parsed JSON document stored as one flat array of nodes. A tokenizer.json contains a million
// values: this parser needs no allocation per value, preserves the order of object members, and
// names the key in every error.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace temper {

class JsonDocument;

// A value in a JsonDocument, which must outlive it. A getter for another kind throws
// `invalid_model`.
class Json {
 public:
  enum class Kind : uint8_t { null, boolean, integer, real, string, list, object };

  class Iterator {
   public:
    Iterator(const JsonDocument* document, uint32_t index) : document_(document), index_(index) {}
    Json operator*() const { return {document_, index_}; }
    Iterator& operator++();
    bool operator==(const Iterator&) const = default;

   private:
    const JsonDocument* document_;
    uint32_t index_;
  };

  Kind get_kind() const;
  bool is_null() const { return get_kind() == Kind::null; }
  // Returns the name of this object member. A list element has the key of its list.
  std::string_view get_key() const;
  // Returns the name of the document, for error messages.
  const std::string& get_source() const;
  // Returns the path from the root, such as "nodes[3].shape", in linear time. For error messages.
  std::string get_path() const;

  bool get_boolean() const;
  bool get_boolean_or(bool fallback) const { return is_null() ? fallback : get_boolean(); }
  int64_t get_integer() const;
  double get_number() const;
  std::string_view get_string() const;
  std::string_view get_string_or(std::string_view fallback) const {
    return is_null() ? fallback : get_string();
  }

  // Returns the object member called `name`, in linear time. The result is null if the member is
  // missing or this value is null. `name` must outlive the result.
  Json operator[](std::string_view name) const;
  // Iterates over the elements of a list or the members of an object. Null is an empty range.
  Iterator begin() const;
  Iterator end() const;
  size_t size() const;

  // Throws `invalid_model`: "SOURCE: key 'KEY' PROBLEM".
  [[noreturn]] void throw_invalid(std::string_view problem) const;

 private:
  friend class JsonDocument;
  static constexpr uint32_t kMissing = UINT32_MAX;

  Json(const JsonDocument* document, uint32_t index, std::string_view missing_key = {})
      : document_(document), index_(index), missing_key_(missing_key) {}
  void check_kind(Kind expected) const;

  const JsonDocument* document_;
  uint32_t index_;
  std::string_view missing_key_;
};

class JsonDocument {
 public:
  // Gemma 3's tokenizer.json, among the largest, has 33 MB, 2 million values and 6 levels.
  static constexpr uint64_t kMaxBytes = uint64_t{256} << 20;
  static constexpr size_t kMaxValueCount = size_t{16} << 20;
  static constexpr size_t kMaxDepth = 64;

  // Parses `text`. `source` names it in error messages. Throws `invalid_model` if `text` is
  // malformed or exceeds a limit.
  JsonDocument(std::string_view text, std::string source);
  static JsonDocument parse_file(const std::string& path);
  JsonDocument(const JsonDocument&) = delete;
  JsonDocument& operator=(const JsonDocument&) = delete;

  Json get_root() const { return {this, 0}; }
  const std::string& get_source() const { return source_; }

 private:
  friend class Json;
  class Builder;

  struct Slice {
    uint32_t start = 0;
    uint32_t size = 0;
  };
  // Nodes are stored in pre-order, so a container is followed by all its descendants.
  struct Node {
    Json::Kind kind;
    uint32_t next;  // Index of the first node after this value and its descendants.
    Slice key;
    union {
      int64_t integer;  // Also a boolean, and the size of a container.
      double real;
      Slice text;
    };
  };

  std::string_view get_slice_text(Slice slice) const {
    return {strings_.data() + slice.start, slice.size};
  }

  std::string source_;
  std::vector<Node> nodes_;
  std::string strings_;
};

}  // namespace temper
