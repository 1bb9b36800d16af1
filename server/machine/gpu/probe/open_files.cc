#include "server/machine/gpu/probe/open_files.h"

#include <sys/fsuid.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/process.h"

namespace trainshed::server {
namespace {

struct OpenFiles {
  struct Entry {
    std::string number;
    std::string target;
  };

  bool Has(std::string_view device) const {
    const std::string ending = absl::StrCat("/dev/", device);
    return std::ranges::any_of(entries,
                               [&](const Entry& entry) { return entry.target.ends_with(ending); });
  }

  std::vector<Entry> entries;
};

// Nothing if we may not look. A process that is gone has no files.
std::optional<OpenFiles> ListOpenFiles(const Path& process) {
  const absl::StatusOr<std::vector<std::string>> numbers = ListFolder(process / "fd");
  if (!numbers.ok()) return Exists(process) ? std::nullopt : std::optional(OpenFiles());
  OpenFiles files;
  for (const std::string& number : *numbers) {
    std::error_code error;
    files.entries.push_back(
        {number, std::filesystem::read_symlink(process / "fd" / number, error)});
    if (error == std::errc::permission_denied) return std::nullopt;
  }
  return files;
}

Bytes VideoMemory(const std::string& fdinfo) {
  // The second is the name that older kernels use.
  for (const std::string_view name : {"drm-resident-vram", "drm-memory-vram"}) {
    const std::optional<int64_t> number = FindNumber(fdinfo, name);
    if (!number) continue;
    const std::string_view value = FindField(fdinfo, name);
    if (value.ends_with("KiB")) return KiB(*number);
    return value.ends_with("MiB") ? MiB(*number) : *number;
  }
  return 0;
}

}  // namespace

std::optional<bool> HasDeviceOpen(const Path& proc, pid_t pid, std::string_view name) {
  const Path process = proc / absl::StrCat(pid);
  std::optional<OpenFiles> files = ListOpenFiles(process);
  // In a container root lacks CAP_SYS_PTRACE, and may look only as the process's own user. That
  // takes another thread, since a change of user would undo this one's PR_SET_PDEATHSIG.
  if (struct stat owner{}; !files && geteuid() == 0 && stat(process.c_str(), &owner) == 0) {
    std::thread([&] {
      setfsgid(owner.st_gid);
      setfsuid(owner.st_uid);
      files = ListOpenFiles(process);
    }).join();
  }
  return files ? std::optional(files->Has(name)) : std::nullopt;
}

std::vector<DrmClient> FindDrmClients(const Path& proc, std::string_view pci_address) {
  std::vector<DrmClient> clients;
  std::set<std::string> seen;
  for (const std::string& name : ListFolder(proc).value_or(std::vector<std::string>())) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(name, &pid)) continue;
    const OpenFiles files = ListOpenFiles(proc / name).value_or(OpenFiles());
    if (files.Has("kfd")) continue;
    for (const auto& [number, target] : files.entries) {
      if (!target.starts_with("/dev/dri/")) continue;
      Path path = proc / name / "fdinfo" / number;
      const std::string fdinfo = ReadFile(path).value_or("");
      if (FindField(fdinfo, "drm-pdev") == pci_address &&
          seen.emplace(FindField(fdinfo, "drm-client-id")).second) {
        clients.push_back({pid, std::move(path)});
      }
    }
  }
  return clients;
}

std::vector<ListedProcess> MeasureDrmClients(const std::vector<DrmClient>& clients) {
  std::vector<ListedProcess> processes;
  for (const DrmClient& client : clients) {
    const Bytes bytes = VideoMemory(ReadFile(client.fdinfo).value_or(""));
    if (bytes <= 0) continue;
    const auto known = std::ranges::find(processes, client.pid, &ListedProcess::pid);
    if (known == processes.end()) {
      processes.push_back({.pid = client.pid, .bytes = bytes, .local = true});
    } else {
      *known->bytes += bytes;
    }
  }
  return processes;
}

}  // namespace trainshed::server
