#include "worker/tracer/preload/python.h"

#include <pthread.h>
#include <sys/prctl.h>

#include <csignal>

#include "worker/tracer/preload/table.h"
#include "worker/tracer/preload/wrap.h"

namespace trainshed::tracer {
namespace {

// All are in Python's stable interface.
template <typename Type>
Type* Find(const char* name) {
  return reinterpret_cast<Type*>(dlsym(RTLD_DEFAULT, name));
}

int (*add_pending_call)(int (*)(void*), void*) = nullptr;

// Python calls this on its main thread, once a signal has interrupted the wait for a lock.
int EndWaitIfFinished(void* /*unused*/) {
  void* modules = Find<void*(const char*)>("PySys_GetObject")("modules");
  void* threading = Find<void*(void*, const char*)>("PyDict_GetItemString")(modules, "threading");
  if (threading == nullptr) return 0;
  void* flag =
      Find<void*(void*, const char*)>("PyObject_GetAttrString")(threading, "_SHUTTING_DOWN");
  if (flag == nullptr || Find<int(void*)>("PyObject_IsTrue")(flag) != 1) {
    Find<void()>("PyErr_Clear")();
    return 0;
  }
  __atomic_add_fetch(&Table()->ended_waits, 1, __ATOMIC_RELAXED);
  // Python prints this as an ignored exception, and goes on with its exit.
  Find<void(void*, const char*)>("PyErr_SetString")(
      *Find<void*>("PyExc_SystemExit"), "Trainshed ended the wait for a leftover thread");
  return -1;
}

void OnSignal(int /*signal*/) {
  const KeepErrno keep;
  if (Find<int()>("Py_IsInitialized")() != 0) add_pending_call(EndWaitIfFinished, nullptr);
}

// Where Yama is on, as on Ubuntu, only a process's ancestors may look into it unless it names
// another. A fork does not inherit that.
void LetWorkerLook() {
  const KeepErrno keep;
  prctl(PR_SET_PTRACER, Table()->worker, 0, 0, 0);
}

}  // namespace

void WatchPython() {
  add_pending_call = Find<int(int (*)(void*), void*)>("Py_AddPendingCall");
  if (!IsPython()) {
    dlerror();  // The program must not find our failed lookup there.
    return;
  }
  struct sigaction action{};
  action.sa_handler = OnSignal;
  sigaction(SIGURG, &action, nullptr);
  LetWorkerLook();
  pthread_atfork(nullptr, nullptr, LetWorkerLook);
}

bool IsPython() { return add_pending_call != nullptr; }

}  // namespace trainshed::tracer
