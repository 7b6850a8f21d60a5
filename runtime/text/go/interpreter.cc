// Runs a parsed Go template.
#include <map>
#include <utility>

#include "runtime/formats/printable.h"
#include "runtime/text/go/lexer.h"
#include "runtime/text/go/program.h"

namespace temper::go {
namespace {

class Interpreter {
 public:
  Interpreter(const Program& program, std::string& output, Sandbox& sandbox)
      : program_(program), output_(output), sandbox_(sandbox), location_(program.source) {}

  std::string_view get_location() const { return location_; }

  void run_definition(const Definition& definition, const Value& dot, const char* stop_location) {
    sandbox_.charge_steps(definition.variable_count);
    Frame outer_frame =
        std::exchange(frame_, {std::vector<Value>(definition.variable_count), stop_location});
    frame_.variables[0] = dot;
    run_list(definition.body, dot);
    frame_ = std::move(outer_frame);
  }

 private:
  enum class Flow { normal, break_, continue_ };

  struct Frame {
    std::vector<Value> variables;
    const char* stop_location = nullptr;
  };

  Flow run_list(const std::vector<Statement>& list, const Value& dot) {
    // The parser bounds all nesting except that of mutually recursive definitions.
    if (++depth_ > 2 * kMaxDepth) {
      fail(ErrorCode::limit_exceeded, "it is nested more than {} deep", 2 * kMaxDepth);
    }
    sandbox_.charge_steps(1);
    Flow flow = Flow::normal;
    for (const Statement& statement : list) {
      if (frame_.stop_location != nullptr && statement.location.data() > frame_.stop_location)
        break;
      location_ = statement.location;
      flow = run_statement(statement, dot);
      if (flow != Flow::normal) break;
    }
    --depth_;
    return flow;
  }

  Flow run_statement(const Statement& statement, const Value& dot) {
    using enum Statement::Kind;
    if (statement.kind == range) return run_range(statement, dot);
    const Value value = evaluate(statement.value, dot);
    switch (statement.kind) {
      case text: sandbox_.append(output_, statement.location); break;
      case print:
        if (statement.value.kind == Expression::Kind::assignment) break;
        go::print_value(value.is_nil() ? Text{"<no value>"} : value, output_, sandbox_);
        break;
      case if_:
      case with:
        if (!value.is_true()) return run_list(statement.else_body, dot);
        return run_list(statement.body, statement.kind == with ? value : dot);
      case break_: return Flow::break_;
      case continue_: return Flow::continue_;
      case include:
        run_definition(find_definition(statement.definition_name), value, nullptr);
        break;
      case range: break;
    }
    return Flow::normal;
  }

  const Definition& find_definition(const std::string& name) {
    sandbox_.charge_steps(name.size());
    const auto found = program_.definitions.find(name);
    if (found == program_.definitions.end()) {
      fail(ErrorCode::invalid_model, "no template '{}' is defined", make_printable(name));
    }
    return found->second;
  }

  Flow run_range(const Statement& statement, const Value& dot) {
    const Value items = evaluate(statement.value, dot);
    if (const auto* map = items.as<Record>(); map != nullptr && map->is_map && items.is_true()) {
      return run_map_range(statement, *map->members);
    }
    const auto* list = items.as<List>();
    const auto* integer = items.as<int64_t>();
    if (list == nullptr && integer == nullptr && !items.is_nil() &&
        (items.as<Record>() == nullptr || items.is_true())) {
      fail(ErrorCode::invalid_model, "range cannot iterate over {}", items.get_type_name());
    }
    const int64_t count = list != nullptr      ? static_cast<int64_t>(list->size)
                          : integer != nullptr ? *integer
                                               : 0;
    if (count <= 0) return run_list(statement.else_body, dot);
    for (int64_t index = 0; index < count; ++index) {
      const Value item = list != nullptr ? list->first[index] : Value(index);
      if (run_iteration(statement, index, item) == Flow::break_) break;
    }
    return Flow::normal;
  }

  // Go visits the keys of a map in sorted order.
  Flow run_map_range(const Statement& statement, const std::vector<Member>& members) {
    sandbox_.charge_steps(members.size());
    std::map<std::string_view, const Value*> sorted;
    for (const auto& [name, value] : members) sorted[name] = &value;
    for (const auto& [name, value] : sorted) {
      if (run_iteration(statement, Text{name}, *value) == Flow::break_) break;
    }
    return Flow::normal;
  }

  Flow run_iteration(const Statement& statement, const Value& key, const Value& item) {
    if (statement.value.kind == Expression::Kind::assignment) {
      frame_.variables[statement.value.slots.front()] = key;
      frame_.variables[statement.value.slots.back()] = item;
    }
    return run_list(statement.body, item);
  }

  Value evaluate(const Expression& expression, const Value& dot) {
    sandbox_.charge_steps(1 + expression.fields.size());
    Value value;
    switch (expression.kind) {
      case Expression::Kind::literal: value = expression.literal; break;
      case Expression::Kind::dot: value = dot; break;
      case Expression::Kind::variable: value = frame_.variables[expression.slots.front()]; break;
      case Expression::Kind::call: value = evaluate_call(expression, dot); break;
      case Expression::Kind::group: value = evaluate(expression.operands.front(), dot); break;
      case Expression::Kind::assignment:
        value = evaluate(expression.operands.front(), dot);
        for (const size_t slot : expression.slots) frame_.variables[slot] = value;
        break;
      case Expression::Kind::method:
        fail(ErrorCode::invalid_model, "only a function takes arguments");
    }
    for (const std::string_view name : expression.fields) value = value.get_field(name);
    return value;
  }

  Value evaluate_call(const Expression& call, const Value& dot) {
    const Function& function = *call.function;
    const size_t count = call.operands.size();
    if (count < function.min_argument_count || count > function.max_argument_count) {
      fail(ErrorCode::invalid_model, "{} does not take {} arguments", function.name, count);
    }
    std::vector<Value> arguments;
    arguments.reserve(function.call == nullptr ? 0 : count);
    Value last_value;
    for (const Expression& operand : call.operands) {
      last_value = evaluate(operand, dot);
      if (function.call != nullptr) {
        arguments.push_back(last_value);
      } else if (last_value.is_true() == (function.name == "or")) {
        break;
      }
    }
    return function.call == nullptr ? last_value : function.call(arguments, sandbox_);
  }

  const Program& program_;
  std::string& output_;
  Sandbox& sandbox_;
  std::string_view location_;
  Frame frame_;
  size_t depth_ = 0;
};

}  // namespace

void run_template(const Program& program, const Value& data, const char* stop_location,
                  std::string& output, Sandbox& sandbox) {
  Interpreter interpreter(program, output, sandbox);
  try {
    interpreter.run_definition(program.main, data, stop_location);
  } catch (const Error& error) {
    throw_at_location(program.source, interpreter.get_location(), error.what(), error.code());
  }
}

}  // namespace temper::go
