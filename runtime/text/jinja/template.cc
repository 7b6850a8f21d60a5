#include "runtime/text/jinja/template.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "runtime/text/jinja/operations.h"

namespace temper::jinja {
namespace {

using Kind = Node::Kind;

class Interpreter {
 public:
  Interpreter(Sandbox& sandbox, const Value& variables) : sandbox_(sandbox) {
    scopes_.push_back({0, 0, *variables.items});
  }

  std::string render_root(const Node& root) {
    try {
      execute_statement(root);
    } catch (const Error& error) {
      fail(error.code(), "chat template, line {}: {}", line_, error.what());
    }
    return std::move(output_);
  }

 private:
  enum class Flow { normal, break_loop, continue_loop };

  struct Scope {
    int64_t id;
    size_t parent;
    std::vector<Value> entries;
  };

  // Pushes a scope for its lifetime.
  class ScopeGuard {
   public:
    ScopeGuard(Interpreter& interpreter, size_t parent) : scopes_(interpreter.scopes_) {
      scopes_.push_back({++interpreter.created_scope_count_, parent, {}});
    }
    explicit ScopeGuard(Interpreter& interpreter)
        : ScopeGuard(interpreter, interpreter.scopes_.size() - 1) {}
    ~ScopeGuard() { scopes_.pop_back(); }

   private:
    std::vector<Scope>& scopes_;
  };

  void define_variable(std::string_view name, const Value& value) {
    set_entry(sandbox_, scopes_.back().entries, Value::from_string_view(name), value);
  }

  Value look_up_variable(std::string_view name) {
    if (name == "true" || name == "True") return Value::from_boolean(true);
    if (name == "false" || name == "False") return Value::from_boolean(false);
    if (name == "none" || name == "None") return Value::make_none();
    for (size_t scope = scopes_.size() - 1;; scope = scopes_[scope].parent) {
      const std::vector<Value>& entries = scopes_[scope].entries;
      sandbox_.charge_steps(1 + entries.size() * (1 + name.size() / 64) / 8);
      for (size_t index = 0; index < entries.size(); index += 2) {
        if (entries[index].text == name) return entries[index + 1];
      }
      if (scope == 0) break;
    }
    return {.kind = is_function(name) ? Value::Kind::function : Value::Kind::undefined,
            .text = name};
  }

  void assign_target(const Node& target, const Value& value) {
    if (target.kind == Kind::name) return define_variable(target.text, value);
    if (target.kind == Kind::attribute) {
      const Value object = evaluate_expression(target[0]);
      if (object.kind != Value::Kind::name_space) object.throw_type_mismatch("a namespace");
      return set_entry(sandbox_, *object.items, Value::from_string_view(target.text), value);
    }
    const std::span<const Value> parts = get_elements(sandbox_, value);
    if (parts.size() != target.children.size()) {
      fail(ErrorCode::invalid_argument, "cannot unpack {} values into {}", parts.size(),
           target.children.size());
    }
    for (size_t index = 0; index < parts.size(); ++index)
      assign_target(target[index], parts[index]);
  }

  Flow execute_block(const Node& block) {
    for (const Node& statement : block.children) {
      if (const Flow flow = execute_statement(statement); flow != Flow::normal) return flow;
    }
    return Flow::normal;
  }

  Flow execute_statement(const Node& node) {
    const Sandbox::DepthGuard depth_guard(sandbox_);
    line_ = node.line;
    switch (node.kind) {
      case Kind::output:
        sandbox_.append(output_, to_text(sandbox_, evaluate_expression(node[0])));
        break;
      case Kind::assign: assign_target(node[0], evaluate_expression(node[1])); break;
      case Kind::macro:
        define_variable(node.text,
                        {.kind = Value::Kind::macro, .integer = scopes_.back().id, .node = &node});
        break;
      case Kind::if_chain:
        for (size_t index = 0; index < node.children.size(); index += 2) {
          if (evaluate_expression(node[index]).is_true()) return execute_block(node[index + 1]);
        }
        break;
      case Kind::loop: return execute_loop(node);
      case Kind::break_loop: return Flow::break_loop;
      case Kind::continue_loop: return Flow::continue_loop;
      case Kind::scope: {
        const ScopeGuard scope_guard(*this);
        return execute_block(node);
      }
      default: return execute_block(node);
    }
    return Flow::normal;
  }

  Flow execute_loop(const Node& node) {
    std::vector<Value> items;
    for (const Value& item : get_elements(sandbox_, evaluate_expression(node[1]))) {
      if (node[2].is_absent() || matches_loop_condition(node, item)) items.push_back(item);
    }
    sandbox_.charge_steps(items.size() / 8);
    // `loop` can outlive the statement, through a namespace, so its items belong to the sandbox.
    Value loop = sandbox_.make_container(Value::Kind::loop, std::move(items));
    for (; loop.integer < std::ssize(*loop.items); ++loop.integer) {
      const ScopeGuard scope_guard(*this);
      define_variable("loop", loop);
      assign_target(node[0], (*loop.items)[loop.integer]);
      if (execute_statement(node[3]) == Flow::break_loop) break;
    }
    const ScopeGuard scope_guard(*this);
    return loop.items->empty() ? execute_statement(node[4]) : Flow::normal;
  }

  bool matches_loop_condition(const Node& loop, const Value& item) {
    const ScopeGuard scope_guard(*this);
    assign_target(loop[0], item);
    return evaluate_expression(loop[2]).is_true();
  }

  // Executes `block` in a new scope and returns its output as a string value.
  Value capture_output(const Node& block) {
    std::string outer = std::exchange(output_, "");
    const ScopeGuard scope_guard(*this);
    execute_statement(block);
    return sandbox_.make_string(std::exchange(output_, std::move(outer)));
  }

  template <class Number>
  Number parse_number(std::string_view digits) {
    sandbox_.charge_steps(digits.size());
    Number number = 0;
    if (std::from_chars(digits.begin(), digits.end(), number).ec != std::errc()) {
      fail(ErrorCode::limit_exceeded, "a number needs more than 64 bits");
    }
    return number;
  }

  Value evaluate_expression(const Node& node) {
    const Sandbox::DepthGuard depth_guard(sandbox_);
    switch (node.kind) {
      case Kind::string: return Value::from_string_view(node.text);
      case Kind::integer: return Value::from_integer(parse_number<int64_t>(node.text));
      case Kind::real: return Value::from_real(parse_number<double>(node.text));
      case Kind::name: return look_up_variable(node.text);
      case Kind::list:
      case Kind::tuple:
      case Kind::dict: return evaluate_container(node);
      case Kind::attribute: return evaluate_attribute(evaluate_expression(node[0]), node.text);
      case Kind::call: return evaluate_call(node);
      case Kind::item:
      case Kind::slice:
      case Kind::filter:
      case Kind::test: return evaluate_suffix(node);
      case Kind::unary:
      case Kind::binary: return evaluate_operator(node);
      case Kind::comparison: return Value::from_boolean(evaluate_comparison(node));
      case Kind::conditional:
        return evaluate_expression(node[evaluate_expression(node[0]).is_true() ? 1 : 2]);
      case Kind::block: return capture_output(node);
      default: return Value::make_undefined("the missing 'else'");
    }
  }

  // Evaluates `object.name`. A dict's methods take precedence over its keys.
  Value evaluate_attribute(const Value& object, std::string_view name) {
    const bool is_method = name == "items" || name == "keys" || name == "values" || name == "get";
    if (object.kind == Value::Kind::dict && is_method)
      return {.kind = Value::Kind::function, .text = name};
    return look_up_item(sandbox_, object, Value::from_string_view(name));
  }

  Value evaluate_container(const Node& node) {
    std::vector<Value> items;
    for (size_t index = 0; index < node.children.size(); ++index) {
      const Value item = evaluate_expression(node[index]);
      node.kind == Kind::dict ? set_entry(sandbox_, items, item, evaluate_expression(node[++index]))
                              : items.push_back(item);
    }
    if (node.kind == Kind::list) return sandbox_.make_list(std::move(items));
    return sandbox_.make_container(node.kind == Kind::dict ? Value::Kind::dict : Value::Kind::tuple,
                                   std::move(items));
  }

  // Evaluates all children of `node` except the first.
  Arguments evaluate_arguments(const Node& node) {
    Arguments arguments;
    for (const Node& child : std::span(node.children).subspan(1)) {
      if (child.kind == Kind::keyword) {
        set_entry(sandbox_, arguments.named, Value::from_string_view(child.text),
                  evaluate_expression(child[0]));
      } else {
        arguments.positional.push_back(evaluate_expression(child));
      }
    }
    return arguments;
  }

  Value evaluate_suffix(const Node& node) {
    const Value operand = evaluate_expression(node[0]);
    const Arguments arguments = evaluate_arguments(node);
    if (node.kind == Kind::item) return look_up_item(sandbox_, operand, arguments.get(0));
    if (node.kind == Kind::slice)
      return slice_value(sandbox_, operand, arguments.get(0), arguments.get(1), arguments.get(2));
    if (node.kind == Kind::filter) return call_filter(sandbox_, node.text, operand, arguments);
    return Value::from_boolean(call_test(sandbox_, node.text, operand, arguments));
  }

  Value evaluate_operator(const Node& node) {
    const Value left = evaluate_expression(node[0]);
    if (node.text == "not") return Value::from_boolean(!left.is_true());
    if (node.kind == Kind::unary)
      return apply_arithmetic(sandbox_, node.text, Value::from_integer(0), left);
    if (node.text == "and") return left.is_true() ? evaluate_expression(node[1]) : left;
    if (node.text == "or") return left.is_true() ? left : evaluate_expression(node[1]);
    return apply_arithmetic(sandbox_, node.text, left, evaluate_expression(node[1]));
  }

  bool evaluate_comparison(const Node& node) {
    Value left = evaluate_expression(node[0]);
    for (const Node& comparison : std::span(node.children).subspan(1)) {
      const Value right = evaluate_expression(comparison[0]);
      if (!apply_comparison(sandbox_, comparison.text, left, right)) return false;
      left = right;
    }
    return true;
  }

  Value evaluate_call(const Node& node) {
    const bool is_member = node[0].kind == Kind::attribute;
    Value callee = evaluate_expression(is_member ? node[0][0] : node[0]);
    const Arguments arguments = evaluate_arguments(node);
    if (is_member) {
      if (auto result = call_method(sandbox_, node[0].text, callee, arguments)) return *result;
      callee = look_up_item(sandbox_, callee, Value::from_string_view(node[0].text));
    }
    if (callee.kind == Value::Kind::function)
      return call_function(sandbox_, callee.text, arguments);
    if (callee.kind != Value::Kind::macro) callee.throw_type_mismatch("something to call");
    return call_macro(callee, arguments);
  }

  Value call_macro(const Value& macro, const Arguments& arguments) {
    const Node& node = *macro.node;
    const std::span<const Node> parameters = std::span(node.children).subspan(1);
    if (arguments.positional.size() + arguments.named.size() / 2 > parameters.size()) {
      fail(ErrorCode::invalid_argument, "macro '{}' takes {} arguments", node.text,
           parameters.size());
    }
    // A macro sees the scope that defined it, or the outermost one if that has ended.
    const auto defining_scope = std::ranges::find(scopes_, macro.integer, &Scope::id);
    const ScopeGuard scope_guard(*this,
                                 defining_scope == scopes_.end()
                                     ? 0
                                     : static_cast<size_t>(defining_scope - scopes_.begin()));
    for (size_t position = 0; const Node& parameter : parameters) {
      const Value given = arguments.get(position, parameter.text);
      const bool is_given = position++ < arguments.positional.size() || !given.is_undefined();
      define_variable(parameter.text, is_given || parameter[0].is_absent()
                                          ? given
                                          : evaluate_expression(parameter[0]));
    }
    return capture_output(node[0]);
  }

  Sandbox& sandbox_;
  std::vector<Scope> scopes_;
  int64_t created_scope_count_ = 0;
  std::string output_;
  int line_ = 1;
};

}  // namespace

std::string Template::render(Sandbox& sandbox, const Value& variables) const {
  return Interpreter(sandbox, variables).render_root(root_);
}

}  // namespace temper::jinja
