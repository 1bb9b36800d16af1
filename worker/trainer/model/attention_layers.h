// Readers of Keras's attention layers.
#pragma once

#include "worker/trainer/model/graph.h"

namespace trainshed::trainer {

Value ReadMultiHeadAttention(LayerCall& call);
Value ReadGroupQueryAttention(LayerCall& call);
// The layer called Attention, which has one head and no projections.
Value ReadDotProductAttention(LayerCall& call);

}  // namespace trainshed::trainer
