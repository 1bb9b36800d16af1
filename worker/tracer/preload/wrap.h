// How the tracer stands in for a function of the C library.
#pragma once

#include <dlfcn.h>

#include <cerrno>

namespace trainshed::tracer {

// The function that would have been called. It is looked up on first use, since other libraries
// open files before this one's constructor has run.
template <typename Signature>
class Next;

template <typename Result, typename... Parameters>
class Next<Result(Parameters...)> {
 public:
  explicit constexpr Next(const char* name) : name_(name) {}

  Result operator()(Parameters... arguments) {
    void* found = __atomic_load_n(&function_, __ATOMIC_RELAXED);
    if (found == nullptr) {
      const int saved = errno;
      found = dlsym(RTLD_NEXT, name_);
      // Newer C libraries keep __xstat and its like only under their old versions.
      if (found == nullptr) found = dlvsym(RTLD_NEXT, name_, "GLIBC_2.2.5");
      if (found == nullptr) found = dlvsym(RTLD_NEXT, name_, "GLIBC_2.4");
      __atomic_store_n(&function_, found, __ATOMIC_RELAXED);
      errno = saved;
    }
    return reinterpret_cast<Result (*)(Parameters...)>(found)(arguments...);
  }

 private:
  const char* name_;
  void* function_ = nullptr;
};

// The tracer's own system calls must not change what the program finds in errno.
class KeepErrno {
 public:
  KeepErrno() = default;
  KeepErrno(const KeepErrno&) = delete;
  KeepErrno& operator=(const KeepErrno&) = delete;
  ~KeepErrno() { errno = saved_; }

 private:
  int saved_ = errno;
};

}  // namespace trainshed::tracer

// Defines the exported function `name`, and `next_name` for the real one. In C++ it has another
// name, since the C library's headers define some of these inline.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TRAINSHED_WRAP(Result, name, ...)                                           \
  static constinit Next<Result(__VA_ARGS__)> next_##name(#name);                    \
  [[gnu::visibility("default")]] Result Wrapped_##name(__VA_ARGS__) __asm__(#name); \
  Result Wrapped_##name(__VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)
