#include "server/config/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <climits>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/settings_file.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/config/setting_table.h"

namespace trainshed::server {
namespace {

constexpr char kFileFlag[] = "--config";

struct Given {
  SettingValue value;
  // Where the value was given, as a message names it.
  std::string source;
};

// The values that one source gives to each flag.
using Source = std::map<std::string, std::vector<Given>>;

absl::Status Read(const Setting& setting, Given& given, Settings& settings) {
  const absl::Status status = setting.read(given.value, settings);
  if (status.ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(given.source, ": ", status.message()));
}

absl::StatusOr<Settings> ReadAllOf(Source source, const std::vector<Setting>& table) {
  Settings settings;
  for (const Setting& setting : table) {
    for (Given& given : source[setting.flag]) RETURN_IF_ERROR(Read(setting, given, settings));
  }
  return settings;
}

Source FromFlags(const Flags& flags) {
  Source source;
  for (const std::string& flag : flags.setting_flags) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(flag, absl::MaxSplits('=', 1));
    source[parts.first].push_back({{parts.second}, parts.first});
  }
  return source;
}

Source FromEnvironment(const std::vector<Setting>& table) {
  Source source;
  for (const Setting& setting : table) {
    const std::string name = "TRAINSHED_" + absl::AsciiStrToUpper(absl::StrReplaceAll(
                                                setting.flag.substr(2), {{"-", "_"}}));
    const char* text = std::getenv(name.c_str());
    if (text == nullptr) continue;
    // A list is written as PATH is.
    const auto colons = absl::MaxSplits(':', setting.repeats ? INT_MAX : 0);
    for (const std::string_view part : absl::StrSplit(text, colons, absl::SkipWhitespace())) {
      source[setting.flag].push_back({{std::string(absl::StripAsciiWhitespace(part))}, name});
    }
  }
  return source;
}

absl::StatusOr<Source> FromFile(const Path& file, const std::vector<Setting>& table) {
  ASSIGN_OR_RETURN(const std::vector<SettingLine> lines, ReadSettingsFile(file));
  Source source;
  for (const SettingLine& line : lines) {
    const std::string flag = line.name.starts_with("--") ? line.name : "--" + line.name;
    if (flag == kFileFlag || std::ranges::count(table, flag, &Setting::flag) == 0) {
      return absl::InvalidArgumentError(
          absl::StrCat(line.source, ": '", Printable(line.name, 100), "' is not a setting that ",
                       "this file can hold; `trainshed-server --help` lists them"));
    }
    source[flag].push_back(
        {{line.value, file.parent_path()}, absl::StrCat(line.source, ": ", line.name)});
  }
  return source;
}

// A missing file gives none.
absl::StatusOr<Flags> LoadFlags(const Path& file) {
  ASSIGN_OR_RETURN(const std::string text, Exists(file) ? ReadFile(file) : std::string());
  std::vector<std::string> arguments;
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipWhitespace())) {
    arguments.emplace_back(absl::StripAsciiWhitespace(line));
  }
  absl::StatusOr<Flags> flags = ParseFlags(std::move(arguments));
  if (flags.ok()) return flags;
  return absl::InvalidArgumentError(absl::StrCat(
      Printable(file.native()), ": ", flags.status().message(), "; mend or remove that file"));
}

absl::Status CheckTogether(const Settings& settings) {
  const char* fault = nullptr;
  if (settings.tls_cert.empty() != settings.tls_key.empty()) {
    fault = "--tls-cert and --tls-key go together";
  } else if (!settings.tls_ca.empty() && settings.tls_cert.empty()) {
    fault = "--tls-ca needs --tls-cert";
  } else if (settings.advertise && !settings.listen) {
    fault = "--advertise needs --listen";
  } else if (settings.executor == ExecutorKind::kKubernetes && !settings.listen) {
    fault = "--executor kubernetes needs --listen, for the pods to dial";
  } else if (settings.executor == ExecutorKind::kKubernetes && settings.host_memory) {
    fault = "--host-memory is for this machine; on Kubernetes a ResourceQuota limits all jobs";
  }
  return fault == nullptr ? absl::OkStatus() : absl::InvalidArgumentError(fault);
}

}  // namespace

absl::StatusOr<Flags> ParseFlags(std::vector<std::string> arguments) {
  Flags flags;
  CLI::App app("Runs training jobs. Its state folder is $TRAINSHED_HOME.", "trainshed-server");
  app.footer(
      "A setting such as --max-log may also be given as the variable TRAINSHED_MAX_LOG, or as "
      "`max-log = 1G` in the settings file.");
  app.set_version_flag("--version", "trainshed-server " TRAINSHED_VERSION);
  app.add_flag("--detach", flags.detach, "Run in the background, and exit once it is ready");
  CLI::Option* saved = app.add_flag("--saved-settings", flags.use_saved_settings,
                                    "Use the flags that it was last started with");
  const std::vector<Setting> table = AllSettings();
  for (const Setting& setting : table) {
    app.add_option(setting.flag, CLI::callback_t(), setting.help)
        ->option_text(setting.value_name)
        ->take_all()
        ->excludes(saved);
  }
  std::ranges::reverse(arguments);  // As CLI11 wants them.
  try {
    app.parse(arguments);
  } catch (const CLI::CallForHelp&) {
    return Flags{.answer = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return Flags{.answer = absl::StrCat(version.what(), "\n")};
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(Printable(error.what()));
  }
  Settings trial;
  for (const Setting& setting : table) {
    std::vector<std::string> texts = app.get_option(setting.flag)->results();
    if (!setting.repeats && texts.size() > 1) texts.erase(texts.begin(), texts.end() - 1);
    for (const std::string& text : texts) {
      Given given{{text}, setting.flag};
      RETURN_IF_ERROR(Read(setting, given, trial));
      flags.setting_flags.push_back(absl::StrCat(setting.flag, "=", given.value.text));
    }
  }
  return flags;
}

void KeepSavedRetention(const Layout& layout, Flags& flags) {
  const auto is_retention = [](const std::string& flag) {
    return flag.starts_with("--retention=");
  };
  if (std::ranges::any_of(flags.setting_flags, is_retention) ||
      std::getenv("TRAINSHED_RETENTION") != nullptr)
    return;
  const Flags saved = LoadFlags(layout.saved_flags()).value_or(Flags());
  std::ranges::copy_if(saved.setting_flags, std::back_inserter(flags.setting_flags), is_retention);
}

absl::StatusOr<Settings> ResolveSettings(const Layout& layout, const Flags& flags) {
  const std::vector<Setting> table = AllSettings();
  ASSIGN_OR_RETURN(const Flags chosen,
                   flags.use_saved_settings ? LoadFlags(layout.saved_flags()) : flags);
  // Merging keeps what is there already.
  Source source = FromFlags(chosen);
  source.merge(FromEnvironment(table));
  ASSIGN_OR_RETURN(const Settings so_far, ReadAllOf(source, table));
  const Path& named = so_far.settings_file;
  if (!named.empty() && !Exists(named)) {
    return absl::NotFoundError("there is no settings file " + Printable(named.native()));
  }
  ASSIGN_OR_RETURN(Source file, FromFile(named.empty() ? layout.settings_file() : named, table));
  source.merge(file);
  ASSIGN_OR_RETURN(Settings settings, ReadAllOf(std::move(source), table));
  RETURN_IF_ERROR(CheckTogether(settings));
  return settings;
}

absl::Status SaveFlags(const Path& file, const Flags& flags) {
  std::string text;
  for (const std::string& flag : flags.setting_flags) absl::StrAppend(&text, flag, "\n");
  // Writing nothing lets a server start on a full disk.
  return ReadFile(file).value_or("") == text ? absl::OkStatus() : ReplaceFile(file, text);
}

}  // namespace trainshed::server
