#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "runtime/graph/attribute_schema.h"
#include "runtime/graph/visit_type.h"

namespace temper {
namespace {

void change_value(ElementType& type) { type = ElementType::bf16; }
void change_value(Extents& extents) { extents.push_back(3); }
void change_value(int64_t& number) { ++number; }
void change_value(float& number) { number += 0.5F; }
void change_value(RopePairing& pairing) { pairing = RopePairing::halves; }

TEST(AttributeSchema, EachAttributeChangesEqualityAndFingerprint) {
  const auto compute_fingerprint = [](const Attributes& attributes) {
    Graph graph;
    graph.add(Op::input, {}, attributes);
    return graph.compute_fingerprint();
  };
  std::set fingerprints{compute_fingerprint({})};
  for_each_attribute([&](const auto& field) {
    Attributes attributes;
    change_value(attributes.*field.value);
    EXPECT_NE(attributes, Attributes{}) << field.name;
    EXPECT_TRUE(fingerprints.insert(compute_fingerprint(attributes)).second) << field.name;
  });
}

TEST(AttributeSchema, EachAttributeOfEachOpSurvivesNaming) {
  for (uint8_t index = 0; index <= static_cast<uint8_t>(kLastOp); ++index) {
    const auto op = static_cast<Op>(index);
    Attributes attributes;
    std::string names = reads_attribute(op, "precision") ? "precision" : "";
    for_each_attribute([&](const auto& field) {
      if (!reads_attribute(op, field.name)) return;
      change_value(attributes.*field.value);
      names.append(names.empty() ? "" : " ").append(field.name);
    });
    EXPECT_EQ(names, get_definition(op).attributes);
    NamedNode node;
    set_attributes(node, op, attributes);
    EXPECT_EQ(resolve_attributes(node), attributes) << get_name(op);
  }
}

TEST(AttributeSchema, MatchesCompleteNamesOnly) {
  EXPECT_TRUE(reads_attribute(Op::slice, "stop"));
  EXPECT_FALSE(reads_attribute(Op::slice, "top"));
  EXPECT_FALSE(reads_attribute(Op::slice, "star"));
}

TEST(ElementTraits, FloatRangeAndPrecisionMatchTheConversions) {
  for (const ElementType type : get_element_types()) {
    if (!is_float(type)) continue;
    SCOPED_TRACE(get_name(type));
    const ElementTraits traits = get_traits(type);
    const auto is_representable = [&](double value) {
      return visit_float(type, [&]<class T>(std::type_identity<T>) {
        return to_float(from_float<T>(static_cast<float>(value))) == value;
      });
    };
    const double ulp = std::ldexp(1.0, 1 - traits.significand_bits);
    EXPECT_TRUE(is_representable(1 + ulp));
    EXPECT_FALSE(is_representable(1 + ulp / 2));
    EXPECT_TRUE(is_representable(std::ldexp(2 - ulp, traits.max_exponent)));
    EXPECT_FALSE(is_representable(std::ldexp(2.0, traits.max_exponent)));
    EXPECT_TRUE(is_representable(std::ldexp(ulp, traits.min_exponent)));
    EXPECT_FALSE(is_representable(std::ldexp(ulp / 2, traits.min_exponent)));
  }
}

}  // namespace
}  // namespace temper
