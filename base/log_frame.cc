#include "base/log_frame.h"

#include <bit>
#include <cstring>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"

namespace trainshed {
namespace {

static_assert(std::endian::native == std::endian::little);

uint32_t CheckFor(Bytes offset) { return static_cast<uint32_t>(offset) ^ 0x7a5ed106U; }

}  // namespace

std::string EncodeFrame(const LogFrame& frame, Bytes offset) {
  CHECK_LE(std::ssize(frame.payload), kMaxFramePayload);
  const uint64_t header = static_cast<uint64_t>(frame.stream) | frame.payload.size() << 8 |
                          uint64_t{CheckFor(offset)} << 32;
  std::string bytes(kFrameHeaderSize, '\0');
  std::memcpy(bytes.data(), &header, sizeof header);
  return bytes.append(frame.payload);
}

absl::StatusOr<std::optional<LogFrame>> DecodeFrame(std::string_view bytes, Bytes offset) {
  if (std::ssize(bytes) < kFrameHeaderSize) return std::nullopt;
  uint64_t header = 0;
  std::memcpy(&header, bytes.data(), sizeof header);
  const auto size = static_cast<Bytes>(header >> 8 & 0xffffff);
  if (header >> 32 != CheckFor(offset) || size > kMaxFramePayload) {
    return absl::OutOfRangeError(absl::StrCat("no log entry starts at offset ", offset));
  }
  if (std::ssize(bytes) < kFrameHeaderSize + size) return std::nullopt;
  return LogFrame{static_cast<LogStream>(header & 0xff), bytes.substr(kFrameHeaderSize, size)};
}

Bytes ScanFrames(std::string_view bytes, Bytes offset,
                 absl::FunctionRef<void(Bytes, const LogFrame&)> visit) {
  const auto is_stream = [](char byte) {
    return byte >= static_cast<char>(LogStream::kStdout) &&
           byte <= static_cast<char>(LogStream::kObserved);
  };
  Bytes at = 0;
  while (at + kFrameHeaderSize <= std::ssize(bytes)) {
    // A header holds a check of its own offset, which is how one is found amid other bytes.
    const absl::StatusOr<std::optional<LogFrame>> frame =
        is_stream(bytes[at]) ? DecodeFrame(bytes.substr(at), offset + at)
                             : absl::OutOfRangeError("");
    if (frame.ok() && !frame->has_value()) break;
    if (frame.ok()) visit(offset + at, **frame);
    at += frame.ok() ? (*frame)->size() : 1;
  }
  return offset + at;
}

}  // namespace trainshed
