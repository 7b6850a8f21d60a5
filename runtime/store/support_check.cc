#include "runtime/store/support_check.h"

#include "runtime/base/error.h"
#include "runtime/formats/gguf.h"
#include "runtime/model/convert/gguf_conversion.h"
#include "runtime/model/model_spec.h"
#include "runtime/text/pre_tokenizer_names.h"
#include "runtime/text/tokenizer.h"

namespace temper {

void check_architecture_supported(const std::string& architecture, const std::string& source) {
  Metadata metadata(source);
  metadata.set("general.architecture", architecture);
  find_architecture(ModelFile(ModelFormat::gguf, metadata));
}

void check_metadata_supported(const ModelFile& file) {
  check_model_metadata(file);
  // The pre-tokenizer can be named later, with --pre-tokenizer.
  if (has_tokenizer(file) && !needs_pre_tokenizer(file)) load_tokenizer(file);
}

bool check_gguf_prefix_supported(const std::string& path, const std::string& source) {
  Metadata metadata(source);
  try {
    const Metadata partial_metadata = read_gguf_metadata(path);
    for (const auto& [key, value] : partial_metadata.get_entries())
      metadata.set_encoded(key, value);
  } catch (const Error&) {
    return false;  // If it is malformed and not truncated, the complete file is rejected later.
  }
  check_metadata_supported(ModelFile(ModelFormat::gguf, std::move(metadata)));
  return true;
}

void check_model_supported(const ModelFile& file) {
  check_metadata_supported(file);
  // A directory's unused tensors are not converted, but a GGUF file is stored with all of its own.
  if (file.get_format() == ModelFormat::gguf) file.check_tensor_types_supported();
  const ModelSpec spec(file);
}

}  // namespace temper
