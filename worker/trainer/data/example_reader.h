// Turns an array's examples into what the engine takes: float32 or int32, in C order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/files/array_file.h"

namespace trainshed::trainer {

// What an array's numbers are to the model.
struct Meaning {
  // If positive, they are int32 below this, and no other value is let through.
  int64_t index_limit = 0;
  // The indices are labels, and not an embedding's rows.
  bool labels = false;
  // They stay float32, but lose their fractions.
  bool integral = false;
  // They become 0 or 1.
  bool boolean = false;
  // A label that is let through wherever it lies.
  std::optional<int32_t> ignored_label;
  // If there are any, an example is read as one number: the weight of its class, or else 1. Its
  // class is its one number, rounded, or the place of its greatest.
  std::map<int64_t, float> class_weights;
};

// Checks the indices in the first `size` bytes of an array that has any, as reading them would.
absl::Status CheckIndices(const ArrayFile& array, const Meaning& meaning, Bytes size);

// Allocates nothing once it is open. Not thread-safe.
class ExampleReader {
 public:
  // What one holds, whatever the size of an example.
  static constexpr Bytes kMemory = 2 * kPieceSize;

  static absl::StatusOr<ExampleReader> Open(const ArrayFile& array, const Meaning& meaning,
                                            const Path& scratch_folder);

  // Gives examples of so many ones: the sample weights of data that has none.
  static ExampleReader OfOnes(int64_t elements);

  // Of one example, once it is read.
  Bytes example_size() const {
    return (meaning_.class_weights.empty() ? elements_ : 1) * static_cast<Bytes>(sizeof(float));
  }

  absl::Status Read(int64_t first, int64_t count, std::byte* into);

 private:
  // A dimension of an example in Fortran order: its stride in C order, and where reading stands.
  struct Axis {
    int64_t size = 0;
    int64_t stride = 0;
    int64_t index = 0;
  };

  ExampleReader() = default;
  ExampleReader(const ArrayFile& array, const Meaning& meaning, Extent data);

  absl::StatusOr<float> ReadClassWeight(int64_t example);
  absl::Status ReadPiece(int64_t first_element, std::span<float> into);
  // Puts the next elements in their places, from `place` on, and returns the place of the next.
  int64_t Scatter(std::span<const float> piece, int64_t place, std::byte* into);

  Extent data_;
  ElementType type_;
  Meaning meaning_;
  int64_t elements_ = 0;
  bool ones_ = false;
  // Empty if the order is C's.
  std::vector<Axis> axes_;
  std::string stored_;
  std::vector<double> exact_;
  std::vector<float> unplaced_;
};

}  // namespace trainshed::trainer
