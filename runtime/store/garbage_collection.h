// Garbage collection of blobs, partial downloads and verification stamps.
#pragma once

#include <span>

#include "runtime/store/blob_locks.h"
#include "runtime/store/manifest.h"
#include "runtime/store/store_options.h"

namespace temper {

// Removes the blobs that no manifest references. `released_layers`, the layers of a manifest that
// was just removed or replaced, are removed immediately. Any other blob may belong to a pending
// create or a resumable pull, and is removed when it is a day old. `locks` must hold the manifest
// lock, and no pins.
//
// If any manifest is unreadable, its references are unknown, so this only logs a warning.
void collect_garbage(const StoreOptions& options, const BlobLocks& locks,
                     std::span<const Layer> released_layers);

}  // namespace temper
