// The functions that list folders. A submitted file that has gone since is listed after the real
// ones, because Python looks for modules in a listing.
#include <dirent.h>

#include <algorithm>
#include <cstring>

#include "worker/tracer/preload/journal.h"
#include "worker/tracer/preload/pins.h"
#include "worker/tracer/preload/table.h"
#include "worker/tracer/preload/wrap.h"

namespace trainshed::tracer {
namespace {

// A listing that has passed its real entries, and has had one more.
struct Extension {
  DIR* listing;
  size_t next_pin;
  dirent entry;
};

std::array<Extension, 64> extensions;

// With null, it claims a free one for `owner`.
Extension* FindExtension(DIR* listing, DIR* owner) {
  for (Extension& extension : extensions) {
    DIR* expected = listing;
    if (__atomic_load_n(&extension.listing, __ATOMIC_RELAXED) == listing &&
        __atomic_compare_exchange_n(&extension.listing, &expected, owner, false, __ATOMIC_ACQ_REL,
                                    __ATOMIC_RELAXED)) {
      return &extension;
    }
  }
  return nullptr;
}

dirent* Extend(DIR* listing) {
  Extension* extension = FindExtension(listing, listing);
  size_t index = extension == nullptr ? 0 : extension->next_pin;
  const Pin* pin = NextMissingPin(dirfd(listing), index);
  if (pin != nullptr && extension == nullptr) extension = FindExtension(nullptr, listing);
  if (pin == nullptr || extension == nullptr) return nullptr;
  extension->next_pin = index;
  extension->entry = {
      .d_ino = std::max<uint64_t>(pin->inode, 1),
      .d_reclen = sizeof(dirent),
      .d_type = static_cast<unsigned char>(pin->kind == Pin::kFolder ? DT_DIR : DT_REG)};
  const std::string_view name = LastPart(PathOf(*pin));
  std::memcpy(extension->entry.d_name, name.data(), std::min<size_t>(name.size(), NAME_MAX));
  return &extension->entry;
}

}  // namespace

TRAINSHED_WRAP(DIR*, opendir, const char* path) {
  Copy copy;
  const char* shown = PathToRead(AT_FDCWD, path, copy);
  DIR* listing = next_opendir(shown == nullptr ? path : shown);
  if (listing != nullptr) NoteOpened(dirfd(listing), O_RDONLY);
  return listing;
}

TRAINSHED_WRAP(dirent*, readdir, DIR* listing) {
  dirent* entry = next_readdir(listing);
  return entry != nullptr ? entry : Extend(listing);
}

TRAINSHED_WRAP(dirent*, readdir64, DIR* listing) {
  dirent* entry = next_readdir64(listing);
  return entry != nullptr ? entry : Extend(listing);
}

TRAINSHED_WRAP(void, rewinddir, DIR* listing) {
  FindExtension(listing, nullptr);
  next_rewinddir(listing);
}

TRAINSHED_WRAP(int, closedir, DIR* listing) {
  FindExtension(listing, nullptr);
  return next_closedir(listing);
}

}  // namespace trainshed::tracer
