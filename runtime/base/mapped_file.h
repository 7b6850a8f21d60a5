// Memory-mapped files that another process may overwrite or truncate.
//
// Reading a truncated mapping would raise SIGBUS. A handler, installed by the first map_file(),
// replaces such a mapping with zeros, so the read completes. The values are then wrong, as they are
// after an overwrite: call check_file_unchanged() before using anything computed from them.
#pragma once

#include "runtime/base/file.h"

namespace temper {

// Throws `invalid_model` if `bytes` come from map_file() and the file's contents have changed
// since. Renaming, replacing or deleting the file is not a change: the mapping keeps the old
// contents.
void check_file_unchanged(const SharedBytes& bytes);

}  // namespace temper
