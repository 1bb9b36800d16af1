// The functions that start and end programs. The tracer follows a job into each new program, even
// through `env -i` or a LD_PRELOAD of the job's own, and says so where it cannot.
#include <alloca.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "worker/tracer/preload/journal.h"
#include "worker/tracer/preload/paths.h"
#include "worker/tracer/preload/table.h"
#include "worker/tracer/preload/wrap.h"

namespace trainshed::tracer {
namespace {

constexpr std::string_view kPreload = "LD_PRELOAD=";

// The name that this library was loaded by.
const char* library = nullptr;

[[gnu::constructor]] void FindLibrary() {
  if (Dl_info info{}; dladdr(static_cast<const void*>(&library), &info) != 0) {
    library = info.dli_fname;
  }
}

// False if there is no such file.
[[gnu::noinline]] bool InspectProgram(const char* path) {
  const RawFile program(AT_FDCWD, path, O_RDONLY | O_NONBLOCK);
  if (!program) return false;
  PathBuffer buffer;
  // Python runs ldconfig to look for libraries, and it writes nothing.
  if (EscapesTracer(program.Read(0, buffer)) && !LastPart(path).starts_with("ldconfig") &&
      Table()->untraced_since == 0) {
    Table()->untraced_since = FileClockNow();
  }
  return true;
}

[[gnu::noinline]] void FindAndInspectProgram(const char* name, bool searches) {
  const char* search_path = std::getenv("PATH");
  if (!searches || std::strchr(name, '/') != nullptr) {
    InspectProgram(name);
    return;
  }
  Text place;
  for (std::string_view rest = search_path == nullptr ? "/bin:/usr/bin" : search_path;
       !rest.empty();) {
    const std::string_view folder = Prefix(rest, rest.find(':'));
    rest.remove_prefix(std::min(folder.size() + 1, rest.size()));
    place.Cut(0);
    if (InspectProgram(place.Add(folder).Add("/").Add(name).c_str())) return;
  }
}

// `start` takes the environment to use.
template <typename Function>
int Start(const char* program, bool searches, char* const* environment, Function start) {
  if (Table() == nullptr || library == nullptr) return start(environment);
  FindAndInspectProgram(program, searches);
  size_t count = 0;
  std::string_view preload;
  bool has_table = false;
  for (; environment != nullptr && environment[count] != nullptr; ++count) {
    const std::string_view variable = environment[count];
    if (variable.starts_with(kPreload)) preload = variable;
    has_table = has_table || variable.starts_with(kTableVariable);
  }
  const bool has_library = preload.find(library) != std::string_view::npos;
  // Inside a container of the job's own, the library may be out of sight.
  if (struct stat info{}; (has_table && has_library) || !RawStat(AT_FDCWD, library, info)) {
    return start(environment);
  }
  Text table;
  Text libraries;
  table.Add(kTableVariable).Add("=").Add(TablePath());
  libraries.Add(preload.empty() ? kPreload : preload);
  if (!has_library) libraries.Add(preload.size() > kPreload.size() ? ":" : "").Add(library);
  auto* const mended = static_cast<const char**>(alloca((count + 3) * sizeof(char*)));
  const char** end = std::remove_copy(environment, environment + count, mended, preload.data());
  *end++ = libraries.c_str();
  if (!has_table) *end++ = table.c_str();
  *end = nullptr;
  return start(const_cast<char* const*>(mended));  // NOLINT(*-const-cast): as exec declares it.
}

}  // namespace

using Words = char* const*;

TRAINSHED_WRAP(int, execve, const char* path, Words words, Words environment) {
  return Start(path, false, environment,
               [&](Words used) { return next_execve(path, words, used); });
}

TRAINSHED_WRAP(int, execvpe, const char* name, Words words, Words environment) {
  return Start(name, true, environment,
               [&](Words used) { return next_execvpe(name, words, used); });
}

[[gnu::visibility("default")]] int Execv(const char* path, Words words) __asm__("execv");
int Execv(const char* path, Words words) { return Wrapped_execve(path, words, environ); }

[[gnu::visibility("default")]] int Execvp(const char* name, Words words) __asm__("execvp");
int Execvp(const char* name, Words words) { return Wrapped_execvpe(name, words, environ); }

TRAINSHED_WRAP(int, posix_spawn, pid_t* pid, const char* path, const void* actions,
               const void* attributes, Words words, Words environment) {
  return Start(path, false, environment, [&](Words used) {
    return next_posix_spawn(pid, path, actions, attributes, words, used);
  });
}

TRAINSHED_WRAP(int, posix_spawnp, pid_t* pid, const char* name, const void* actions,
               const void* attributes, Words words, Words environment) {
  return Start(name, true, environment, [&](Words used) {
    return next_posix_spawnp(pid, name, actions, attributes, words, used);
  });
}

// A signal handler may call this, where looking up the real one could wait for a lock for ever.
[[gnu::visibility("default"), noreturn]] void Exit(int status) __asm__("_exit");
void Exit(int status) {
  NoteExit(status);
  while (true) syscall(SYS_exit_group, status);
}

}  // namespace trainshed::tracer
