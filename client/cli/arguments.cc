#include "client/cli/arguments.h"

#include <algorithm>
#include <map>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"

namespace trainshed {
namespace {

constexpr const char* kRunFooter =
    "Everything after -- (or from the first word that is not a flag) is the command. Ctrl-C "
    "cancels the job, and a second one kills it; a lost terminal leaves it running. The exit "
    "status is the job's (128+N after signal N), 130 after Ctrl-C, or 125 if trainshed failed.";

// The commands and their flags, bound to the fields of one Arguments.
class Grammar {
 public:
  explicit Grammar(Arguments* arguments) : arguments_(*arguments) {
    constexpr size_t kFlagColumn = 32;
    constexpr size_t kPageWidth = 100;
    root_.get_formatter()->column_width(kFlagColumn);
    root_.get_formatter()->right_column_width(kPageWidth - kFlagColumn);
    root_.get_formatter()->long_option_alignment_ratio(6.0F / kFlagColumn);
    root_.get_formatter()->footer_paragraph_width(kPageWidth);
    root_.get_formatter()->label("SUBCOMMANDS", "COMMAND");
    root_.set_help_flag("-h,--help", "Print this help");
    root_.set_version_flag("--version", "trainshed " TRAINSHED_VERSION, "Print the version");
    // One command at most, so that a later word is never taken for another.
    root_.require_subcommand(0, 1);
    AddServerFlag(root_);
    AddJobCommands();
    AddServerCommands();
    AddLoginCommands();
    AddUserCommands();
    AddCompletionCommand();
    root_.footer(
        "Start with: trainshed run -- python train.py\n"
        "Each command has its own help: trainshed COMMAND --help");
  }

  absl::Status Parse(const std::vector<std::string>& words) {
    ASSIGN_OR_RETURN(std::vector<std::string> own, TakeOwnWords(words));
    std::ranges::reverse(own);
    try {
      root_.parse(own);
    } catch (const CLI::CallForHelp&) {
      arguments_.text = root_.help();
      return absl::OkStatus();
    } catch (const CLI::CallForVersion&) {
      arguments_.text = root_.version() + "\n";
      return absl::OkStatus();
    } catch (const CLI::ParseError& error) {
      return UsageError(Printable(error.what()));
    }
    const auto command = commands_.find(current_);
    if (command == commands_.end()) return UsageError("a command is missing");
    arguments_.command = command->second;
    return absl::OkStatus();
  }

  CommandSyntax Describe() const { return Describe(root_); }

 private:
  CommandSyntax Describe(const CLI::App& app) const {
    CommandSyntax syntax{.name = app.get_name(), .help = app.get_description()};
    if (const auto found = commands_.find(&app); found != commands_.end()) {
      syntax.command = found->second;
    }
    for (const CLI::Option* option : app.get_options()) {
      const int most = option->get_items_expected_max();
      ValueSyntax value{.name = option->get_name(), .help = option->get_description()};
      if (option->get_positional()) {
        value.value_name = value.name;
        value.repeats = most > 1;
        syntax.positionals.push_back(std::move(value));
      } else {
        if (most > 0) value.value_name = option->get_type_name();
        syntax.flags.push_back(std::move(value));
      }
    }
    for (const CLI::App* command : app.get_subcommands([](const CLI::App*) { return true; })) {
      syntax.commands.push_back(Describe(*command));
    }
    return syntax;
  }

  CLI::App& AddCommand(CLI::App& parent, Command command, const char* name, const char* help) {
    CLI::App* app = parent.add_subcommand(name, help)->group("COMMANDS");
    commands_[app] = command;
    const bool uses_server = command != Command::kLogin && command != Command::kLogout &&
                             command != Command::kCompletion;
    if (uses_server) AddServerFlag(*app);
    return *app;
  }

  static CLI::Option* AddValue(CLI::App& app, std::string_view name, std::string_view value_name,
                               std::string_view help,
                               const std::function<void(const std::string&)>& store) {
    return app.add_option_function<std::string>(std::string(name), store, std::string(help))
        ->type_name(std::string(value_name))
        ->trigger_on_parse();
  }

  void AddServerFlag(CLI::App& app) {
    AddValue(app, "--server", "ADDRESS",
             "HOST:PORT or unix:PATH (default: TRAINSHED_SERVER, your login, or a private server)",
             [this](const std::string& address) { arguments_.server = address; });
  }

  template <typename Flag, typename Value>
  static void AddFlags(CLI::App& app, std::span<const Flag> flags, std::vector<Value>& values) {
    for (const Flag& flag : flags) {
      const auto store = [&values, &flag](const std::string& value = "") {
        values.push_back({&flag, value});
      };
      if (flag.value_name.empty()) {
        app.add_flag_callback(std::string(flag.name), store, std::string(flag.help));
      } else {
        AddValue(app, flag.name, flag.value_name, flag.help, store);
      }
    }
  }

  void AddJobFlags(CLI::App& app) {
    app.usage(absl::StrCat("trainshed ", app.get_name(), " [OPTIONS] [--] COMMAND..."));
    AddFlags(app, JobFlags(), arguments_.job_flags);
  }

  void AddFitCommand() {
    CLI::App& fit =
        AddCommand(root_, Command::kFit, "fit", "Train a Keras model with the built-in trainer");
    fit.usage("trainshed fit MODEL.keras --x ARRAY --y ARRAY [OPTIONS]");
    fit.add_option("MODEL", arguments_.model, "A compiled model")->required()->option_text(" ");
    AddFlags(fit, FitFlags(), arguments_.fit_flags);
    AddFlags(fit, JobFlags(), arguments_.job_flags);
  }

  CLI::App& WithJson(CLI::App& app) {
    app.add_flag("--json", arguments_.json, "Print JSON");
    return app;
  }

  CLI::App& WithId(CLI::App& app) {
    app.add_option("ID", arguments_.id, "The job")->required()->option_text(" ");
    return app;
  }

  CLI::App& WithIds(CLI::App& app) {
    app.add_option("ID", arguments_.ids, "The jobs")->required()->option_text("...");
    return app;
  }

  void AddAttemptFlag(CLI::App& app, std::string_view help) {
    AddValue(app, "--attempt", "N", help, [this](const std::string& text) {
      if (!absl::SimpleAtoi(text, &arguments_.attempt) || arguments_.attempt < 1) {
        throw CLI::ValidationError("--attempt", "'" + text + "' is not a number from 1 up");
      }
    });
  }

  CLI::App& WithRank(CLI::App& app, std::string_view usual = "0") {
    const std::string help = absl::StrCat("Which of its --nodes, from 0 (default: ", usual, ")");
    AddValue(app, "--rank", "R", help, [this](const std::string& text) {
      if (!absl::SimpleAtoi(text, &arguments_.rank.emplace()) || arguments_.rank < 0) {
        throw CLI::ValidationError("--rank", "'" + text + "' is not a number from 0 up");
      }
    });
    return app;
  }

  void AddResumeCommand() {
    CLI::App& resume =
        WithId(AddCommand(root_, Command::kResume, "resume",
                          "Go on from an ended job's checkpoints, and print the new ID"));
    resume.usage("trainshed resume ID [OPTIONS] [-- COMMAND...]");
    resume.footer(
        "What is left out stays as the ended job had it, but for --after. Given a group, "
        "it resumes the runs that failed or were cancelled, and prints the group's ID.");
    resume.add_flag("--same-code", arguments_.same_code,
                    "Run the code that it ran, and not today's");
    AddFlags(resume, JobFlags(), arguments_.job_flags);
  }

  void AddSweepCommand() {
    CLI::App& sweep =
        AddCommand(root_, Command::kSweep, "sweep",
                   "Queue a run for each set of parameters, and print the group's ID");
    sweep.footer(
        "{NAME} in the command stands for a run's value, as in: trainshed sweep --grid lr=0.1,0.01 "
        "-- python train.py --lr {lr}");
    AddValue(sweep, "--grid", "NAME=A,B,...", "A parameter and its values (repeatable)",
             [this](const std::string& axis) { arguments_.grid.push_back(axis); });
    AddValue(sweep, "--from", "FILE", "Rows of parameters: CSV with a header, or JSON Lines",
             [this](const std::string& file) { arguments_.points_files.push_back(file); });
    AddValue(
        sweep, "--max-parallel", "N", "Runs under way at once (default: as many as fit)",
        [this](const std::string& text) {
          if (!absl::SimpleAtoi(text, &arguments_.max_parallel) || arguments_.max_parallel < 1) {
            throw CLI::ValidationError("--max-parallel",
                                       "'" + text + "' is not a number from 1 up");
          }
        });
    AddJobFlags(sweep);
  }

  void AddUpdateCommands() {
    WithIds(
        AddCommand(root_, Command::kSuspend, "suspend",
                   "Freeze jobs and their clocks, and park their GPU memory if that can be done"));
    WithIds(AddCommand(root_, Command::kContinue, "continue", "Let suspended jobs go on"));
    CLI::App& update = WithId(
        AddCommand(root_, Command::kUpdate, "update", "Change a live job's priority or timeout"));
    for (const JobFlag& flag : JobFlags()) {
      if (flag.name != "--priority" && flag.name != "--timeout") continue;
      AddFlags(update, std::span<const JobFlag>(&flag, 1), arguments_.job_flags);
    }
  }

  void AddOnly(CLI::App& app, std::string_view name, std::string_view value_name,
               std::string_view help) {
    AddValue(app, name, value_name, help,
             [this](const std::string& path) { arguments_.only.push_back(path); });
  }

  CLI::App& WithTerminalFlags(CLI::App& app) {
    app.add_flag("-t,--tty", arguments_.terminal, "Give it a terminal, as -it does; Ctrl-] leaves");
    app.add_flag("-i,--interactive", arguments_.interactive,
                 "Pass on typed input too, and not only piped");
    return app;
  }

  void AddListCommand() {
    CLI::App& list =
        WithJson(AddCommand(root_, Command::kList, "list", "List the jobs, newest first"));
    list.add_flag("--all", arguments_.all,
                  "Also those that have ended and are not among the newest 1,000");
    AddValue(list, "--state", "STATE",
             "Only queued, running, succeeded, failed or cancelled ones (repeatable)",
             [this](const std::string& text) {
               for (const std::string_view word : absl::StrSplit(text, ',')) {
                 v1::JobState& state = arguments_.states.emplace_back();
                 if (!v1::JobState_Parse(
                         "JOB_STATE_" + absl::AsciiStrToUpper(absl::StripAsciiWhitespace(word)),
                         &state) ||
                     state == v1::JOB_STATE_UNSPECIFIED) {
                   throw CLI::ValidationError(
                       "--state",
                       absl::StrCat("'", word,
                                    "' is not queued, running, succeeded, failed or cancelled"));
                 }
               }
             });
    AddValue(list, "--name", "GLOB", "Only those whose name, or else command, matches",
             [this](const std::string& glob) { arguments_.name = glob; });
    AddValue(list, "--group", "GROUP",
             "The runs of a sweep, with their parameters and last metrics",
             [this](const std::string& id) { arguments_.group = id; });
    AddValue(list, "--sort", "[-]METRIC",
             "By a metric's last value: lowest first, or with - highest",
             [this](const std::string& metric) { arguments_.sort = metric; });
  }

  void AddReachCommands() {
    CLI::App& ls =
        WithId(AddCommand(root_, Command::kLs, "ls", "List a job's results, also while it runs"));
    AddOnly(ls, "PATH", "", "Only this file or folder, or those that match");
    AddAttemptFlag(ls, "Its files as they were when this attempt ended");
    ls.add_flag("--checkpoints", arguments_.checkpoints, "Its checkpoints instead");
    WithRank(
        WithTerminalFlags(WithId(AddCommand(root_, Command::kExec, "exec",
                                            "Run a command, or a shell, inside a running job"))))
        .usage("trainshed exec [-it] [--rank R] ID [-- COMMAND...]");
    WithId(AddCommand(root_, Command::kAttach, "attach",
                      "Return to the terminal of a job that 'run -it' started"));
    WithRank(WithId(AddCommand(root_, Command::kForward, "forward",
                               "Carry a local port to one of a running job, as for TensorBoard")))
        .add_option("PORTS", arguments_.ports, "[LOCAL:]PORT")
        ->required()
        ->option_text(" ");
    WithRank(WithId(AddCommand(root_, Command::kStack, "stack",
                               "Print the stack of each Python process of a running job")),
             "all");
  }

  void AddFetchCommand() {
    CLI::App& fetch =
        WithId(AddCommand(root_, Command::kFetch, "fetch", "Copy a job's results into a folder"));
    fetch.add_option("DIR", arguments_.folder, "The folder (default: ./trainshed-ID)")
        ->option_text(" ");
    AddAttemptFlag(fetch, "Its files as they were when this attempt ended");
    fetch.add_flag("--checkpoints", arguments_.checkpoints, "Its checkpoints instead");
    AddOnly(fetch, "--only", "GLOB", "Only the files or folders that match (repeatable)");
    fetch.add_flag("--overwrite", arguments_.overwrite,
                   "Also replace files that were edited since the submit");
  }

  void AddJobCommands() {
    CLI::App& run = AddCommand(root_, Command::kRun, "run",
                               "Run a command as a job, show its output, and exit with its status");
    AddJobFlags(WithTerminalFlags(*run.footer(kRunFooter)));
    AddJobFlags(AddCommand(root_, Command::kSubmit, "submit", "Queue a job and print its ID"));
    AddSweepCommand();
    AddFitCommand();
    AddListCommand();
    WithJson(WithId(AddCommand(root_, Command::kStatus, "status",
                               "Show what a job waits for, or why its attempts ended")))
        .add_flag("--diff", arguments_.diff, "Print its changes to the Git commit instead");

    CLI::App& logs = WithId(AddCommand(root_, Command::kLogs, "logs", "Print a job's output"));
    logs.add_flag("-f,--follow", arguments_.follow, "Go on until the job has ended");
    AddAttemptFlag(logs, "Only this attempt, from 1");
    WithRank(logs, "0, and the end of any that failed");
    AddValue(logs, "--tail", "N", "Only the last N lines of what there is",
             [this](const std::string& text) {
               if (!absl::SimpleAtoi(text, &arguments_.tail.emplace()) || arguments_.tail < 0) {
                 throw CLI::ValidationError("--tail", "'" + text + "' is not a number from 0 up");
               }
             });
    logs.add_flag("--metrics", arguments_.metrics, "Print its metrics instead, as JSON lines");

    WithIds(
        AddCommand(root_, Command::kWait, "wait",
                   "Wait for jobs, and exit with the status of the first that did not succeed"));
    WithIds(AddCommand(root_, Command::kCancel, "cancel", "Cancel jobs"))
        .add_flag("--force", arguments_.force, "Kill at once, with no time to save");
    AddUpdateCommands();
    WithId(AddCommand(root_, Command::kRerun, "rerun",
                      "Submit an ended job again, and print the new ID"));
    AddResumeCommand();
    WithIds(AddCommand(root_, Command::kRemove, "remove",
                       "Delete ended jobs, with their logs and results"))
        .add_flag("--force", arguments_.force,
                  "Even with checkpoints, or results that were never fetched");
    AddFetchCommand();
    AddReachCommands();
  }

  void AddServerCommands() {
    WithJson(AddCommand(root_, Command::kDevices, "devices", "Show who has how much memory"));
    AddCommand(root_, Command::kDoctor, "doctor", "Show what is measured and enforced, and how");
    CLI::App& dashboard = AddCommand(root_, Command::kDashboard, "dashboard",
                                     "Open the status page, and print its link");
    dashboard.add_option("ID", arguments_.id, "The job to show first")->option_text(" ");
    dashboard.add_flag("--no-open", arguments_.no_open, "Only print the link");
    CLI::App& server = *root_.add_subcommand("server", "Start, stop, drain or inspect the server");
    AddServerFlag(*server.group("COMMANDS"));
    AddCommand(server, Command::kServerStart, "start",
               "Start the private server; its flags are kept for later automatic starts");
    AddCommand(server, Command::kServerStop, "stop",
               "Stop it now; running jobs go on, and the next server adopts them");
    AddCommand(server, Command::kServerDrain, "drain",
               "Start no more jobs, and stop it once the running ones have ended");
    WithJson(AddCommand(server, Command::kServerStatus, "status", "Show its state and limits"));
  }

  void AddLoginCommands() {
    CLI::App& login =
        AddCommand(root_, Command::kLogin, "login", "Check an access code, and use its server");
    login.add_option("ADDRESS", arguments_.address, "HOST:PORT")->required()->option_text(" ");
    login
        .add_option("CODE", arguments_.code, "From 'trainshed user add' (default: standard input)")
        ->option_text(" ");
    AddValue(login, "--ca-file", "FILE", "Trust this authority, if the code holds no certificate",
             [this](const std::string& path) { arguments_.ca_file = path; });
    AddCommand(root_, Command::kLogout, "logout", "Forget the login");
  }

  CLI::App& WithUser(CLI::App& app) {
    app.add_option("USER", arguments_.user, "The user's name")->required()->option_text(" ");
    return app;
  }

  void AddQuotaFlag(CLI::App& app, const char* name, const char* help,
                    void (v1::Quota::*set)(int32_t)) {
    AddValue(app, name, "N", help, [this, name, set](const std::string& text) {
      int limit = 0;
      if (!absl::SimpleAtoi(text, &limit) || limit < 0) {
        throw CLI::ValidationError(name, "'" + text + "' is not a number from 0 up");
      }
      (arguments_.user_settings.mutable_quota()->*set)(limit);
    });
  }

  void AddUserSettings(CLI::App& add) {
    v1::AddUserRequest& settings = arguments_.user_settings;
    CLI::Option* admin = add.add_flag_callback(
        "--admin", [&settings] { settings.set_admin(true); },
        "Let them see every job, and manage users and the server");
    add.add_flag_callback(
           "--no-admin", [&settings] { settings.set_admin(false); }, "Take that right away")
        ->excludes(admin);
    AddValue(
        add, "--account", "ACCOUNT",
        "The Unix account of their jobs on a root server (default: the one with their name)",
        [&settings](const std::string& name) { settings.set_account(EscapeStrayBytes(name)); });
    AddQuotaFlag(add, "--max-running", "Jobs running at once", &v1::Quota::set_running_jobs);
    AddQuotaFlag(add, "--max-gpus", "GPUs in use at once", &v1::Quota::set_gpus);
    AddValue(add, "--max-memory", "SIZE", "Host memory budgeted at once",
             [&settings](const std::string& text) {
               const absl::StatusOr<Bytes> size =
                   absl::StripAsciiWhitespace(text) == "0" ? Bytes{0} : ParseSize(text);
               if (!size.ok()) {
                 throw CLI::ValidationError("--max-memory", std::string(size.status().message()));
               }
               settings.mutable_quota()->set_host_memory_bytes(*size);
             });
    AddQuotaFlag(add, "--max-queued", "Jobs waiting at once", &v1::Quota::set_queued_jobs);
    add.add_flag_callback(
        "--no-token", [&settings] { settings.set_no_token(true); }, "Only change the settings");
    add.footer("A limit of 0 is no limit. A setting that is left out stays as it was.");
  }

  void AddUserCommands() {
    CLI::App& user = *root_.add_subcommand("user", "Add, revoke or list a server's users");
    AddServerFlag(*user.group("COMMANDS"));
    AddUserSettings(WithJson(WithUser(AddCommand(
        user, Command::kUserAdd, "add", "Make or change a user, and print their login command"))));
    AddValue(WithUser(AddCommand(user, Command::kUserRevoke, "revoke", "End a user's tokens")),
             "--token", "TOKEN_ID", "Only this one, as 'trainshed user list' shows it",
             [this](const std::string& id) {
               // An unset shell variable must not come to mean all of them.
               if (id.empty()) throw CLI::ValidationError("--token", "the ID is empty");
               arguments_.token_id = id;
             });
    WithJson(AddCommand(user, Command::kUserList, "list", "List the users, quotas and tokens"));
  }

  void AddCompletionCommand() {
    AddCommand(root_, Command::kCompletion, "completion", "Print a shell's completion script")
        .footer(
            "In ~/.bashrc or ~/.zshrc: source <(trainshed completion SHELL)\n"
            "In config.fish: trainshed completion fish | source")
        ->add_option("SHELL", arguments_.shell, "bash, zsh or fish")
        ->required()
        ->option_text(" ");
  }

  bool At(Command command) const {
    const auto found = commands_.find(current_);
    return found != commands_.end() && found->second == command;
  }

  // Returns the words for CLI11, and keeps the others from it: it would split "[a,b]", and take a
  // job's own --help for ours. Leaves `current_` at the command that the words name.
  absl::StatusOr<std::vector<std::string>> TakeOwnWords(const std::vector<std::string>& words) {
    std::vector<std::string> own;
    auto word = words.begin();
    bool has_exec_id = false;
    for (; word != words.end() && !At(Command::kServerStart); ++word) {
      const bool takes_command =
          At(Command::kRun) || At(Command::kSubmit) || At(Command::kSweep) || has_exec_id;
      if (*word == "--") {
        const bool starts_command = takes_command || At(Command::kResume);
        if (!starts_command) own.insert(own.end(), word, words.end());
        word = starts_command ? word + 1 : words.end();
        break;
      }
      if (word->size() > 1 && word->starts_with('-')) {
        const size_t equals = word->find('=');
        const std::string name = *word == "-it" || *word == "-ti" ? "-t" : word->substr(0, equals);
        const CLI::Option* flag = current_->get_option_no_throw(name);
        if (flag == nullptr) return UsageError("unknown flag " + Printable(name));
        own.push_back(name);
        if (flag->get_items_expected_max() == 0) {
          if (equals != std::string::npos) return UsageError(name + " takes no value");
        } else if (equals != std::string::npos) {
          own.push_back(word->substr(equals + 1));
        } else if (std::next(word) != words.end() && !std::next(word)->starts_with("--")) {
          own.push_back(*++word);
        } else {
          return UsageError(name + " needs a value");
        }
        continue;
      }
      if (takes_command) break;
      has_exec_id = At(Command::kExec);
      if (!commands_.contains(current_)) {
        const CLI::App* command =
            word->empty() ? nullptr : current_->get_subcommand_no_throw(*word);
        if (command == nullptr) return UsageError("unknown command '" + Printable(*word) + "'");
        current_ = command;
        absl::StrAppend(&current_name_, " ", *word);
      }
      own.push_back(*word);
    }
    arguments_.rest.assign(word, words.end());
    return own;
  }

  absl::Status UsageError(std::string_view problem) const {
    return absl::InvalidArgumentError(absl::StrCat(problem, "; see '", current_name_, " --help'"));
  }

  Arguments& arguments_;
  CLI::App root_{"Runs training jobs within measured memory, and says why they die.", "trainshed"};
  std::map<const CLI::App*, Command> commands_;
  const CLI::App* current_ = &root_;
  std::string current_name_ = "trainshed";
};

}  // namespace

CommandSyntax DescribeGrammar() {
  Arguments unused;
  return Grammar(&unused).Describe();
}

absl::StatusOr<Arguments> ParseArguments(std::vector<std::string> words) {
  if (words.size() == 2 && words.front() == "__complete") {
    return Arguments{.command = Command::kComplete, .text = words.back()};
  }
  if (!words.empty() && words.front() == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  Arguments arguments;
  RETURN_IF_ERROR(Grammar(&arguments).Parse(words));
  return arguments;
}

}  // namespace trainshed
