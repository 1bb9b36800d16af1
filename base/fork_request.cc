#include "base/fork_request.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace trainshed {
namespace {

using Descriptors = std::array<int, 3>;

// One byte, and room for the descriptors. It points into itself.
struct Envelope {
  Envelope() = default;
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Descriptors))> control{};
  char byte = 0;
  iovec data{.iov_base = &byte, .iov_len = 1};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

}  // namespace

absl::Status SendForkRequest(int socket, const ForkRequest& request) {
  Envelope envelope;
  const Descriptors descriptors = {request.input.get(), request.alive.get(), request.folder.get()};
  auto* header = reinterpret_cast<cmsghdr*>(envelope.control.data());
  *header = {
      .cmsg_len = CMSG_LEN(sizeof descriptors), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(header), descriptors.data(), sizeof descriptors);
  return sendmsg(socket, &envelope.message, MSG_NOSIGNAL) == 1 ? absl::OkStatus()
                                                               : ErrnoError("ask for a worker");
}

std::optional<ForkRequest> ReceiveForkRequest(int socket) {
  Envelope envelope;
  ssize_t size = 0;
  do {
    size = recvmsg(socket, &envelope.message, MSG_CMSG_CLOEXEC);
  } while (size < 0 && errno == EINTR);
  Descriptors descriptors{};
  const cmsghdr* header = size == 1 ? CMSG_FIRSTHDR(&envelope.message) : nullptr;
  if (header == nullptr || header->cmsg_len != CMSG_LEN(sizeof descriptors)) return std::nullopt;
  std::memcpy(descriptors.data(), CMSG_DATA(header), sizeof descriptors);
  return ForkRequest{Fd(descriptors[0]), Fd(descriptors[1]), Fd(descriptors[2])};
}

}  // namespace trainshed
