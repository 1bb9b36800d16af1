#include "server/machine/host_record.h"

#include <linux/magic.h>
#include <sys/utsname.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/home.h"
#include "base/process.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

bool IsOnLocalDisk(const Path& folder) {
  constexpr int64_t kXfs = 0x58465342;
  constexpr int64_t kZfs = 0x2fc12fc1;
  static constexpr auto kLocal =
      std::to_array<int64_t>({EXT4_SUPER_MAGIC, BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC, TMPFS_MAGIC,
                              OVERLAYFS_SUPER_MAGIC, kXfs, kZfs});
  struct statfs info{};
  return statfs(folder.c_str(), &info) == 0 && std::ranges::count(kLocal, info.f_type) > 0;
}

std::string DescribeThisHost(const Layout& layout) {
  utsname names{};
  uname(&names);
  // Two machines may have one name. The ID itself is not meant to be shown.
  const std::string machine = Digest(ReadFile("/etc/machine-id").value_or("")).substr(0, 16);
  return absl::StrCat("name ", names.nodename, "\nmachine ", machine, "\ndisk ",
                      IsOnLocalDisk(layout.home) ? "local" : "shared", "\n");
}

}  // namespace

absl::Status CheckHost(const Layout& layout, bool deliberate) {
  const std::string recorded = ReadFile(layout.host()).value_or("");
  const std::string own = DescribeThisHost(layout);
  const auto agree = [&](std::string_view field) {
    return FindField(recorded, field) == FindField(own, field);
  };
  if (recorded.empty() || (agree("name") && agree("machine"))) return absl::OkStatus();
  if (deliberate && agree("disk") && FindField(own, "disk") == "local") return absl::OkStatus();
  const auto attempts = std::ranges::count_if(
      ListFolder(layout.spools()).value_or(std::vector<std::string>()),
      [](const std::string& name) { return ParseWorkerId(name).has_value(); });
  // A server that has stopped has removed its socket.
  if (attempts == 0 && !Exists(ServerSocket(layout.home))) return absl::OkStatus();
  const std::string name = Printable(FindField(recorded, "name"));
  return absl::FailedPreconditionError(
      absl::StrCat(Printable(layout.home.native()), " is in use on the host ", name, ", which has ",
                   attempts == 0 ? "a server" : Count(attempts, "running job"),
                   "; work there, or give this host a TRAINSHED_HOME of its own. If ", name,
                   " is gone for good, remove ", Printable(layout.host().native())));
}

absl::Status RecordHost(const Layout& layout) {
  const std::string own = DescribeThisHost(layout);
  return ReadFile(layout.host()).value_or("") == own ? absl::OkStatus()
                                                     : ReplaceFile(layout.host(), own);
}

}  // namespace trainshed::server
