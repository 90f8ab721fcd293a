// The small ops between the products: sums, RMS norm, SwiGLU, and moving rows. Covering them keeps a whole model in
// one schedule, without ggml's barrier after each.
#pragma once

#include "ggml_abi.h"
#include "plan.h"

namespace unspool {

// Returns false if `node` is none of these, or has a shape that they do not cover.
bool plan_rowwise(Plan& plan, const Tensor* node);

}  // namespace unspool
