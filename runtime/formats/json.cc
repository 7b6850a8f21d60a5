#include "runtime/formats/json.h"

#include <array>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/base/units.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

// Returns a hint at the probable mistake in `text`, given the `offset` at which the parser stopped.
std::string_view get_syntax_error_hint(std::string_view text, size_t offset) {
  constexpr std::string_view kSpaces = " \t\r\n";
  if (text.find_first_not_of(kSpaces) == std::string_view::npos) return "it is empty: ";
  if (offset >= text.size()) return "it is truncated: ";
  const std::string_view before =
      text.substr(0, text.substr(0, offset).find_last_not_of(kSpaces) + 1);
  switch (text[offset]) {
    case '/':
    case '#': return "JSON has no comments: ";
    case '`': return "remove the code fence: ";
    case ']':
    case '}': return before.ends_with(',') ? "remove the comma before the bracket: " : "";
    case 'N':
    case 'I': return "JSON has no bare NaN, Infinity or None: ";
    case '\'':
    case '\xe2': return "use plain double quotes: ";
    default: return "";
  }
}

}  // namespace

// SAX handler for nlohmann's parser, which prescribes the names of the public methods.
class JsonDocument::Builder {
 public:
  Builder(JsonDocument& document, std::string_view text) : document_(document), text_(text) {}

  bool null() { return add_node({.kind = Json::Kind::null, .integer = 0}); }
  bool boolean(bool value) {
    return add_node({.kind = Json::Kind::boolean, .integer = value ? 1 : 0});
  }
  bool number_integer(int64_t value) {
    return add_node({.kind = Json::Kind::integer, .integer = value});
  }
  bool number_unsigned(uint64_t value) {
    return value <= INT64_MAX ? number_integer(static_cast<int64_t>(value))
                              : number_float(static_cast<double>(value), "");
  }
  bool number_float(double value, const std::string& /*spelling*/) {
    return add_node({.kind = Json::Kind::real, .real = value});
  }
  bool string(const std::string& value) {
    return add_node({.kind = Json::Kind::string, .text = store_string(value)});
  }
  bool binary(const nlohmann::json::binary_t& /*value*/) { return null(); }
  bool key(const std::string& name) {
    key_ = store_string(name);
    return true;
  }
  bool start_object(size_t /*size*/) { return open_container(Json::Kind::object); }
  bool start_array(size_t /*size*/) { return open_container(Json::Kind::list); }
  bool end_object() { return close_container(); }
  bool end_array() { return close_container(); }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const std::exception& error) const {
    const std::string_view message = error.what();
    fail(ErrorCode::invalid_model, "{}: {}not valid UTF-8 JSON:{}", document_.source_,
         get_syntax_error_hint(text_, position - 1),
         make_printable(message.substr(message.find(']') + 1)));
  }

 private:
  Slice store_string(const std::string& text) {
    const auto start = static_cast<uint32_t>(document_.strings_.size());
    document_.strings_ += text;
    return {start, static_cast<uint32_t>(text.size())};
  }

  bool add_node(Node node) {
    std::vector<Node>& nodes = document_.nodes_;
    if (nodes.size() == kMaxValueCount) {
      fail(ErrorCode::invalid_model, "{}: more than {} values", document_.source_, kMaxValueCount);
    }
    if (!open_containers_.empty()) {
      Node& parent = nodes[open_containers_.back()];
      ++parent.integer;
      node.key = parent.kind == Json::Kind::object ? key_ : parent.key;
    }
    node.next = static_cast<uint32_t>(nodes.size() + 1);
    nodes.push_back(node);
    return true;
  }

  bool open_container(Json::Kind kind) {
    if (open_containers_.size() == kMaxDepth) {
      fail(ErrorCode::invalid_model, "{}: nested more than {} deep", document_.source_, kMaxDepth);
    }
    add_node({.kind = kind, .integer = 0});
    open_containers_.push_back(document_.nodes_.size() - 1);
    return true;
  }

  bool close_container() {
    document_.nodes_[open_containers_.back()].next = static_cast<uint32_t>(document_.nodes_.size());
    open_containers_.pop_back();
    return true;
  }

  JsonDocument& document_;
  std::string_view text_;
  std::vector<size_t> open_containers_;
  Slice key_;
};

JsonDocument::JsonDocument(std::string_view text, std::string source) : source_(std::move(source)) {
  if (text.size() > kMaxBytes) {
    fail(ErrorCode::invalid_model, "{}: larger than {}", source_, format_bytes(kMaxBytes));
  }
  strings_.reserve(text.size());
  nodes_.reserve(text.size() / 16);
  Builder builder(*this, text);
  // Not json::sax_parse, which would compile the readers of five binary formats too.
  using Input = nlohmann::detail::iterator_input_adapter<const char*>;
  nlohmann::detail::parser<nlohmann::json, Input>(Input(text.data(), text.data() + text.size()))
      .sax_parse(&builder);
}

JsonDocument JsonDocument::parse_file(const std::string& path) {
  return {map_file(path).as_text(), path};
}

Json::Iterator& Json::Iterator::operator++() {
  index_ = document_->nodes_[index_].next;
  return *this;
}

Json::Kind Json::get_kind() const {
  return index_ == kMissing ? Kind::null : document_->nodes_[index_].kind;
}

std::string_view Json::get_key() const {
  return index_ == kMissing ? missing_key_
                            : document_->get_slice_text(document_->nodes_[index_].key);
}

const std::string& Json::get_source() const { return document_->source_; }

std::string Json::get_path() const {
  if (index_ == kMissing) return std::string(missing_key_);
  std::string path;
  for (uint32_t parent = 0; parent != index_;) {
    uint32_t child = parent + 1;
    size_t position = 0;
    for (; document_->nodes_[child].next <= index_; ++position)
      child = document_->nodes_[child].next;
    if (document_->nodes_[parent].kind == Kind::list) {
      path += fmt::format("[{}]", position);
    } else {
      path.append(path.empty() ? "" : ".").append(make_printable(Json(document_, child).get_key()));
    }
    parent = child;
  }
  return path;
}

void Json::throw_invalid(std::string_view problem) const {
  fail(ErrorCode::invalid_model, "{}: {} {}", document_->source_,
       index_ == 0 ? "the root value" : fmt::format("key '{}'", make_printable(get_key())),
       problem);
}

void Json::check_kind(Kind expected) const {
  constexpr std::array kNames = {"null",     "a boolean", "an integer", "a real number",
                                 "a string", "a list",    "an object"};
  if (get_kind() == expected) return;
  if (index_ == kMissing) throw_invalid("is missing");
  throw_invalid(fmt::format("is {}; expected {}", kNames[static_cast<size_t>(get_kind())],
                            kNames[static_cast<size_t>(expected)]));
}

bool Json::get_boolean() const {
  check_kind(Kind::boolean);
  return document_->nodes_[index_].integer != 0;
}

int64_t Json::get_integer() const {
  check_kind(Kind::integer);
  return document_->nodes_[index_].integer;
}

double Json::get_number() const {
  if (get_kind() == Kind::integer) return static_cast<double>(get_integer());
  check_kind(Kind::real);
  return document_->nodes_[index_].real;
}

std::string_view Json::get_string() const {
  check_kind(Kind::string);
  return document_->get_slice_text(document_->nodes_[index_].text);
}

Json Json::operator[](std::string_view name) const {
  if (!is_null()) check_kind(Kind::object);
  for (const Json member : *this) {
    if (member.get_key() == name) return member;
  }
  return {document_, kMissing, name};
}

Json::Iterator Json::begin() const { return size() == 0 ? end() : Iterator(document_, index_ + 1); }

Json::Iterator Json::end() const {
  return {document_, index_ == kMissing ? kMissing : document_->nodes_[index_].next};
}

size_t Json::size() const {
  if (is_null()) return 0;
  if (get_kind() != Kind::object) check_kind(Kind::list);
  return static_cast<size_t>(document_->nodes_[index_].integer);
}

}  // namespace temper
