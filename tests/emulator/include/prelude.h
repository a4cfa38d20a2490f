// Stands in for Metal's standard library and for what MLX puts before every custom kernel.
//
// These headers are read twice: as C++ for OpenCL by the gate, and as plain C++ to run.
// They offer only what Metal offers, so that a kernel cannot come to lean on anything else.
#pragma once

#pragma clang system_header

#include "../runtime/abi.h"
#include "language.h"
#include "traits.h"
#include "vec.h"
#include "math.h"
#include "simd.h"
#include "simdgroup_matrix.h"
#include "mlx.h"
