#include "client/cli/completion.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace trainshed {
namespace {

constexpr std::string_view kBash = R"sh(_trainshed() {
  local line=${COMP_LINE:0:COMP_POINT} mode word
  # Bash replaces only what follows a '=' or a ':'.
  local kept=${line##*[[:space:]]}
  kept=${kept%"$2"}
  COMPREPLY=()
  {
    read -r mode
    while IFS=$'\t' read -r word _; do COMPREPLY+=("${word#"$kept"}"); done
  } < <(command "${1/#\~/$HOME}" __complete "$line" 2>/dev/null)
  if [[ $mode == files ]]; then compopt -o default; fi
  if [[ ${COMPREPLY[0]-} == *: ]]; then compopt -o nospace; fi
}
complete -F _trainshed trainshed
)sh";

constexpr std::string_view kZsh = R"sh(#compdef trainshed
_trainshed() {
  local -a lines whole unfinished
  local line word
  lines=("${(@f)$(command "${words[1]/#\~/$HOME}" __complete "${(j: :)words[1,CURRENT-1]} $PREFIX" \
    2>/dev/null)}")
  for line in "${(@)lines[2,-1]}"; do
    word=${line%%$'\t'*}
    if [[ $word == *: ]]; then
      unfinished+=("$word")
    else
      whole+=("${word//:/\\:}:${line#*$'\t'}")
    fi
  done
  (( $#whole )) && _describe -V trainshed whole
  (( $#unfinished )) && compadd -S '' -a unfinished
  if [[ $lines[1] == files ]]; then
    compset -P '--*='
    _files
  fi
  (( compstate[nmatches] ))
}
if [[ $funcstack[1] == _trainshed ]]; then _trainshed; else compdef _trainshed trainshed; fi
)sh";

constexpr std::string_view kFish = R"sh(function __trainshed_complete
    set -l typed (commandline --current-process --tokenize)[1]
    set -l program (string replace -r '^~' $HOME -- $typed)
    set -l line (commandline --current-process --cut-at-cursor | string collect)
    set -l answer (command $program __complete $line 2>/dev/null)
    string join \n -- $answer[2..]
    if test "$answer[1]" = files
        __fish_complete_path (commandline --current-token --cut-at-cursor | string replace -r '^--.*?=' '')
    end
end
complete --command trainshed --no-files --keep-order --arguments '(__trainshed_complete)'
)sh";

constexpr auto kScripts = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"bash", kBash}, {"zsh", kZsh}, {"fish", kFish}});

// Splits as a shell would, but expands nothing. After a blank, the last word is empty.
std::vector<std::string> SplitLine(std::string_view line) {
  std::vector<std::string> words(1);
  char quote = 0;
  bool started = false;
  for (size_t i = 0; i < line.size(); ++i) {
    const char character = line[i];
    if (quote == 0 && absl::ascii_isspace(character)) {
      if (std::exchange(started, false)) words.emplace_back();
      continue;
    }
    if (character == '\\' && quote != '\'' && i + 1 < line.size()) {
      if (line[++i] == '\n') continue;
      words.back() += line[i];
    } else if (character == quote) {
      quote = 0;
    } else if (quote == 0 && (character == '"' || character == '\'')) {
      quote = character;
    } else {
      words.back() += character;
    }
    started = true;
  }
  return words;
}

// A shell puts a candidate on the command line as it is, and some come from the server.
bool IsPlainWord(std::string_view word) {
  return std::ranges::all_of(word, [](char character) {
    return absl::ascii_isalnum(character) || absl::StrContains("-_.:=", character);
  });
}

// Follows the words that are finished, and then knows what may come next.
class Cursor {
 public:
  Cursor(const CommandSyntax* root, const LookUp* look_up) : at_(root), look_up_(*look_up) {}

  void Pass(std::string_view word) {
    if (at_->command == Command::kServerStart || in_job_command_) return;
    if (const ValueSyntax* flag = std::exchange(open_flag_, nullptr)) {
      if (flag->name == "--server") server_ = word;
    } else if (word.starts_with('-') && word != "--") {
      const size_t equals = word.find('=');
      open_flag_ = FindFlagWithValue(word.substr(0, equals));
      if (open_flag_ != nullptr && equals != std::string_view::npos) Pass(word.substr(equals + 1));
    } else if (TakesCommand()) {
      in_job_command_ = true;
    } else if (const auto next = std::ranges::find(at_->commands, word, &CommandSyntax::name);
               next != at_->commands.end()) {
      at_ = &*next;
    } else if (word != "--") {
      ++positionals_;
    }
  }

  Completion Offer(std::string_view word) const {
    if (in_job_command_) return {.files = true};
    if (open_flag_ != nullptr) return OfferValues(*open_flag_);
    if (at_->command == Command::kServerStart) {
      return word.starts_with('-') ? Find(Lookup::kServerFlags) : Completion{.files = true};
    }
    if (word.starts_with('-')) return OfferFlags(word);
    if (TakesCommand()) return {.files = true};
    if (positionals_ < at_->positionals.size()) return OfferValues(at_->positionals[positionals_]);
    if (!at_->positionals.empty() && at_->positionals.back().repeats) {
      return OfferValues(at_->positionals.back());
    }
    Completion completion;
    for (const CommandSyntax& command : at_->commands) {
      completion.candidates.push_back({command.name, command.help});
    }
    return completion;
  }

 private:
  bool TakesCommand() const {
    return at_->command == Command::kRun || at_->command == Command::kSubmit ||
           at_->command == Command::kSweep || (at_->command == Command::kExec && positionals_ > 0);
  }

  const ValueSyntax* FindFlagWithValue(std::string_view name) const {
    const auto flag = std::ranges::find(at_->flags, name, &ValueSyntax::name);
    return flag == at_->flags.end() || flag->value_name.empty() ? nullptr : &*flag;
  }

  Completion Find(Lookup what) const { return {.candidates = look_up_(what, server_)}; }

  Completion OfferFlags(std::string_view word) const {
    Completion completion;
    const size_t equals = word.find('=');
    if (equals == std::string_view::npos) {
      for (const ValueSyntax& flag : at_->flags) {
        completion.candidates.push_back({flag.name, flag.help});
      }
    } else if (const ValueSyntax* flag = FindFlagWithValue(word.substr(0, equals))) {
      completion = OfferValues(*flag);
      for (Candidate& candidate : completion.candidates) candidate.word.insert(0, flag->name + "=");
    }
    return completion;
  }

  // The values are chosen by what the help calls this one.
  Completion OfferValues(const ValueSyntax& value) const {
    const std::string& name = value.value_name;
    if (name == "ID") return Find(JobsThatSuit());
    if (name == "USER") return Find(Lookup::kUsers);
    Completion completion;
    if (value.name == "--python") completion = Find(Lookup::kPythons);
    if (value.name == "--mount" || value.name == "--workdir") {
      completion = Find(Lookup::kDataFolders);
    }
    if (value.name == "--mount") {
      for (Candidate& folder : completion.candidates) folder.word += ':';
    }
    if (value.name == "--device") {
      for (const auto& [word, kind] : kDeviceWords) completion.candidates.push_back({word});
    }
    if (name == "STATE") {
      for (const char* state : {"queued", "running", "succeeded", "failed", "cancelled"})
        completion.candidates.push_back({state});
    }
    if (name == "SHELL") {
      for (const auto& [shell, script] : kScripts) {
        completion.candidates.push_back({std::string(shell)});
      }
    }
    for (const char* of_files : {"PATH", "FILE", "DIR", "ARRAY", "MODEL"}) {
      completion.files |= absl::StrContains(name, of_files);
    }
    return completion;
  }

  Lookup JobsThatSuit() const {
    for (const Command live :
         {Command::kCancel, Command::kSuspend, Command::kContinue, Command::kUpdate, Command::kExec,
          Command::kAttach, Command::kForward, Command::kStack}) {
      if (at_->command == live) return Lookup::kLiveJobs;
    }
    const bool ended = at_->command == Command::kRerun || at_->command == Command::kResume ||
                       at_->command == Command::kRemove;
    return ended ? Lookup::kEndedJobs : Lookup::kJobs;
  }

  const CommandSyntax* at_;
  const LookUp& look_up_;
  // A flag whose value comes next.
  const ValueSyntax* open_flag_ = nullptr;
  std::optional<std::string> server_;
  size_t positionals_ = 0;
  bool in_job_command_ = false;
};

}  // namespace

Completion Complete(const CommandSyntax& root, std::string_view line, const LookUp& look_up) {
  const std::vector<std::string> words = SplitLine(line);
  Cursor cursor(&root, &look_up);
  for (size_t i = 1; i + 1 < words.size(); ++i) cursor.Pass(words[i]);
  Completion completion = cursor.Offer(words.back());
  std::erase_if(completion.candidates, [&](const Candidate& candidate) {
    return !candidate.word.starts_with(words.back()) || !IsPlainWord(candidate.word);
  });
  return completion;
}

std::string FormatCompletion(const Completion& completion) {
  std::string text = completion.files ? "files\n" : "words\n";
  for (const Candidate& candidate : completion.candidates) {
    absl::StrAppend(&text, candidate.word, "\t", Printable(candidate.help, 100), "\n");
  }
  return text;
}

absl::StatusOr<std::string_view> CompletionScript(std::string_view shell) {
  for (const auto& [name, script] : kScripts) {
    if (name == shell) return script;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("'", Printable(shell), "' is not bash, zsh or fish"));
}

}  // namespace trainshed
