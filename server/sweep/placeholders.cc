#include "server/sweep/placeholders.h"

#include <algorithm>
#include <array>
#include <set>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "re2/re2.h"

namespace trainshed::server {
namespace {

constexpr auto kShellNames = std::to_array<std::string_view>({"sh", "bash", "dash", "zsh", "ksh"});
// An argument, or a flag's value, that is nothing but a name in so many braces.
constexpr LazyRE2 kLonePlaceholder = {R"((?:[^\s{}]*=)?\{([A-Za-z_][\w.-]*)\})"};
constexpr LazyRE2 kLoneEscape = {R"(((?:[^\s{}]*=)?)\{(\{[A-Za-z_][\w.-]*\})\})"};
constexpr LazyRE2 kShellCommandFlag = {R"(-[a-z]*c)"};
// What a shell reads as one plain word, within quotes or outside them.
constexpr LazyRE2 kPlainToShell = {R"([\pL\pN_@%+=:,./-]+)"};

// Values are put in once, and never looked at for placeholders of their own.
std::string Fill(std::string_view text, const v1::SweepRun& run,
                 absl::FunctionRef<void(const v1::Parameter&)> on_use) {
  std::string filled;
  if (std::string name; RE2::FullMatch(text, *kLoneEscape, &filled, &name)) return filled + name;
  filled.clear();
  for (size_t end = 0; (end = text.find('}')) != std::string_view::npos;) {
    const size_t start = text.rfind('{', end);
    const std::string_view before = text.substr(0, start);
    const auto parameter =
        start == std::string_view::npos || before.ends_with('$')
            ? run.parameters().end()
            : std::ranges::find(run.parameters(), text.substr(start + 1, end - start - 1),
                                &v1::Parameter::name);
    if (parameter == run.parameters().end()) {
      filled += text.substr(0, end + 1);
    } else if (before.ends_with('{') && text.substr(end + 1).starts_with('}')) {
      absl::StrAppend(&filled, before, parameter->name(), "}");
      ++end;
    } else {
      absl::StrAppend(&filled, before, parameter->value());
      on_use(*parameter);
    }
    text.remove_prefix(end + 1);
  }
  return filled.append(text);
}

std::string Fill(std::string_view text, const v1::SweepRun& run) {
  return Fill(text, run, [](const v1::Parameter&) {});
}

// The words that a shell is told to run as code.
std::vector<std::string_view> ListShellScripts(const v1::JobSpec& spec) {
  std::vector<std::string_view> scripts;
  bool after_shell = false;
  for (int index = 0; index + 1 < spec.command_size(); ++index) {
    const std::string& word = spec.command(index);
    if (after_shell && RE2::FullMatch(word, *kShellCommandFlag)) {
      scripts.push_back(spec.command(++index));
      after_shell = false;
    } else if (std::ranges::count(kShellNames, Path(word).filename().native()) > 0) {
      after_shell = true;
    } else if (word.ends_with(".sh") || word.ends_with(".py")) {
      after_shell = false;
    }
  }
  return scripts;
}

absl::Status CheckShellScript(std::string_view script, const v1::SweepRun& run) {
  absl::Status status;
  Fill(script, run, [&](const v1::Parameter& parameter) {
    if (RE2::FullMatch(parameter.value(), *kPlainToShell)) return;
    status = absl::InvalidArgumentError(
        absl::StrCat("the shell would read the value '", Printable(parameter.value(), 100),
                     "' as code; pass it as an argument instead: sh -c '... \"$1\"' sh {",
                     Printable(parameter.name()), "}"));
  });
  return status;
}

}  // namespace

absl::Status CheckPlaceholders(const v1::JobSpec& spec, std::span<const std::string> needed,
                               std::span<const v1::SweepRun> runs) {
  const v1::SweepRun& first = runs.front();
  const std::string known =
      absl::StrJoin(first.parameters(), ", ", [](std::string* text, const v1::Parameter& each) {
        absl::StrAppend(text, "{", Printable(each.name()), "}");
      });
  std::set<std::string> used;
  const auto note = [&](const v1::Parameter& parameter) { used.insert(parameter.name()); };
  for (const std::string& word : spec.command()) {
    Fill(word, first, note);
    if (std::string name; RE2::FullMatch(word, *kLonePlaceholder, &name) && !used.contains(name)) {
      return absl::InvalidArgumentError(
          absl::StrCat("the command has {", name, "}, and the sweep has only ", known,
                       "; for the text itself, write {{", name, "}}"));
    }
  }
  for (const v1::EnvironmentVariable& variable : spec.environment()) {
    if (!variable.inherited()) Fill(variable.value(), first, note);
  }
  Fill(spec.name(), first, note);
  Fill(spec.checkpoint_dir(), first, note);
  const auto unused =
      std::ranges::find_if(needed, [&](const auto& name) { return !used.contains(name); });
  if (used.empty() || unused != needed.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "neither the command nor an --env uses ",
        unused == needed.end() ? "any of " + known : absl::StrCat("{", Printable(*unused), "}"),
        ", so the same run would be repeated"));
  }
  for (const std::string_view script : ListShellScripts(spec)) {
    for (const v1::SweepRun& run : runs) RETURN_IF_ERROR(CheckShellScript(script, run));
  }
  return absl::OkStatus();
}

void FillRun(const v1::SweepRun& run, v1::JobSpec& spec) {
  for (std::string& word : *spec.mutable_command()) word = Fill(word, run);
  spec.set_name(Fill(spec.name(), run));
  spec.set_checkpoint_dir(Fill(spec.checkpoint_dir(), run));
  *spec.mutable_run() = run;
}

void FillVariables(v1::JobSpec& spec) {
  if (!spec.has_run()) return;
  for (v1::EnvironmentVariable& variable : *spec.mutable_environment()) {
    if (!variable.inherited()) variable.set_value(Fill(variable.value(), spec.run()));
  }
}

}  // namespace trainshed::server
