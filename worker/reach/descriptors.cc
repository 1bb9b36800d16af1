#include "worker/reach/descriptors.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "worker/process/process_tree.h"

namespace trainshed::worker {
namespace {

// Calls `visit` with the link in /proc of each descriptor, and with what it leads to.
void ForEachDescriptor(const ProcessInfo& process,
                       absl::FunctionRef<void(const Path&, const std::string&)> visit) {
  const Path folder = absl::StrCat("/proc/", process.id.pid, "/fd");
  for (const std::string& number : ListFolder(folder).value_or(std::vector<std::string>())) {
    std::error_code ignored;
    visit(folder / number, std::filesystem::read_symlink(folder / number, ignored));
  }
}

std::set<std::string> PathsOpenToWrite() {
  std::set<std::string> paths;
  ProcessTree tree;
  for (const ProcessInfo& process : tree.Refresh()) {
    ForEachDescriptor(process, [&](const Path& link, const std::string& target) {
      // The link's own mode says how the file was opened.
      struct stat info{};
      if (target.starts_with('/') && lstat(link.c_str(), &info) == 0 &&
          (info.st_mode & S_IWUSR) != 0)
        paths.insert(target);
    });
    const std::string maps = ReadProcFile(process.id.pid, "maps");
    for (const std::string_view line : absl::StrSplit(maps, '\n')) {
      const size_t path = line.find('/');
      if (path != std::string_view::npos && line.substr(line.find(' ')).starts_with(" rw-s"))
        paths.emplace(line.substr(path));
    }
  }
  return paths;
}

// The sockets that listen on the port at loopback or everywhere, named as descriptors' links do.
std::set<std::string> Listeners(int family, int port) {
  const std::string table =
      ReadFile(family == AF_INET ? "/proc/net/tcp" : "/proc/net/tcp6").value_or("");
  const std::string suffix = absl::StrFormat(":%04X", port);
  const std::string loopback = family == AF_INET ? "0100007F" : "00000000000000000000000001000000";
  std::set<std::string> sockets;
  for (const std::string_view line : absl::StrSplit(table, '\n')) {
    // The columns are numbered as in proc_net(5), and state 0A is listening.
    const std::vector<std::string_view> columns = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (columns.size() < 10 || columns[3] != "0A") continue;
    if (columns[1] == loopback + suffix ||
        columns[1] == std::string(loopback.size(), '0') + suffix) {
      sockets.insert(absl::StrCat("socket:[", columns[9], "]"));
    }
  }
  return sockets;
}

absl::StatusOr<Fd> ConnectToLoopback(int family, int port) {
  const uint16_t number = htons(static_cast<uint16_t>(port));
  const sockaddr_in v4{
      .sin_family = AF_INET, .sin_port = number, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const sockaddr_in6 v6{
      .sin6_family = AF_INET6, .sin6_port = number, .sin6_addr = in6addr_loopback};
  Fd connection(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int failed =
      family == AF_INET
          ? connect(connection.get(), reinterpret_cast<const sockaddr*>(&v4), sizeof v4)
          : connect(connection.get(), reinterpret_cast<const sockaddr*>(&v6), sizeof v6);
  if (failed != 0) return ErrnoError(absl::StrCat("connect to the job's port ", port));
  const int on = 1;
  setsockopt(connection.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return connection;
}

}  // namespace

v1::OpenFiles FindOpenFiles(const Areas& areas) {
  v1::OpenFiles open;
  for (const std::string& path : PathsOpenToWrite()) {
    // One of the job's folders may lie in another, and a client may ask by either.
    for (const v1::FileArea area :
         {v1::FILE_AREA_FOLDER, v1::FILE_AREA_OUTPUT, v1::FILE_AREA_CHECKPOINTS}) {
      const std::string& root = areas.RootOf(area);
      if (!(path + "/").starts_with(root + "/")) continue;
      v1::FileLocation& location = *open.add_files();
      location.set_area(area);
      location.set_path(path.substr(std::min(path.size(), root.size() + 1)));
    }
  }
  return open;
}

absl::StatusOr<Fd> ConnectToOwnPort(int port) {
  std::set<std::string> own;
  ProcessTree tree;
  for (const ProcessInfo& process : tree.Refresh()) {
    ForEachDescriptor(process, [&](const Path&, const std::string& target) { own.insert(target); });
  }
  bool is_anothers = false;
  for (const int family : {AF_INET, AF_INET6}) {
    const std::set<std::string> listeners = Listeners(family, port);
    if (listeners.empty()) continue;
    if (std::ranges::includes(own, listeners)) return ConnectToLoopback(family, port);
    is_anothers = true;
  }
  return absl::FailedPreconditionError(
      absl::StrCat("no process of the job listens on port ", port,
                   is_anothers ? ", which another program has taken" : ""));
}

}  // namespace trainshed::worker
