// The operations that a model is compiled to, and that every backend carries out.
//
// They are plain data, so that they cross a plug-in's C boundary as they are. The headers of
// operations and the *_math.h are C++17 without containers, for the GPU compilers' sake.
//
// Unless a comment says otherwise, an operand is a dense row-major array of float, and an output
// overlaps no input. Outputs start as garbage. Nothing is aligned to more than its element, but
// whole tensors and workspaces start on multiples of kAlignment. A mask holds 0 or 1. An operation
// given the same bits must produce the same bits.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/activation.h"    // IWYU pragma: export
#include "worker/trainer/backend/array_ops.h"     // IWYU pragma: export
#include "worker/trainer/backend/operands.h"      // IWYU pragma: export
#include "worker/trainer/backend/product_ops.h"   // IWYU pragma: export
#include "worker/trainer/backend/sequence_ops.h"  // IWYU pragma: export
#include "worker/trainer/backend/training_ops.h"  // IWYU pragma: export

namespace trainshed::trainer {

// clang-format off
#define TRAINSHED_FOR_EACH_OP(X) \
  TRAINSHED_PRODUCT_OPS(X) TRAINSHED_ARRAY_OPS(X) TRAINSHED_SEQUENCE_OPS(X) \
  TRAINSHED_TRAINING_OPS(X)
// clang-format on

// Any one operation, with the scratch memory that its backend asked for. A backend that visits it
// with one overload for each kind cannot leave a kind out.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
class Op {
 public:
#define TRAINSHED_OP_CONSTRUCTOR(Name) \
  explicit Op(const Name& op) : kind_(Kind::k##Name), as_##Name##_(op) {}
  TRAINSHED_FOR_EACH_OP(TRAINSHED_OP_CONSTRUCTOR)
#undef TRAINSHED_OP_CONSTRUCTOR

  template <typename Visitor>
  auto Visit(Visitor&& visitor) const {
    switch (kind_) {
#define TRAINSHED_OP_CASE(Name) \
  case Kind::k##Name:           \
    return visitor(as_##Name##_);
      TRAINSHED_FOR_EACH_OP(TRAINSHED_OP_CASE)
#undef TRAINSHED_OP_CASE
    }
    __builtin_unreachable();
  }

  const char* name() const {
#define TRAINSHED_OP_NAME(Name) #Name,
    constexpr const char* kNames[] = {TRAINSHED_FOR_EACH_OP(TRAINSHED_OP_NAME)};
#undef TRAINSHED_OP_NAME
    return kNames[static_cast<int32_t>(kind_)];
  }

  Offset workspace = kNone;  // Garbage at the start, and lost at the end.
  int64_t workspace_bytes = 0;

 private:
#define TRAINSHED_OP_KIND(Name) k##Name,
  enum class Kind : int32_t { TRAINSHED_FOR_EACH_OP(TRAINSHED_OP_KIND) };
#undef TRAINSHED_OP_KIND

  Kind kind_;
  union {
#define TRAINSHED_OP_MEMBER(Name) Name as_##Name##_;
    TRAINSHED_FOR_EACH_OP(TRAINSHED_OP_MEMBER)
#undef TRAINSHED_OP_MEMBER
  };
};
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace trainshed::trainer
