// Guesses: a message that no other table knows is placed by the words that it uses.
#include <array>

#include "worker/diagnosis/rules.h"

namespace trainshed::worker {
namespace {

using enum Cause;
using enum Rank;

constexpr std::string_view kCannotRun =
    "The device cannot run one of the job's operations: {message}";

constexpr auto kVocabularyRules = std::to_array<Rule>({
    {kShmExhausted, kGuess,
     R"((?:fail\w*|unable|could ?n.t|cannot|error) .{0,30}(?:creat|allocat|open|map|siz)"
     R"(|writ)\w* .{0,20}shared memory (?:object|segment|file|region|block))"
     R"(|\bshm_open\b.{0,20}fail|ncclShm\w+.*fail|/dev/shm\b.{0,80}(?:space|size|full))"
     R"(|--shm-size)",
     "The job seems to have run out of shared memory (/dev/shm): {message}"},
    {kDiskFull, kGuess,
     R"((?:not enough|insufficient|out of|no more|no free) (?:\w+ )?(?:disk|storage) space)"
     R"(|(?:disk|storage|drive|file ?system) (?:\w+ )?(?:quota|space|limit).{0,30}exceeded)",
     "The job seems to have run out of disk space: {message}"},
    {kDeviceOom, kGuess,
     R"(GPU memory.{0,40}(?:exhaust|insufficient|not enough|is full|too (?:small|low)))"
     R"(|device memory.{0,40}(?:exhaust|insufficient|not enough|is full))"
     R"(|(?:exceeds?|more than|not fit|enough).{0,40}\bGPU memory)"
     R"(|(?:exceeds?|more than|not fit|enough).{0,40}\bdevice memory)"
     R"(|Error: .*\b(?:GPU|CUDA|VRAM|HBM)\b.{0,30}\bOOM\b|\bOOM on (?:device|GPU))"
     R"(|(?:fail\w*|unable) to allocate .{0,60}\bon (?:the )?(?:GPU|device|CUDA))",
     "The GPU seems to have run out of memory: {message}"},
    {kDriverMismatch, kGuess,
     R"((?:driver|cuda|cudnn|rocm|\bhip)\b.{0,60}(?:version|runtime|toolkit).{0,60}mismatch)"
     R"(|(?:driver|cuda|cudnn|rocm|\bhip)\b.{0,40}version.{0,60}(?:\bin|not )compatib)"
     R"(|(?:driver|cuda|cudnn|rocm|\bhip)\b.{0,40}version.{0,60}does not match)"
     R"(|(?:driver|cuda|cudnn|rocm)\b.{0,40}version.{0,30}is not supported)"
     R"(|(?:driver|cuda|cudnn|rocm|\bhip)\b.{0,60} too old)"
     R"(|(?:driver|cuda)\b.{0,40}version.{0,60}insufficient)"
     R"(|Error: .*(?:incompatible|mismatched|unsupported|outdated) (?:cuda|cudnn|rocm|nvidia)"
     R"(|gpu) (?:driver|(?:\w+ )?version))"
     R"(|(?:CUDA|HIP|ROCm|NVML) (?:\w+ ){0,2}initialization failed)"
     R"(|Error: .*(?:update|upgrade) (?:your |the )?(?:NVIDIA|GPU|CUDA|graphics) driver)"
     R"(|requires CUDA (?:version )?(?:>=? ?)?\d|only supports? CUDA \d)"
     R"(|Call to cuLinkAddData results in|Failed to initialize NVML|\bcuInit\b.{0,30}fail)"
     R"(|\bhipInit\b.{0,30}fail|\bhsa_init\b.{0,30}fail|\bnvmlInit.{0,30}fail)"
     R"(|Error: .*\bno (?:\w+ )?(?:GPU|CUDA device)s? (?:is |was |are |were )?(?:found)"
     R"(|available|detected))",
     "The GPU's driver and libraries seem not to go together: {message}"},
    {kKernelUnavailable, kGuess,
     R"((?:not (?:yet |currently )?|un)supported.{0,40}\b(?:on|for|by|in) .{0,20}\b(?:GPUs?|CPU)"
     R"(|CUDA|ROCm|MPS|TPU|XPU|DML|XLA|(?:this|your|current) device|hardware|sm_?\d+|gfx\w+)\b)"
     R"(|(?:not (?:yet |currently )?|un)implemented.{0,40}\b(?:on|for|by|in) .{0,20}\b(?:GPUs?)"
     R"(|CPU|CUDA|ROCm|MPS|TPU|XPU|DML|XLA|device|hardware|sm_?\d+|gfx\w+)\b)"
     R"(|Error: .*(?:does ?n.t|does not) (?:yet |currently )?support.{0,40}\bon (?:the )?(?:GPU)"
     R"(|CPU|CUDA|ROCm|MPS|TPU))"
     R"(|Error: .*only (?:implemented|supported|available) (?:on|for) (?:the )?(?:GPU|CPU|CUDA)"
     R"(|TPU))"
     R"(|Error: .*not (?:available|supported).{0,40}\b(?:on|for|by|in|at) .{0,20}\b(?:GPUs?|CPU)"
     R"(|CUDA|ROCm|MPS|TPU|XPU|DML|XLA|device|hardware|sm_?\d+|gfx\w+)\b)",
     kCannotRun},
    {kKernelUnavailable, kGuess,
     R"(unsupported (?:\w+ )?(?:architecture|hardware|GPU|gfx\w+|compute capability|SM\b))"
     R"(|(?:\bGPU|architecture|capability|\bsm_?\d\d|\bgfx\w+)\b.{0,30}(?:not |un)supported)"
     R"(|(?:requires?|supports?|needs?|minimum).{0,50} capability\W{1,5}(?:of |is )?\d)"
     R"(|Error: .*\bno (?:\w+ ){0,2}(?:kernel|algorithm|solver)s? (?:is |was )?(?:found)"
     R"(|available|for))"
     R"(|Error: .*(?:requires?|supports?|needs?).{0,50}\b(?:compute capability|sm_?\d\d|Ampere)"
     R"(|Hopper|gfx\d))"
     R"(|\b(?:GPU|device|MPS|cuDNN|MIOpen|hardware) (?:\w+ )?(?:does not|doesn.t) support)"
     R"(|Multiple OpKernel registrations match|implementation does not support|>CreateOperator\()",
     kCannotRun},
    {kDevicePlacement, kGuess,
     R"(Error: .*\b(?:(?:different|same|wrong|another|incompatible|conflicting) (?:\w+ ){0,2})"
     R"((?:devices?|GPUs?)|device mismatch)\b)"
     R"(|Error: .*(?:expected|must be|should be).{0,50}\b(?:cuda|gpu|mps).{0,50}\b(?:got|found)"
     R"(|is|was)\b.{0,30}\bcpu)"
     R"(|Error: .*(?:expected|must be|should be).{0,50}\bcpu.{0,50}\b(?:got|found|is)"
     R"(|was)\b.{0,30}\b(?:cuda|gpu|mps))"
     R"(|Error: .*(?:tensor|input|weight|model|param)\w* .{0,30}(?:(?:must|should|to) (?:be)"
     R"(|reside)|not) [oi]n (?:the |an? )?(?:cuda|gpu|cpu))"
     R"(|Error: .*\bdevice\W+(?:type\W+)?cpu\b.{0,80}\bdevice\W+(?:type\W+)?(?:cuda|gpu|mps|xla))"
     R"(|Error: .*\bdevice\W+(?:type\W+)?(?:cuda|gpu|mps|xla)\b.{0,80}\bdevice\W+(?:type\W+)?cpu)"
     R"(|\bdevice \S+.{0,60} (?:vs\.?|but|while) .{0,30}\bis on device)"
     R"(|Error: .*\bnot an? (?:CUDA|CPU|GPU|XLA|MPS) tensor|Error: .*device:\S+ unknown device)"
     R"(|Error: .*\bdevice\b.{0,30}(?:must|should|does not) match.{0,40}\bdevice)",
     "A tensor is not on the device where it is needed: {message}"},
    {kCollectiveFailure, kGuess,
     R"(Error: .*(?:nccl|rccl|gloo|c10d|\bmpi|rendezvous|all_?reduce|all_?gather|barrier)"
     R"(|collective).{0,80}(?:fail|timed? ?out|abort|disconnect|refused|reset))"
     R"(|Error: .*(?:timed? ?out|lost connection|connection (?:closed|lost))"
     R"(|waiting for).{0,40}\b(?:rank|barrier)|Mismatched (?:all|broad)\w+ (?:tensor|data))"
     R"(|monitoredBarrier|collective (?:op|leader|executor|group|timeout))"
     R"(|/job:(?:worker|ps|chief)/.*(?:restart|unavail|connect))"
     R"(|NCCL WARN (?:NET|Cuda failure|Message truncated|socket|.*(?:error|timeout)))",
     "The job's processes failed to communicate: {message}"},
    {kMissingDependency, kGuess,
     R"(Error: .*(?:(?:could ?n.t|cannot|can.t|unable to|failed to) (?:find|load|locate)"
     R"(|open)) .{0,40}(?:\blibrary\b|\bexecutable\b|\bcompiler\b|\.so\b|\.dll\b|\bnvcc\b)"
     R"(|\bptxas\b))"
     R"(|Error: .*\b(?:library|executable|compiler|package|toolkit)\b.{0,30}(?:not )"
     R"((?:be )?found|is missing)|Can't find libdevice directory)",
     "Something that the job needs is missing: {message}"},
    {kDeviceFault, kGuess,
     R"(CUDA (?:runtime |driver |kernel |call )?(?:API )?(?:error ?(?:[:(]|\d|at |in )|fail)"
     R"((?:ure|ed)\b)|\b(?:hip|rocm|cudnn|cublas|cusolver|cusparse|cufft|curand|rocblas) error:)"
     R"(|\b(?:hip|cublas|cusolver|cusparse|curand) runtime error ?[:(])"
     R"(|Check failed: .*(?:(?:cuda|hip)Success|CU[A-Z]+_(?:STATUS_)?SUCCESS)|GPUassert: )"
     R"(|CUDA_ERROR_\w+|cudaError(?-i:[A-Z])\w+|hipError(?-i:[A-Z])\w+|HIP_ERROR_\w+)"
     R"(|HSA_STATUS_ERROR_\w+|Triton Error \[(?:CUDA|HIP)|Failed to launch (?:CUDA|ROCm) kernel)"
     R"(|Queue .{0,30}aborting with )",
     "A call to the GPU failed: {message}", kFindTheKernel},
    {kNativeCrash, kGuess, R"(RET_CHECK failure|UNREACHABLE executed|internal compiler error)",
     "Native code failed a check of its own: {message}"},
});

}  // namespace

std::span<const Rule> VocabularyRules() { return kVocabularyRules; }

}  // namespace trainshed::worker
