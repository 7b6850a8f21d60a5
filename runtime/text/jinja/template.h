// A parsed Jinja template. Immutable, and safe to render from many threads.
#pragma once

#include <string>
#include <string_view>

#include "runtime/text/jinja/syntax.h"
#include "runtime/text/jinja/value.h"

namespace temper::jinja {

class Template {
 public:
  explicit Template(std::string_view source) : root_(parse_template(source)) {}

  // Renders with `variables`, a dict allocated in `sandbox`. Errors include the line number.
  std::string render(Sandbox& sandbox, const Value& variables) const;

 private:
  Node root_;
};

}  // namespace temper::jinja
