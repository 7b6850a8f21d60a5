// The extension module temper._core, which temper/_core.pyi documents.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "fuzz/case/fill.h"
#include "python/op_call.h"
#include "runtime/graph/attribute_schema.h"

namespace temper::python {
namespace {

namespace nb = nanobind;

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using PackedTensor = std::tuple<std::string, std::vector<int64_t>, Bytes>;

// Returns the enumerator, from 0 to `last`, that is called `name`. `what` appears in the error.
template <class Enum>
Enum parse_enum(std::string_view what, const std::string& name, Enum last) {
  std::string names;
  for (uint8_t value = 0; value <= static_cast<uint8_t>(last); ++value) {
    if (get_name(Enum{value}) == name) return Enum{value};
    names.append(names.empty() ? "" : ", ").append(get_name(Enum{value}));
  }
  fail(ErrorCode::invalid_argument, "{} is '{}', but must be one of {}", what, name, names);
}

ElementType parse_type(const std::string& name) {
  return parse_enum("dtype", name, ElementType::q8_activation);
}

reference::TensorRef unpack_tensor(const PackedTensor& tensor) {
  const auto& [type_name, shape, bytes] = tensor;
  const TensorType type{parse_type(type_name), Extents(shape)};
  validate_type(type);
  if (bytes.size() != type.get_size_bytes()) {
    fail(ErrorCode::invalid_argument, "{} does not have {} bytes", to_string(type), bytes.size());
  }
  return {type, std::as_bytes(std::span(bytes.data(), bytes.size()))};
}

std::vector<reference::TensorRef> unpack_tensors(const std::vector<PackedTensor>& tensors) {
  std::vector<reference::TensorRef> unpacked(tensors.size());
  std::ranges::transform(tensors, unpacked.begin(), unpack_tensor);
  return unpacked;
}

nb::tuple pack_tensor(const reference::Tensor& tensor) {
  const Extents& shape = tensor.type.shape;
  return nb::make_tuple(std::string(get_name(tensor.type.element)),
                        std::vector<int64_t>(shape.begin(), shape.end()),
                        nb::bytearray(tensor.bytes.data(), tensor.bytes.size()));
}

template <class Value>
bool try_read_attribute(nb::handle object, std::optional<Value>& value) {
  return nb::try_cast(object, value.emplace());
}
bool try_read_attribute(nb::handle object, std::optional<RopePairing>& value) {
  value = parse_enum("pairing", nb::str(object).c_str(), kLastRopePairing);
  return true;
}

template <class Value>
nb::object to_python(const Value& value) {
  return nb::cast(value);
}
nb::object to_python(RopePairing value) { return nb::cast(std::string(get_name(value))); }

OpCall read_call(const std::string& op, const nb::dict& attributes, size_t input_count) {
  NamedNode node{.op = op};
  for (const auto& item : attributes) {
    const auto name = nb::cast<std::string>(item.first);
    bool is_read = false;
    for_each_attribute([&](const auto& field) {
      is_read |= field.name == name && try_read_attribute(item.second, node.*field.named_value);
    });
    if (!is_read) {
      fail(ErrorCode::invalid_argument, "{}={} is not a valid attribute of {}", name,
           nb::repr(item.second).c_str(), op);
    }
  }
  return {node, input_count};
}

nb::tuple check_op(const std::string& op, const nb::dict& attributes,
                   const std::vector<PackedTensor>& inputs, const PackedTensor& output,
                   const std::string& precision, bool uses_tensor_cores, double relative_tolerance,
                   double absolute_tolerance, bool is_exhaustive) {
  const OpCall call = read_call(op, attributes, inputs.size());
  const CheckOptions options{parse_enum("precision", precision, Precision::tf32x3),
                             uses_tensor_cores,
                             {relative_tolerance, absolute_tolerance},
                             is_exhaustive};
  const CheckResult result = [&] {
    const nb::gil_scoped_release release;
    return check_call(call, unpack_tensors(inputs), unpack_tensor(output), options);
  }();
  return nb::make_tuple(result.passed, result.is_wrong, result.message, result.stats.worst_ratio,
                        result.stats.element_count, result.stats.vacuous_count);
}

bool accepts_inputs(const std::string& op, const nb::dict& attributes,
                    const std::vector<PackedTensor>& inputs) {
  return read_call(op, attributes, inputs.size()).accepts_inputs(unpack_tensors(inputs));
}

nb::tuple generate_inputs(const std::string& op, const std::string& type, bool allows_empty,
                          bool allows_non_finite, uint64_t seed) {
  const GeneratedCall call =
      generate_call(find_op(op), {parse_type(type), allows_empty, allows_non_finite}, seed);
  nb::dict attributes;
  for_each_attribute([&](const auto& field) {
    if (const auto& value = call.node.*field.named_value) {
      attributes[std::string(field.name).c_str()] = to_python(*value);
    }
  });
  nb::list inputs;
  for (const reference::Tensor& input : call.inputs) inputs.append(pack_tensor(input));
  return nb::make_tuple(attributes, inputs);
}

nb::tuple fill_tensor(const std::string& type_name, const std::vector<int64_t>& shape,
                      const std::string& fill, uint64_t seed) {
  const TensorType type{parse_type(type_name), Extents(shape)};
  validate_type(type);
  return pack_tensor(fuzz::fill_leaf(
      fuzz::make_leaf_node("", Op::input, type, parse_enum("fill", fill, fuzz::kLastFill)), seed));
}

// NumPy cannot import bf16 or FP8, so the result has unsigned integers of the same width.
nb::tuple import_dlpack(const nb::ndarray<nb::ro, nb::device::cpu>& array) {
  using Source = nb::ndarray<nb::ro, nb::device::cpu>;
  const nb::capsule owner(new Source(array),
                          [](void* source) noexcept { delete static_cast<Source*>(source); });
  const std::vector<size_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  nb::dlpack::dtype bits = array.dtype();
  bits.code = static_cast<uint8_t>(nb::dlpack::dtype_code::UInt);
  return nb::make_tuple(array.dtype().code,
                        nb::ndarray<nb::numpy, nb::ro>(array.data(), shape.size(), shape.data(),
                                                       owner, array.stride_ptr(), bits));
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro declares the parameter.
NB_MODULE(_core, module) {
  nb::register_exception_translator([](const std::exception_ptr& exception, void* /*payload*/) {
    try {
      std::rethrow_exception(exception);
    } catch (const Error& error) {
      const bool is_memory = error.code() == ErrorCode::out_of_memory;
      PyErr_SetString(is_memory ? PyExc_MemoryError : PyExc_ValueError, error.what());
    }
  });
  module.attr("version") = TEMPER_VERSION;
  module.def("check_op", check_op);
  module.def("accepts_inputs", accepts_inputs);
  module.def("generate_inputs", generate_inputs);
  module.def("fill_tensor", fill_tensor);
  module.def("import_dlpack", import_dlpack);
}

}  // namespace temper::python
