#include "fuzz/libfuzzer/input_kind.h"

#include <array>

namespace temper::fuzz {

std::span<const InputKind> get_input_kinds() {
  static const std::array kinds = {
      kGraphInput,   kCaseInput,        kRigInput,       kDeviceInput,   kGgufInput,
      kModelInput,   kSafetensorsInput, kTokenizerInput, kTemplateInput, kGoTemplateInput,
      kRequestInput, kModelfileInput,   kOutputInput,    kSchemaInput};
  return kinds;
}

}  // namespace temper::fuzz
