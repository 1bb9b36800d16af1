#include "worker/files/review.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/file_copy.h"
#include "base/rpc/job_files.h"
#include "re2/re2.h"
#include "worker/files/save_names.h"

namespace trainshed::worker {
namespace {

// How frameworks say that a file stops short, that one is missing, and that one is in the way.
constexpr LazyRE2 kDamaged = {
    R"((?i)truncated|ran out of input|EOFError|central directory|BadZipFile|not a zip file)"
    R"(|unexpected (?:eof|end)|incomplete ?(?:metadata|buffer)|header ?too ?(?:small|large))"
    R"(|JSONDecodeError|UnpicklingError|DataLossError|corrupt|file signature not found)"};
constexpr LazyRE2 kMissing = {R"((?i)no such file|not ?found|can.?t find|no file named|not exist)"};
constexpr LazyRE2 kInTheWay = {R"((?i)FileExistsError|(?:already|file) exists|not empty)"};
// Comparing with each of many earlier files would take long, and the newest are the likeliest.
constexpr size_t kMostComparisons = 8;

using FileKey = std::pair<int, std::string>;
FileKey KeyOf(const WrittenFile& file) { return {file.area(), file.path()}; }

class Reviewer {
 public:
  Reviewer(const Areas& areas, const WriteHistory& earlier, const Journal& journal,
           std::vector<Write> writes, const v1::AttemptResult& result)
      : areas_(areas),
        earlier_(earlier),
        writes_(std::move(writes)),
        result_(result),
        words_(absl::StrCat(result.summary(), "\n", absl::StrJoin(result.evidence(), "\n"))) {
    for (const Write& write : writes_) written_.insert(KeyOf(write.file));
    const auto is_known = [&](int number) { return number >= 0 && number < earlier.files_size(); };
    for (const auto& [number, order] : journal.reads) {
      if (is_known(number)) reads_.emplace(order, &earlier.files(number));
    }
    for (const int number : journal.looked_at | std::views::filter(is_known)) {
      looked_at_.push_back(&earlier.files(number));
    }
  }

  Review Judge(int attempt) && {
    const bool succeeded = result_.cause() == v1::CAUSE_NONE;
    if (!succeeded) {
      MarkTorn();
      MarkUnderWay();
    }
    const auto is_whole_save = [](const WrittenFile& file) { return IsSave(file) && !file.torn(); };
    review_.resumed =
        std::ranges::any_of(reads_, [](const auto& read) { return IsSave(*read.second); });
    review_.made_progress = MadeProgress();
    const bool saved = std::ranges::any_of(writes_, [&](const Write& write) {
      return is_whole_save(write.file) && !IsReport(write.file);
    });
    review_.first_to_save =
        attempt > 1 && saved && std::ranges::none_of(earlier_.files(), [&](const auto& file) {
          return file.attempt() > 0 && is_whole_save(file) && !IsReport(file);
        });
    for (const Write& write : writes_) touched_.Add(write.file);
    for (const auto& [order, file] : reads_) touched_.Add(*file);

    if (succeeded) {
      FindSkipped(saved);
    } else if (!review_.made_progress && !saved) {
      FindTorn();
      if (review_.torn.empty()) FindInTheWay();
    }
    UpdateHistory(attempt, saved);
    return std::move(review_);
  }

 private:
  // The last thing that it was traced to write, apart from logs. Null if there is none.
  const Write* LastWrite() const {
    for (const Write& write : writes_ | std::views::reverse) {
      if (write.file.traced() && !IsLog(write.file.path())) return &write;
    }
    return nullptr;
  }

  void MarkTorn() {
    std::set<FileKey> folders;
    for (Write& write : writes_) {
      if (write.journal.open == 0 || write.journal.appends > 0 || IsLog(write.file.path()))
        continue;
      write.file.set_torn(true);
      folders.emplace(write.file.area(), SaveFolderOf(write.file));
    }
    // It may have died between two files of one save.
    if (const Write* last = LastWrite(); last != nullptr && HasFewerFilesThanBefore(last->file)) {
      folders.emplace(last->file.area(), SaveFolderOf(last->file));
    }
    for (Write& write : writes_) {
      const std::string folder = folders.empty() ? "" : SaveFolderOf(write.file);
      if (!folder.empty() && folders.contains({write.file.area(), folder}))
        write.file.set_torn(true);
    }
  }

  // Whether the save that `member` is part of is smaller than the one before it in its series.
  bool HasFewerFilesThanBefore(const WrittenFile& member) const {
    const std::string own = SaveFolderOf(member);
    if (own.empty()) return false;
    std::map<std::string, std::set<std::string>> saves;
    std::pair<int64_t, std::string> before;
    const auto add = [&](const WrittenFile& file) {
      const std::string folder = SaveFolderOf(file);
      if (file.area() != member.area() || file.directory() || folder.empty() ||
          IsTemporary(file.path()) || Path(folder).parent_path() != Path(own).parent_path()) {
        return;
      }
      saves[folder].insert(file.path());
      if (folder != own) before = std::max(before, {file.modify_time_ns(), folder});
    };
    std::ranges::for_each(earlier_.files(), add);
    for (const Write& write : writes_) add(write.file);
    return saves[own].size() < std::max<size_t>(1, saves[before.second].size());
  }

  void MarkUnderWay() {
    Write* last = nullptr;
    int in_series = 0;
    for (Write& write : writes_ | std::views::reverse) {
      if (!write.file.traced() || !IsSave(write.file)) continue;
      if (write.journal.open > 0) write.file.set_under_way(true);
      if (last == nullptr) last = &write;
      if (in_series < 2 && SeriesOf(write.file) == SeriesOf(last->file)) ++in_series;
    }
    // One file that was written once and closed is finished.
    if (last != nullptr && (in_series > 1 || last->journal.appends > 1)) {
      last->file.set_under_way(true);
    }
  }

  bool MadeProgress() const {
    Kinds read;
    Kinds newest_read;
    int64_t first_read = INT64_MAX;
    for (const auto& [order, file] : reads_) {
      if (!IsSave(*file)) continue;
      read.Add(*file);
      if (file->attempt() >= earlier_.progress_attempt()) newest_read.Add(*file);
      first_read = std::min(first_read, order);
    }
    // To start again from where an earlier attempt has already gone on is to repeat that attempt.
    Kinds gone_on;
    for (const WrittenFile& file : earlier_.files()) {
      if (IsSave(file) && !file.torn() && file.attempt() >= earlier_.progress_attempt()) {
        if (read.Includes(file)) gone_on.Add(file);
      }
    }
    return std::ranges::any_of(writes_ | std::views::reverse, [&](const Write& write) {
      const WrittenFile& file = write.file;
      return read.Includes(file) && IsSave(file) && !file.torn() &&
             (!file.traced() || write.journal.order > first_read) &&
             (newest_read.Includes(file) || !gone_on.Includes(file)) && IsNew(file);
    });
  }

  bool IsNew(const WrittenFile& file) const {
    size_t compared = 0;
    for (const WrittenFile& other : earlier_.files() | std::views::reverse) {
      if (other.directory() || other.size_bytes() != file.size_bytes()) continue;
      if (KeyOf(other) != KeyOf(file) && ++compared > kMostComparisons) continue;
      const Path before = written_.contains(KeyOf(other))
                              ? areas_.KeptPathOf(other, earlier_.attempt())
                              : areas_.PathOf(other);
      if (HaveSameContent(before, areas_.PathOf(file))) return false;
    }
    return true;
  }

  // Whether the file is one of many items, which this attempt took for done since it was there.
  bool IsPassedOverItem(const WrittenFile& file) const {
    if (!file.torn() || review_.made_progress || file.area() == v1::FILE_AREA_CHECKPOINTS ||
        IsNamedAsCheckpoint(file.path()) || written_.contains(KeyOf(file))) {
      return false;
    }
    if (std::ranges::any_of(reads_,
                            [&](const auto& read) { return AreSiblings(*read.second, file); }))
      return false;
    bool follows_others = false;
    for (const WrittenFile& other : earlier_.files()) {
      if (other.torn() || other.attempt() != file.attempt() || !AreSiblings(other, file)) continue;
      if (written_.contains(KeyOf(other))) return false;
      follows_others = true;
    }
    const auto later = std::ranges::count_if(
        writes_, [&](const Write& write) { return AreSiblings(write.file, file); });
    const bool was_looked_at = std::ranges::count(looked_at_, &file) > 0;
    // A script that looks for a free name for its one file has passed nothing over.
    return follows_others ? later > 0 || was_looked_at : later > 1 && was_looked_at;
  }

  // Whether an earlier attempt was writing the file, and this one has done nothing in its place.
  bool IsUnfinished(const WrittenFile& file) const {
    if (!file.under_way()) return false;
    const Path name = Path(file.path()).filename();
    // Each run may have a folder of its own, with a random name.
    const bool replaced =
        touched_.Includes(file) || std::ranges::any_of(writes_, [&](const Write& write) {
          return Path(write.file.path()).filename() == name;
        });
    return !replaced || IsPassedOverItem(file);
  }

  void FindSkipped(bool saved) {
    for (const WrittenFile& file : earlier_.files()) {
      // Outside the job's folders it may be a library's scratch file, which real work outweighs.
      const bool is_outweighed = saved && file.area() == v1::FILE_AREA_UNSPECIFIED;
      if (IsUnfinished(file) && (!is_outweighed || IsPassedOverItem(file))) {
        review_.skipped = file.path();
      }
    }
  }

  // The earlier file that this attempt seems to have failed on, or null.
  const WrittenFile* FindCulprit() const {
    for (const auto& [order, file] : reads_ | std::views::reverse) {
      if (file->torn()) return file;
    }
    const auto is_named = [&](const WrittenFile& file) {
      const std::string folder = SaveFolderOf(file);
      return absl::StrContains(words_,
                               Path(folder.empty() ? file.path() : folder).filename().native());
    };
    const WrittenFile* newest = nullptr;
    for (const WrittenFile& file : earlier_.files()) {
      if (file.torn() && is_named(file) && !RE2::PartialMatch(words_, *kInTheWay)) return &file;
      const bool is_checkpoint = (IsSave(file) && !IsReport(file)) || !SaveFolderOf(file).empty();
      if (is_checkpoint &&
          (newest == nullptr || file.modify_time_ns() >= newest->modify_time_ns())) {
        newest = &file;
      }
    }
    // An exception closes a file that it interrupts, and a loss of power cuts a closed one short.
    if (newest == nullptr) return nullptr;
    const std::string folder = SaveFolderOf(*newest);
    const bool was_read = std::ranges::any_of(reads_, [&](const auto& read) {
      return read.second == newest || (!folder.empty() && SaveFolderOf(*read.second) == folder);
    });
    const bool lacks_a_part =
        !folder.empty() && is_named(*newest) && RE2::PartialMatch(words_, *kMissing);
    return lacks_a_part || (was_read && RE2::PartialMatch(words_, *kDamaged)) ? newest : nullptr;
  }

  void FindTorn() {
    const bool could_be_the_file =
        result_.cause() == v1::CAUSE_USER_ERROR || result_.cause() == v1::CAUSE_NATIVE_CRASH;
    const WrittenFile* culprit =
        could_be_the_file && !earlier_.has_set_aside() ? FindCulprit() : nullptr;
    // Only a file that can be kept may be taken away.
    if (culprit == nullptr || culprit->area() == v1::FILE_AREA_UNSPECIFIED) return;
    const std::string folder = SaveFolderOf(*culprit);
    review_.torn = folder.empty() ? culprit->path() : folder;
    for (const WrittenFile& file : earlier_.files()) {
      const bool is_part =
          file.path() == review_.torn || file.path().starts_with(review_.torn + "/");
      if (is_part && file.area() == culprit->area()) set_aside_.insert(KeyOf(file));
    }
  }

  void FindInTheWay() {
    if (result_.cause() != v1::CAUSE_USER_ERROR || looked_at_.empty()) return;
    // Without such words it must have given up at once, having written nothing but logs.
    const bool gave_up = !review_.resumed && LastWrite() == nullptr;
    if (!gave_up && !RE2::PartialMatch(words_, *kInTheWay)) return;
    const auto named = std::ranges::find_if(looked_at_, [&](const WrittenFile* file) {
      return absl::StrContains(words_, Path(file->path()).filename().native());
    });
    review_.in_the_way = (named == looked_at_.end() ? looked_at_.front() : *named)->path();
  }

  void UpdateHistory(int attempt, bool saved) {
    WriteHistory& history = review_.history = earlier_;
    history.clear_files();
    for (const WrittenFile& file : earlier_.files()) {
      if (written_.contains(KeyOf(file))) continue;
      WrittenFile& carried = *history.add_files() = file;
      carried.set_set_aside(set_aside_.contains(KeyOf(file)));
      carried.set_under_way(IsUnfinished(file));
    }
    for (Write& write : writes_) *history.add_files() = std::move(write.file);
    history.set_attempt(attempt);
    history.set_kept(false);
    history.set_has_set_aside(!set_aside_.empty() || (earlier_.has_set_aside() && !saved));
    if (!review_.made_progress) return;
    history.set_progress_attempt(attempt);
    for (const auto& [order, file] : reads_) {
      if (file->attempt() > 0 && std::ranges::count(history.superseded(), file->attempt()) == 0) {
        history.add_superseded(file->attempt());
      }
    }
  }

  const Areas& areas_;
  const WriteHistory& earlier_;
  std::vector<Write> writes_;
  std::set<FileKey> written_;
  const v1::AttemptResult& result_;
  // What the attempt's diagnosis quotes.
  const std::string words_;
  // The attempt's reads of written files, in the order in which they happened.
  std::multimap<int64_t, const WrittenFile*> reads_;
  std::vector<const WrittenFile*> looked_at_;
  Kinds touched_;
  std::set<FileKey> set_aside_;
  Review review_;
};

}  // namespace

Review ReviewAttempt(const Areas& areas, const WriteHistory& earlier, const Journal& journal,
                     std::vector<Write> writes, const v1::AttemptResult& result, int attempt) {
  return Reviewer(areas, earlier, journal, std::move(writes), result).Judge(attempt);
}

}  // namespace trainshed::worker
