// How a matrix product becomes calls to the BLAS library.
#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "worker/trainer/gpu/launch/steps.h"

namespace trainshed::trainer::gpu {
namespace {

// Some releases of the libraries put the batch on an axis of the grid that ends here.
constexpr int64_t kMostBatches = 65535;

// A weight's gradient is a small matrix from a long sum, which a BLAS library without atomics may
// leave to a few blocks. Returns how many parts of the sum to work on at once.
int64_t PartsOfSum(const Product& p) {
  if (p.batches > 1 || p.c.row_stride != p.n || p.k < 2048) return 1;
  const int64_t blocks = PiecesOf(p.m, 64) * PiecesOf(p.n, 64);
  return std::min(kBusyBlocks / blocks, p.k / 256);
}

// The matrix from an element on, whose row and column are those that the product sees.
Matrix MatrixFrom(Matrix matrix, int64_t batch, int64_t row, int64_t column) {
  if (matrix.transposed) std::swap(row, column);
  const int64_t elements = batch * matrix.batch_stride + row * matrix.row_stride + column;
  matrix.first += matrix.rounded ? elements / 2 : elements;
  return matrix;
}

// The sides of a piece of `p` of which neither operand has more than `room` elements when rounded.
Product LargestPiece(Product p, int64_t room) {
  room = Greatest(room, kRoundedAlignment * kRoundedAlignment);
  for (int64_t* side : {&p.m, &p.n}) {
    while (RoundedPitch(*side) * RoundedPitch(p.k) > room) {
      int64_t& longer = *side > p.k ? *side : p.k;
      longer = RoundedPitch(PiecesOf(longer, 2));
    }
  }
  p.batches = Least(p.batches, room / (RoundedPitch(Greatest(p.m, p.n)) * RoundedPitch(p.k)));
  return p;
}

// Scratch memory for the rounded pieces of one operand.
class RoundedOperand {
 public:
  RoundedOperand(const Matrix& whole, int64_t batches, int64_t rows, int64_t columns,
                 Steps& steps) {
    if (whole.rounded) return;
    const int64_t elements = RoundedPitch(rows) * RoundedPitch(columns);
    memory_ =
        steps.Scratch<RoundKernel::Quad>((whole.batch_stride == 0 ? 1 : batches) * elements / 4);
  }

  Matrix Round(const Matrix& piece, int64_t batches, int64_t rows, int64_t columns, Steps& steps) {
    if (piece.rounded) return piece;
    if (piece.transposed) std::swap(rows, columns);
    const int64_t pitch = RoundedPitch(columns), size = rows * pitch;
    const bool shared = piece.batch_stride == 0;
    // The same piece often serves several pieces of the other operand in a row.
    const RoundKernel kernel{(shared ? 1 : batches) * size / 4,
                             rows,
                             columns,
                             piece.row_stride,
                             piece.batch_stride,
                             piece.first,
                             memory_};
    if (std::exchange(last_, kernel) != kernel) steps.Launch(kernel);
    return {reinterpret_cast<const float*>(memory_), pitch, piece.transposed, shared ? 0 : size,
            /*rounded=*/true};
  }

 private:
  RoundKernel::Quad* memory_ = nullptr;
  RoundKernel last_{};
};

}  // namespace

bool Steps::Rounds(bool allowed, int64_t m, int64_t n) const {
  return allowed && limits_.bfloat16 && Least(m, n) >= limits_.narrowest_rounded;
}

void Steps::Multiply(const Product& product) {
  if (product.m == 0 || product.n == 0) return;
  const int64_t parts = PartsOfSum(product);
  if (parts < 2) return MultiplyWhole(product);

  const Scope scope(*this);
  const int64_t size = product.m * product.n;
  const int64_t unit = product.a.rounded ? kRoundedAlignment : 1;
  Product split = product;
  split.k = product.k / parts / unit * unit;
  split.batches = parts;
  split.accumulate = false;
  split.a.batch_stride = split.k * (product.a.transposed ? product.a.row_stride : 1);
  split.b.batch_stride = split.k * (product.b.transposed ? 1 : product.b.row_stride);
  split.c = {.first = Scratch(parts * size), .row_stride = product.n, .batch_stride = size};
  MultiplyWhole(split);

  Product rest = split;
  rest.k = product.k - parts * split.k;
  rest.batches = 1;
  rest.accumulate = true;
  rest.a = MatrixFrom(split.a, parts, 0, 0);
  rest.b = MatrixFrom(split.b, parts, 0, 0);
  if (rest.k > 0) MultiplyWhole(rest);
  Sum(PlainTerm{.x = split.c.first, .row_stride = size}, parts, size,
      {.out = const_cast<float*>(product.c.first), .accumulate = product.accumulate});
}

void Steps::MultiplyWhole(const Product& p) {
  if (p.k == 0 || !Rounds(p.bfloat16, p.m, p.n)) return AddProduct(p);
  const Scope scope(*this);
  const Product most = LargestPiece(p, limits_.tile_floats);
  RoundedOperand a(p.a, most.batches, most.m, most.k, *this);
  RoundedOperand b(p.b, most.batches, most.k, most.n, *this);
  for (int64_t batch = 0; batch < p.batches; batch += most.batches) {
    for (int64_t k = 0; k < p.k; k += most.k) {
      for (int64_t n = 0; n < p.n; n += most.n) {
        for (int64_t m = 0; m < p.m; m += most.m) {
          Product piece{.c = MatrixFrom(p.c, batch, m, n),
                        .m = Least(most.m, p.m - m),
                        .n = Least(most.n, p.n - n),
                        .k = Least(most.k, p.k - k),
                        .accumulate = p.accumulate || k > 0,
                        .batches = Least(most.batches, p.batches - batch)};
          piece.a = a.Round(MatrixFrom(p.a, batch, m, k), piece.batches, piece.m, piece.k, *this);
          piece.b = b.Round(MatrixFrom(p.b, batch, k, n), piece.batches, piece.k, piece.n, *this);
          AddProduct(piece);
        }
      }
    }
  }
}

void Steps::AddProduct(const Product& p) {
  const int64_t longest = std::max({p.m, p.n, p.k, p.a.row_stride, p.b.row_stride, p.c.row_stride});
  if (longest > std::numeric_limits<int32_t>::max()) {
    status_ = absl::UnimplementedError(
        absl::StrCat("a matrix with a side of ", longest, " is too long for the BLAS library"));
    return;
  }
  for (int64_t done = 0; steps_ != nullptr && done < p.batches; done += kMostBatches) {
    // BLAS is column-major, so it sees each matrix transposed, and computes Ct = Bt At.
    steps_->emplace_back(GpuGemm{
        .a = MatrixFrom(p.b, done, 0, 0).first,
        .b = MatrixFrom(p.a, done, 0, 0).first,
        .c = const_cast<float*>(p.c.first) + done * p.c.batch_stride,
        .batch_stride_a = p.b.batch_stride,
        .batch_stride_b = p.a.batch_stride,
        .batch_stride_c = p.c.batch_stride,
        .m = static_cast<int32_t>(p.n),
        .n = static_cast<int32_t>(p.m),
        .k = static_cast<int32_t>(p.k),
        .lda = static_cast<int32_t>(p.b.row_stride),
        .ldb = static_cast<int32_t>(p.a.row_stride),
        .ldc = static_cast<int32_t>(p.c.row_stride),
        .transpose_a = p.b.transposed,
        .transpose_b = p.a.transposed,
        .batches = static_cast<int32_t>(Least(p.batches - done, kMostBatches)),
        .beta = p.accumulate ? 1.0f : 0.0f,
        .bfloat16 = p.a.rounded,
    });
  }
}

}  // namespace trainshed::trainer::gpu
