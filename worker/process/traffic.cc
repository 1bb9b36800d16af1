#include "worker/process/traffic.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/file.h"

namespace trainshed::worker {
namespace {

// Loggers read /proc over and over, so a read that reaches no disk counts for little. One from a
// file server is of that kind too.
constexpr int kCachedReadDiscount = 64;

Bytes FileTraffic(pid_t pid) {
  const std::string io = ReadProcFile(pid, "io");
  const auto field = [&](std::string_view name) { return FindNumber(io, name).value_or(0); };
  return field("wchar") + field("read_bytes") + field("rchar") / kCachedReadDiscount;
}

std::set<uint64_t> SocketsOf(const std::vector<ProcessInfo>& processes) {
  std::set<uint64_t> inodes;
  for (const ProcessInfo& process : processes) {
    const Path folder = absl::StrCat("/proc/", process.id.pid, "/fd");
    for (const std::string& name : ListFolder(folder).value_or(std::vector<std::string>())) {
      // Unlike a stat, reading the link asks no file server.
      std::error_code ignored;
      const std::string target = std::filesystem::read_symlink(folder / name, ignored);
      if (target.starts_with("socket:[")) inodes.insert(std::stoull(target.substr(8)));
    }
  }
  return inodes;
}

template <typename Value>
Value Take(std::string_view bytes) {
  Value value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

Bytes TrafficOf(std::string_view attributes) {
  while (attributes.size() >= sizeof(rtattr)) {
    const auto attribute = Take<rtattr>(attributes);
    if (attribute.rta_len < sizeof attribute) break;
    if (attribute.rta_type == INET_DIAG_INFO) {
      const auto info = Take<tcp_info>(attributes.substr(sizeof attribute));
      return static_cast<Bytes>(info.tcpi_bytes_received + info.tcpi_bytes_acked);
    }
    attributes.remove_prefix(std::min<size_t>(RTA_ALIGN(attribute.rta_len), attributes.size()));
  }
  return 0;
}

// /proc does not count what send and recv move, but the kernel does for each connection.
void AskForConnections(uint8_t family, const std::set<uint64_t>& wanted,
                       std::map<uint64_t, Bytes>& traffic) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{.nlmsg_len = sizeof request,
             .nlmsg_type = SOCK_DIAG_BY_FAMILY,
             .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
            {.sdiag_family = family,
             .sdiag_protocol = IPPROTO_TCP,
             .idiag_ext = 1 << (INET_DIAG_INFO - 1),
             .idiag_states = ~0U}};
  const Fd link(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (send(link.get(), &request, sizeof request, 0) < 0) return;
  std::string buffer(KiB(32), '\0');
  for (ssize_t size = 0;
       (size = recv(link.get(), buffer.data(), buffer.size(), MSG_DONTWAIT)) > 0;) {
    for (std::string_view rest(buffer.data(), size); rest.size() >= sizeof(nlmsghdr);) {
      const auto header = Take<nlmsghdr>(rest);
      constexpr size_t kAttributesStart = sizeof header + sizeof(inet_diag_msg);
      if (header.nlmsg_type != SOCK_DIAG_BY_FAMILY || header.nlmsg_len < kAttributesStart ||
          header.nlmsg_len > rest.size())
        return;
      const uint64_t inode = Take<inet_diag_msg>(rest.substr(sizeof header)).idiag_inode;
      if (wanted.contains(inode)) {
        traffic[inode] =
            TrafficOf(rest.substr(kAttributesStart, header.nlmsg_len - kAttributesStart));
      }
      rest.remove_prefix(std::min<size_t>(NLMSG_ALIGN(header.nlmsg_len), rest.size()));
    }
  }
}

// Replaces `before` with `now`, and returns how much the counts have risen.
template <typename Key>
Bytes Advance(std::map<Key, Bytes>& before, std::map<Key, Bytes> now) {
  Bytes rise = 0;
  for (const auto& [key, count] : now) rise += std::max<Bytes>(0, count - before[key]);
  before = std::move(now);
  return rise;
}

}  // namespace

Bytes TrafficMeter::Sample(const std::vector<ProcessInfo>& processes) {
  std::map<ProcessId, Bytes> by_process;
  for (const ProcessInfo& process : processes) by_process[process.id] = FileTraffic(process.id.pid);
  std::map<uint64_t, Bytes> by_socket;
  if (const std::set<uint64_t> sockets = SocketsOf(processes); !sockets.empty()) {
    AskForConnections(AF_INET, sockets, by_socket);
    AskForConnections(AF_INET6, sockets, by_socket);
  }
  return Advance(by_process_, std::move(by_process)) + Advance(by_socket_, std::move(by_socket));
}

}  // namespace trainshed::worker
