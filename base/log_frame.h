// The format of an attempt's log, the same in the worker's spool and on the server: a run of
// frames, each an 8-byte header and a payload. The header holds the stream (1 byte), the payload's
// size (3 bytes) and a check made from the frame's own offset (4 bytes), little-endian.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/units.h"

namespace trainshed {

// The numbers are those of trainshed.v1.LogStream.
enum class LogStream : uint8_t { kStdout = 1, kStderr, kNotice, kMetrics, kObserved };

inline constexpr Bytes kFrameHeaderSize = 8;
inline constexpr Bytes kMaxFramePayload = KiB(64);

struct LogFrame {
  LogStream stream;
  std::string_view payload;

  Bytes size() const { return kFrameHeaderSize + std::ssize(payload); }
};

// The bytes of a frame that is to start at `offset`.
std::string EncodeFrame(const LogFrame& frame, Bytes offset);

// The frame at the front of `bytes`, which were read at `offset`; nothing if they end before it
// does. OUT_OF_RANGE if no frame starts there.
absl::StatusOr<std::optional<LogFrame>> DecodeFrame(std::string_view bytes, Bytes offset);

// Calls `visit` with each whole frame of `bytes` and its offset, passing over anything else. The
// bytes were read at `offset`, where no frame need start. Returns the offset that it got to.
Bytes ScanFrames(std::string_view bytes, Bytes offset,
                 absl::FunctionRef<void(Bytes, const LogFrame&)> visit);

}  // namespace trainshed
