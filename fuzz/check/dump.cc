#include "fuzz/check/dump.h"

#include <fmt/format.h>

#include "runtime/formats/npy.h"

namespace temper::fuzz {

void dump_tensor(const std::string& directory, size_t graph_index, std::string id,
                 const reference::TensorRef& value) {
  for (size_t offset = id.find_first_of("%/"); offset != std::string::npos;
       offset = id.find_first_of("%/", offset + 1)) {
    id.replace(offset, 1, id[offset] == '/' ? "%2F" : "%25");
  }
  const std::string prefix = graph_index == 0 ? "" : fmt::format("{}.", graph_index + 1);
  const std::string path = fmt::format("{}/{}{}.npy", directory, prefix, id);
  if (is_scalar(value.type.element) && value.type.element != ElementType::bf16 &&
      !is_float8(value.type.element)) {
    write_npy(path, value.type, value.bytes);
    return;
  }
  const reference::Tensor converted =
      reference::encode({ElementType::f32, value.type.shape}, reference::decode(value));
  write_npy(path, converted.type, converted.bytes);
}

}  // namespace temper::fuzz
