#pragma once

#include <string>
#include <string_view>

namespace trainshed::worker {

// uv's reason for failing, from the end of its output: one printable line, with no password in it
// and no full stop at its end.
std::string ReasonOfUv(std::string_view output);

}  // namespace trainshed::worker
