#include "runtime/base/error.h"

#include "runtime/base/names.h"

namespace temper {
namespace {

const Error kHostOutOfMemory(ErrorCode::out_of_memory,
                             "the host ran out of memory; free some, or use a smaller job");

}  // namespace

std::string_view get_name(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_graph: return "invalid_graph";
    case ErrorCode::invalid_model: return "invalid_model";
    case ErrorCode::invalid_argument: return "invalid_argument";
    case ErrorCode::unsupported: return "unsupported";
    case ErrorCode::limit_exceeded: return "limit_exceeded";
    case ErrorCode::out_of_memory: return "out_of_memory";
    case ErrorCode::device_lost: return "device_lost";
    case ErrorCode::not_found: return "not_found";
    case ErrorCode::cancelled: return "cancelled";
    case ErrorCode::internal: break;
  }
  return "internal";
}

std::optional<ErrorCode> parse_error_code(std::string_view name) {
  return find_enum_by_name(name, ErrorCode::internal);
}

void fail_formatted(ErrorCode code, fmt::string_view format, fmt::format_args values) {
  throw Error(code, fmt::vformat(format, values));
}

const Error& get_host_out_of_memory_error() noexcept { return kHostOutOfMemory; }

}  // namespace temper
