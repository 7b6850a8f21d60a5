#include "runtime/formats/metadata.h"

#include <cmath>

#include "runtime/base/error.h"
#include "runtime/formats/encoding.h"
#include "runtime/formats/json.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

using encoding::consume_value;

template <class T>
constexpr bool kIsList = false;
template <class T>
constexpr bool kIsList<std::vector<T>> = true;

template <class T>
constexpr ValueType get_value_type() {
  if (std::is_same_v<T, bool>) return ValueType::boolean;
  if (std::is_same_v<T, uint16_t>) return ValueType::u16;
  if (std::is_same_v<T, uint32_t>) return ValueType::u32;
  if (std::is_same_v<T, int32_t>) return ValueType::i32;
  if (std::is_same_v<T, int64_t>) return ValueType::i64;
  if (std::is_same_v<T, float>) return ValueType::f32;
  if (std::is_same_v<T, double>) return ValueType::f64;
  return kIsList<T> ? ValueType::list : ValueType::string;
}

// Decodes the scalars of one value in order, converting each to the requested type.
class Decoder {
 public:
  Decoder(const Metadata& metadata, std::string_view key, const EncodedValue& value)
      : metadata_(metadata), key_(key), type_(value.type), bytes_(value.bytes.as_text()) {}

  // Consumes the list header, if there is one, and returns the number of scalars.
  uint64_t read_list_header() {
    if (type_ != ValueType::list) return 1;
    type_ = consume_value<ValueType>(bytes_);
    return consume_value<uint64_t>(bytes_);
  }

  template <class T>
  T read_scalar() {
    if constexpr (std::is_same_v<T, double>) {
      return read_number();
    } else if constexpr (std::is_same_v<T, int64_t>) {
      return read_integer();
    } else if constexpr (std::is_same_v<T, bool>) {
      if (type_ != ValueType::boolean) throw_type_mismatch("a boolean");
      return consume_value<uint8_t>(bytes_) != 0;
    } else {
      if (type_ != ValueType::string) throw_type_mismatch("a string");
      const auto size = consume_value<uint64_t>(bytes_);
      const std::string_view text = bytes_.substr(0, size);
      bytes_.remove_prefix(size);
      return T(text);
    }
  }

 private:
  double read_number() {
    if (type_ == ValueType::f32) return consume_value<float>(bytes_);
    if (type_ == ValueType::f64) return consume_value<double>(bytes_);
    return static_cast<double>(read_integer());
  }

  int64_t read_integer() {
    switch (type_) {
      case ValueType::boolean:
      case ValueType::u8: return consume_value<uint8_t>(bytes_);
      case ValueType::i8: return consume_value<int8_t>(bytes_);
      case ValueType::u16: return consume_value<uint16_t>(bytes_);
      case ValueType::i16: return consume_value<int16_t>(bytes_);
      case ValueType::u32: return consume_value<uint32_t>(bytes_);
      case ValueType::i32: return consume_value<int32_t>(bytes_);
      case ValueType::i64: return consume_value<int64_t>(bytes_);
      case ValueType::u64: return narrow_to_int64(consume_value<uint64_t>(bytes_));
      case ValueType::f32: return convert_to_integer(consume_value<float>(bytes_));
      case ValueType::f64: return convert_to_integer(consume_value<double>(bytes_));
      case ValueType::string:
      case ValueType::list: break;
    }
    throw_type_mismatch("a number");
  }

  int64_t narrow_to_int64(uint64_t value) const {
    if (value > INT64_MAX) metadata_.throw_invalid(key_, fmt::format("is too large: {}", value));
    return static_cast<int64_t>(value);
  }

  int64_t convert_to_integer(double value) const {
    if (std::trunc(value) != value || std::abs(value) >= 0x1p63) {
      metadata_.throw_invalid(key_, fmt::format("is {}; expected an integer", value));
    }
    return static_cast<int64_t>(value);
  }

  [[noreturn]] void throw_type_mismatch(std::string_view expected) const {
    const char* actual = "a number";
    if (type_ == ValueType::boolean) actual = "a boolean";
    if (type_ == ValueType::string) actual = "a string";
    if (type_ == ValueType::list) actual = "a list";
    metadata_.throw_invalid(key_, fmt::format("is {}; expected {}", actual, expected));
  }

  const Metadata& metadata_;
  std::string_view key_;
  ValueType type_;
  std::string_view bytes_;
};

// Returns the type that represents the JSON scalar `value`, or `list` if it is not a scalar.
ValueType get_scalar_type(Json value) {
  switch (value.get_kind()) {
    case Json::Kind::boolean: return ValueType::boolean;
    case Json::Kind::integer: return ValueType::i64;
    case Json::Kind::real: return ValueType::f64;
    case Json::Kind::string: return ValueType::string;
    default: return ValueType::list;
  }
}

// Returns the scalar type that represents every element of `list`, or ValueType::list if there is
// none.
ValueType find_common_type(Json list) {
  const auto is_number = [](ValueType type) {
    return type == ValueType::i64 || type == ValueType::f64;
  };
  std::optional<ValueType> common;
  for (const Json element : list) {
    const ValueType type = get_scalar_type(element);
    if (!common || common == type) {
      common = type;
    } else {
      common = is_number(*common) && is_number(type) ? ValueType::f64 : ValueType::list;
    }
  }
  return common.value_or(ValueType::i64);
}

void append_scalar(std::string& bytes, ValueType type, Json value) {
  if (type == ValueType::boolean) encoding::append_value(bytes, value.get_boolean());
  if (type == ValueType::i64) encoding::append_value(bytes, value.get_integer());
  if (type == ValueType::f64) encoding::append_value(bytes, value.get_number());
  if (type == ValueType::string) encoding::append_value(bytes, value.get_string());
}

// Adds `value` under `key`, flattening containers. JsonDocument::kMaxDepth bounds the recursion.
void add_json_value(Metadata& metadata, const std::string& key, Json value) {
  constexpr size_t kMaxKeyBytes = 1024;  // Each nested key repeats its parents.
  if (key.size() > kMaxKeyBytes) metadata.throw_invalid(key, "is longer than 1024 bytes");
  if (value.is_null()) return;
  const ValueType type = get_scalar_type(value);
  const bool is_list = value.get_kind() == Json::Kind::list;
  const ValueType element_type = is_list ? find_common_type(value) : ValueType::list;
  std::string bytes;
  if (type != ValueType::list) {
    append_scalar(bytes, type, value);
  } else if (element_type != ValueType::list) {
    encoding::append_value(bytes, element_type);
    encoding::append_value(bytes, uint64_t{value.size()});
    for (const Json element : value) append_scalar(bytes, element_type, element);
  } else {
    size_t index = 0;
    for (const Json child : value) {
      const std::string name = is_list ? std::to_string(index++) : std::string(child.get_key());
      add_json_value(metadata, key.empty() ? name : fmt::format("{}.{}", key, name), child);
    }
    return;
  }
  metadata.set_encoded(key, {type, SharedBytes::from_container(std::move(bytes))});
}

}  // namespace

template <class T>
std::optional<T> Metadata::find(std::string_view key) const {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) return std::nullopt;
  Decoder decoder(*this, key, entry->second);
  if constexpr (kIsList<T>) {
    T values(decoder.read_list_header());
    for (auto& value : values) value = decoder.read_scalar<typename T::value_type>();
    return values;
  } else {
    return decoder.read_scalar<T>();
  }
}

template <class T>
void Metadata::set(std::string key, const T& value) {
  std::string bytes;
  if constexpr (kIsList<T>) {
    encoding::append_value(bytes, get_value_type<typename T::value_type>());
    encoding::append_value(bytes, uint64_t{value.size()});
    for (const auto& element : value) encoding::append_value(bytes, element);
  } else {
    encoding::append_value(bytes, value);
  }
  set_encoded(std::move(key), {get_value_type<T>(), SharedBytes::from_container(std::move(bytes))});
}

template std::optional<bool> Metadata::find(std::string_view) const;
template std::optional<int64_t> Metadata::find(std::string_view) const;
template std::optional<double> Metadata::find(std::string_view) const;
template std::optional<std::string> Metadata::find(std::string_view) const;
template std::optional<std::string_view> Metadata::find(std::string_view) const;
template std::optional<std::vector<int64_t>> Metadata::find(std::string_view) const;
template std::optional<std::vector<double>> Metadata::find(std::string_view) const;
template std::optional<std::vector<std::string_view>> Metadata::find(std::string_view) const;

template void Metadata::set(std::string, const bool&);
template void Metadata::set(std::string, const uint16_t&);
template void Metadata::set(std::string, const uint32_t&);
template void Metadata::set(std::string, const int32_t&);
template void Metadata::set(std::string, const int64_t&);
template void Metadata::set(std::string, const float&);
template void Metadata::set(std::string, const double&);
template void Metadata::set(std::string, const std::string&);
template void Metadata::set(std::string, const std::vector<int32_t>&);
template void Metadata::set(std::string, const std::vector<int64_t>&);
template void Metadata::set(std::string, const std::vector<float>&);
template void Metadata::set(std::string, const std::vector<double>&);
template void Metadata::set(std::string, const std::vector<std::string>&);

void Metadata::set_encoded(std::string key, EncodedValue value) {
  entries_.insert_or_assign(std::move(key), std::move(value));
}

std::optional<ValueType> Metadata::find_type(std::string_view key) const {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) return std::nullopt;
  return entry->second.type;
}

void Metadata::throw_invalid(std::string_view key, std::string_view problem) const {
  fail(ErrorCode::invalid_model, "{}: key '{}' {}", source_, make_printable(key), problem);
}

Metadata read_json_metadata(const std::string& path) {
  Metadata metadata(path);
  add_json_value(metadata, "", JsonDocument::parse_file(path).get_root());
  return metadata;
}

}  // namespace temper
