// Compiled once per instruction set, with QPASSES_ISA as its name.
#include "rows.h"
#include "tiles.h"

#define QPASSES_QUOTE(name) #name
#define QPASSES_NAME(name) QPASSES_QUOTE(name)

const qpasses::Isa qpasses::QPASSES_ISA = {QPASSES_NAME(QPASSES_ISA), row_kernel, tile_kernel};
