#include "worker/trainer/driven/link.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstdint>
#include <string>

#include "base/status_macros.h"
#include "base/units.h"
#include "worker/trainer/files/errors.h"

namespace trainshed::trainer {
namespace {

constexpr Bytes kLongestMessage = MiB(1);

// The other side has its own account of why it went away, so this is no failure of the trainer's.
absl::Status LinkClosed() { return absl::AbortedError("the driving program has gone"); }

absl::Status LinkError(int error) {
  if (error == EPIPE || error == ECONNRESET) return LinkClosed();
  return BadInput("--driven needs a socket as its standard input: ",
                  absl::ErrnoToStatus(error, "cannot use it").message());
}

}  // namespace

absl::Status Link::ReceiveBytes(std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = recv(socket_, bytes.data(), bytes.size(), MSG_WAITALL);
    if (count == 0) return LinkClosed();
    if (count < 0 && errno != EINTR) return LinkError(errno);
    if (count > 0) bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status Link::SendBytes(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return LinkError(errno);
    if (count > 0) bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<nlohmann::json> Link::Receive() const {
  uint32_t length = 0;
  RETURN_IF_ERROR(ReceiveBytes(std::as_writable_bytes(std::span(&length, 1))));
  if (length > kLongestMessage) return BadInput("a request has ", length, " bytes");
  std::string text(length, '\0');
  RETURN_IF_ERROR(ReceiveBytes(std::as_writable_bytes(std::span(text))));
  nlohmann::json message = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!message.is_object()) return BadInput("a request is not a JSON object");
  return message;
}

absl::Status Link::Send(const nlohmann::json& message) const {
  const std::string text = message.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const auto length = static_cast<uint32_t>(text.size());
  RETURN_IF_ERROR(SendBytes(std::as_bytes(std::span(&length, 1))));
  return SendBytes(std::as_bytes(std::span(text)));
}

}  // namespace trainshed::trainer
