#include "worker/trainer/cpu/cpu_backend.h"

#include <sys/mman.h>

#include <cerrno>
#include <optional>
#include <set>
#include <type_traits>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/sparse_convolution.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

constexpr Bytes kLibraryBytes = MiB(8);   // oneDNN's own tables and passing needs.
constexpr Bytes kThreadBytes = KiB(256);  // A stack and a heap.
constexpr Bytes kKernelBytes = KiB(1);

struct Unmap {
  void operator()(std::byte* start) const { munmap(start, size); }
  size_t size;
};

template <typename T>
std::optional<T> As(const Op& op) {
  return op.Visit([](const auto& specific) -> std::optional<T> {
    if constexpr (std::is_same_v<decltype(specific), const T&>) return specific;
    return std::nullopt;
  });
}

class CpuBackend final : public Backend, BackendCosts {
 public:
  CpuBackend(int threads, bool prefer_library) : library_(threads, prefer_library) {}

  Bytes WorkspaceBytes(const Op& op) const override { return Size(op).workspace_bytes(); }

  Bytes CodeBytes(std::span<const Op> ops) const override {
    std::set<const Routine*> distinct;
    for (const Op& op : ops) {
      const Builder builder = Size(op);
      distinct.insert(builder.routines().begin(), builder.routines().end());
    }
    return std::ssize(ops) * kKernelBytes + std::ssize(distinct) * Routine::kCodeBytes;
  }

  Footprint FootprintOf(Bytes arena, Bytes slot) const override {
    return {.host = MappedBytes(arena, slot) + kLibraryBytes + library_.threads() * kThreadBytes};
  }

  bool PrefersSparse(const ConvolutionBackward& op) const override { return SparseIsQuicker(op); }

  const BackendCosts& costs() const override { return *this; }
  bool HasBfloat16() const override { return MultipliesBfloat16(); }

  absl::Status Allocate(Bytes arena, Bytes slot) override {
    const Bytes size = std::max<Bytes>(MappedBytes(arena, slot), 1);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
      return absl::ErrnoToStatus(errno, absl::StrCat("cannot allocate ", FormatSize(size)));
    }
    memory_ = Mapping(static_cast<std::byte*>(start), Unmap{static_cast<size_t>(size)});
    madvise(start, size, MADV_HUGEPAGE);  // Only a wish.
    arena_bytes_ = RoundUp(arena, kAlignment);
    slot_bytes_ = RoundUp(slot, kAlignment);
    pool_.emplace(library_.threads());
    // Touching every page now means that the job is as large at its first step as it will ever be.
    const Split pieces = {size, MiB(4)};
    pool_->Run(pieces.count(), [&](int64_t piece, int) {
      for (Bytes at = pieces[piece].begin; at < pieces[piece].end; at += KiB(4)) {
        memory_.get()[at] = std::byte{0};
      }
    });
    return absl::OkStatus();
  }

  absl::Status Write(Offset to, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, Within(to, std::ssize(bytes)));
    return absl::OkStatus();
  }

  absl::Status Read(Offset from, std::span<std::byte> bytes) override {
    std::copy_n(Within(from, std::ssize(bytes)), bytes.size(), bytes.begin());
    return absl::OkStatus();
  }

  // Kernels read a slot where it lies, and have finished when Run returns.
  std::byte* Slot(int slot) override { return memory_.get() + arena_bytes_ + slot * slot_bytes_; }
  absl::Status Upload(int) override { return absl::OkStatus(); }
  absl::Status AwaitSlot(int) override { return absl::OkStatus(); }

  absl::StatusOr<int> Prepare(std::span<const Op> ops) override {
    const ComputeScope scope;
    std::vector<Step> steps;
    for (size_t i = 0; i < ops.size(); ++i) {
      const Op& op = ops[i];
      Builder builder(&library_, /*sizing_only=*/false);
      Kernel kernel;
      if (const auto convolution = As<Convolution>(op); convolution && convolution->only_pooled) {
        kernel = Build(*convolution, As<Pool>(ops[++i]).value(), builder);
      } else {
        kernel = op.Visit([&](const auto& specific) { return Build(specific, builder); });
      }
      const Scratch routine_scratch = builder.Finish();
      RETURN_IF_ERROR(builder.status());
      if (builder.workspace_bytes() > op.workspace_bytes) {
        return absl::InternalError(absl::StrCat(op.name(), " needs ", builder.workspace_bytes(),
                                                " bytes of workspace, and has ",
                                                op.workspace_bytes));
      }
      std::byte* workspace = Within(op.workspace == kNone ? 0 : op.workspace, op.workspace_bytes);
      steps.push_back({std::move(kernel), workspace, routine_scratch});
    }
    programs_.push_back(std::move(steps));
    return static_cast<int>(programs_.size()) - 1;
  }

  absl::Status Run(int program, int slot) override {
    const ComputeScope scope;
    Frame frame = {.arena = memory_.get(), .slot = Slot(slot), .pool = &*pool_};
    for (const Step& step : programs_[program]) {
      frame.workspace = step.workspace;
      frame.routine_scratch = step.routine_scratch;
      step.kernel(frame);
    }
    return absl::OkStatus();
  }

 private:
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  struct Step {
    Kernel kernel;
    std::byte* workspace;
    Scratch routine_scratch;
  };

  // If oneDNN refuses a shape, it is Prepare that says so.
  Builder Size(const Op& op) const {
    const ComputeScope scope;
    Builder builder(&library_, /*sizing_only=*/true);
    op.Visit([&](const auto& specific) { return Build(specific, builder); });
    builder.Finish();
    return builder;
  }

  static Bytes MappedBytes(Bytes arena, Bytes slot) {
    return RoundUp(arena, kAlignment) + kStagingSlots * RoundUp(slot, kAlignment);
  }

  std::byte* Within(Offset offset, Bytes size) const {
    CHECK(offset >= 0 && offset + size <= arena_bytes_) << offset << " is outside the arena";
    return memory_.get() + offset;
  }

  mutable Library library_;
  Mapping memory_{nullptr, Unmap{0}};  // The arena, and then the slots.
  Bytes arena_bytes_ = 0, slot_bytes_ = 0;
  std::optional<ThreadPool> pool_;
  std::vector<std::vector<Step>> programs_;
};

}  // namespace
}  // namespace trainshed::trainer::cpu

namespace trainshed::trainer {

std::unique_ptr<Backend> MakeCpuBackend(int threads, bool prefer_library) {
  return std::make_unique<cpu::CpuBackend>(threads > 0 ? threads : cpu::DefaultThreadCount(),
                                           prefer_library || cpu::HasMatrixTiles());
}

}  // namespace trainshed::trainer
