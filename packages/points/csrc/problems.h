// The problems that this package's kernels solve, and their launchers.
#pragma once

#include "problems/clouds.h"
#include "problems/columns.h"
#include "problems/edges.h"
#include "problems/faults.h"
#include "problems/fold.h"
#include "problems/neighbors.h"
#include "problems/relation.h"
#include "problems/windows.h"
