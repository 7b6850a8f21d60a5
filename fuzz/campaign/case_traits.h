// The properties of a failing case that distinguish one bug from another. Once the case is reduced,
// they are what the reducer could not remove.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "fuzz/check/result.h"

namespace temper::fuzz {

// For a wrong node that was checked against its own inputs, these describe that node and the views
// that it reads. For any other failure they describe all nodes.
struct CaseTraits {
  std::set<std::string> ops;
  std::set<std::string> types;
  // The maximum rank of a result if it is due to axes of extent 1, or else 0. The rank of a shape
  // such as [3, 5] is not evidence, because the reducer does not merge axes.
  uint64_t forced_rank = 0;
  // Quantities that the reducer minimizes, such as "axis -1" or "threads". A quantity at its
  // minimum is absent.
  std::map<std::string, uint64_t> sizes;
  uint64_t max_value_count = 1;  // Over the tensors.

  bool operator==(const CaseTraits&) const = default;
};

CaseTraits compute_traits(const Case& test_case, const Result& failure);

// Returns whether `outer` has every op and type of `inner`, and no smaller size.
bool contains(const CaseTraits& outer, const CaseTraits& inner);

// Returns whether `left` and `right` look like two minimal shapes for one threshold on the number
// of values, such as [33] and [5, 7].
bool has_similar_value_count(const CaseTraits& left, const CaseTraits& right);

// Returns a text such as "add; f32; rank 4; axis -1 >= 8". Sizes are rounded down to a power of 2.
std::string format_traits(const CaseTraits& traits);

// An op, and a key for its operands' types, rank and order of magnitude.
using NodeClass = std::pair<std::string, std::string>;

// Returns the classes of the nodes that compute_traits() describes.
std::set<NodeClass> list_node_classes(const Case& test_case, const Result& failure);

}  // namespace temper::fuzz
