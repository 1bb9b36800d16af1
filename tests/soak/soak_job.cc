// A job of the soak. It takes the steps in SOAK_STEPS, and notes what it does in the history.
//
// usage: soak_job HISTORY KIND
// KIND only makes similar jobs alike: they share a learned budget, though their steps differ.
//
//   print=N       N numbered lines on stdout      sleep=MS
//   host=MIB      fill that much more memory      cuda=MIB, hip=MIB   allocate that much more
//   save          the next checkpoint             result              a file for `fetch`
//   daemon        leave a process behind          deaf                ignore SIGTERM
//   settings      read settings.json              best                write over its best model
//   crash, hang, exit=STATUS
//
// A step written as N@STEP is taken only in attempt N.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

namespace {

using std::string;
using std::to_string;

constexpr long kMiB = 1 << 20;

string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

long Number(const string& text) { return std::strtol(text.c_str(), nullptr, 10); }
string Field(const string& name, long value) { return ",\"" + name + "\":" + to_string(value); }

// 0 if there is no such file.
long ReadNumber(const string& path) {
  std::array<char, 32> text{};
  const int file = open(path.c_str(), O_RDONLY);
  const bool has_text = read(file, text.data(), text.size() - 1) > 0;
  close(file);
  return has_text ? Number(text.data()) : 0;
}

bool WriteAll(int fd, std::string_view data) {
  while (!data.empty()) {
    const ssize_t count = write(fd, data.data(), data.size());
    if (count < 0) return false;
    data.remove_prefix(count);
  }
  return true;
}

// Calls a function of a GPU's driver, and returns whether it succeeded.
template <typename... Arguments>
bool Call(const char* library, const char* name, Arguments... arguments) {
  void* driver = dlopen(library, RTLD_NOW);
  void* function = driver == nullptr ? nullptr : dlsym(driver, name);
  if (function == nullptr) std::abort();
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

bool AllocateWithCuda(long size) {
  const char* cuda = "libcuda.so.1";
  void* context = nullptr;
  void* address = nullptr;
  return Call(cuda, "cuInit", 0) && Call(cuda, "cuDevicePrimaryCtxRetain", &context, 0) &&
         Call(cuda, "cuCtxSetCurrent", context) && Call(cuda, "cuMemAlloc_v2", &address, size);
}

bool AllocateWithHip(long size) {
  void* address = nullptr;
  return Call("libamdhip64.so.6", "hipMalloc", &address, size);
}

class Job {
 public:
  explicit Job(const string& history) : history_(open(history.c_str(), O_WRONLY | O_APPEND)) {
    if (history_ < 0) std::abort();
    // Held until the attempt's last process is gone, by the kernel's word and not the server's.
    const int lock = open((history + ".locks/" + id_).c_str(), O_RDONLY | O_CREAT, 0600);
    const bool alone = flock(lock, LOCK_EX | LOCK_NB) == 0;
    saves_ = ReadNumber(checkpoint_);
    Note("start", Field("alone", alone ? 1 : 0) + Field("checkpoint", saves_));
  }

  void Take(string step) {
    if (const size_t at = step.find('@'); at != string::npos) {
      if (step.substr(0, at) != attempt_) return;
      step.erase(0, at + 1);
    }
    const size_t equals = step.find('=');
    const string verb = step.substr(0, equals);
    const long amount = equals == string::npos ? 0 : Number(step.substr(equals + 1));
    if (verb == "print") return Print(amount);
    if (verb == "sleep") return static_cast<void>(usleep(static_cast<useconds_t>(amount * 1000)));
    if (verb == "host") return FillHost(amount * kMiB);
    if (verb == "cuda") return FillGpu(amount * kMiB, "CUDA", AllocateWithCuda);
    if (verb == "hip") return FillGpu(amount * kMiB, "HIP", AllocateWithHip);
    if (verb == "save") return Save();
    if (verb == "result") return Write(Variable("TRAINSHED_OUTPUT_DIR") + "/result", id_);
    if (verb == "settings") return Note("settings", Field("value", ReadNumber("settings.json")));
    if (verb == "best") return OverwriteBest();
    if (verb == "daemon") return LeaveDaemon();
    if (verb == "deaf") return static_cast<void>(signal(SIGTERM, SIG_IGN));
    if (verb == "exit") Exit(static_cast<int>(amount));
    if (verb == "crash") Crash();
    if (verb == "hang") Hang();
    std::abort();
  }

  [[noreturn]] void Exit(int status, const char* why = "status") const {
    Note("exit", Field("status", status) + R"(,"why":")" + why + "\"");
    _exit(status);
  }

 private:
  // One write, so that the lines of all processes stand in the order in which they were written.
  void Note(const string& event, const string& fields = "") const {
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    const string line = R"({"by":"job","event":")" + event + R"(","time":)" +
                        to_string(now.count()) + R"(,"job":")" + id_ + R"(","attempt":)" +
                        attempt_ + fields + "}\n";
    if (!WriteAll(history_, line)) std::abort();
  }

  void Print(long count) {
    const string label = id_ + "." + attempt_ + " line ";
    string text;
    for (; count > 0; --count) text.append(label).append(to_string(lines_++)).push_back('\n');
    if (!WriteAll(STDOUT_FILENO, text)) Exit(1, "stdout");
    Note("printed", Field("lines", lines_));
  }

  void FillHost(long size) {
    Note("wants", Field("host", host_ += size));
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) std::abort();
    for (long at = 0; at < size; at += 4096) static_cast<volatile char*>(memory)[at] = 1;
  }

  void FillGpu(long size, const char* vendor, bool (*allocate)(long)) {
    Note("wants", Field("gpu", gpu_ += size));
    if (allocate(size)) return Note("holds", Field("gpu", gpu_));
    std::fprintf(stderr,
                 "torch.OutOfMemoryError: %s out of memory. Tried to allocate %ld.00 MiB.\n",
                 vendor, size / kMiB);
    Exit(1, "gpu");
  }

  void Write(const string& path, const string& text) const {
    const string partial = path + ".tmp";
    const int file = open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (file >= 0 && WriteAll(file, text) && close(file) == 0 &&
        rename(partial.c_str(), path.c_str()) == 0) {
      return;
    }
    const char* why = errno == ENOSPC ? "disk" : "file";
    std::perror(path.c_str());
    Exit(1, why);
  }

  void Save() {
    Write(checkpoint_, to_string(++saves_));
    Note("saved", Field("checkpoint", saves_));
  }

  void OverwriteBest() const {
    Write("best-" + id_, attempt_);
    Note("wrote");
  }

  void LeaveDaemon() const {
    if (fork() != 0) return;
    prctl(PR_SET_NAME, "soak_daemon");
    setsid();
    signal(SIGTERM, SIG_IGN);
    if (fork() != 0) _exit(0);
    while (true) {
      Note("daemon");
      usleep(100'000);
    }
  }

  [[noreturn]] void Crash() const {
    prctl(PR_SET_DUMPABLE, 0);  // No core file.
    Note("crash");
    raise(SIGSEGV);
    std::abort();
  }

  [[noreturn]] void Hang() const {
    Note("hang");
    while (true) pause();
  }

  const int history_;
  const string id_ = Variable("TRAINSHED_JOB_ID");
  const string attempt_ = Variable("TRAINSHED_ATTEMPT");
  const string checkpoint_ = Variable("TRAINSHED_CHECKPOINT_DIR") + "/saves";
  long saves_ = 0;
  long lines_ = 0;
  long host_ = 0;
  long gpu_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  Job job(argv[1]);
  string steps = Variable("SOAK_STEPS");
  for (char* step = std::strtok(steps.data(), " "); step; step = std::strtok(nullptr, " ")) {
    job.Take(step);
  }
  job.Exit(0);
}
