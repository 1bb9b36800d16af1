// Running out of something: device memory, host memory, shared memory or disk.
#include <array>

#include "worker/diagnosis/rules.h"

namespace trainshed::worker {
namespace {

using enum Cause;
using enum Rank;

constexpr std::string_view kDeviceFull =
    "The GPU ran out of memory[ allocating {asked}][ for a tensor of shape {shape}]"
    "[, with {free} free][ on a device of {total}]";
constexpr std::string_view kHostFull = "The job ran out of host memory[ allocating {asked}]";
constexpr std::string_view kShmFull = "Shared memory (/dev/shm) ran out[ allocating {asked}]";
constexpr std::string_view kLibraryStarved =
    "A GPU library could not start, most likely for lack of device memory: {message}";

constexpr auto kResourceRules = std::to_array<Rule>({
    // The numbers, which often stand on other lines than the failure.
    {kNone, kDetail,
     R"((?:tried|trying|attempting|failed|unable) to allocate (?:request for )?)"
     R"((?<asked>\d[\d.]* ?\w*)|Requested memory size \((?<asked>\d+))"
     R"(|Failed to (?:CUDA|HIP) calloc (?<asked>\d+))"
     R"(|(?:Out of memory|Error) allocating (?<asked>[\d,]+ bytes))"
     R"(|allocate memory (?:of )?(?<asked>\d+ bytes))"
     R"(|allocate memory for requested buffer of size (?<asked>\d+))"},
    {kNone, kDetail,
     R"(total capac[a-z]+ of (?<total>[\d.]+ \w+)|(?<total>[\d.]+ \w+) total capacity)"
     R"(|(?:^|\] )Limit: +(?<total>\d[\d.]*\w*)\s*$)"},
    {kNone, kDetail, R"(of which (?<free>[\d.]+ \w+) is free|; (?<free>[\d.]+ \w+) free[;)])"},
    {kNone, kDetail, R"((?<cached>[\d.]+ \w+) is reserved by PyTorch but unallocated)"},
    {kNone, kDetail, R"(That was not possible\. There are (?<free>[\d.]+\w+) free)"},
    {kNone, kDetail, R"(OOM when allocating tensor (?:with|of) shape ?(?<shape>\[[\d, ]*\]))"},
    // `upload` marks an allocation made to receive a copy from the host.
    {kNone, kDetail, R"(Dst tensor is not (?<upload>initialized))"},

    // Shared memory. Its errors are worded as those of a disk or of host memory, so they rank
    // higher.
    {kShmExhausted, kRoot,
     R"(insufficient shared memory|out of shared memory\.|is killed by signal: Bus error)"
     R"(|Unexpected bus error encountered in (?:DataLoader )?worker)",
     "A data loader's worker ran out of shared memory (/dev/shm)"},
    {kShmExhausted, kRoot,
     R"(unable to (?:write to|resize) file <(?:/torch_|filename not))"
     R"(|unable to allocate shared memory|unable to mmap \d+ bytes from file </torch_)"
     R"(|/dev/shm.*No space left|No space left on device.*(?:/dev/shm|/psm_|shared memory))"
     R"(|not enough space.*/dev/shm|shared memory.*No space left)"
     R"(|not enough (?:space in )?shared memory(?: space|\s*$))"
     R"(|/dev/shm.* (?:is full|too small|insufficient)|exceeds /dev/shm size)"
     R"(|_new_shared.*No space|(?:shm_open|shmget|sem_open).*No space|/torch_\d+_\d+.*No space)",
     kShmFull},
    {kShmExhausted, kRoot,
     R"(Error while (?:creating|attaching to) shared memory segment|failed to extend /dev/shm)"
     R"(|NCCL WARN.*posix_fallocate failed|shm\w*\.(?:h|cc):\d+ NCCL WARN.*No space left)",
     "NCCL could not get the shared memory (/dev/shm) that it needs between processes"},

    {kShmExhausted, kOmen,
     R"(/multiprocessing/(?:synchronize|heap|shared_memory|reductions)\.py)"
     R"(|_multiprocessing\.SemLock|\b_new_shared|\b_share_f(?:d|ilename)_)"
     R"(|\b_new_using_f)",
     kShmFull},

    // Limits that are reported in the words of a full disk or a full GPU.
    {kUserError, kRoot,
     R"(inotify (?:watch|instance) limit reached|shared memory object.*Too many open files)"
     R"(|Resource[ _]?exhausted.*(?:Too many open files|message larger than max|\b429\b))",
     "The job reached a limit other than memory or disk space: {message}"},

    // Disks.
    {kDiskFull, kCause,
     R"(No space left on (?:device|disk)(?:: '(?<file>[^']+)')?|\bENOSPC\b)"
     R"(|\berrno\W{1,3}28\b(?:.*device: '(?<file>[^']+)')?|\bos error 28\b)",
     "The disk is full[, so {file} could not be written]"},
    {kDiskFull, kCause, R"(Disk quota exceeded|\bEDQUOT\b|\berrno\W{1,3}122\b|\bos error 122\b)",
     "The disk quota is used up"},
    {kDiskFull, kCause,
     R"(database or disk is full|Not enough (?:free )?(?:disk space|space on the disk))"
     R"(|(?:Errno 27\]|write error:) File too large|File size limit exceeded)"
     R"(|insufficient disk space|out of disk space|\bStorageFull\b|OutOfDiskError)"
     R"(|ephemeral(?: local)?.storage usage exceeds|low on resource: ephemeral)",
     "A file could not be written: {message}"},
    {kDiskFull, kCause,
     R"(PytorchStreamWriter failed writing file|inline_container\.cc.*unexpected pos \d+ vs)"
     R"(|OSError: \d+ requested and \d+ written)",
     "A file was cut short as it was saved, most likely by a full disk"},
    {kDiskFull, kSymptom,
     R"(write\(\): fd \d+ failed|file write failed|unable to (?:flush|extend) file|short write)"
     R"(|iostream (?:stream )?error|No usable temporary directory|\bdisk (?:is )?full\b)",
     "A write failed, most likely on a full disk: {message}"},
    // TensorFlow reports a full disk with the status that it uses for memory, and a path.
    {kDiskFull, kCause,
     R"(Resource[ _]?exhausted(?:Error)?:? +(?:\(see above for traceback\): )?)"
     R"((?<file>(?:\w:)?[\w.~-]*[/\\][^\s;]+|\S+\.(?:ckpt|tempstate|tfevents)[^\s;]*))",
     "The disk is full, so {file} could not be written"},

    // These report a full device in the words of a full host, or of a fault.
    {kDeviceOom, kRoot,
     R"(std::bad_alloc: (?:out_of_memory|CUDA|HIP|RMM)|thrust::system::detail::bad_alloc)"
     R"(|\bMemoryError: (?:cuMemAlloc|cudaMalloc|CUDA|.*device memory|.*\bon (?:the )?GPU))"
     R"(|CommandBufferCallbackErrorOutOfMemory)",
     kDeviceFull},

    // Host memory. Frameworks wrap these in the words that they use for a GPU, so they rank higher.
    {kHostOom, kRoot,
     R"(DefaultCPUAllocator: (?:can't allocate|not enough) memory|\$ Torch: not enough memory)"
     R"(|by allocator (?:mkl)?cpu\b|Allocator \((?:mkl)?cpu\w*\) ran out of memory)"
     R"(|\b_?(?:Array|Arrow)?MemoryError(?:: +\S|\s*$|Traceback|  |\(\)))"
     R"(|Unable to allocate .* for an array|Failed to allocate memory for the batch of component)"
     R"(|HOST_ALLOCATION_FAILED|RESOURCE_EXHAUSTED: Out of memory allocating \d+ bytes)"
     R"(|enforce fail at .*posix_memalign|OUT_OF_HOST_MEMORY|ErrorOutOfHostMemory)"
     R"(|Out of memory error on CPU)",
     kHostFull},
    // Its message follows on later lines, and may name a GPU.
    {kHostOom, kFatal, R"(\bMemoryError:\s*$)", kHostFull},
    {kHostOom, kCause,
     R"(could not allocate pinned host|failed to alloc \d+ bytes on host)"
     R"(|Allocator \((?:gpu|cuda)_host_bfc\) ran out|by allocator (?:gpu|cuda)_host_bfc)"
     R"(|(?:cuda|hip|cuMem)(?:HostAlloc|MallocHost|HostMalloc|HostRegister).*out of memory)",
     "The job ran out of pinned host memory[ allocating {asked}]"},
    {kHostOom, kCause,
     R"(std::bad_alloc\s*(?:$|[^:\s])|St9bad_alloc|Cannot allocate memory|\bENOMEM\b)"
     R"(|malloc of size (?<asked>\d+) failed|realloc of size (?<asked>\d+) failed)"
     R"(|memory exhausted|\bxmalloc: cannot allocate|LLVM ERROR: out of memory)"
     R"(|OpenBLAS.*Memory allocation.*failed|cannot allocate memory for thread-local)"
     R"(|Insufficient memory\) Failed to allocate|C error: out of memory|^Out of memory!)"
     R"(|(?:fail\w*|unable) to allocate (?:CPU|host) memory)"
     R"(|out of (?:CPU|host|system) (?:RAM|memory)|paging file is too small)"
     R"(|OpenBLAS error: Memory allocation|Could not allocate \S+ \w+ of RAM)"
     R"(|\[Errno 12\]|\bos error 12\b|WinError 1455|error code: <1455>|tcmalloc: allocation failed)"
     R"(|Unable to allocate section memory|Cannot recover from MemoryErrors)",
     kHostFull},
    {kHostOom, kCause,
     R"(memory allocation of (?<asked>\d+) bytes failed|runtime: out of memory)"
     R"(|fatal error: out of memory)"
     R"(|cannot allocate (?:vector|memory block) of size (?<asked>[\d.]+ \w+))"
     R"(|vector memory (?:exhausted|limit)|ERROR: (?:LoadError: )?OutOfMemoryError\(\))"
     R"(|insufficient memory for the Java Runtime)",
     kHostFull},
    {kHostOom, kCause, R"(java\.lang\.OutOfMemoryError|JavaScript heap out of memory)",
     "The runtime's heap is full: {message}",
     "Raise the runtime's own limit (-Xmx, --max-old-space-size), and keep --memory above it."},
    {kHostOom, kCause,
     R"(Out of memory: Kill(?:ed)? process|\boom[-_]kill(?:er)?\b(?: event|:)|\bOOMKilled\b)"
     R"(|running low on memory|RayOutOfMemoryError|Exceeded job memory limit)"
     R"(|exceeded \d+% memory budget|Memory cgroup out of memory|us(?:ed|ing) all available RAM)"
     R"(|\boom_kill event|task \d+: Out Of Memory|TERM_MEMLIMIT)"
     R"(|for exceeding (?:\w+ )?memory limits|tried to allocate more memory than is available)"
     R"(|killed due to memory pressure)",
     "A process of the job was killed for lack of host memory"},
    // Hardly anything but an OOM killer picks out one worker of a pool.
    {kHostOom, kFatal,
     R"(is killed by signal: Killed|exit codes of the workers are \{SIGKILL)"
     R"(|Killed signal terminated program)",
     "One of the job's helper processes was killed, most likely for lack of host memory"},
    {kHostOom, kHint, R"(Filling up shuffle buffer)",
     "The job died just after filling a shuffle buffer, most likely for lack of host memory",
     "Use a smaller shuffle buffer, or shuffle file names rather than decoded examples."},
    {kHostOom, kHint,
     R"(Allocation of (?<asked>\d+) exceeds \d+% of (?:free )?system memory)"
     R"(|tcmalloc: large alloc (?<asked>\d+) bytes)",
     "The job died just after it allocated {asked}, most likely for lack of host memory"},

    // Device memory.
    {kDeviceOom, kCause, R"(Free memory on device .*is less than desired GPU memory utilization)",
     "vLLM wants more of the GPU than was free",
     "Lower its gpu_memory_utilization, or give it the GPU to itself with --exclusive."},
    {kDeviceOom, kCause,
     R"((?:CUDA|HIP|XPU|GPU|MPS backend|CUDA error:|HIP error:) out of memory)"
     R"(|(?:torch|cuda|cupy\S*)\.OutOfMemoryError)"
     R"(|(?:\b(?:cuda|hip|rocm|gpu|cublas|cudnn|cuMem)|Triton Error).{0,80}\bout of memory)"
     R"(|(?:CUDA|HIP)_ERROR_OUT_OF_MEMORY|HIP_ERROR_OutOfMemory|hipErrorOutOfMemory)"
     R"(|CUDA error\W{1,3}(?:code\W{1,3})?2\b|(?:cuda|hip)Success \(2 vs)"
     R"(|CNMEM_STATUS_OUT_OF_MEMORY|(?:UR_RESULT|PI)_ERROR_OUT_OF_RESOURCES|\bCL_OUT_OF_RESOURCES)"
     R"(|HRESULT failed with 0x8007000e|Invalid buffer size: (?<asked>[\d.]+ Gi?B))"
     R"(|DEVICE_ALLOCATION_FAILED|NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CachingAllocator)"
     R"(|(?:cuda|hip)ErrorMemoryAllocation|Out of GPU memory|(?:cuda|hip)Malloc\w* failed)"
     R"(|Failed to (?:CUDA|HIP) calloc|HSA_STATUS_ERROR_OUT_OF_RESOURCES)"
     R"(|CL_MEM_OBJECT_ALLOCATION_FAILURE|OutOfDeviceMemory)",
     kDeviceFull},
    {kDeviceOom, kCause,
     R"(OOM when allocating|Ran out of memory (?:trying to allocate|in memory space))"
     R"(|Dst tensor is not initialized)"
     R"(|RESOURCE[ _]?EXHAUSTED.*(?:Out of memory|allocat|to reserve))"
     R"(|of memory while trying to allocate)"
     R"(|BFCArena.*(?:Failed to allocate|Available memory of))"
     R"(|Could not allocate tensor with \d+ bytes)",
     kDeviceFull},
    {kDeviceOom, kCause,
     R"(Failed to allocate scratch memory|Failed to allocate (?:\w+ )?workspace)",
     "A GPU library could not get the scratch memory[ ({asked})] that an operation needs",
     "Use smaller batches or fewer filters, or raise the library's limit on its workspace (in "
     "TensorFlow, --env TF_CUDNN_WORKSPACE_LIMIT_IN_MB)."},
    {kDeviceOom, kCause,
     R"(No executable batch size found|No available memory for the cache blocks)"
     R"(|Make sure you have enough GPU RAM|There is not enough GPU video memory)"
     R"(|tokens that can be stored in KV cache|larger than the available KV cache memory)",
     "The model does not fit the GPU's memory: {message}"},
    {kDeviceOom, kCause,
     R"((?:fail\w*|unable|not able) to alloc\w* .{0,30}(?:GPU|CUDA|device|video) mem)"
     R"(|cannot alloc\w* .{0,30}(?:(?:GPU|CUDA|device) mem|memory on (?:GPU|device)))"
     R"(|(?:out of|not enough|insufficient) (?:free )?GPU memory)"
     R"(|(?:out of|not enough|insufficient) (?:free )?CUDA memory)"
     R"(|(?:out of|not enough|insufficient) (?:free )?device memory)"
     R"(|Out of memory error on GPU|\bGPU\b.{0,40}\bran out of memory)"
     R"(|(?:out of|not enough) VRAM|Error allocating \d+ bytes of device memory)"
     R"(|Memory allocation error on worker|enforce allocating <= available)"
     R"(|pooled_storage_manager\S* Memory allocation failed)"
     R"(|memory on device \S+ \S+ is less than desired|OutOfMemoryError: Allocation on device)"
     R"(|OUT_OF_DEVICE_MEMORY|CUDA_OUT_OF_MEMORY|Exceeded hbm capacity)"
     R"(|failed to allocate .{0,40} from device|cuMemAlloc\w* failed)",
     kDeviceFull},
    {kDeviceOom, kFatal,
     R"((?:CU[A-Z]+|HIP[A-Z]+)_STATUS_\w*ALLOC\w*_FAILED|(?:CU|HIP)FFT_ALLOC_FAILED)"
     R"(|CUSPARSE_STATUS_INSUFFICIENT_RESOURCES|miopenStatus(?:AllocFailed|Success \(4 vs))"
     R"(|rocblas_status_memory_error)",
     "A GPU library could not get device memory: {message}"},
    {kDeviceOom, kSymptom,
     R"(failed to create cublas handle|Could not create cudnn handle|may be due to OOM)"
     R"(|(?:CUBLAS|CUDNN)_STATUS_NOT_INITIALIZED|CUSOLVER_STATUS_INTERNAL_ERROR.*Create)"
     R"(|Blas \w+ launch failed|Failed to get convolution algorithm|without BLAS support)"
     R"(|GetConvolve\w*Algorithms|without DNN support|No BLAS support|CUBLAS error: out of)"
     R"(|solverDnCreate\S* failed|cuDNN launch failure|Failed to initialize BLAS support)"
     R"(|cu(?:Solver|Blas|Sparse) has not been initialized|failed to create cuFFT)"
     R"(|InternalError: Failed to create session)"
     R"(|cublas runtime error : (?:resource allocation failed|library not initialized))",
     kLibraryStarved,
     "Raise or leave out --gpu-memory, and let the framework reserve no memory in advance. If "
     "`trainshed devices` shows room, check that the library suits the driver."},

    {kDeviceOom, kOmen,
     R"(Allocator \(GPU\w*\) ran out of memory trying to allocate )"
     R"((?<asked>[\d.]+\w+).*not a failure)",
     kDeviceFull},
    {kDeviceOom, kSymptom, R"(ResourceExhaustedError|\.OutOfMemoryError)", kDeviceFull},

    // Whose memory it was is not said, and without a GPU's name it is usually the host's.
    {kHostOom, kSymptom,
     R"(\bout of memory\b|failed to allocate memory|not enough memory)"
     R"(|memory allocation (?:failed|failure|error)|could not allocate|bad allocation)"
     R"(|insufficient memory|unable to allocate \d|can.t allocate memory|cannot allocate \d)",
     kHostFull},
});

}  // namespace

std::span<const Rule> ResourceRules() { return kResourceRules; }

}  // namespace trainshed::worker
