#include "server/sweep/points_file.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"
#include "nlohmann/json.hpp"
#include "re2/re2.h"

namespace trainshed::server {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr int kDeepestJson = 32;
// As a spreadsheet writes a number where the comma is the decimal mark. "64,64" may be a list.
constexpr LazyRE2 kDecimalComma = {R"([-+]?(?:0,\d+|\d,\d+[eE][-+]?\d+))"};
// Spaces, tabs and the no-break space.
constexpr LazyRE2 kPadded = {R"((?s)[ \t\x{a0}]*(.*?)[ \t\x{a0}]*)"};

template <typename... Parts>
absl::Status AtLine(int line, const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat("line ", line, " ", parts...));
}

std::string Trimmed(std::string_view text) {
  std::string inner(text);
  RE2::FullMatch(text, *kPadded, &inner);
  return inner;
}

// Takes a quoted value off the front of `text`. Nothing if its quote is never closed.
std::optional<std::string> TakeQuoted(std::string_view& text) {
  std::string value;
  do {
    const size_t end = text.find('"', 1);
    if (end == std::string_view::npos) return std::nullopt;
    value += text.substr(1, end);
    text.remove_prefix(end + 1);
  } while (text.starts_with('"'));
  value.pop_back();
  return value;
}

struct Cell {
  std::string text;
  bool quoted = false;
};

class CsvReader {
 public:
  CsvReader(std::string_view text, char separator) : rest_(text), stops_{separator, '\n'} {}

  bool done() const { return rest_.empty(); }
  // Where the latest row began.
  int line() const { return line_; }

  absl::StatusOr<std::vector<Cell>> NextRow() {
    line_ = next_line_++;
    std::vector<Cell> cells;
    for (bool more = true; more;) {
      ASSIGN_OR_RETURN(cells.emplace_back(), NextCell());
      more = rest_.starts_with(stops_[0]);
      rest_.remove_prefix(rest_.empty() ? 0 : 1);
    }
    return cells;
  }

 private:
  std::string TakePlain() {
    const std::string_view text = rest_.substr(0, rest_.find_first_of(stops_));
    rest_.remove_prefix(text.size());
    return Trimmed(text);
  }

  absl::StatusOr<Cell> NextCell() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with('"')) return Cell{TakePlain()};
    const std::optional<std::string> text = TakeQuoted(rest_);
    if (!text) return AtLine(line_, "has a quote that is never closed");
    next_line_ += static_cast<int>(std::ranges::count(*text, '\n'));
    if (!TakePlain().empty()) return AtLine(line_, "has text after a closing quote");
    return Cell{*text, /*quoted=*/true};
  }

  std::string_view rest_;
  const std::string stops_;
  int line_ = 0;
  int next_line_ = 1;
};

// The one that the header has outside its quotes.
absl::StatusOr<char> FindSeparator(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\n,;"), text.size()));
  std::string found;
  bool quoted = false;
  for (const char each : absl::StripTrailingAsciiWhitespace(text.substr(0, text.find('\n')))) {
    quoted = quoted != (each == '"');
    if (!quoted && absl::StrContains(",;\t", each) && !absl::StrContains(found, each))
      found += each;
  }
  if (found.size() > 1) std::erase(found, '\t');
  if (found.size() < 2) return found.empty() ? ',' : found[0];
  return absl::InvalidArgumentError("its header has both commas and semicolons; use one kind");
}

bool IsBlank(const Cell& cell) { return cell.text.empty(); }

absl::Status AddRow(const std::vector<Cell>& header, std::vector<Cell> cells, int line,
                    char separator, PointTable& table) {
  while (cells.size() > header.size() && IsBlank(cells.back())) cells.pop_back();
  if (cells.size() != header.size()) {
    const std::string hint =
        absl::StrCat("; remove any title above the header, and quote a value that holds a '",
                     Printable({&separator, 1}), "'");
    return AtLine(line, "has ", Count(std::ssize(cells), "value"),
                  ", and the header that ends in '", Printable(header.back().text, 40), "' has ",
                  header.size(), cells.size() > header.size() ? hint : "");
  }
  // Files that were joined with `cat` have a header each.
  if (std::ranges::equal(cells, header, {}, &Cell::text, &Cell::text)) return absl::OkStatus();
  std::vector<std::string>& row = table.rows.emplace_back();
  for (size_t column = 0; column < header.size(); ++column) {
    const Cell& cell = cells[column];
    // Such as the index that pandas writes.
    if (IsBlank(header[column])) continue;
    if (!cell.quoted && RE2::FullMatch(cell.text, *kDecimalComma)) {
      return AtLine(line, "has ", cell.text, ", which may be a number with a decimal comma or a ",
                    "list; write the number with a point, or put the list in quotes");
    }
    row.push_back(cell.text);
  }
  return absl::OkStatus();
}

absl::StatusOr<PointTable> ReadCsv(std::string_view text) {
  // Excel's own way to name the separator.
  const bool names_it = text.starts_with("sep=") && text.find('\n') == 5;
  ASSIGN_OR_RETURN(const char separator, names_it ? text[4] : FindSeparator(text));
  CsvReader reader(text.substr(names_it ? 5 : 0), separator);
  PointTable table;
  std::vector<Cell> header;
  while (!reader.done()) {
    ASSIGN_OR_RETURN(std::vector<Cell> cells, reader.NextRow());
    if (std::ranges::all_of(cells, IsBlank)) continue;
    if (!header.empty()) {
      RETURN_IF_ERROR(AddRow(header, std::move(cells), reader.line(), separator, table));
      continue;
    }
    header = std::move(cells);
    while (IsBlank(header.back())) header.pop_back();
    for (const Cell& cell : header) {
      if (!IsBlank(cell)) table.names.push_back(Trimmed(cell.text));
    }
  }
  return table;
}

Json ParseJson(std::string_view text) {
  bool too_deep = false;
  Json value = Json::parse(
      text,
      [&](int depth, Json::parse_event_t, Json&) {
        too_deep = too_deep || depth > kDeepestJson;
        return !too_deep;
      },
      /*allow_exceptions=*/false);
  return too_deep ? Json() : value;
}

// `place` is such as "line 3".
absl::Status AddObject(const Json& object, const std::string& place, PointTable& table) {
  if (!object.is_object()) {
    return absl::InvalidArgumentError(
        place + " is not a JSON object; JSON has no comments, NaN or trailing commas");
  }
  if (object.empty()) return absl::OkStatus();
  for (const auto& item : object.items()) {
    if (table.rows.empty()) table.names.push_back(item.key());
    if (table.rows.empty() || object.size() <= table.names.size()) continue;
    if (std::ranges::count(table.names, item.key()) == 0) {
      return absl::InvalidArgumentError(
          absl::StrCat(place, " has '", Printable(item.key()), "', which the first row lacks"));
    }
  }
  std::vector<std::string>& row = table.rows.emplace_back();
  for (const std::string& name : table.names) {
    const auto value = object.find(name);
    if (value == object.end()) {
      return absl::InvalidArgumentError(absl::StrCat(place, " lacks '", Printable(name), "'"));
    }
    row.push_back(value->is_string() ? value->get<std::string>() : value->dump());
  }
  return absl::OkStatus();
}

absl::StatusOr<PointTable> ReadJson(std::string_view text) {
  PointTable table;
  if (const Json whole = ParseJson(text); whole.is_array() || whole.is_object()) {
    for (int number = 0; const Json& each : whole.is_array() ? whole : Json::array({whole})) {
      RETURN_IF_ERROR(AddObject(each, absl::StrCat("row ", ++number), table));
    }
    return table;
  }
  for (int number = 0; const std::string_view line : absl::StrSplit(text, '\n')) {
    const std::string place = absl::StrCat("line ", ++number);
    if (!Trimmed(line).empty()) RETURN_IF_ERROR(AddObject(ParseJson(line), place, table));
  }
  return table;
}

}  // namespace

absl::StatusOr<PointTable> ReadPointsFile(std::string_view content) {
  if (absl::StrContains(content, '\0')) {
    return absl::InvalidArgumentError(
        "it holds NUL bytes, as UTF-16 and workbooks do; save it as CSV in UTF-8");
  }
  // Files that were joined have a byte order mark each, and DOS ends a file with Ctrl-Z.
  const std::string text = absl::StrReplaceAll(
      absl::StripSuffix(content, "\x1a"), {{kByteOrderMark, ""}, {"\r\n", "\n"}, {"\r", "\n"}});
  for (int number = 0; const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    if (EscapeStrayBytes(line) != line)
      return AtLine(number, "is not UTF-8; save the file as that");
  }
  const std::string_view start = absl::StripLeadingAsciiWhitespace(text);
  const bool is_json =
      start.starts_with('{') || start.starts_with('[') || absl::StrContains(text, "\n{\"");
  ASSIGN_OR_RETURN(PointTable table, is_json ? ReadJson(text) : ReadCsv(text));
  if (!table.rows.empty()) return table;
  return absl::InvalidArgumentError(table.names.empty() ? "it is empty"
                                                        : "it has a header, and no rows");
}

absl::StatusOr<std::vector<std::string>> SplitValues(std::string_view text) {
  std::vector<std::string> values;
  while (!(text = absl::StripLeadingAsciiWhitespace(text)).empty()) {
    const bool quoted = text.starts_with('"');
    const std::optional<std::string> inner = quoted ? TakeQuoted(text) : "";
    size_t end = 0;
    int depth = 0;
    for (; end < text.size() && (text[end] != ',' || depth > 0); ++end) {
      depth += absl::StrContains("([{", text[end]) - absl::StrContains(")]}", text[end]);
    }
    const std::string plain = Trimmed(text.substr(0, end));
    if (!inner || depth > 0)
      return absl::InvalidArgumentError("a quote or bracket is never closed");
    if (quoted != plain.empty()) {
      return absl::InvalidArgumentError(quoted ? "there is text after a closing quote"
                                               : "a value is missing; write \"\" for an empty one");
    }
    values.push_back(quoted ? *inner : plain);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return values;
}

}  // namespace trainshed::server
