#include "fuzz/targets/target.h"

#include "fuzz/generate/features.h"

namespace temper::fuzz {

TargetInfo Target::get_info() {
  return {.name = "temper", .ops = Features().list_ops(), .types = Features().list_types()};
}

}  // namespace temper::fuzz
