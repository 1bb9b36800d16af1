// One message of each kind, and the form of the tables.
#include "worker/diagnosis/rules.h"

#include <array>
#include <set>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "re2/re2.h"
#include "tests/worker/diagnosis/replay.h"
#include "worker/diagnosis/pattern_set.h"

namespace trainshed::worker {
namespace {

using enum Cause;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

struct Example {
  Cause cause;
  std::string_view line;
  // Part of the summary.
  std::string_view says;
};

constexpr auto kExamples = std::to_array<Example>({
    {kTransientIo, "urllib.error.HTTPError: HTTP Error 503: Service Unavailable", "503"},
    {kTransientIo, "httpx.HTTPStatusError: Client error '429 Too Many Requests' for url", "429"},
    {kTransientIo, "requests.exceptions.ReadTimeout: Read timed out. (read timeout=10)",
     "timed out"},
    {kTransientIo, "ConnectionResetError: [Errno 104] Connection reset by peer", "reset"},
    {kTransientIo, "OSError: [Errno 116] Stale file handle", "network file system"},
    {kTransientIo,
     "RuntimeError: could not unlink the shared memory file /torch_1_2 : No such file or directory "
     "(2)",
     "removed"},
    {kTransientIo,
     "RuntimeError: unable to open shared memory object </torch_1_2> in read-write mode: No such "
     "file or directory (2)",
     "removed"},
    {kUserError, "urllib.error.HTTPError: HTTP Error 404: Not Found", "404"},
    {kUserError, "train.sh: line 2: $'\\r': command not found", "CRLF"},
    {kUserError, "/usr/bin/env: 'python\\r': No such file or directory", "CRLF"},
    {kUserError, "python: can't open file '/w/x.py\\r': [Errno 2] No such file", "CRLF"},
    {kUserError, "run.sh: line 1: set: pipefail\r: invalid option name", "CRLF"},
    {kUserError, "run.sh: 1: set: Illegal option -\r", "CRLF"},
    {kUserError, "EOFError: EOF when reading a line", "typed input"},
    {kUserError, "bdb.BdbQuit", "debugger"},
    {kUserError, "KeyError: 'HF_TOKEN'", "token"},
    {kUserError, "OSError: [Errno 24] Too many open files: 'a.png'", "file descriptors"},
    {kUserError, "RuntimeError: received 0 items of ancdata", "file descriptors"},
    {kUserError, "wandb.errors.UsageError: api_key not configured (no-tty)", "token"},
    {kUserError, "OSError: [Errno 98] Address already in use", "port"},
    {kMissingDependency, "main.c:5:10: fatal error: Python.h: No such file or directory",
     "Python.h"},
    {kMissingDependency, "a.cu:1:10: fatal error: cuda_fp8.h: No such file or directory",
     "cuda_fp8.h"},
    {kMissingDependency, "RuntimeError: Failed to find C compiler. Please specify via CC",
     "compiler"},
    {kDriverMismatch, "ValueError: Invalid CUDA 'device=0' requested.", "does not see"},

    {kShmExhausted, "RuntimeError: DataLoader worker (pid 41) is killed by signal: Bus error.",
     "data loader"},
    {kShmExhausted, "OSError: [Errno 28] No space left on device: '/dev/shm/cache'", "/dev/shm"},
    {kShmExhausted, "NCCL WARN Error: failed to extend /dev/shm/nccl-Qx to 4096 bytes", "NCCL"},

    {kDiskFull, "OSError: [Errno 28] No space left on device: 'runs/last.pt'", "runs/last.pt"},
    {kDiskFull, "cp: error writing 'a': Disk quota exceeded", "quota"},
    {kDiskFull, "sqlite3.OperationalError: database or disk is full", "could not be written"},
    {kDiskFull, "OSError: 80000 requested and 4064 written", "cut short"},
    {kDiskFull, "ResourceExhaustedError: logs/events.out; errno 28", "logs/events.out"},
    {kDiskFull, "RuntimeError: basic_ios::clear: iostream error", "most likely"},

    {kHostOom, "MemoryError", "host memory"},
    {kHostOom, "_ArrayMemoryError: Unable to allocate 74.5 GiB for an array", "74.5 GiB"},
    {kHostOom, "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8589934592 bytes",
     "8 GiB"},
    {kHostOom, "OOM when allocating tensor with shape[9] on /device:CPU:0 by allocator cpu",
     "host"},
    {kHostOom, "could not allocate pinned host memory of size: 4096", "pinned"},
    {kHostOom, "OSError: [Errno 12] Cannot allocate memory", "host memory"},
    {kHostOom, "memory allocation of 3221225472 bytes failed", "3 GiB"},
    {kHostOom, "Error: cannot allocate vector of size 7.5 Gb", "7.5 GiB"},
    {kHostOom, "fatal error: runtime: out of memory", "host memory"},
    {kHostOom, "ERROR: LoadError: OutOfMemoryError()", "host memory"},
    {kHostOom, "Exception in thread \"main\" java.lang.OutOfMemoryError: Java heap space", "heap"},
    {kHostOom, "slurmstepd: error: Detected 1 oom-kill event(s)", "killed"},
    {kHostOom, "The exit codes of the workers are {SIGKILL(-9)}", "helper"},
    {kHostOom, "W alloc.cc:9] Allocation of 2147483648 exceeds 10% of free system memory.",
     "2 GiB"},
    {kHostOom, "sort: out of memory", "host memory"},

    {kDeviceOom,
     "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB. GPU 0 has a total "
     "capacity of 15.50 GiB of which 812.00 MiB is free.",
     "allocating 3 GiB, with 812 MiB free on a device of 15.5 GiB"},
    {kDeviceOom,
     "ValueError: Free memory on device (20.5/79.2 GiB) on startup is less than desired GPU memory "
     "utilization (0.9, 71.3 GiB).",
     "vLLM"},
    {kDeviceOom, "failed to allocate 1.5G (1610612736 bytes) from device: HIP_ERROR_OutOfMemory",
     "1.5 GiB"},
    {kDeviceOom,
     "OOM when allocating tensor with shape[8,512] and type half by allocator GPU_0_bfc",
     "[8,512]"},
    {kDeviceOom, "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1048576 bytes.",
     "1 MiB"},
    {kDeviceOom, "MemoryError: std::bad_alloc: out_of_memory: CUDA error at pool.hpp", "GPU"},
    {kDeviceOom, "Failed to allocate scratch memory - Requested memory size (1073741824)", "1 GiB"},
    {kDeviceOom, "RuntimeError: No executable batch size found, reached zero.", "does not fit"},
    {kDeviceOom, "Check failed: block Unable to allocate GPU memory", "GPU ran out"},
    {kDeviceOom, "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "ALLOC_FAILED"},
    {kDeviceOom, "Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR", "could not start"},
    {kDeviceOom, "ResourceExhaustedError: Graph execution error", "GPU ran out"},

    {kUserError, "loss.cu:9: nll: block: [0,0,0], thread: [3,0,0] Assertion `t < n` failed.",
     "`t < n`"},
    {kUserError, "RuntimeError: CUDA error: device-side assert triggered", "bad input"},
    {kUserError, "RuntimeError: CUDA error: invalid device ordinal", "does not have"},
    {kUserError, "trainshed: memory is refused on a GPU that was not given to this job; leave it",
     "was not given"},

    {kDeviceFault, "RuntimeError: CUDA error: uncorrectable NVLink error detected", "hardware"},
    {kDeviceFault, "Memory access fault by GPU node-2 on address 0x10. Reason: Page not present.",
     "Page not present"},
    {kDeviceFault, "CUDA error: the launch timed out and was terminated", "hung"},
    {kDeviceFault, "HIP error: an illegal memory access was encountered", "illegal memory access"},
    {kDeviceFault, "F dnn.cc:7] Check failed: ok CUDNN_STATUS_EXECUTION_FAILED",
     "EXECUTION_FAILED"},

    {kDriverMismatch, "CUDA driver version is insufficient for CUDA runtime version", "too old"},
    {kDriverMismatch, "Failed to initialize NVML: Driver/library version mismatch",
     "kernel module"},
    {kDriverMismatch, "Loaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.3.0.",
     "(9.1.0) is not the one that the framework was built for (9.3.0)"},
    {kDriverMismatch, "CUDAMismatchException: Installed CUDA version 11.2 does not match", "11.2"},
    {kDriverMismatch, "RuntimeError: No HIP GPUs are available", "no GPU"},
    {kDriverMismatch, "FAILED_PRECONDITION: DNN library initialization failed.", "cuDNN"},

    {kKernelUnavailable, "CUDA error: no kernel image is available for execution", "architecture"},
    {kKernelUnavailable, "RuntimeError: GET was unable to find an engine to execute this", "shape"},
    {kKernelUnavailable, "RuntimeError: \"erfinv_cuda\" not implemented for 'BFloat16'",
     "erfinv_cuda"},
    {kKernelUnavailable, "RuntimeError: FlashAttention only supports Ampere GPUs", "Ampere"},
    {kKernelUnavailable, "RuntimeError: miopenStatusInternalError", "MIOpen"},
    {kKernelUnavailable, "sm_120 is not compatible with the current PyTorch installation",
     "PyTorch"},

    {kDevicePlacement, "Cannot assign a device for operation table/read: none", "(table/read)"},
    {kDevicePlacement,
     "Expected all tensors to be on the same device, but found at least two devices, cpu and "
     "cuda:1!",
     "cpu and cuda:1"},
    {kDevicePlacement, "TypeError: can't convert cuda:0 device type tensor to numpy.", "numpy"},

    {kCollectiveFailure,
     "Watchdog caught collective operation timeout: WorkNCCL(OpType=BROADCAST, Timeout(ms)=600000)",
     "(BROADCAST) timed out after 10m"},
    {kCollectiveFailure, "RuntimeError: [gloo/tcp/pair.cc:5] Connection closed by peer", "peer"},
    {kCollectiveFailure, "torch.distributed.DistStoreError: 1/2 clients joined", "1/2"},

    {kUserError, "RuntimeError: CUDA error: invalid configuration argument", "refused"},
    {kDriverMismatch, "gpuinit: driver 470 has a version that is incompatible with us", "driver"},
    {kKernelUnavailable, "RuntimeError: sparse fft is not supported on this ROCm build", "fft"},
    {kDevicePlacement, "RuntimeError: boxes and scores are on different devices", "boxes"},
    {kCollectiveFailure, "EngineError: all_gather of shard 3 timed out", "all_gather"},
    {kDeviceFault, "RuntimeError: cusparse runtime error: something new", "something new"},

    {kMissingDependency, "cannot run 'pyhton': No such file or directory", "pyhton"},
    {kUserError, "cannot run './train.py': Permission denied", "Permission denied"},
    {kMissingDependency, "run.sh: line 3: ffmpeg: command not found", "ffmpeg"},
    {kUserError, "python: can't open file 'tran.py': [Errno 2] No such file or directory",
     "tran.py"},
    {kMissingDependency, "libgomp.so.1: cannot allocate memory in static TLS block", "libgomp"},
    {kMissingDependency, "ImportError: libGL.so.1: cannot open shared object file", "libGL.so.1"},
    {kMissingDependency, "ModuleNotFoundError: No module named 'timm.data'", "named timm.data"},
    {kMissingDependency, "libc.so.6: version `GLIBC_2.34' not found", "GLIBC_2.34"},
    {kMissingDependency, "AssertionError: Torch not compiled with CUDA enabled", "lacks"},
    {kMissingDependency, "RuntimeError: Ninja is required to load C++ extensions", "Ninja"},
    {kMissingDependency, "Error in library(torch) : there is no package called 'torch'", "torch"},
    {kUserError, "ImportError: cannot import name 'a' (most likely due to a circular import)",
     "each other"},
    {kMissingDependency, "ImportError: cannot import name 'AdamW' from 'transformers'", "AdamW"},
    {kMissingDependency, "RuntimeError: Error building extension 'fused_adam'", "fused_adam"},
    {kMissingDependency, "ValueError: This needs sentencepiece to be installed", "sentencepiece"},

    {kNativeCrash, "F plugin.cc:4] Check failed: rank == 4", "`rank == 4`"},
    {kNativeCrash, "trainer: grid.c:8: step: Assertion `n > 0' failed.", "`n > 0`"},
    {kNativeCrash, "free(): invalid next size (fast)", "corrupted"},
    {kNativeCrash, "F0102 10:00:00.1 77 graph.cc:31] cycle in graph", "cycle in graph"},
    {kNativeCrash, "failed (exitcode: -11) local_rank: 1", "SIGSEGV"},
    {kNativeCrash, "run.sh: line 2: 91 Bus error   (core dumped) ./train", "SIGBUS"},
    {kKilled, "[launch.py] ['python', 'train.py'] exits with return code = -9", "SIGKILL"},
    {kKilled, "KeyboardInterrupt", "interrupted"},

    {kUserError, "thread 'main' panicked at src/main.rs:4:5:", "src/main.rs:4:5"},
    {kUserError, "panic: runtime error: index out of range [5]", "index out of range"},
    {kUserError, "Exception in thread \"main\" java.io.IOException: bad row", "bad row"},
    {kUserError, "train.py: error: unrecognized arguments: --rl", "--rl"},

    {kUserError, "OSError: [Errno 28] inotify watch limit reached", "inotify"},
    {kHostOom, "MemoryError:", "host memory"},
    {kHostOom, "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 1048576 bytes.",
     "1 MiB"},
    {kHostOom, "I shuffle.cc:1] Filling up shuffle buffer (this may take a while): 5 of 90",
     "shuffle"},
    {kDeviceOom, "F mem.cpp:5] Check failed: error == cudaSuccess (2 vs. 0)  out of memory", "GPU"},
    {kDeviceOom, "MemoryError: Error allocating 4096 bytes of device memory", "4 KiB"},
    {kDeviceFault, "Check failed: error == cudaSuccess (74 vs. 0) misaligned address",
     ": error == cudaSuccess (74 vs. 0)"},
    {kCollectiveFailure, R"("message": "RendezvousClosedError: gone. See above.")",
     ": RendezvousClosedError: gone."},
    {kKernelUnavailable, "MIOpen(HIP): Error [Compile] conv.cpp returns -1", "MIOpen"},
    {kUserError, "RuntimeError: \"nll_loss_forward\" not implemented for 'Float'",
     "wrong argument"},
    {kUserError, "RuntimeError: Assertion `label < classes' failed.", "`label < classes`"},
    {kKernelUnavailable, "MIOpen Error: No suitable solver for 7x7", "shape"},
    {kKernelUnavailable, "ValueError: fp8 attention is unsupported on this GPU", "fp8"},
    {kKernelUnavailable, "AssertionError: the fused kernel requires capability >= 9", "fused"},
    {kCollectiveFailure, "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory",
     "lock memory"},
    {kCollectiveFailure, "RuntimeError: ncclGroupEnd() failed", "ncclGroupEnd"},
    {kCollectiveFailure, "F client.cc:8] Coordination service reported an error", "Coordination"},
    {kCollectiveFailure, "*** An error occurred in MPI_Allreduce", "MPI_Allreduce"},
    {kMissingDependency, "AssertionError: libcuda.so cannot found!", "libcuda.so"},
    {kMissingDependency, "UnknownError: JIT compilation failed.", "JIT"},
    {kShmExhausted, "RuntimeError: unable to open shared memory object </pool>", "/dev/shm"},
    {kDiskFull, "CacheError: insufficient storage space for shard 4", "shard 4"},
    {kDeviceOom, "PlanError: the weights do not fit in GPU memory", "weights"},
    {kMissingDependency, "RuntimeError: could not locate the espeak library", "espeak"},
    {kNativeCrash, "XlaRuntimeError: INTERNAL: RET_CHECK failure (hlo.cc:4) ok", "RET_CHECK"},

    {kNativeCrash, "  what():  vector::reserve", "vector::reserve"},
    {kNativeCrash, "terminate called without an active exception", "terminate called"},
    {kNativeCrash, "ProcessExitedException: process 1 terminated with signal SIGABRT", "SIGABRT"},
    {kKilled, "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly", "without a word"},
    {kKilled, "Killed", "SIGKILL"},
    {kUserError, "BrokenPipeError: [Errno 32] Broken pipe", "Broken pipe"},

    {kUserError, "trainshed-trainer: user_error: the loss became NaN or infinite at step 7",
     "step 7"},
    {kUserError, "trainshed-trainer: user_error: x.npy is cut short", "x.npy"},
    {kUserError, "trainshed-trainer: unsupported: Lambda is not supported", "Lambda"},
    {kDiskFull, "trainshed-trainer: disk_full: a working copy of x.npz takes 9 GiB", "9 GiB"},
    {kHostOom, "trainshed-trainer: host_oom: one example at a time needs 2 GiB", "2 GiB"},
    {kDeviceOom, "trainshed-trainer: device_oom: one example at a time needs 3 GiB", "3 GiB"},
    {kKernelUnavailable, "trainshed-trainer: kernel_unavailable: no code for gfx803", "gfx803"},
    {kDriverMismatch, "trainshed-trainer: driver_mismatch: the driver is too old", "too old"},
    {kMissingDependency, "trainshed-trainer: missing_dependency: there is no cuBLAS", "cuBLAS"},
    {kDeviceFault, "trainshed-trainer: device_fault: a launch failed", "launch"},
    {kNativeCrash, "trainshed-trainer: native_crash: a product failed", "product"},
});

TEST(RulesTest, EachKindOfMessageNamesItsCause) {
  for (const Example& example : kExamples) {
    SCOPED_TRACE(example.line);
    const Diagnosis diagnosis = Replay(example.line);
    EXPECT_EQ(CauseName(diagnosis.cause), CauseName(example.cause));
    EXPECT_THAT(diagnosis.summary, HasSubstr(example.says));
    EXPECT_THAT(diagnosis.summary, EndsWith("."));
    EXPECT_THAT(diagnosis.summary, Not(HasSubstr("?")));
    EXPECT_THAT(diagnosis.advice, EndsWith("."));
  }
}

TEST(RulesTest, EveryRuleThatDecidesHasAnExample) {
  std::set<const Rule*> matched;
  OutputScanner scanner(kWorkdir, {});
  for (const Example& example : kExamples) {
    scanner.Feed(LogStream::kStderr, absl::StrCat(example.line, "\n"));
  }
  for (const RuleMatch& match : std::move(scanner).Finish().matches) matched.insert(match.rule);
  for (const Rule* rule : AllRules()) {
    EXPECT_TRUE(rule->rank <= Rank::kOmen || matched.contains(rule)) << rule->pattern;
  }
}

TEST(RulesTest, HarmlessLinesExplainNothing) {
  for (const std::string_view line : {
           "E cuda_fft.cc:1] Unable to register cuFFT factory: already registered",
           "W loader.cc:2] Could not load dynamic library 'libx.so'; dlerror: libx.so: cannot open "
           "shared object file",
           "E driver.cc:3] failed call to cuInit: CUDA_ERROR_NO_DEVICE",
           "W bfc.cc:4] Allocator (GPU_0_bfc) ran out of memory trying to allocate 1GiB. The "
           "caller "
           "indicates that this is not a failure",
           "INFO:jax: Unable to initialize backend 'cuda': none found",
           "NCCL INFO NET/Plugin : libnccl-net.so: cannot open shared object file",
           "Epoch 3: loss 0.1, error rate 2%, GPU memory 3 GiB, 4 workers, shared memory on",
       }) {
    const Diagnosis diagnosis = Replay(line, Exit(3));
    EXPECT_EQ(diagnosis.cause, kUserError) << line;
    EXPECT_THAT(diagnosis.summary, HasSubstr("status 3")) << line;
  }
}

TEST(RulesTest, EveryPatternCompilesAndCanBeScreenedFor) {
  for (const Rule* rule : AllRules()) {
    SCOPED_TRACE(rule->pattern);
    EXPECT_TRUE(RE2(rule->pattern, RE2::Latin1).ok());
    for (const std::string& keyword : Keywords(rule->pattern)) {
      EXPECT_GE(keyword.size(), PatternSet::kShortestKeyword) << keyword;
    }
    EXPECT_EQ(rule->summary.empty(), rule->rank <= Rank::kDetail);
  }
}

TEST(PatternSetTest, KeywordsAreWhatEveryMatchMustHold) {
  EXPECT_THAT(Keywords(R"(out of (?:a|b) memory\.x|colou?r of it)"),
              ElementsAre(" memory.x", "r of it"));
  EXPECT_THAT(Keywords(R"([|(]abcd\d{1,2}x|(a[)]b(c))efgh+i)"), ElementsAre("abcd", "efgh"));
}

TEST(PatternSetTest, NeedsTheWholePatternInAnyCase) {
  PatternSet patterns({R"(disk \d+ failed)", "failed|gave up"});
  EXPECT_THAT(patterns.Match("DISK 3 FAILED"), ElementsAre(0, 1));
  EXPECT_THAT(patterns.Match("disk three failed"), ElementsAre(1));
  EXPECT_THAT(patterns.Match("ailed"), ElementsAre());
}

}  // namespace
}  // namespace trainshed::worker
