#include "worker/tracer/trace.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/file_copy.h"
#include "base/status_macros.h"

namespace trainshed::worker {
namespace {

using tracer::Pin;
using tracer::Record;

template <typename Value>
std::string_view BytesOf(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

void Fill(tracer::PathBuffer& buffer, const Path& path) {
  path.native().copy(buffer.data(), buffer.size() - 1);
}

// Each file, and with null each folder above one.
std::map<std::string_view, const store::v1::CodeFile*> PathsToPin(const Trace::Plan& plan) {
  std::map<std::string_view, const store::v1::CodeFile*> paths;
  if (plan.code == nullptr) return paths;
  for (const store::v1::CodeFile& file : plan.code->files()) {
    if (plan.released.contains(file.path())) continue;
    std::string_view path = file.path();
    for (bool is_new = paths.emplace(path, &file).second; is_new && path.rfind('/') > 0;) {
      path = path.substr(0, path.rfind('/'));
      is_new = paths.emplace(path, nullptr).second;
    }
  }
  return paths;
}

// Returns what follows the last whole record.
std::string_view ForEachRecord(std::string_view rest,
                               absl::FunctionRef<void(const Record&, std::string_view)> visit) {
  for (Record record; rest.size() >= sizeof record;) {
    std::memcpy(&record, rest.data(), sizeof record);
    if (rest.size() < sizeof record + record.path_size) break;
    visit(record, rest.substr(sizeof record, record.path_size));
    rest.remove_prefix(sizeof record + record.path_size);
  }
  return rest;
}

absl::StatusOr<std::string> ReadStart(const Path& path, Bytes most) {
  ASSIGN_OR_RETURN(const Fd file, OpenFile(path, O_RDONLY | O_NONBLOCK));
  ASSIGN_OR_RETURN(const Bytes size, FileSize(file));
  return size == 0 ? "" : ReadAt(file, 0, std::min(size, most));
}

// Follows the records to what stood at the end.
class Replay {
 public:
  void Add(const Record& record, std::string_view path) {
    ++order_;
    switch (record.kind) {
      case Record::kOpenedToWrite:
      case Record::kOpenedToAppend: {
        const size_t index = Touch(path);
        ++writes_[index].open;
        writes_[index].appends =
            record.kind == Record::kOpenedToAppend ? writes_[index].appends + 1 : 0;
        open_.emplace(std::pair(record.pid, record.number), index);
        break;
      }
      case Record::kClosed:
        Close(record.pid, record.number, record.number);
        break;
      case Record::kExited:
        Close(record.pid, 0, INT32_MAX);
        break;
      case Record::kMadeFolder:
      case Record::kMadeLink:
        Touch(path);
        break;
      case Record::kRenamed:
        Rename(std::string(path.substr(0, path.find('\0'))), path.substr(path.find('\0') + 1));
        break;
      case Record::kRemoved:
        paths_.erase(std::string(path));
        break;
      case Record::kRead:
        journal_.reads.emplace(record.number, order_);
        break;
      case Record::kLookedAt:
        journal_.looked_at.insert(record.number);
        break;
      default:
        journal_.has_gaps = true;
    }
  }

  // The next records are of another node, whose processes may have the same IDs.
  void ForgetProcesses() { open_.clear(); }

  Journal Finish() && {
    for (const auto& [path, index] : paths_) journal_.writes.emplace(path, writes_[index]);
    return std::move(journal_);
  }

 private:
  size_t Touch(std::string_view path) {
    const auto [place, is_new] = paths_.try_emplace(std::string(path), writes_.size());
    if (is_new) writes_.emplace_back();
    writes_[place->second].order = order_;
    return place->second;
  }

  void Close(int32_t pid, int32_t first, int32_t last) {
    const auto begin = open_.lower_bound({pid, first});
    const auto end = open_.upper_bound({pid, last});
    for (auto file = begin; file != end; ++file) --writes_[file->second].open;
    open_.erase(begin, end);
  }

  void Rename(const std::string& from, std::string_view to) {
    std::vector<decltype(paths_)::node_type> moved;
    if (auto node = paths_.extract(from)) moved.push_back(std::move(node));
    for (auto below = paths_.lower_bound(from + "/");
         below != paths_.end() && below->first.starts_with(from + "/");) {
      moved.push_back(paths_.extract(below++));
    }
    paths_.erase(std::string(to));
    for (auto& node : moved) {
      writes_[node.mapped()].order = order_;
      paths_[absl::StrCat(to, node.key().substr(from.size()))] = node.mapped();
    }
    writes_[Touch(to)].moved = true;
  }

  Journal journal_;
  int64_t order_ = 0;
  // A file keeps its index through renames, and so do its opens.
  std::vector<Journal::Write> writes_;
  std::map<std::string, size_t> paths_;
  std::multimap<std::pair<int32_t, int32_t>, size_t> open_;
};

}  // namespace

absl::Status Trace::Begin(Plan plan) const {
  RETURN_IF_ERROR(RemoveTree(folder_));
  RETURN_IF_ERROR(MakeFolders(folder_));
  std::error_code ignored;
  // The tracer knows the mirror by what the kernel calls it.
  const Path folder = std::filesystem::weakly_canonical(folder_, ignored);
  const auto paths = PathsToPin(plan);
  tracer::Header header{.worker = getpid(),
                        .pin_count = static_cast<uint32_t>(paths.size()),
                        .earlier_count = static_cast<uint32_t>(plan.earlier.size())};
  Fill(header.journal, folder / "journal");
  Fill(header.mirror, folder / "code");
  Fill(header.edits, plan.edits);
  Fill(header.shared_writes, plan.shared_writes);

  std::string entries;
  std::string text;
  const size_t text_offset = sizeof header + paths.size() * sizeof(Pin) +
                             plan.earlier.size() * sizeof(tracer::EarlierFile);
  for (const auto& [path, file] : paths) {
    const size_t bit = tracer::FilterBit(path.substr(path.rfind('/') + 1));
    header.name_filter[bit / CHAR_BIT] |= static_cast<uint8_t>(1U << (bit % CHAR_BIT));
    Pin pin{.path_offset = static_cast<uint32_t>(text_offset + text.size()),
            .path_size = static_cast<uint32_t>(path.size()),
            .kind = Pin::kFolder};
    text.append(path).push_back('\0');
    if (file != nullptr) {
      pin.size = std::ssize(file->content());
      pin.modify_time = file->modify_time_ns();
      pin.change_time = file->change_time_ns();
      pin.inode = file->inode();
      pin.mode = file->mode();
      pin.kind = file->source() ? Pin::kSource : Pin::kConfig;
      pin.fresh = file->fresh();
      text += file->content();
    }
    entries += BytesOf(pin);
  }
  std::ranges::sort(plan.earlier, {}, &tracer::EarlierFile::inode);
  for (const tracer::EarlierFile& file : plan.earlier) entries += BytesOf(file);
  RETURN_IF_ERROR(WriteFile(folder / "journal", ""));
  return WriteFile(table(), absl::StrCat(BytesOf(header), entries, text));
}

void Trace::NoteCommand(const Path& program) const {
  const absl::StatusOr<Fd> file = OpenFile(program, O_RDONLY | O_NONBLOCK);
  if (!file.ok() || !tracer::EscapesTracer(ReadAt(*file, 0, KiB(4)).value_or(""))) return;
  struct stat info{};
  const absl::StatusOr<Fd> header = OpenFile(table(), O_WRONLY);
  if (!header.ok() || fstat(header->get(), &info) != 0) return;
  WriteAt(*header, offsetof(tracer::Header, untraced_since), BytesOf(Nanoseconds(info.st_mtim)))
      .IgnoreError();
}

tracer::Header Trace::ReadHeader() const {
  tracer::Header header{.journal_has_gaps = 1};
  const absl::StatusOr<Fd> file = OpenFile(table(), O_RDONLY | O_NONBLOCK);
  const std::string bytes = file.ok() ? ReadAt(*file, 0, sizeof header).value_or("") : "";
  if (bytes.size() == sizeof header && bytes.starts_with(BytesOf(tracer::kMagic))) {
    std::memcpy(&header, bytes.data(), sizeof header);
  }
  return header;
}

int64_t Trace::EndedWaits() const { return ReadHeader().ended_waits; }

bool Trace::HasGaps() const {
  const tracer::Header header = ReadHeader();
  return header.journal_has_gaps != 0 || header.untraced_since != 0;
}

void Trace::CopyJournal(const Path& copy) const {
  constexpr Bytes kLargestCopy = MiB(16);
  const absl::StatusOr<std::string> bytes = ReadStart(folder_ / "journal", kLargestCopy);
  if (!bytes.ok() || std::ssize(*bytes) == kLargestCopy || HasGaps()) return;
  if (!WriteFile(copy, *bytes).ok()) unlink(copy.c_str());
}

Journal Trace::ReadJournal(const std::vector<Path>& copies) const {
  Replay replay;
  bool has_gaps = HasGaps();
  const auto add = [&](const Path& file) {
    const absl::StatusOr<std::string> bytes = ReadStart(file, tracer::kLargestJournal);
    const auto visit = [&](const Record& record, std::string_view path) {
      replay.Add(record, path);
    };
    if (!bytes.ok() || !ForEachRecord(*bytes, visit).empty()) has_gaps = true;
    replay.ForgetProcesses();
  };
  std::ranges::for_each(copies, add);
  add(folder_ / "journal");
  Journal journal = std::move(replay).Finish();
  journal.has_gaps |= has_gaps;
  return journal;
}

std::vector<Path> Trace::OpenedSince(Bytes& offset) const {
  const absl::StatusOr<Fd> file = OpenFile(folder_ / "journal", O_RDONLY | O_NONBLOCK);
  const Bytes size = file.ok() ? std::min(FileSize(*file).value_or(0) - offset, MiB(1)) : 0;
  const std::string bytes = size <= 0 ? "" : ReadAt(*file, offset, size).value_or("");
  std::set<std::string_view> paths;
  const std::string_view rest =
      ForEachRecord(bytes, [&](const Record& record, std::string_view path) {
        if (record.kind == Record::kOpenedToWrite || record.kind == Record::kOpenedToAppend)
          paths.insert(path);
      });
  offset += std::ssize(bytes) - std::ssize(rest);
  return {paths.begin(), paths.end()};
}

void Trace::ShareUntracedWrites(const store::v1::CodeSnapshot& code,
                                const Path& shared_writes) const {
  const int64_t since = code.files().empty() ? 0 : ReadHeader().untraced_since;
  if (since == 0) return;
  std::string records;
  for (const store::v1::CodeFile& file : code.files()) {
    struct stat info{};
    if (!file.source() && stat(file.path().c_str(), &info) == 0 &&
        Nanoseconds(info.st_ctim) >= since) {
      records += BytesOf(tracer::SharedWrite{tracer::Hash(file.path()), Nanoseconds(info.st_ctim)});
    }
  }
  const absl::StatusOr<Fd> file = OpenFile(shared_writes, O_WRONLY | O_APPEND);
  if (file.ok()) WriteAll(file->get(), records).IgnoreError();
}

}  // namespace trainshed::worker
