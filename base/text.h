// Turns users' bytes into text that is safe to show.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace trainshed {

// The length of the well-formed UTF-8 character that `bytes` starts with, or 0.
size_t Utf8CharacterLength(std::string_view bytes);

// One line of valid UTF-8 that a terminal only displays: control characters and stray bytes become
// \xNN. Past `max_bytes` it is cut between characters, and ends in "...".
std::string Printable(std::string_view bytes, size_t max_bytes = 1000);

// Whether a variable's name suggests a token, a key or a password.
bool LooksSecret(std::string_view name);

// `text` with "****" for the name and password in each of its URLs.
std::string WithoutPasswords(std::string_view text);

// "1 job", "2 jobs".
std::string Count(int64_t count, std::string_view noun);

// "SIGSEGV", or "signal 40" for one without a name.
std::string SignalName(int signal);

}  // namespace trainshed
