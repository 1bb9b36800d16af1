#include "worker/park/trial.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <numeric>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/home.h"
#include "base/park_protocol.h"
#include "base/spawn.h"
#include "base/status_macros.h"
#include "worker/guard/tally.h"
#include "worker/park/cuda_driver.h"
#include "worker/park/moves.h"

namespace trainshed::park {
namespace {

constexpr size_t kPatternWords = size_t{1} << 20;
constexpr unsigned kTrialLockMs = 10'000;
constexpr std::string_view kFilled = "filled";

std::string ReadLine(const Fd& pipe) {
  std::string line;
  for (char byte = 0; read(pipe.get(), &byte, 1) == 1 && byte != '\n';) line += byte;
  return line;
}

absl::Status Expect(std::string_view wanted, const Fd& from_subject) {
  const std::string line = ReadLine(from_subject);
  if (line == wanted) return absl::OkStatus();
  return absl::InternalError(line.empty() ? "the process died" : line);
}

}  // namespace

absl::Status RunTrial(const std::string& gpu, const Path& folder) {
  ASSIGN_OR_RETURN(const Path guard, InstalledLibrary(kGuardLibraryName));
  ASSIGN_OR_RETURN(const Path program, SiblingProgram(kProgram));
  RETURN_IF_ERROR(MakeFolders(folder));
  const worker::GuardLimits limits{.budget = GiB(1), .room = GiB(1), .ceiling = GiB(1)};
  ASSIGN_OR_RETURN(const auto tally, worker::GuardTally::Create(folder / "tally", {{gpu, limits}},
                                                                absl::ZeroDuration()));
  // The loader splits its list at spaces and colons, which the guard's own path may have.
  ASSIGN_OR_RETURN(const Fd library, OpenFile(guard, O_RDONLY));
  std::vector<std::string> variables = {
      absl::StrCat("LD_PRELOAD=/proc/", getpid(), "/fd/", library.get()),
      absl::StrCat(worker::GuardTally::kVariable, "=", (folder / "tally").native()),
      "CUDA_VISIBLE_DEVICES=" + gpu};
  for (std::string& variable : OwnEnvironment()) {
    if (!variable.starts_with("LD_PRELOAD=")) variables.push_back(std::move(variable));
  }
  ASSIGN_OR_RETURN(const Pipe input, MakePipe());
  ASSIGN_OR_RETURN(Pipe output, MakePipe());
  ASSIGN_OR_RETURN(const pid_t subject,
                   Spawn({program, kSubject},
                         {.input = input.reader.get(), .output = output.writer.get()}, variables));
  const absl::Cleanup end_subject = [subject] {
    kill(subject, SIGKILL);
    waitpid(subject, nullptr, 0);
  };
  output.writer.Close();
  RETURN_IF_ERROR(Expect(kFilled, output.reader));
  if (tally->Read(0).counted == 0) return absl::InternalError("the guard did not see its memory");
  if (FindCudaProcesses({subject}).empty()) {
    return absl::InternalError("the driver does not say what state the process is in");
  }
  RETURN_IF_ERROR(ParkProcesses({subject}, kTrialLockMs));
  // A worker freezes a job that is parked.
  kill(subject, SIGSTOP);
  waitpid(subject, nullptr, WUNTRACED);
  kill(subject, SIGCONT);
  RETURN_IF_ERROR(RestoreProcesses({subject}));
  RETURN_IF_ERROR(WriteAll(input.writer.get(), "\n"));
  return Expect(kDone, output.reader);
}

absl::Status BeSubject() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::vector<uint32_t> pattern(kPatternWords);
  std::iota(pattern.begin(), pattern.end(), 1);
  const size_t size = pattern.size() * sizeof pattern[0];
  CUdevice device = 0;
  CUcontext context = nullptr;
  CUdeviceptr address = 0;
  RETURN_IF_ERROR(CUDA(cuDeviceGet, &device, 0));
  RETURN_IF_ERROR(CUDA(cuDevicePrimaryCtxRetain, &context, device));
  RETURN_IF_ERROR(CUDA(cuCtxSetCurrent, context));
  RETURN_IF_ERROR(CUDA(cuMemAlloc_v2, &address, size));
  RETURN_IF_ERROR(CUDA(cuMemcpyHtoD_v2, address, pattern.data(), size));
  RETURN_IF_ERROR(WriteAll(STDOUT_FILENO, absl::StrCat(kFilled, "\n")));

  if (char go = 0; read(STDIN_FILENO, &go, 1) != 1) return absl::AbortedError("it was left alone");
  std::vector<uint32_t> found(pattern.size());
  RETURN_IF_ERROR(CUDA(cuMemcpyDtoH_v2, found.data(), address, size));
  if (found != pattern) return absl::DataLossError("its memory came back changed");
  return CUDA(cuMemAlloc_v2, &address, size);
}

}  // namespace trainshed::park
