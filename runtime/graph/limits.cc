#include "runtime/graph/limits.h"

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace temper {

void Limits::check_node_count(uint64_t required) const {
  if (required > kMaxNodeLimit) {
    fail(ErrorCode::limit_exceeded,
         "the graph has {} nodes, and no limit can be above {}; split it into several graphs",
         required, kMaxNodeLimit);
  }
  if (required > nodes) {
    fail(ErrorCode::limit_exceeded,
         "the graph has {} nodes, and the limit is {}; raise limits.nodes, or split the graph",
         required, nodes);
  }
}

void Limits::check_bytes(uint64_t required) const {
  if (required > bytes) {
    fail(ErrorCode::limit_exceeded,
         "the graph needs {} bytes ({}) of working memory, and the limit is {}; raise "
         "limits.bytes, or use smaller tensors",
         required, format_bytes(required), bytes);
  }
}

}  // namespace temper
