#include "runtime/model/parameter.h"

#include "runtime/base/error.h"
#include "runtime/quantize/quantize.h"

namespace temper {

std::vector<float> read_parameter(const StoredTensor& tensor) {
  if (!is_float(tensor.type.element)) {
    fail(ErrorCode::unsupported, "tensor '{}' is {}, and must be f32, f16 or bf16", tensor.name,
         get_name(tensor.type.element));
  }
  std::vector<float> values(tensor.type.get_element_count());
  read_rows(tensor, tensor.read(), 0, values);
  return values;
}

}  // namespace temper
