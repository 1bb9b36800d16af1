// A matrix product of any size, cut into blocks that fit a core's cache and spread over threads.
// It asks for its operands a block at a time, so that they need never exist whole.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/panel_product.h"

namespace trainshed::trainer::cpu {

// A part of one group's matrix, as that is stored.
struct Block {
  int64_t group = 0;
  Range rows, columns;
};

// A matrix in memory, whose groups start `group_stride` apart.
template <typename T>
struct Stored {
  Rows<T> operator()(const Block& block, float* /*buffer*/ = nullptr) const {
    return {matrix[block.rows.begin] + block.group * group_stride + block.columns.begin,
            matrix.stride};
  }

  Rows<T> matrix;
  int64_t group_stride = 0;
};

class BlockedProduct {
 public:
  // For each group, c[m, n] = (or +=) a[m, k] b[k, n], stored as for Gemm.
  struct Form {
    int64_t m = 0, n = 0, k = 0;
    int64_t groups = 1;
    bool transpose_a = false, transpose_b = false;
    bool accumulate = false;
    bool bfloat16 = false;  // Heeded if the CPU has it.
    // Whether each Reader needs its buffer.
    bool gathers_a = false, gathers_b = false;
    bool scatters_c = false;  // For RunScattered.
    // If not 0, each block of c is a multiple of so many whole rows.
    int64_t rows_together = 0;
  };

  // Says where a block lies, which may be in `buffer`, with rows a SpreadStride apart. If it needs
  // the buffer and that is null, so is the answer.
  using Reader = absl::FunctionRef<Rows<const float>(const Block& block, float* buffer)>;
  using Writer = absl::FunctionRef<void(const Block& block, Rows<const float> values)>;

  struct Operands {
    Reader a, b;
    const float* bias = nullptr;  // Optional: [groups, n].
    Activation activation;        // One of those of a Gemm.
  };

  BlockedProduct(const Form& form, Builder& builder);

  void Run(const Frame& frame, const Operands& operands, Stored<float> c) const;
  // Hands each finished block to `write`, with no gaps between its rows, instead of storing it.
  void RunScattered(const Frame& frame, const Operands& operands, Writer write) const;

 private:
  // One piece of the depth, for one block of c.
  struct Piece {
    Block tile;
    int64_t share = 0, index = 0;  // In `shares_` and `depth_`.
  };

  int64_t tiles() const { return form_.groups * rows_.count() * columns_.count(); }
  void CutRows(int64_t most);
  // Cuts c more finely, until there are so many tasks or the blocks are too small.
  void CutForTasks(int64_t tasks);

  // Runs every piece, in parallel. `place` says where a piece's sums go on a thread, and `finish`
  // follows the last piece of a share.
  void RunAll(const Frame& frame, const Operands& operands,
              absl::FunctionRef<Rows<float>(const Piece&, int)> place, Writer finish) const;
  Block LeftOf(const Piece& piece) const;
  const float* BiasOf(const Operands& operands, const Block& tile) const;
  void Pack(const Frame& frame, int thread, Reader b, const Block& block, float* packed) const;
  float* SharedPanels(const Frame& frame, const Block& block) const;
  Upcoming OperandsOf(const Frame& frame, const Operands& operands, const Piece& piece) const;
  void UseLibrary(Builder& builder);
  void RunPieceByLibrary(const Frame& frame, int thread, const Operands& operands,
                         const Piece& piece, Rows<float> c) const;
  void RunPiece(const Frame& frame, int thread, const Operands& operands, const Piece& piece,
                Rows<float> c, Upcoming& upcoming) const;

  Form form_;
  Split rows_, columns_, depth_;
  // Of the pieces of the depth. If there are several, each is summed apart in `partial_`.
  Split shares_;
  Split tasks_;              // Of the tiles of all the shares.
  bool packs_once_ = false;  // All of b is packed first, for the threads to share.
  Scratch gathered_a_, gathered_b_, left_, right_, tile_, partial_;
  // Null unless oneDNN multiplies. By whether a piece has the last rows, columns and depth.
  const Routine* routines_[2][2][2] = {};
};

}  // namespace trainshed::trainer::cpu
