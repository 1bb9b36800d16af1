// Places blocks of memory so that those never alive together share it.
#pragma once

#include <span>

#include "base/units.h"
#include "worker/trainer/backend/operands.h"

namespace trainshed::trainer {

struct Block {
  Bytes size = 0;
  // The operations between which it is alive, both included. Negative if it is never used.
  int first_use = -1, last_use = -1;
  Offset place = 0;
};

// Sets each block's place, from `start` up, and returns where the highest ends.
//
// `guide` may be the packed blocks of the same program for a larger batch. If none has grown, the
// result then ends no higher than they do, which a fresh search could not promise.
Offset Pack(std::span<Block> blocks, Offset start, std::span<const Block> guide = {});

}  // namespace trainshed::trainer
