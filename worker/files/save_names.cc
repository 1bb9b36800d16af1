#include "worker/files/save_names.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/rpc/job_files.h"
#include "re2/re2.h"

namespace trainshed::worker {
namespace {

constexpr LazyRE2 kReport = {
    R"((?i)\.(?:jsonl?|ya?ml|toml|ini|cfg|txt|[ct]sv|md|html|png|jpe?g|gif|svg|pdf|py|sh)$)",
    RE2::Latin1};
constexpr LazyRE2 kSettings = {
    R"((?i)(?:args|arguments|config|hparams|opts?|options|settings)[^a-z/]*\.\w+$)", RE2::Latin1};
constexpr LazyRE2 kCheckpointWord = {R"((?i)checkpoint|ckpt|model|weights|epoch|best)",
                                     RE2::Latin1};
constexpr LazyRE2 kNumberedWord = {R"([[:alnum:]]*\d[[:alnum:]]*)", RE2::Latin1};
constexpr LazyRE2 kSaveFolder = {
    R"((?i)^((?:.*?/)??[a-z_-]*(?:checkpoint|ckpt|step|epoch|iter)[a-z_-]*=?\d+)(?:/[^/]*)?$)",
    RE2::Latin1};

std::string WithoutNumbers(std::string text) {
  RE2::GlobalReplace(&text, *kNumberedWord, "#");
  return text;
}

std::vector<std::string> KeysOf(const WrittenFile& file) {
  if (IsReport(file)) return {SeriesOf(file)};
  const Path series = SeriesOf(file);
  std::vector<std::string> keys = {
      "name " + series.filename().native(),
      absl::StrCat("place ", series.parent_path().native(), " ", series.extension().native())};
  if (file.area() == v1::FILE_AREA_CHECKPOINTS) keys.emplace_back("checkpoint");
  return keys;
}

}  // namespace

bool IsNamedAsCheckpoint(const Path& path) {
  return RE2::PartialMatch((path.parent_path().filename() / path.filename()).native(),
                           *kCheckpointWord);
}

bool IsSave(const WrittenFile& file) {
  // Elsewhere on the machine, a file with a bare name is a library's lock, counter or ledger.
  if (file.area() == v1::FILE_AREA_UNSPECIFIED && !Path(file.path()).has_extension() &&
      !IsNamedAsCheckpoint(file.path())) {
    return false;
  }
  return !file.directory() && !IsLog(file.path()) && !IsTemporary(file.path()) &&
         !(IsReport(file) && RE2::PartialMatch(file.path(), *kSettings));
}

bool IsReport(const WrittenFile& file) { return RE2::PartialMatch(file.path(), *kReport); }

std::string SeriesOf(const WrittenFile& file) {
  return absl::StrCat(file.area(), "/", WithoutNumbers(file.path()));
}

bool AreSiblings(const WrittenFile& one, const WrittenFile& other) {
  if (one.area() != other.area() || one.directory() || other.directory()) return false;
  const Path first = one.path();
  const Path second = other.path();
  if (first.parent_path() == second.parent_path()) return first.extension() == second.extension();
  return first.filename() == second.filename() &&
         first.parent_path().parent_path() == second.parent_path().parent_path();
}

std::string SaveFolderOf(const WrittenFile& file) {
  const std::string path =
      file.directory() ? file.path() : Path(file.path()).parent_path().native();
  std::string folder;
  // Outside the job's folders, a number anywhere in the path could pass for one.
  const bool found =
      file.area() != v1::FILE_AREA_UNSPECIFIED && RE2::PartialMatch(path, *kSaveFolder, &folder);
  return found ? folder : "";
}

void Kinds::Add(const WrittenFile& file) {
  for (std::string& key : KeysOf(file)) keys_.insert(std::move(key));
}

bool Kinds::Includes(const WrittenFile& file) const {
  return !keys_.empty() && std::ranges::any_of(KeysOf(file), [&](const std::string& key) {
    return keys_.contains(key);
  });
}

}  // namespace trainshed::worker
