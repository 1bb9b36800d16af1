#include "worker/trainer/gpu/gpu_backend.h"

#include <array>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "absl/functional/overload.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {
namespace {

// What both vendors ask for on their largest GPUs.
constexpr Bytes kBlasWorkspace = MiB(32);
// Drivers hand out memory in pages of this size.
constexpr Bytes kDevicePage = MiB(2);

// For the context, the code of the BLAS library and the graphs, none of which can be known before
// the GPU is opened.
Footprint AllowanceOf(Vendor vendor) {
  if (vendor == Vendor::kCuda) return {.host = GiB(1), .device = MiB(896)};
  return {.host = GiB(2), .device = GiB(1)};
}

Bytes RoundUp(Bytes size, Bytes unit) { return PiecesOf(size, unit) * unit; }

// The one allocation holds the BLAS library's workspace, the slots and the arena, in that order.
Bytes SlotStart(int slot, Bytes slot_bytes) {
  return kBlasWorkspace + slot * RoundUp(slot_bytes, kAlignment);
}

class GpuCosts final : public BackendCosts {
 public:
  GpuCosts(Vendor vendor, const Limits& limits) : vendor_(vendor), limits_(limits) {}

  Bytes WorkspaceBytes(const Op& op) const override {
    // Nothing follows the addresses, but only an absent operand's may be null.
    auto* nowhere = reinterpret_cast<std::byte*>(GiB(1));  // NOLINT(performance-no-int-to-ptr)
    Steps steps(limits_, {nowhere, nowhere}, /*workspace=*/0, /*steps=*/nullptr);
    op.Visit([&](const auto& operation) { Lower(operation, steps); });
    return steps.workspace_bytes();
  }

  Footprint FootprintOf(Bytes arena, Bytes slot) const override {
    const Footprint allowance = AllowanceOf(vendor_);
    return {
        .host = allowance.host + kStagingSlots * RoundUp(slot, kDevicePage),
        .device = allowance.device + RoundUp(SlotStart(kStagingSlots, slot) + arena, kDevicePage)};
  }

  // An input's gradient is dense, however few the picks.
  bool PrefersSparse(const ConvolutionBackward& op) const override {
    return op.dx == kNone && BackendCosts::PrefersSparse(op);
  }

 private:
  const Vendor vendor_;
  const Limits limits_;
};

class GpuBackend final : public Backend {
 public:
  GpuBackend(Vendor vendor, const Limits& limits, Vetting vet)
      : vendor_(vendor), limits_(limits), vet_(std::move(vet)), costs_(vendor, limits) {}

  ~GpuBackend() override {
    // Nothing may be freed while work still uses it.
    if (uploads_ != nullptr) api_.finish_stream(uploads_.get());
    if (work_ != nullptr) api_.finish_stream(work_.get());
  }

  const BackendCosts& costs() const override { return costs_; }

  absl::Status Allocate(Bytes arena, Bytes slot) override {
    ASSIGN_OR_RETURN(plugin_, Plugin::Open(vendor_));
    if (vet_) RETURN_IF_ERROR(vet_(*plugin_));
    api_ = plugin_->api();
    limits_.bfloat16 = limits_.bfloat16 && plugin_->identity().has_bfloat16 != 0;
    RETURN_IF_ERROR(Make(work_, api_.destroy_stream, api_.create_stream));
    RETURN_IF_ERROR(Make(uploads_, api_.destroy_stream, api_.create_stream));
    const Bytes arena_start = SlotStart(kStagingSlots, slot);
    RETURN_IF_ERROR(AllocateOnDevice(arena_start + arena));
    auto* memory = static_cast<std::byte*>(memory_.get());
    arena_ = memory + arena_start;
    slot_bytes_ = slot;
    for (int index = 0; index < kStagingSlots; ++index) {
      Staging& staging = slots_[index];
      staging.device = memory + SlotStart(index, slot);
      RETURN_IF_ERROR(AllocatePinned(staging.host, slot));
      RETURN_IF_ERROR(Make(staging.uploaded, api_.destroy_event, api_.create_event));
      RETURN_IF_ERROR(Make(staging.used, api_.destroy_event, api_.create_event));
    }
    RETURN_IF_ERROR(Make(blas_, api_.destroy_blas, api_.create_blas, work_.get(), memory_.get(),
                         size_t{kBlasWorkspace}));
    return arena == 0 ? absl::OkStatus() : Check(api_.zero(work_.get(), arena_, arena));
  }

  bool HasBfloat16() const override { return limits_.bfloat16; }

  absl::Status Write(Offset to, std::span<const std::byte> bytes) override {
    if (!bytes.empty()) {
      RETURN_IF_ERROR(Check(api_.upload(work_.get(), arena_ + to, bytes.data(), bytes.size())));
    }
    return Check(api_.finish_stream(work_.get()));
  }

  absl::Status Read(Offset from, std::span<std::byte> bytes) override {
    if (!bytes.empty()) {
      RETURN_IF_ERROR(Check(api_.download(work_.get(), bytes.data(), arena_ + from, bytes.size())));
    }
    return Check(api_.finish_stream(work_.get()));
  }

  std::byte* Slot(int slot) override { return static_cast<std::byte*>(slots_[slot].host.get()); }

  // The copy overlaps the runs on the other slot. Only the streams wait, never the host.
  absl::Status Upload(int slot) override {
    const Staging& staging = slots_[slot];
    RETURN_IF_ERROR(Check(api_.stream_waits_for(uploads_.get(), staging.used.get())));
    RETURN_IF_ERROR(
        Check(api_.upload(uploads_.get(), staging.device, staging.host.get(), slot_bytes_)));
    RETURN_IF_ERROR(Check(api_.record_event(uploads_.get(), staging.uploaded.get())));
    return Check(api_.stream_waits_for(work_.get(), staging.uploaded.get()));
  }

  absl::Status AwaitSlot(int slot) override {
    return Check(api_.host_waits_for(slots_[slot].uploaded.get()));
  }

  absl::StatusOr<int> Prepare(std::span<const Op> ops) override {
    std::array<Program, kStagingSlots> programs;
    for (int slot = 0; slot < kStagingSlots; ++slot) {
      for (const Op& op : ops) {
        Steps steps(limits_, {arena_, slots_[slot].device}, op.workspace, &programs[slot].steps);
        op.Visit([&](const auto& operation) { Lower(operation, steps); });
        RETURN_IF_ERROR(steps.status());
        if (steps.workspace_bytes() > op.workspace_bytes) {
          return absl::InternalError(absl::StrCat(op.name(), " was given too little workspace"));
        }
      }
    }
    programs_.push_back(std::move(programs));
    return static_cast<int>(programs_.size()) - 1;
  }

  absl::Status Run(int number, int slot) override {
    Program& program = programs_[number][slot];
    // The first run is plain, since the libraries load their code then, which a capture forbids.
    if (++program.runs == 2 && program.steps.size() > 1) Capture(program);
    RETURN_IF_ERROR(program.graph != nullptr
                        ? Check(api_.launch_graph(work_.get(), program.graph.get()))
                        : Issue(program.steps));
    return Check(api_.record_event(work_.get(), slots_[slot].used.get()));
  }

 private:
  struct Staging {
    Owned<void> host{nullptr, nullptr};
    std::byte* device = nullptr;
    Owned<GpuEvent> uploaded{nullptr, nullptr};
    Owned<GpuEvent> used{nullptr, nullptr};
  };

  // For one slot, whose addresses its steps hold.
  struct Program {
    std::vector<Step> steps;
    int64_t runs = 0;
    Owned<GpuGraph> graph{nullptr, nullptr};
  };

  absl::Status Check(GpuResult result) const { return plugin_->Check(result); }

  template <class Object, class Create, class... Arguments>
  absl::Status Make(Owned<Object>& owner, GpuResult (*destroy)(Object*), Create create,
                    Arguments... arguments) {
    Object* object = nullptr;
    RETURN_IF_ERROR(Check(create(arguments..., &object)));
    owner = Owned<Object>(object, destroy);
    return absl::OkStatus();
  }

  absl::Status AllocateOnDevice(Bytes bytes) {
    absl::Status status = Make(memory_, api_.free, api_.allocate, static_cast<size_t>(bytes));
    size_t unused = 0, total = 0;
    if (!absl::IsResourceExhausted(status) || api_.memory_info(&unused, &total) != kGpuOk) {
      return status;
    }
    return absl::ResourceExhaustedError(
        absl::StrCat("failed to allocate ", FormatSize(bytes), " on the GPU, which has ",
                     FormatSize(static_cast<Bytes>(unused)), " free: ", status.message()));
  }

  absl::Status AllocatePinned(Owned<void>& memory, Bytes bytes) {
    absl::Status status =
        Make(memory, api_.free_pinned, api_.allocate_pinned, static_cast<size_t>(bytes));
    if (!absl::IsResourceExhausted(status)) return status;
    return absl::UnavailableError(
        absl::StrCat("failed to pin ", FormatSize(bytes), " of host memory: ", status.message()));
  }

  absl::Status Issue(const std::vector<Step>& steps) {
    const absl::Overload issue{
        [&](const KernelStep& step) {
          return api_.launch(work_.get(), step.kernel, step.blocks, step.argument.data());
        },
        [&](const GpuGemm& step) { return api_.gemm(blas_.get(), &step); },
        [&](const ZeroStep& step) { return api_.zero(work_.get(), step.memory, step.bytes); }};
    for (const Step& step : steps) RETURN_IF_ERROR(Check(std::visit(issue, step)));
    return absl::OkStatus();
  }

  // A graph only saves time, so where one cannot be made the steps go on being issued one by one.
  // A real fault shows again when they are.
  void Capture(Program& program) {
    if (api_.begin_graph(work_.get()) != kGpuOk) return;
    const bool whole = Issue(program.steps).ok();
    if (!Make(program.graph, api_.destroy_graph, api_.end_graph, work_.get()).ok() || !whole) {
      program.graph.reset();
    }
  }

  const Vendor vendor_;
  Limits limits_;
  const Vetting vet_;
  const GpuCosts costs_;
  std::optional<Plugin> plugin_;
  GpuApi api_{};

  // Each is destroyed before those above it, which it may use.
  Owned<GpuStream> work_{nullptr, nullptr};
  Owned<GpuStream> uploads_{nullptr, nullptr};
  Owned<void> memory_{nullptr, nullptr};
  std::array<Staging, kStagingSlots> slots_;
  Owned<GpuBlas> blas_{nullptr, nullptr};
  std::vector<std::array<Program, kStagingSlots>> programs_;

  std::byte* arena_ = nullptr;
  Bytes slot_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(Vendor vendor, const Limits& limits, Vetting vet) {
  return std::make_unique<GpuBackend>(vendor, limits, std::move(vet));
}

}  // namespace trainshed::trainer::gpu
