// What a worker and the tracer agree on. The tracer is a library that is preloaded in each process
// of a job. It notes which files the job writes and reads, and serves code as it was submitted.
//
// The worker writes a table, which every process maps and may change: a Header, its pins, its
// earlier files, and then the text that the pins point to. Processes append records to a journal.
#pragma once

#include <array>
#include <climits>
#include <cstdint>
#include <string_view>

namespace trainshed::tracer {

// Holds the table's path.
inline constexpr char kTableVariable[] = "TRAINSHED_TRACE";
// Changes with this file, since an upgrade replaces the library under running jobs.
inline constexpr uint64_t kMagic = 0x32'63'61'72'74'64'73'74;
inline constexpr int64_t kLargestJournal = int64_t{256} << 20;

using PathBuffer = std::array<char, PATH_MAX>;

struct Header {
  uint64_t magic = kMagic;
  int64_t journal_size = 0;
  // The process whose children may read the memory of the job's Pythons, to show their stacks.
  int64_t worker = 0;
  // When the job first started a program that the tracer cannot enter, in nanoseconds, or 0.
  int64_t untraced_since = 0;
  // A record could not be written.
  uint32_t journal_has_gaps = 0;
  // How often a finished Python was told to stop waiting for its threads.
  uint32_t ended_waits = 0;
  uint32_t pin_count = 0;
  uint32_t earlier_count = 0;
  PathBuffer journal{};
  // A pinned file that has changed is written out at this prefix plus its own path.
  PathBuffer mirror{};
  // An edit that the job is about to overwrite is copied to this prefix plus its own path.
  PathBuffer edits{};
  // A file of SharedWrite. Empty if there is none.
  PathBuffer shared_writes{};
  // One bit for the last part of each pin's path, so that most paths cost no system call.
  std::array<uint8_t, 1 << 14> name_filter{};
};

// A file as it was submitted, or a folder above one. Sorted by path.
struct Pin {
  enum Kind : uint8_t { kSource, kConfig, kFolder };

  // From the start of the table. The path ends with a NUL, and the content follows that.
  uint32_t path_offset = 0;
  uint32_t path_size = 0;
  int64_t size = 0;
  int64_t modify_time = 0;
  int64_t change_time = 0;
  uint64_t inode = 0;
  uint32_t mode = 0;
  Kind kind = kSource;
  // The file changed just before it was copied, so its times prove nothing.
  bool fresh = false;
  // The job has written or removed it, and from then on sees the real one.
  uint8_t released = 0;
};

// A file or folder that an earlier attempt made. Sorted by inode.
struct EarlierFile {
  uint64_t inode = 0;
  uint64_t device = 0;
  int64_t modify_time = 0;
  // What records call it.
  int32_t number = 0;
  // Each is journalled once.
  uint8_t was_read = 0;
  uint8_t was_looked_at = 0;
};

// A record of the journal, which its path follows. Paths are absolute.
struct Record {
  enum Kind : uint16_t {
    // `number` names the open file within its process.
    kOpenedToWrite = 1,
    kOpenedToAppend,
    kClosed,
    // The process exited with 0, so all that it wrote is whole.
    kExited,
    kMadeFolder,
    kMadeLink,
    // The path is the old one, a NUL, and the new one.
    kRenamed,
    kRemoved,
    // `number` is that of an EarlierFile.
    kRead,
    kLookedAt,
  };

  Kind kind = kClosed;
  uint16_t path_size = 0;
  int32_t pid = 0;
  int32_t number = 0;
};

// Says that some job wrote a configuration file, so that no other job is shown an older one.
struct SharedWrite {
  uint64_t path_hash = 0;
  // The file's change time afterwards.
  int64_t time = 0;
};

// FNV-1a.
constexpr uint64_t Hash(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : text) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

constexpr size_t FilterBit(std::string_view name) {
  return (Hash(name) >> 16) % (sizeof(Header::name_filter) * CHAR_BIT);
}

// Whether the program that starts with `head` makes its system calls itself: it is linked
// statically, or written in Go.
constexpr bool EscapesTracer(std::string_view head) {
  constexpr std::string_view kGoNote("\4\0\0\0Go\0\0", 8);
  return head.starts_with("\177ELF") && (head.find("/ld-linux") == std::string_view::npos ||
                                         head.find(kGoNote) != std::string_view::npos);
}

}  // namespace trainshed::tracer
