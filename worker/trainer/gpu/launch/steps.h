// What operations come to on a GPU: a list of kernels, products and clearings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "base/units.h"
#include "worker/trainer/backend/ops.h"
#include "worker/trainer/gpu/abi.h"
#include "worker/trainer/gpu/kernels/list.h"
#include "worker/trainer/gpu/launch/limits.h"

namespace trainshed::trainer::gpu {

// About how many blocks keep a large GPU busy.
constexpr int64_t kBusyBlocks = 256;

struct KernelStep {
  uint32_t kernel = 0;
  uint32_t blocks = 0;
  std::vector<std::byte> argument;
};

struct ZeroStep {
  void* memory = nullptr;
  size_t bytes = 0;
};

using Step = std::variant<KernelStep, GpuGemm, ZeroStep>;

// Addresses on the device, which the host must never follow.
struct Bases {
  std::byte* arena = nullptr;
  std::byte* slot = nullptr;
};

struct Matrix {
  const float* first = nullptr;
  int64_t row_stride = 0;
  bool transposed = false;
  int64_t batch_stride = 0;
  // It already holds bfloat16, as `a` may in a product that Steps::Rounds. Strides then count
  // those, and are multiples of kRoundedAlignment.
  bool rounded = false;
};

// c[m, n] = (or +=) a[m, k] b[k, n], in row-major order, for each batch.
struct Product {
  Matrix a, b, c;
  int64_t m = 0, n = 0, k = 0;
  bool accumulate = false;
  int64_t batches = 1;
  bool bfloat16 = false;  // As for Gemm.
};

// Collects the steps of one operation, and hands out its workspace.
class Steps {
 public:
  // Appends to `steps`. If that is null, it only measures the workspace.
  Steps(const Limits& limits, Bases bases, Offset workspace, std::vector<Step>* steps)
      : limits_(limits), bases_(bases), workspace_(workspace), steps_(steps) {}

  const Limits& limits() const { return limits_; }
  Bytes workspace_bytes() const { return most_taken_; }
  // An error if a step was too large for the GPU's libraries.
  const absl::Status& status() const { return status_; }

  // Null for an absent operand.
  template <class Element = float>
  Element* At(Offset offset) const {
    if (offset == kNone) return nullptr;
    return reinterpret_cast<Element*>(offset >= kStaged ? bases_.slot + (offset - kStaged)
                                                        : bases_.arena + offset);
  }
  Strided At(const View& view) const {
    return {At(view.at), {view.strides[0], view.strides[1], view.strides[2]}};
  }
  const StepInputs* step_inputs() const { return At<StepInputs>(kStaged); }

  template <class Element = float>
  Element* Scratch(int64_t count) {
    return At<Element>(Take(count * static_cast<Bytes>(sizeof(Element))));
  }

  // Gives back the scratch memory taken in its lifetime. Steps run in order, so later ones may
  // use it again.
  class Scope {
   public:
    explicit Scope(Steps& steps) : steps_(steps), taken_(steps.taken_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { steps_.taken_ = taken_; }

   private:
    Steps& steps_;
    const Bytes taken_;
  };

  template <class Kernel>
  void Launch(const Kernel& kernel) {
    int64_t blocks = 0;
    if constexpr (Cooperative<Kernel>) {
      blocks = kernel.tasks;
    } else {
      blocks = PiecesOf(kernel.count, kBlockThreads);
    }
    AddKernel(AllKernels::PlaceOf<Kernel>(), blocks, std::as_bytes(std::span(&kernel, 1)));
  }

  void Multiply(const Product& product);
  // Whether a product with a result of [m, n] is done in bfloat16, given its flag.
  bool Rounds(bool allowed, int64_t m, int64_t n) const;
  void Zero(float* memory, int64_t count);

  // Sums the columns of the matrix that `term` describes.
  template <class Term>
  void Sum(const Term& term, int64_t rows, int64_t columns, Sums sums) {
    const Scope scope(*this);
    const int64_t run = RowsPerRun(rows, columns);
    if (run >= rows) return SumRuns(term, rows, columns, rows, sums);
    const int64_t runs = PiecesOf(rows, run);
    float* parts = Scratch(runs * columns);
    SumRuns(term, rows, columns, run, {.out = parts});
    SumRuns(PlainTerm{.x = parts, .row_stride = columns}, runs, columns, runs, sums);
  }

 private:
  static int64_t RowsPerRun(int64_t rows, int64_t columns);

  template <class Term>
  void SumRuns(const Term& term, int64_t rows, int64_t columns, int64_t run, Sums sums) {
    const Teams teams = ColumnTeams(run, columns);
    const int64_t tasks_per_run = PiecesOf(columns, teams.count());
    const int64_t runs = run < rows ? PiecesOf(rows, run) : 1;
    Launch(SumKernel<Term>{runs * tasks_per_run, tasks_per_run, rows, columns, run, teams, term,
                           sums});
  }

  Offset Take(Bytes bytes);
  void AddKernel(uint32_t kernel, int64_t blocks, std::span<const std::byte> argument);
  void MultiplyWhole(const Product& product);
  void AddProduct(const Product& product);

  const Limits limits_;
  const Bases bases_;
  const Offset workspace_;
  std::vector<Step>* const steps_;
  Bytes taken_ = 0;
  Bytes most_taken_ = 0;
  absl::Status status_;
};

}  // namespace trainshed::trainer::gpu
