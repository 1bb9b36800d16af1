#include "worker/progress/event_file.h"

#include <fcntl.h>

#include <bit>
#include <optional>
#include <string>

#include "absl/crc/crc32c.h"
#include "tensorboard/event.pb.h"

namespace trainshed::worker {
namespace {

// A record is its length in 8 bytes, a check of those, the event, and a check of that.
constexpr Bytes kLengthSize = 8;
constexpr Bytes kCheckSize = 4;
// Larger events hold images, sound or graphs.
constexpr Bytes kLargestEvent = KiB(256);
constexpr Bytes kMostAtOnce = MiB(1);
constexpr int kFloatType = 1;
constexpr int kDoubleType = 2;

template <typename Number>
Number NumberIn(std::string_view bytes) {
  Number number{};
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

// Whether the bytes end in the right check of those before it.
bool PassesCheck(std::string_view bytes) {
  const size_t size = bytes.size() - kCheckSize;
  const auto crc = static_cast<uint32_t>(absl::ComputeCrc32c(bytes.substr(0, size)));
  return std::rotr(crc, 15) + 0xa282ead8U == NumberIn<uint32_t>(bytes.substr(size));
}

std::optional<double> ScalarOf(const tensorboard::Value& value) {
  if (value.has_simple_value()) return value.simple_value();
  const tensorboard::Tensor& tensor = value.tensor();
  if (!tensor.shape().empty()) return std::nullopt;
  if (tensor.floats_size() == 1) return tensor.floats(0);
  if (tensor.doubles_size() == 1) return tensor.doubles(0);
  const std::string& content = tensor.content();
  if (tensor.type() == kFloatType && content.size() == sizeof(float))
    return NumberIn<float>(content);
  if (tensor.type() == kDoubleType && content.size() == sizeof(double))
    return NumberIn<double>(content);
  return std::nullopt;
}

}  // namespace

bool EventFile::Poll(Sink sink) {
  const absl::StatusOr<Fd> file = OpenFile(path_, O_RDONLY | O_NONBLOCK);
  const Bytes size = file.ok() ? FileSize(*file).value_or(0) : 0;
  for (Bytes work = 0; offset_ < size;) {
    if (work >= kMostAtOnce) return true;
    const std::string header = ReadAt(*file, offset_, kLengthSize + kCheckSize).value_or("");
    // Nothing marks where a record starts, so there is no going on after a damaged length.
    if (std::ssize(header) < kLengthSize + kCheckSize || !PassesCheck(header)) break;
    const auto length = NumberIn<Bytes>(header);
    const Bytes start = offset_ + std::ssize(header);
    if (length < 0 || length > size - start - kCheckSize) break;
    offset_ = start + length + kCheckSize;
    work += KiB(1);
    if (length > kLargestEvent) continue;
    work += length;
    const std::string record = ReadAt(*file, start, length + kCheckSize).value_or("");
    tensorboard::Event event;
    if (std::ssize(record) < length + kCheckSize || !PassesCheck(record) ||
        !event.ParseFromString(std::string_view(record).substr(0, length))) {
      continue;
    }
    for (const tensorboard::Value& value : event.summary().values()) {
      if (const std::optional<double> scalar = ScalarOf(value))
        sink(event.step(), value.tag(), *scalar);
    }
  }
  return false;
}

}  // namespace trainshed::worker
