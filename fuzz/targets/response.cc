#include "fuzz/targets/response.h"

#include <algorithm>

#include "fuzz/case/hex.h"
#include "runtime/formats/strict_json.h"

namespace temper::fuzz {
namespace {

NodeOutput read_node(const JsonValue& value, const Request& request, Run run,
                     const TensorFile& file) {
  JsonObject object(value);
  const JsonValue number = object.require("node");
  NodeOutput node{number.get_unsigned()};
  if (node.step >= request.get_steps().size() || !request.get_steps()[node.step].is_returned(run)) {
    number.throw_expected("the number of an output");
  }
  const TensorType& type = request.get_steps()[node.step].value.type;
  if (const std::optional<JsonValue> offset = object.find("offset")) {
    node.bytes = file.read(offset->get_unsigned(), type.get_size_bytes());
    if (!node.bytes) {
      offset->throw_invalid(fmt::format("the tensor file ends before the {} bytes of {}",
                                        type.get_size_bytes(), to_string(type)));
    }
  } else if (const JsonValue data = object.require("data"); !data.is_null()) {
    node.bytes = from_hex(data.get_string());
    if (!node.bytes || node.bytes->size() != type.get_size_bytes()) {
      data.throw_invalid(fmt::format("{} takes {} hexadecimal digits", to_string(type),
                                     2 * type.get_size_bytes()));
    }
  }
  object.read("kernel", node.kernel, &JsonValue::get_string);
  object.read("precision", node.precision,
              [](const JsonValue& name) { return name.get_enum(Precision::tf32x3); });
  object.read("gpu", node.is_on_gpu, &JsonValue::get_boolean);
  object.reject_unknown_keys();
  return node;
}

std::vector<NodeOutput> read_nodes(const JsonValue& list, const Request& request, Run run,
                                   const TensorFile& file) {
  std::vector<NodeOutput> nodes =
      list.get_list([&](const JsonValue& value) { return read_node(value, request, run, file); });
  std::ranges::stable_sort(nodes, {}, &NodeOutput::step);
  for (size_t step = 0; step < request.get_steps().size(); ++step) {
    if (request.get_steps()[step].is_returned(run) &&
        !std::ranges::binary_search(nodes, step, {}, &NodeOutput::step)) {
      list.throw_invalid(fmt::format("node {} is missing", step));
    }
  }
  return nodes;
}

}  // namespace

RunResponse parse_response(std::string_view text, const Request& request, Run run,
                           const TensorFile& file) {
  RunResponse response;
  read_document(text, "the answer", [&](JsonObject& object) {
    object.read("message", response.message, &JsonValue::get_string);
    object.read("error", response.error,
                [](const JsonValue& code) { return code.get_enum(ErrorCode::internal); });
    object.read("died", response.wait_status, [](const JsonValue& status) {
      return static_cast<int>(status.get_unsigned() & 0xffff);
    });
    if (!response.error && !response.wait_status)
      response.nodes = read_nodes(object.require("outputs"), request, run, file);
    object.reject_unknown_keys();
  });
  return response;
}

}  // namespace temper::fuzz
