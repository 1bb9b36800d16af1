// Gives trees of files to another Unix account. Only root can.
#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/status/status.h"
#include "base/account.h"

namespace trainshed::server {

// Unset if there is no such file. It follows no link.
std::optional<uid_t> OwnerOf(const Path& path);

// Takes away what the file's group and others may do. A link is left alone.
absl::Status MakePrivate(const Path& path);

// Makes `top` private, and gives the account all in it that has the same owner as `top` itself. It
// follows no link and enters no other file system. `top` changes last, so that a repeat completes
// what was cut short. A missing one is no error.
absl::Status HandOverTree(const Path& top, const Account& account);

}  // namespace trainshed::server
