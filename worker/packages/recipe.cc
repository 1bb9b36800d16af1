#include "worker/packages/recipe.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/digest.h"
#include "base/file_copy.h"
#include "base/rpc/manifest.h"
#include "re2/re2.h"

namespace trainshed::worker {
namespace {

constexpr LazyRE2 kIncludedFile = {R"(^(?:-[rc]|--requirement|--constraint)[ =]*["']?([^\s"']+))",
                                   RE2::Latin1};
constexpr LazyRE2 kFolderOfWheels = {R"(^(?:-f|--find-links)[ =]*["']?(?:file://)?([^\s"']+))",
                                     RE2::Latin1};
// "-e .", "./wheels/a.whl[extra]" and "name @ file:///path". The last group may also be a name.
constexpr LazyRE2 kRequirement = {
    R"(^((?:-e|--editable)[ =]*)?(?:[\w.\[\], -]+@ *)?["']?(?:file:(?://)?)?([^\s\[;"'#]+))",
    RE2::Latin1};
// A source in uv.lock, or in a script's header.
constexpr LazyRE2 kLocalSource = {R"re(\b(editable|directory|path) *= *"([^"]+)")re", RE2::Latin1};
constexpr LazyRE2 kHeaderBlock = {R"((?s)(# /// script.*?[\r\n]# ///))", RE2::Latin1};
// With one of these a project may build files into its own folder, which another copy would lack.
constexpr std::array kBuildFiles = {"setup.py",    "CMakeLists.txt", "Cargo.toml",
                                    "meson.build", "hatch_build.py", "build.py"};

class Recipe {
 public:
  Recipe(const v1::ClaimAttemptResponse& claim_response, const Path& workdir)
      : claim_response_(claim_response), workdir_(workdir) {}

  void Add(std::string_view text) { hasher_.AddField(text); }

  void AddFile(const Path& path) {
    Add(DescribeEntry(Resolved(path).parent_path(), Resolved(path).filename())
            .value_or(v1::ManifestEntry())
            .digest());
  }

  // `folder` is where the files that it includes are looked for.
  void AddRequirements(std::string text, const Path& folder) {
    Add(text);
    // Windows may have saved it as UTF-16, whose other bytes are the same letters.
    std::erase(text, '\0');
    for (std::string_view line :
         absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace())) {
      while (!line.empty() && !absl::ascii_isgraph(line.front())) line.remove_prefix(1);
      std::string editable;
      std::string name;
      if (RE2::PartialMatch(line, *kIncludedFile, &name)) {
        const Path file = Resolved(folder / name);
        std::error_code ignored;
        if (std::filesystem::is_regular_file(file, ignored) && included_.insert(file).second) {
          AddRequirements(ReadFile(file).value_or(""), file.parent_path());
        }
      } else if (RE2::PartialMatch(line, *kFolderOfWheels, &name)) {
        for (const std::string& wheel :
             ListFolder(workdir_ / name).value_or(std::vector<std::string>())) {
          if (wheel.ends_with(".whl") || wheel.ends_with(".tar.gz"))
            AddFile(workdir_ / name / wheel);
        }
      } else if (RE2::PartialMatch(line, *kRequirement, &editable, &name) &&
                 (!editable.empty() || name.find_first_of("./") != std::string::npos)) {
        AddLocalPackage(workdir_ / name, !editable.empty());
      }
    }
  }

  void AddProject(const Path& file) {
    std::string text = ReadFile(file).value_or("");
    if (std::string header;
        file.filename() != "uv.lock" && RE2::PartialMatch(text, *kHeaderBlock, &header)) {
      text = header + ReadFile(file.native() + ".lock").value_or("");
    }
    Add(text);
    std::set<std::pair<std::string, std::string>> sources;
    std::string_view rest = text;
    for (std::string kind, path; RE2::FindAndConsume(&rest, *kLocalSource, &kind, &path);)
      sources.emplace(kind, path);
    for (const auto& [kind, path] : sources)
      AddLocalPackage(file.parent_path() / path, kind == "editable");
  }

  std::string Finish() && { return std::move(hasher_).Finish(); }

 private:
  static Path Resolved(const Path& path) {
    std::error_code ignored;
    return std::filesystem::weakly_canonical(path, ignored);
  }

  void AddLocalPackage(const Path& path, bool editable) {
    std::error_code ignored;
    if (!std::filesystem::is_directory(path, ignored)) return AddFile(path);
    for (const char* name : {"pyproject.toml", "setup.cfg"}) AddFile(path / name);
    const v1::JobSpec& spec = claim_response_.spec();
    const bool in_upload =
        spec.has_upload() &&
        (Resolved(path) / "").native().starts_with((Resolved(workdir_) / "").native());
    const bool builds =
        std::ranges::any_of(kBuildFiles, [&](const char* name) { return Exists(path / name); });
    if (!editable) {
      // Its code is copied into the environment.
      Add(in_upload ? spec.code_fingerprint() : claim_response_.job_id());
    } else if (!in_upload || builds) {
      Add(Resolved(path).native());
      Add(in_upload ? claim_response_.job_id() : "");
      AddFile(path / "setup.py");
    }
  }

  const v1::ClaimAttemptResponse& claim_response_;
  const Path& workdir_;
  Hasher hasher_;
  std::set<Path> included_;
};

}  // namespace

std::string RecipeOf(const v1::ClaimAttemptResponse& claim_response, const Path& workdir,
                     const Path& python, const std::map<std::string, std::string>& variables) {
  const v1::JobSpec& spec = claim_response.spec();
  const v1::Packages& packages = spec.packages();
  Recipe recipe(claim_response, workdir);
  // An environment holds the path of its own folder.
  recipe.Add(variables.at("UV_CACHE_DIR"));
  recipe.Add(spec.image());
  struct stat info{};
  stat(python.c_str(), &info);
  recipe.Add(absl::StrCat(python.native(), " ", info.st_size, " ", Nanoseconds(info.st_mtim)));
  for (const auto& [name, value] : variables) {
    if (name.starts_with("UV_")) recipe.Add(absl::StrCat(name, "=", value));
  }
  for (const char* settings : {"pyproject.toml", "uv.toml", ".python-version"})
    recipe.AddFile(workdir / settings);
  if (!packages.project().empty()) recipe.AddProject(workdir / packages.project());
  for (const v1::RequirementsFile& file : packages.requirements()) {
    recipe.AddRequirements(file.content(), (workdir / file.path()).parent_path());
  }
  std::set<std::string> named(packages.pip().begin(), packages.pip().end());
  named.insert(packages.for_client().begin(), packages.for_client().end());
  for (const std::string& requirement : named) recipe.AddRequirements(requirement, workdir);
  return std::move(recipe).Finish();
}

}  // namespace trainshed::worker
