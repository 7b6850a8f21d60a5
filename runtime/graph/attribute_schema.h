// The schema of node attributes: one row for each member of Attributes. Hashing, validation, case
// files and the target protocol iterate over it, so they pick up a new attribute automatically.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "runtime/graph/named_graph.h"

namespace temper {

enum class AttributeKind : uint8_t {
  required,   // A node must give it if its op reads it.
  optional,   // It defaults to its value in Attributes{}.
  extension,  // Optional, and omitted at its default, so targets that lack it never receive it.
  result,     // Required, and implied by the type of the node's result, which targets get instead.
};

template <class Value, class NamedValue>
struct AttributeField {
  constexpr AttributeField(std::string_view key, Value Attributes::* member,
                           std::optional<NamedValue> NamedNode::* named_member,
                           AttributeKind attribute_kind)
      : name(key), value(member), named_value(named_member), kind(attribute_kind) {}

  bool is_omitted(const Attributes& attributes) const {
    return kind == AttributeKind::extension && attributes.*value == Attributes{}.*value;
  }

  std::string_view name;  // The key in case files and in the target protocol.
  Value Attributes::* value;
  std::optional<NamedValue> NamedNode::* named_value;
  AttributeKind kind;
};

// In the order in which case files list them.
inline constexpr std::tuple kAttributeSchema{
    AttributeField("type", &Attributes::type, &NamedNode::type, AttributeKind::result),
    AttributeField("shape", &Attributes::shape, &NamedNode::shape, AttributeKind::result),
    AttributeField("axes", &Attributes::axes, &NamedNode::axes, AttributeKind::required),
    AttributeField("start", &Attributes::start, &NamedNode::start, AttributeKind::required),
    AttributeField("stop", &Attributes::stop, &NamedNode::stop, AttributeKind::result),
    AttributeField("epsilon", &Attributes::epsilon, &NamedNode::epsilon, AttributeKind::optional),
    AttributeField("scale", &Attributes::scale, &NamedNode::scale, AttributeKind::optional),
    AttributeField("pairing", &Attributes::pairing, &NamedNode::pairing, AttributeKind::optional),
    AttributeField("axis", &Attributes::axis, &NamedNode::axis, AttributeKind::required),
    AttributeField("k", &Attributes::k, &NamedNode::k, AttributeKind::required),
    AttributeField("softcap", &Attributes::softcap, &NamedNode::softcap, AttributeKind::extension),
};

// Calls visit(field) for each AttributeField of the schema, in order.
template <class Visitor>
constexpr void for_each_attribute(Visitor&& visit) {
  std::apply([&](const auto&... fields) { (visit(fields), ...); }, kAttributeSchema);
}

namespace detail {

template <size_t>
struct AnyInitializer {
  template <class T>
  operator T() const;
};

template <class Aggregate, size_t... kIndices>
constexpr bool has_more_members(std::index_sequence<kIndices...> /*count*/) {
  return requires { Aggregate{AnyInitializer<0>{}, AnyInitializer<kIndices>{}...}; };
}

static_assert(!has_more_members<Attributes>(
                  std::make_index_sequence<std::tuple_size_v<decltype(kAttributeSchema)>>()),
              "each member of Attributes needs a row in kAttributeSchema");

}  // namespace detail
}  // namespace temper
