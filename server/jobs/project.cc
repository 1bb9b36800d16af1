#include "server/jobs/project.h"

#include <algorithm>

#include "base/rpc/trainer_job.h"
#include "re2/re2.h"

namespace trainshed::server {
namespace {

constexpr LazyRE2 kScriptHeader = {R"((?:\A(?:\xEF\xBB\xBF)?|[\r\n])# /// script[ \t]*[\r\n])",
                                   RE2::Latin1};

const v1::ManifestEntry* FindFile(const v1::Manifest& upload, const std::string& path) {
  const auto found = std::ranges::lower_bound(upload.entries(), path, {}, &v1::ManifestEntry::path);
  return found != upload.entries().end() && found->path() == path && found->has_digest() ? &*found
                                                                                         : nullptr;
}

// The first of the command's words that names a Python file of the upload.
const v1::ManifestEntry* FindScript(const v1::Manifest& upload, const v1::JobSpec& spec) {
  for (const std::string& word : spec.command()) {
    if (!word.ends_with(".py") && &word != &spec.command(0)) continue;
    const Path path =
        word.starts_with('/') ? Path(word).lexically_relative(spec.origin()) : Path(word);
    if (const v1::ManifestEntry* entry = FindFile(upload, path.lexically_normal())) return entry;
  }
  return nullptr;
}

}  // namespace

std::string FindProject(const BlobStore& blobs, const std::string& owner,
                        const v1::Manifest& upload, const v1::JobSpec& spec) {
  const Path program = spec.command(0);
  const bool names_python =
      program.is_absolute() && program.filename().native().starts_with("python");
  if ((!spec.python().empty() && !spec.default_python()) || names_python || IsTrainerAlone(spec) ||
      program.filename() == "uv") {
    return "";
  }
  if (const v1::ManifestEntry* script = FindScript(upload, spec)) {
    const absl::StatusOr<Fd> file = blobs.Open({owner, script->digest()});
    const std::string text =
        file.ok() ? ReadAt(*file, 0, std::min(script->size_bytes(), MiB(1))).value_or("") : "";
    if (RE2::PartialMatch(text, *kScriptHeader)) return script->path();
  }
  return FindFile(upload, "uv.lock") != nullptr && FindFile(upload, "pyproject.toml") != nullptr
             ? "uv.lock"
             : "";
}

}  // namespace trainshed::server
