#include "worker/trainer/cpu/blocked_product.h"

#include <algorithm>

namespace trainshed::trainer::cpu {
namespace {

// A block each of a, b and c fit a second-level cache of 1 MiB together.
constexpr int64_t kBlockRows = 288;
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kBlockDepthWords = 256;

constexpr int64_t kWantedTasks = 8;
constexpr int64_t kWorthATask = 1 << 19;  // Multiplications.
constexpr int64_t kMostSharedWords = 1 << 21;

}  // namespace

BlockedProduct::BlockedProduct(const Form& form, Builder& builder) : form_(form) {
  const bool bfloat16 = form_.bfloat16 = form.bfloat16 && MultipliesBfloat16();
  const auto cut_rows = [&](int64_t most) {
    // A transposed block starts on a cache line.
    return Split::Evenly(form.m, most, form.transpose_a ? 48 : kStripRows);
  };
  // With a transposed a, the depth is long and both operands are packed for each tile.
  rows_ = cut_rows(form.transpose_a ? 2 * kBlockRows : kBlockRows);
  columns_ = Split::Evenly(form.n, kBlockColumns, kPanelColumns);
  depth_ = Split::Evenly(form.k, kBlockDepthWords * (bfloat16 && !form.transpose_a ? 2 : 1),
                         2 * kLineFloats);

  // With few rows or little depth, the time goes in moving the other two sides.
  const int64_t work = std::max<int64_t>(form.m, 8) * form.n * std::max<int64_t>(form.k, 8);
  const int64_t wanted = std::clamp<int64_t>(form.groups * work / kWorthATask, 1, kWantedTasks);
  const auto tiles = [&] { return form.groups * rows_.count() * columns_.count(); };
  int64_t shares = 1;
  // Adding up the shares must cost little beside working them out.
  while (!form.scatters_c && tiles() * shares < 2 * wanted && wanted > 1 &&
         form.k / shares >= 1024 && form.k >= 2 * shares * std::min(form.m, form.n)) {
    shares *= 2;
  }
  shares_ = Split::Evenly(depth_.count(), DivideUp(depth_.count(), shares));
  if (form.rows_together > 0) {
    const int64_t most = std::min(kBlockRows, DivideUp(form.m, wanted));
    rows_ = {form.m, std::max<int64_t>(most / form.rows_together, 1) * form.rows_together};
    columns_ = {form.n, form.n};
  }
  while (form.rows_together == 0 && tiles() * shares_.count() < wanted) {
    const bool can_cut_columns = columns_.size > kPanelColumns;
    if (rows_.size > 48 && (rows_.size > 2 * columns_.size || !can_cut_columns)) {
      rows_ = cut_rows(DivideUp(rows_.size, 2));
    } else if (can_cut_columns) {
      columns_ = Split::Evenly(form.n, DivideUp(columns_.size, 2), kPanelColumns);
    } else {
      break;
    }
  }

  const int64_t all_words = form.groups * RightWords(form.k, form.n, bfloat16);
  packs_once_ = rows_.count() > 2 && all_words <= kMostSharedWords;
  right_ = packs_once_ ? builder.Shared(all_words)
                       : builder.PerThread(RightWords(depth_.size, columns_.size, bfloat16));
  const auto buffer = [&](bool needed, int64_t rows, int64_t columns) {
    return builder.PerThread(needed ? SpreadStride(rows) * SpreadStride(columns) : 0);
  };
  gathered_a_ = buffer(form.gathers_a, rows_.size, depth_.size);
  gathered_b_ = buffer(form.gathers_b, depth_.size, columns_.size);
  tile_ = buffer(form.scatters_c, rows_.size, columns_.size);
  left_ = buffer(bfloat16 || form.transpose_a, rows_.size, DepthWords(depth_.size, bfloat16));
  partial_ =
      builder.Shared(shares_.count() > 1 ? shares_.count() * form.groups * form.m * form.n : 0);
}

// `block` is one of b[k, n], however that is stored.
void BlockedProduct::Pack(const Frame& frame, int thread, Reader b, const Block& block,
                          float* packed) const {
  const Block stored = form_.transpose_b ? Block{block.group, block.columns, block.rows} : block;
  PackRight({b(stored, frame.At(gathered_b_, thread)), form_.transpose_b}, block.rows.size(),
            block.columns.size(), form_.bfloat16, packed);
}

float* BlockedProduct::SharedPanels(const Frame& frame, const Block& block) const {
  return frame.At(right_) + block.group * RightWords(form_.k, form_.n, form_.bfloat16) +
         RightWords(form_.k, block.columns.begin, form_.bfloat16) +
         RightWords(block.rows.begin, block.columns.size(), form_.bfloat16);
}

void BlockedProduct::ForEachTile(const Frame& frame, const Operands& operands,
                                 absl::FunctionRef<void(const Block&, int64_t, int)> body) const {
  const auto block_at = [&](int64_t index, const Split& rows) {
    return Block{index / columns_.count() / rows.count(),
                 rows[index / columns_.count() % rows.count()], columns_[index % columns_.count()]};
  };
  if (packs_once_) {
    frame.pool->Run(form_.groups * depth_.count() * columns_.count(), [&](int64_t i, int thread) {
      const Block block = block_at(i, depth_);
      Pack(frame, thread, operands.b, block, SharedPanels(frame, block));
    });
  }
  const int64_t tiles = form_.groups * rows_.count() * columns_.count();
  // Neighbouring tiles read the same rows of a, or the next ones, so a thread takes several.
  const Split tasks = Split::Evenly(tiles * shares_.count(), tiles * shares_.count() / 64);
  frame.pool->Run(tasks.count(), [&](int64_t task, int thread) {
    for (int64_t i = tasks[task].begin; i < tasks[task].end; ++i) {
      body(block_at(i % tiles, rows_), i / tiles, thread);
    }
  });
}

void BlockedProduct::RunTile(const Frame& frame, int thread, const Operands& operands,
                             const Block& tile, int64_t share, Rows<float> c) const {
  const bool whole = shares_.count() == 1;
  const Range pieces = shares_[share];
  const bool relu = operands.activation.kind == ActivationKind::kRelu;
  for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
    const Range depth = depth_[piece];
    const Block b = {tile.group, depth, tile.columns};
    float* right = packs_once_ ? SharedPanels(frame, b) : frame.At(right_, thread);
    if (!packs_once_) Pack(frame, thread, operands.b, b, right);

    float* gathered = frame.At(gathered_a_, thread);
    Operand a = {operands.a(form_.transpose_a ? Block{tile.group, depth, tile.rows}
                                              : Block{tile.group, tile.rows, depth},
                            gathered),
                 form_.transpose_a};
    if (form_.bfloat16 || (form_.transpose_a && (!form_.gathers_a || a.stored.data != gathered))) {
      a = PackLeft(a, tile.rows.size(), depth.size(), form_.bfloat16, frame.At(left_, thread));
    }
    const bool finishes = whole && piece + 1 == pieces.end;
    Multiply({.a = a,
              .packed_b = right,
              .c = c,
              .rows = tile.rows.size(),
              .columns = tile.columns.size(),
              .depth = depth.size(),
              .bfloat16 = form_.bfloat16,
              .accumulate = piece > pieces.begin || (whole && form_.accumulate),
              .bias = finishes && operands.bias != nullptr
                          ? operands.bias + tile.group * form_.n + tile.columns.begin
                          : nullptr,
              .relu = finishes && relu});
  }
  if (whole && !relu) {
    FinishBlock(c, tile.rows.size(), tile.columns.size(), nullptr, operands.activation);
  }
}

void BlockedProduct::Run(const Frame& frame, const Operands& operands, Stored<float> c) const {
  const int64_t size = form_.groups * form_.m * form_.n;
  ForEachTile(frame, operands, [&](const Block& tile, int64_t share, int thread) {
    const Stored<float> part = {{frame.At(partial_) + share * size, form_.n}, form_.m * form_.n};
    RunTile(frame, thread, operands, tile, share, shares_.count() == 1 ? c(tile) : part(tile));
  });
  if (shares_.count() == 1) return;
  frame.ForEach(Split::Tasks(size / form_.n, form_.n * shares_.count()), [&](Range rows) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const int64_t group = r / form_.m;
      const Rows<float> row = c({group, {r % form_.m}});
      SumRows({frame.At(partial_) + r * form_.n, size}, row.data, shares_.count(), form_.n,
              form_.accumulate);
      FinishBlock(row, 1, form_.n, operands.bias ? operands.bias + group * form_.n : nullptr,
                  operands.activation);
    }
  });
}

void BlockedProduct::RunScattered(const Frame& frame, const Operands& operands,
                                  Writer write) const {
  ForEachTile(frame, operands, [&](const Block& tile, int64_t, int thread) {
    const Rows<float> c = {frame.At(tile_, thread), tile.columns.size()};
    RunTile(frame, thread, operands, tile, 0, c);
    write(tile, {c.data, c.stride});
  });
}

}  // namespace trainshed::trainer::cpu
