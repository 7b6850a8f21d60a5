#include "fuzz/case/model_case.h"

namespace temper::fuzz {

std::string_view get_name(ModelCorruption corruption) {
  switch (corruption) {
    case ModelCorruption::none: return "none";
    case ModelCorruption::duplicate_token: return "duplicate_token";
    case ModelCorruption::nan_weights: return "nan_weights";
    case ModelCorruption::missing_tensor: return "missing_tensor";
    case ModelCorruption::misshapen_tensor: return "misshapen_tensor";
    case ModelCorruption::truncated_file: return "cut_file";
    case ModelCorruption::missing_part: return "missing_part";
    case ModelCorruption::joined_parts: return "joined_parts";
  }
  return "?";
}

}  // namespace temper::fuzz
