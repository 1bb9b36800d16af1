// Where the server keeps what, below its state folder. base/home.h has the parts that clients know.
#pragma once

#include <string_view>

#include "base/digest.h"
#include "base/file.h"
#include "server/store/ids.h"

namespace trainshed::server {

struct Layout {
  Path home;

  Path format() const { return home / "format"; }
  Path host() const { return home / "host"; }
  Path store() const { return home / "store"; }
  Path commit_mark() const { return home / "store.mark"; }
  Path environments() const { return home / "environments"; }
  Path logs() const { return home / "logs"; }
  // A Manifest of what was fetched from the job while it ran.
  Path handed_out(JobId id) const { return logs() / ToString(id) / "fetched"; }
  Path blobs() const { return home / "blobs"; }
  Path reserve() const { return home / "reserve"; }
  Path saved_flags() const { return home / "server.flags"; }
  Path plans() const { return home / "plans"; }
  Path park_trials() const { return home / "parking"; }
  Path settings_file() const { return home / "server.conf"; }
  Path tls() const { return home / "tls"; }
  // For workers that have taken on another account, and so cannot open the server's own socket.
  Path worker_socket() const { return home / "workers" / "server.sock"; }
  // Written by workers.
  Path spools() const { return home / "spools"; }
  // Written by jobs.
  Path jobs() const { return home / "jobs"; }
  Path job(JobId id) const { return jobs() / ToString(id); }
  // A file for each owner; see Assignment.shared_writes.
  Path shared_writes() const { return home / "writes"; }
  // See base/cache_layout.h. It is among the jobs' folders, since those are all that pods reach.
  Path caches() const { return jobs() / "caches"; }
  Path cache(std::string_view owner) const { return caches() / Digest(owner).substr(0, 32); }
  Path homes() const { return home / "homes"; }
};

}  // namespace trainshed::server
