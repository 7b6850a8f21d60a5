// Computes the layout of a view in the memory of its input.
#pragma once

#include "runtime/graph/op.h"

namespace temper {

// Each throws `invalid_graph` if its attributes are invalid for `input`.
Layout permute_layout(const Layout& input, const Extents& axes);
Layout slice_layout(const Layout& input, const Extents& start, const Extents& stop);
// Returns `shape` with an extent of -1, if there is one, inferred from `input`.
Extents resolve_reshape(const TensorType& input, Extents shape);

// Returns the layout that the view `op` reads from `input`. For a reshape that strides cannot
// express, it returns `input` unchanged, which must then be copied.
Layout get_view_layout(Op op, const Layout& input, const Attributes& attributes);

}  // namespace temper
