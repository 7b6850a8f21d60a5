// The grammar of the JSON numbers in a range.
#pragma once

#include "runtime/text/grammar/ebnf.h"
#include "runtime/text/grammar/schema.h"

namespace temper::grammar {

// Returns an expression for numbers in `range`, with a fractional part only if `allows_fraction`.
// The number of digits is bounded.
Expression add_number(RuleSet& rules, NumberRange range, bool allows_fraction,
                      const SchemaDocument& document);

}  // namespace temper::grammar
