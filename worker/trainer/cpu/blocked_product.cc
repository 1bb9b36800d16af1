#include "worker/trainer/cpu/blocked_product.h"

#include <algorithm>

#include "worker/trainer/cpu/bfloat16.h"

namespace trainshed::trainer::cpu {
namespace {

// A block each of a, b and c fit a second-level cache of 1 MiB together.
constexpr int64_t kBlockRows = 288;
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kBlockDepthWords = 256;

constexpr int64_t kWantedTasks = 8;
constexpr int64_t kWorthATask = 1 << 19;  // Multiplications.
constexpr int64_t kMostSharedWords = 1 << 21;

// In words, between rows of so many numbers in bfloat16.
int64_t RoundedStride(int64_t columns) { return SpreadStride(DivideUp(columns, 2)); }

Block Turned(const Block& block) { return {block.group, block.columns, block.rows}; }

}  // namespace

BlockedProduct::BlockedProduct(const Form& form, Builder& builder) : form_(form) {
  const bool bfloat16 = form_.bfloat16 = form.bfloat16 && MultipliesBfloat16();
  const bool by_library = bfloat16 && builder.prefers_library();
  // The buffers are for the largest block, however the product is then cut, so that neither a
  // smaller batch nor fewer threads need more. With a transposed a, the depth is long and both
  // operands are packed for each tile.
  const int64_t rows = std::min(
      form.m, std::max(form.transpose_a ? 2 * kBlockRows : kBlockRows, form.rows_together));
  const int64_t columns = form.rows_together > 0 ? form.n : std::min(form.n, kBlockColumns);
  const int64_t depth =
      std::min(form.k, kBlockDepthWords * (bfloat16 && !form.transpose_a ? 2 : 1));
  CutRows(rows);
  columns_ = Split::Evenly(form.n, columns, kPanelColumns);
  depth_ = Split::Evenly(form.k, depth, 2 * kLineFloats);

  // With few rows or little depth, the time goes in moving the other two sides.
  const int64_t work = std::max<int64_t>(form.m, 8) * form.n * std::max<int64_t>(form.k, 8);
  const int64_t worthwhile = std::max<int64_t>(form.groups * work / kWorthATask, 1);
  const int64_t wanted = std::min(worthwhile, kWantedTasks);
  int64_t shares = 1;
  // Adding up the shares must cost little beside working them out.
  while (!form.scatters_c && tiles() * shares < 2 * wanted && wanted > 1 &&
         form.k / shares >= 1024 && form.k >= 2 * shares * std::min(form.m, form.n)) {
    shares *= 2;
  }
  shares_ = Split::Evenly(depth_.count(), DivideUp(depth_.count(), shares));
  CutForTasks(wanted);
  const int64_t all_words = form.groups * RightWords(form.k, form.n, bfloat16);
  packs_once_ = !by_library && rows_.count() > 2 && all_words <= kMostSharedWords;
  // How c is cut changes none of its bits, unless oneDNN multiplies, so it may suit the threads.
  if (!by_library) CutForTasks(std::min(worthwhile, 2 * int64_t{builder.threads()}));
  // A thread takes several tiles in a row, so that it knows what to fetch next.
  const int64_t all_tiles = tiles() * shares_.count();
  tasks_ = Split::Evenly(all_tiles, all_tiles / (int64_t{12} * builder.threads()));

  const auto buffer = [&](bool needed, int64_t height, int64_t width) {
    return builder.PerThread(needed ? SpreadStride(height) * SpreadStride(width) : 0);
  };
  gathered_a_ = buffer(form.gathers_a, rows, depth);
  gathered_b_ = buffer(form.gathers_b, depth, columns);
  partial_ = builder.Shared(shares > 1 ? shares * form.groups * form.m * form.n : 0);
  tile_ = buffer(by_library || form.scatters_c || depth_.count() > 1, rows, columns);
  left_ = buffer(bfloat16 || form.transpose_a, rows, DepthWords(depth, bfloat16 && !by_library));
  right_ = packs_once_  ? builder.Shared(all_words)
           : by_library ? buffer(true, depth, columns)
                        : builder.PerThread(RightWords(depth, columns, bfloat16));
  if (by_library) UseLibrary(builder);
}

void BlockedProduct::CutRows(int64_t most) {
  if (form_.rows_together > 0) {
    rows_ = {form_.m, std::max<int64_t>(most / form_.rows_together, 1) * form_.rows_together};
  } else {
    // A transposed block starts on a cache line.
    rows_ = Split::Evenly(form_.m, most, form_.transpose_a ? 48 : kStripRows);
  }
}

void BlockedProduct::CutForTasks(int64_t tasks) {
  if (form_.rows_together > 0) return CutRows(std::min(rows_.size, DivideUp(form_.m, tasks)));
  while (tiles() * shares_.count() < tasks) {
    const bool can_cut_columns = columns_.size > kPanelColumns;
    if (rows_.size > 48 && (rows_.size > 2 * columns_.size || !can_cut_columns)) {
      CutRows(DivideUp(rows_.size, 2));
    } else if (can_cut_columns) {
      columns_ = Split::Evenly(form_.n, DivideUp(columns_.size, 2), kPanelColumns);
    } else {
      return;
    }
  }
}

void BlockedProduct::UseLibrary(Builder& builder) {
  const auto size = [](const Split& split, int last) {
    return last ? split.last_size() : split.size;
  };
  for (int i = 0; i < 8; ++i) {
    const int64_t m = size(rows_, i / 4), n = size(columns_, i / 2 % 2), k = size(depth_, i % 2);
    routines_[i / 4][i / 2 % 2][i % 2] =
        builder.Use({m, n, k, 2 * RoundedStride(form_.transpose_a ? m : k),
                     2 * RoundedStride(form_.transpose_b ? k : n), n, form_.transpose_a,
                     form_.transpose_b, /*accumulate=*/true});
  }
}

void BlockedProduct::RunPieceByLibrary(const Frame& frame, int thread, const Operands& operands,
                                       const Piece& piece, Rows<float> c) const {
  const Block& tile = piece.tile;
  const Range depth = depth_[piece.index], share = shares_[piece.share];
  const auto round = [&](Reader read, const Block& block, Scratch buffer, Scratch to) {
    PairColumns(read(block, frame.At(buffer, thread)),
                {frame.At(to, thread), RoundedStride(block.columns.size())}, block.rows.size(),
                block.columns.size());
    return frame.At(to, thread);
  };
  const Block b = {tile.group, depth, tile.columns};
  const int64_t rows = tile.rows.size(), columns = tile.columns.size();
  const Rows<float> sums = {frame.At(tile_, thread), columns};
  const bool whole = shares_.count() == 1;
  if (piece.index == share.begin && whole && form_.accumulate) {
    CopyBlock({c.data, c.stride}, sums, rows, columns);
  } else if (piece.index == share.begin) {
    std::fill_n(sums.data, rows * columns, 0.0f);
  }
  frame.Call(routines_[tile.rows.end == form_.m][tile.columns.end == form_.n][depth.end == form_.k],
             thread, round(operands.a, LeftOf(piece), gathered_a_, left_),
             round(operands.b, form_.transpose_b ? Turned(b) : b, gathered_b_, right_), sums.data);
  if (piece.index + 1 < share.end) return;
  if (whole) FinishBlock(sums, rows, columns, BiasOf(operands, tile), operands.activation);
  if (c.data != sums.data) CopyBlock({sums.data, columns}, c, rows, columns);
}

const float* BlockedProduct::BiasOf(const Operands& operands, const Block& tile) const {
  if (operands.bias == nullptr) return nullptr;
  return operands.bias + tile.group * form_.n + tile.columns.begin;
}

// `block` is one of b[k, n], however that is stored.
void BlockedProduct::Pack(const Frame& frame, int thread, Reader b, const Block& block,
                          float* packed) const {
  const Block stored = form_.transpose_b ? Turned(block) : block;
  PackRight({b(stored, frame.At(gathered_b_, thread)), form_.transpose_b}, block.rows.size(),
            block.columns.size(), form_.bfloat16, packed);
}

float* BlockedProduct::SharedPanels(const Frame& frame, const Block& block) const {
  return frame.At(right_) + block.group * RightWords(form_.k, form_.n, form_.bfloat16) +
         RightWords(form_.k, block.columns.begin, form_.bfloat16) +
         RightWords(block.rows.begin, block.columns.size(), form_.bfloat16);
}

Block BlockedProduct::LeftOf(const Piece& piece) const {
  const Block block = {piece.tile.group, piece.tile.rows, depth_[piece.index]};
  return form_.transpose_a ? Turned(block) : block;
}

Upcoming BlockedProduct::OperandsOf(const Frame& frame, const Operands& operands,
                                    const Piece& piece) const {
  Upcoming upcoming;
  const Block a = LeftOf(piece);
  upcoming.Add(operands.a(a, nullptr), a.rows.size(), a.columns.size());
  Block b = {piece.tile.group, depth_[piece.index], piece.tile.columns};
  if (!packs_once_) {
    if (form_.transpose_b) b = Turned(b);
    upcoming.Add(operands.b(b, nullptr), b.rows.size(), b.columns.size());
  } else if (depth_.count() * columns_.count() > 1) {
    upcoming.Add({SharedPanels(frame, b), 0}, 1,
                 RightWords(b.rows.size(), b.columns.size(), form_.bfloat16));
  }
  return upcoming;
}

void BlockedProduct::RunPiece(const Frame& frame, int thread, const Operands& operands,
                              const Piece& piece, Rows<float> c, Upcoming& upcoming) const {
  const Block& tile = piece.tile;
  const Range depth = depth_[piece.index], share = shares_[piece.share];
  const Block b = {tile.group, depth, tile.columns};
  float* right = packs_once_ ? SharedPanels(frame, b) : frame.At(right_, thread);
  if (!packs_once_) Pack(frame, thread, operands.b, b, right);

  float* gathered = frame.At(gathered_a_, thread);
  Operand a = {operands.a(LeftOf(piece), gathered), form_.transpose_a};
  if (form_.bfloat16 || (form_.transpose_a && (!form_.gathers_a || a.stored.data != gathered))) {
    a = PackLeft(a, tile.rows.size(), depth.size(), form_.bfloat16, frame.At(left_, thread));
  }
  const bool whole = shares_.count() == 1, finishes = whole && piece.index + 1 == share.end;
  const bool relu = operands.activation.kind == ActivationKind::kRelu;
  // The rows of c may crowd into few of the cache's sets, so the sums reach it only at the end.
  const Rows<float> running =
      form_.scatters_c ? c : Rows<float>{frame.At(tile_, thread), SpreadStride(columns_.size)};
  const Rows<float> before = piece.index == share.begin ? c : running;
  Multiply({.a = a,
            .packed_b = right,
            .c = piece.index + 1 == share.end ? c : running,
            .rows = tile.rows.size(),
            .columns = tile.columns.size(),
            .depth = depth.size(),
            .bfloat16 = form_.bfloat16,
            .accumulate = piece.index > share.begin || (whole && form_.accumulate),
            .bias = finishes ? BiasOf(operands, tile) : nullptr,
            .relu = finishes && relu,
            .upcoming = &upcoming,
            .addend = {before.data, before.stride}});
  if (finishes && !relu) {
    FinishBlock(c, tile.rows.size(), tile.columns.size(), nullptr, operands.activation);
  }
}

void BlockedProduct::RunAll(const Frame& frame, const Operands& operands,
                            absl::FunctionRef<Rows<float>(const Piece&, int)> place,
                            Writer finish) const {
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
  const auto first_piece = [&](int64_t i) {
    return Piece{block_at(i % tiles(), rows_), i / tiles(), shares_[i / tiles()].begin};
  };
  frame.pool->Run(tasks_.count(), [&](int64_t task, int thread) {
    for (int64_t i = tasks_[task].begin; i < tasks_[task].end; ++i) {
      Piece piece = first_piece(i);
      const Rows<float> c = place(piece, thread);
      for (const int64_t end = shares_[piece.share].end; piece.index < end; ++piece.index) {
        if (routines_[0][0][0] != nullptr) {
          RunPieceByLibrary(frame, thread, operands, piece, c);
          continue;
        }
        Upcoming upcoming;
        if (piece.index + 1 < end) {
          upcoming = OperandsOf(frame, operands, {piece.tile, piece.share, piece.index + 1});
        } else if (i + 1 < tasks_[task].end) {
          upcoming = OperandsOf(frame, operands, first_piece(i + 1));
        }
        RunPiece(frame, thread, operands, piece, c, upcoming);
      }
      finish(piece.tile, {c.data, c.stride});
    }
  });
}

void BlockedProduct::Run(const Frame& frame, const Operands& operands, Stored<float> c) const {
  const int64_t size = form_.groups * form_.m * form_.n;
  const auto place = [&](const Piece& piece, int) {
    if (shares_.count() == 1) return c(piece.tile);
    return Stored<float>{{frame.At(partial_) + piece.share * size, form_.n},
                         form_.m * form_.n}(piece.tile);
  };
  RunAll(frame, operands, place, [](const Block&, Rows<const float>) {});
  if (shares_.count() == 1) return;
  frame.ForEach(Split::Tasks(size / form_.n, form_.n * shares_.count()), [&](Range rows) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const int64_t group = r / form_.m;
      const Rows<float> row = c({group, {r % form_.m}});
      SumRows({frame.At(partial_) + r * form_.n, size}, row.data, shares_.count(), form_.n,
              form_.accumulate);
      FinishBlock(row, 1, form_.n, BiasOf(operands, {group}), operands.activation);
    }
  });
}

void BlockedProduct::RunScattered(const Frame& frame, const Operands& operands,
                                  Writer write) const {
  const auto place = [&](const Piece& piece, int thread) {
    return Rows<float>{frame.At(tile_, thread), piece.tile.columns.size()};
  };
  RunAll(frame, operands, place, write);
}

}  // namespace trainshed::trainer::cpu
