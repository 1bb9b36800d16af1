// Failures of what surrounds a job: servers, file systems, ports, tokens and limits.
#include <array>

#include "worker/diagnosis/rules.h"

namespace trainshed::worker {
namespace {

using enum Cause;
using enum Rank;

constexpr auto kSurroundingsRules = std::to_array<Rule>({
    // Errors that pass. Libraries log them while they retry, so most count only as exceptions.
    {kTransientIo, kFatal,
     R"(HTTP Error (?:429|408|50[0234]|52\d)\b|\b(?:429|408) Client Error|\b5\d\d Server Error)"
     R"(|Server error '5\d\d |Client error '429 |ClientResponseError: (?:429|5\d\d)\b)"
     R"(|Too Many Requests|\b502\W+Bad Gateway|\b503\W+Service Unavailable)"
     R"(|\b504\W+Gateway Time)"
     R"(|too many (?:429|5\d\d) error responses|requested URL returned error: (?:429|5\d\d))"
     R"(|An error occurred \((?:SlowDown|ServiceUnavailable|InternalError|RequestTimeout|50\d)\))"
     R"(|RateLimitError: |\bERROR (?:429|50\d): )",
     "A server that the job uses was failing or overloaded: {message}"},
    {kTransientIo, kFatal,
     R"(\b(?:Read|Connect|Write|Pool)Timeout(?:Error)?: |Read timed out|read operation timed out)"
     R"(|urlopen error (?:timed out|.*handshake operation timed out)|socket\.timeout: )"
     R"(|TimeoutError: (?:timed out|\[Errno 110\])|\bFSTimeoutError|curl: \((?:18|28|52|56)\))"
     R"(|ChunkedEncodingError|IncompleteRead\(|RemoteDisconnected|ServerDisconnectedError)"
     R"(|RemoteProtocolError: |ClientPayloadError|ContentTooShortError|EndpointConnectionError)"
     R"(|Temporary failure in name resolution|Connection aborted\.|UNEXPECTED_EOF_WHILE_READING)",
     "A connection timed out or broke off: {message}"},
    // The death of one of the job's own processes resets connections too, and then ranks higher.
    {kTransientIo, kSymptom,
     R"(ConnectionResetError: |(?:urlopen error|ReadError:|ClientOSError:) .*reset by peer)",
     "A connection was reset: {message}"},
    {kTransientIo, kFatal, R"(Stale (?:NFS )?file handle)",
     "A file on a network file system was replaced or lost while the job had it open: {message}",
     "Give each job a cache on a local disk, such as with --env TRITON_CACHE_DIR=/tmp/triton."},
    {kTransientIo, kCause,
     R"(could not unlink the shared memory file .*No such file)"
     R"(|unable to open shared memory object .*No such file)"
     R"(|No such file or directory: '(?:/psm_|/dev/shm/(?:torch_|joblib_|pym-)))",
     "Something removed the job's shared memory from /dev/shm: {message}",
     "systemd-logind does so when you log out, unless you run `loginctl enable-linger`; "
     "`trainshed doctor` checks that."},

    {kUserError, kRoot,
     R"(its first line ends in CRLF|\$'[^']*\\r': command not found|\^M: bad interpreter)"
     R"(|env: [^\s\\]+\\r\S*: No such file|unexpected token .\$'\w*\\r')"
     R"(|cd: \$'[^']*\\r': No such|can't open file '[^']*\\r'|^: invalid option)"
     R"(|set: Illegal option -$)",
     "A script has Windows line ends (CRLF), which a shell takes for part of its commands",
     "Convert it, with `dos2unix FILE` or `sed -i 's/\\r$//' FILE`."},
    {kUserError, kFatal, R"(\[Errno 24\]|Error: .*Too many open files|received 0 items of ancdata)",
     "The job ran out of file descriptors: {message}",
     "Raise `ulimit -n` in the shell that submits it, use fewer loader workers, or close the files "
     "that it is done with."},
    {kUserError, kFatal,
     R"(GatedRepoError|Cannot access gated repo|LocalTokenNotFoundError|\b401 Client Error)"
     R"(|api_key not configured|No API key configured|NoCredentialsError|HTTP Error 401)"
     R"(|Invalid (?:user token|credentials in Authorization)|trying to access a gated repo)"
     R"(|KeyError: '[A-Z_]+_TOKEN'|KeyError: '[A-Z_]+_API_KEY')",
     "A service wants a token that the job lacks, or does not accept it: {message}",
     "Pass yours with --env NAME, such as --env HF_TOKEN or --env WANDB_API_KEY. A job on another "
     "machine has none of your logins."},
    {kUserError, kFatal, R"(OSError: \[Errno 98\]|Cannot find empty port)",
     "A port that the job wants to listen on is taken: {message}",
     "Choose another port, or port 0 for any free one. Each attempt has one of its own in "
     "$MASTER_PORT."},
    {kMissingDependency, kCause, R"(fatal error: (?<header>Python\.h): No such file)",
     "The header {header} is missing, which compiled kernels and extensions need",
     "Install Python's development files (python3-dev or python3-devel), or use a Python from "
     "conda or uv."},
    {kMissingDependency, kCause,
     R"(fatal error: '?(?<header>[\w/.+-]+\.(?:h|hpp|cuh))(?:: No such file|' file not found))",
     "The header {header} is missing",
     "Install the development package that has it, or add its folder with --env CPATH=FOLDER."},
    {kMissingDependency, kCause,
     R"(Failed to find C compiler|No working C\+\+ compiler|Command '\['which', 'c\+\+'\]' returned)"
     R"(|command '\S*(?:gcc|g\+\+|cc)' failed: No such|No such file or directory: '(?:\S*/)?(?:gcc|g\+\+)')",
     "The job needs a compiler, and found none: {message}",
     "Install gcc and g++ where it runs, or name yours with --env CC=PATH --env CXX=PATH."},
    {kDriverMismatch, kFatal, R"(Invalid CUDA 'device=)",
     "The job asks for a GPU that its framework does not see: {message}",
     "Check that the framework is a GPU build that suits the driver, and that the job has as many "
     "GPUs as it names (--gpus)."},
});

}  // namespace

std::span<const Rule> SurroundingRules() { return kSurroundingsRules; }

}  // namespace trainshed::worker
