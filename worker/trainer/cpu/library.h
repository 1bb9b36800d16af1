// What oneDNN is asked for: products of bfloat16 of a fixed shape, each on one thread. Only its
// kernels use the matrix tiles of AMX. Without those, panel_product.h is quicker.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "base/units.h"

namespace trainshed::trainer::cpu {

// c[m, n] = (or +=) a[m, k] b[k, n], stored as for Gemm, but with a and b in bfloat16. No size is
// 0.
struct ProductShape {
  int64_t m = 0, n = 0, k = 0;
  int64_t lda = 0, ldb = 0, ldc = 0;
  bool transpose_a = false, transpose_b = false;
  bool accumulate = false;

  auto operator<=>(const ProductShape&) const = default;
};

class Routine {
 public:
  // The memory that GenerateCode takes for good, measured with oneDNN 3.13 and rounded up.
  static constexpr Bytes kCodeBytes = KiB(448);

  virtual ~Routine() = default;

  virtual int64_t scratch_bytes() const = 0;

  // Must precede Run. A second call does nothing.
  virtual absl::Status GenerateCode() = 0;

  // Threads of different numbers may call it at once, each within a ComputeScope.
  virtual void Run(int thread, const void* a, const void* b, float* c,
                   std::byte* scratch) const = 0;
};

// Owns one Routine for each shape. Used within a ComputeScope, by one thread at a time.
class Library {
 public:
  struct Device;

  Library(int threads, bool preferred);
  ~Library();

  int threads() const { return threads_; }
  // Whether large products of bfloat16 should use it.
  bool preferred() const { return preferred_; }

  // Unless `runnable`, the Routine may only be asked for its size.
  absl::StatusOr<const Routine*> Get(const ProductShape& shape, bool runnable);

 private:
  int threads_;
  bool preferred_;
  std::unique_ptr<Device> device_;
  std::map<ProductShape, std::unique_ptr<Routine>> routines_;
};

}  // namespace trainshed::trainer::cpu
