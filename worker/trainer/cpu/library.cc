#include "worker/trainer/cpu/library.h"

#include <array>
#include <oneapi/dnnl/dnnl.hpp>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace trainshed::trainer::cpu {

struct Library::Device {
  explicit Device(int threads) {
    for (int thread = 0; thread < threads; ++thread) streams.emplace_back(engine);
  }

  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  std::vector<dnnl::stream> streams;
};

namespace {

constexpr std::array kRoles = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_SCRATCHPAD};

// Throws dnnl::error.
dnnl::matmul::primitive_desc Describe(const ProductShape& shape, const dnnl::engine& engine) {
  using Dims = dnnl::memory::dims;
  using Type = dnnl::memory::data_type;
  const auto matrix = [](Type type, const Dims& sizes, int64_t ld, bool transposed) {
    return dnnl::memory::desc(sizes, type, transposed ? Dims{1, ld} : Dims{ld, 1});
  };
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  if (shape.accumulate) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  }
  return {engine, matrix(Type::bf16, {shape.m, shape.k}, shape.lda, shape.transpose_a),
          matrix(Type::bf16, {shape.k, shape.n}, shape.ldb, shape.transpose_b),
          matrix(Type::f32, {shape.m, shape.n}, shape.ldc, false), attributes};
}

absl::Status Refusal(const dnnl::error& error) {
  return absl::InternalError(absl::StrCat("oneDNN failed: ", error.what()));
}

// Planning asks for the sizes of many that never run, so until then it keeps only its shape.
class Primitive final : public Routine {
 public:
  // Throws dnnl::error.
  Primitive(const ProductShape& shape, const Library::Device* device)
      : shape_(shape),
        device_(device),
        scratch_bytes_(Describe(shape, device->engine).scratchpad_desc().get_size()) {}

  int64_t scratch_bytes() const override { return scratch_bytes_; }

  absl::Status GenerateCode() override try {
    if (primitive_) return absl::OkStatus();
    const dnnl::matmul::primitive_desc description = Describe(shape_, device_->engine);
    operands_.resize(device_->streams.size());
    for (auto& operands : operands_) {
      for (size_t i = 0; i < kRoles.size(); ++i) {
        operands[i] = dnnl::memory(description.query_md(dnnl::query::exec_arg_md, kRoles[i]),
                                   device_->engine, DNNL_MEMORY_NONE);
      }
    }
    primitive_ = dnnl::matmul(description);
    return absl::OkStatus();
  } catch (const dnnl::error& error) {
    return Refusal(error);
  }

  // The C interface takes its arguments in an array, where the C++ one wants a hash map.
  void Run(int thread, const void* a, const void* b, float* c, std::byte* scratch) const override {
    const std::array<const void*, 4> data = {a, b, c, scratch};
    std::array<dnnl_exec_arg_t, 4> arguments;
    for (size_t i = 0; i < kRoles.size(); ++i) {
      dnnl_memory_t memory = operands_[thread][i].get();
      CHECK_EQ(dnnl_memory_set_data_handle(memory, const_cast<void*>(data[i])), dnnl_success);
      arguments[i] = {kRoles[i], memory};
    }
    CHECK_EQ(dnnl_primitive_execute(primitive_.get(), device_->streams[thread].get(),
                                    arguments.size(), arguments.data()),
             dnnl_success);
  }

 private:
  ProductShape shape_;
  const Library::Device* device_;
  int64_t scratch_bytes_;
  dnnl::primitive primitive_;
  std::vector<std::array<dnnl::memory, 4>> operands_;  // For each thread.
};

}  // namespace

Library::Library(int threads, bool preferred) : threads_(threads), preferred_(preferred) {}
Library::~Library() = default;

absl::StatusOr<const Routine*> Library::Get(const ProductShape& shape, bool runnable) try {
  std::unique_ptr<Routine>& routine = routines_[shape];
  if (routine == nullptr) {
    if (device_ == nullptr) device_ = std::make_unique<Device>(threads_);
    routine = std::make_unique<Primitive>(shape, device_.get());
  }
  if (runnable) RETURN_IF_ERROR(routine->GenerateCode());
  return routine.get();
} catch (const dnnl::error& error) {
  return Refusal(error);
}

}  // namespace trainshed::trainer::cpu
