// Matrices that a file stores as part of a tensor, or spread over several. The name of each result
// shows its source, as the runtime's does, so that `verify` can compare the two.
#pragma once

#include <string>
#include <string_view>

#include "runtime/formats/model_file.h"

namespace temper::reference {

// Returns `count` entries along `axis` of `tensor`, from `first`, at a distance of `step`.
StoredTensor select_entries(const StoredTensor& tensor, size_t axis, int64_t first, int64_t count,
                            int64_t step = 1);

// Returns the matrices `prefix`0`suffix`, `prefix`1`suffix`, ... as one tensor of rank 3.
StoredTensor stack_matrices(const ModelFile& file, const std::string& prefix,
                            const std::string& suffix, int64_t count);

// Returns `tensor`, which has rank 3, with its last two axes swapped.
StoredTensor transpose_matrices(const StoredTensor& tensor);

// Returns the mxfp4 tensor whose codes and scales are `name`_blocks and `name`_scales.
StoredTensor assemble_mxfp4(const ModelFile& file, const std::string& name);

}  // namespace temper::reference
