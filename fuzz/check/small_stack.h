// Exposes recursion whose depth grows with the input, which a main thread's 8 MiB stack would hide.
#pragma once

#include <cstddef>
#include <functional>

#include "runtime/base/units.h"

namespace temper::fuzz {

inline constexpr size_t kSmallStackBytes = 128 * kKiB;

// Runs `work` on a thread with a stack of kSmallStackBytes, waits for it, and rethrows its
// exception.
void run_on_small_stack(const std::function<void()>& work);

}  // namespace temper::fuzz
