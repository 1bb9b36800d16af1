#include "worker/trainer/data/example_reader.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "worker/trainer/files/errors.h"

namespace trainshed::trainer {
namespace {

constexpr int64_t kPieceElements = kPieceSize / sizeof(long double);

// As in Keras, an index loses its fraction. NaN fails.
bool IsIndex(double value, const Meaning& meaning) {
  if (meaning.ignored_label && value == *meaning.ignored_label) return true;
  return value > -1 && value < static_cast<double>(meaning.index_limit);
}

absl::Status OutOfRange(std::string_view array, int64_t example, double value,
                        const Meaning& meaning) {
  return BadInput("example ", example, " of ", array, " has the ",
                  meaning.labels ? "label " : "index ", absl::StrFormat("%.15g", value),
                  ", out of range for ", meaning.labels ? "a model with " : "an Embedding with ",
                  meaning.index_limit, meaning.labels ? " classes" : " rows", " (0 to ",
                  meaning.index_limit - 1, ")");
}

}  // namespace

absl::Status CheckIndices(const ArrayFile& array, const Meaning& meaning, Bytes size) {
  if (meaning.index_limit <= 0) return absl::OkStatus();
  const NpyHeader& header = array.header();
  std::vector<double> values;
  int64_t element = 0;
  return array.StreamStart(size, [&](std::string_view piece) {
    values.resize(piece.size() / header.type.size);
    Convert(header.type, piece, std::span(values));
    for (const double value : values) {
      if (!IsIndex(value, meaning)) {
        const int64_t example =
            header.fortran_order ? element % array.examples() : element / array.example_elements();
        return OutOfRange(array.name(), example, value, meaning);
      }
      ++element;
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<ExampleReader> ExampleReader::Open(const ArrayFile& array, const Meaning& meaning,
                                                  const Path& scratch_folder) {
  ASSIGN_OR_RETURN(Extent data, array.ByExample(scratch_folder));
  return ExampleReader(array, meaning, std::move(data));
}

ExampleReader::ExampleReader(const ArrayFile& array, const Meaning& meaning, Extent data)
    : data_(std::move(data)),
      type_(array.header().type),
      meaning_(meaning),
      elements_(array.example_elements()),
      stored_(kPieceElements * type_.size, '\0'),
      exact_(meaning.index_limit > 0 || !meaning.class_weights.empty() ? kPieceElements : 0) {
  if (!array.header().fortran_order || array.example_shape().size() < 2) return;
  int64_t stride = elements_;
  for (const int64_t size : array.example_shape()) axes_.push_back({size, stride /= size});
  unplaced_.resize(kPieceElements);
}

ExampleReader ExampleReader::OfOnes(int64_t elements) {
  ExampleReader reader;
  reader.elements_ = elements;
  reader.ones_ = true;
  return reader;
}

absl::StatusOr<float> ExampleReader::ReadClassWeight(int64_t example) {
  double greatest = -INFINITY, place = 0;
  for (int64_t done = 0; done < elements_; done += kPieceElements) {
    const std::span piece = std::span(exact_).first(std::min(kPieceElements, elements_ - done));
    RETURN_IF_ERROR(data_.Read((example * elements_ + done) * type_.size,
                               std::span(stored_).first(piece.size() * type_.size)));
    Convert(type_, stored_, piece);
    if (const auto best = std::ranges::max_element(piece); *best > greatest) {
      greatest = *best;
      place = static_cast<double>(done + (best - piece.begin()));
    }
  }
  const double label = std::clamp(elements_ == 1 ? std::nearbyint(greatest) : place, -1e18, 1e18);
  const auto found = meaning_.class_weights.find(static_cast<int64_t>(label));
  return found == meaning_.class_weights.end() ? 1 : found->second;
}

absl::Status ExampleReader::Read(int64_t first, int64_t count, std::byte* into) {
  if (!meaning_.class_weights.empty()) {
    for (int64_t i = 0; i < count; ++i) {
      ASSIGN_OR_RETURN(reinterpret_cast<float*>(into)[i], ReadClassWeight(first + i));
    }
    return absl::OkStatus();
  }
  const int64_t start = first * elements_;
  const int64_t total = count * elements_;
  const std::span numbers(reinterpret_cast<float*>(into), total);
  if (ones_) {
    std::ranges::fill(numbers, 1);
    return absl::OkStatus();
  }
  if (type_ == kFloat32Element && axes_.empty() && meaning_.index_limit <= 0 &&
      !meaning_.integral && !meaning_.boolean) {
    return data_.Read(start * type_.size, {reinterpret_cast<char*>(into), numbers.size_bytes()});
  }
  int64_t place = 0;
  for (Axis& axis : axes_) axis.index = 0;
  for (int64_t done = 0; done < total; done += kPieceElements) {
    const int64_t size = std::min(kPieceElements, total - done);
    const std::span piece =
        axes_.empty() ? numbers.subspan(done, size) : std::span(unplaced_).first(size);
    RETURN_IF_ERROR(ReadPiece(start + done, piece));
    if (!axes_.empty()) place = Scatter(piece, place, into);
  }
  return absl::OkStatus();
}

absl::Status ExampleReader::ReadPiece(int64_t first_element, std::span<float> into) {
  RETURN_IF_ERROR(
      data_.Read(first_element * type_.size, std::span(stored_).first(into.size() * type_.size)));
  if (meaning_.index_limit <= 0) {
    Convert(type_, stored_, into);
    if (meaning_.integral && type_.kind == ElementType::Kind::kFloat) {
      for (float& number : into) number = std::trunc(number);
    }
    if (meaning_.boolean) {
      for (float& number : into) number = number != 0 ? 1 : 0;
    }
    return absl::OkStatus();
  }
  Convert(type_, stored_, std::span(exact_).first(into.size()));
  for (int64_t i = 0; i < std::ssize(into); ++i) {
    if (!IsIndex(exact_[i], meaning_)) {
      return OutOfRange(data_.name(), (first_element + i) / elements_, exact_[i], meaning_);
    }
    const auto index = static_cast<int32_t>(exact_[i]);
    std::memcpy(&into[i], &index, sizeof(index));
  }
  return absl::OkStatus();
}

int64_t ExampleReader::Scatter(std::span<const float> piece, int64_t place, std::byte* into) {
  for (const float& element : piece) {
    std::memcpy(into + place * sizeof(float), &element, sizeof(float));
    auto axis = axes_.begin();
    for (; axis != axes_.end() && ++axis->index == axis->size; ++axis) {
      axis->index = 0;
      place -= (axis->size - 1) * axis->stride;
    }
    place += axis == axes_.end() ? elements_ : axis->stride;
  }
  return place;
}

}  // namespace trainshed::trainer
