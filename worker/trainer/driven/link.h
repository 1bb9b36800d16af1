// The socket between the trainer and the program that drives it.
#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <span>

#include "absl/status/statusor.h"

namespace trainshed::trainer {

// A message is a JSON object after its length, as a 32-bit number in the machine's byte order.
// Arrays may follow it, with no lengths of their own. All calls block.
class Link {
 public:
  // Does not own `socket`.
  explicit Link(int socket) : socket_(socket) {}

  // Each call fails with ABORTED once the other side has closed the socket.
  absl::StatusOr<nlohmann::json> Receive() const;
  absl::Status ReceiveBytes(std::span<std::byte> bytes) const;

  absl::Status Send(const nlohmann::json& message) const;
  absl::Status SendBytes(std::span<const std::byte> bytes) const;

 private:
  int socket_;
};

}  // namespace trainshed::trainer
