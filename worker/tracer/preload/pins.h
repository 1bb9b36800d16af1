// Shows a job its code as it was submitted. A pinned file that has changed since is read from a
// copy in the mirror, until the job itself writes or removes it. Writes always go to the real one.
#pragma once

#include <optional>

#include "worker/tracer/preload/paths.h"

namespace trainshed::tracer {

// What is read in place of a changed file. If the mirror's disk is full, it lies in memory for as
// long as this lasts, and `path` is a link to it, which must be followed.
struct Copy {
  Text path;
  RawFile memory;
};

// The path to read instead of `path`, which may be that of `copy`. Null, with the reason in errno,
// if the copy could not be made.
const char* PathToRead(int folder, const char* path, Copy& copy);
// The same for opening it, which also keeps Python from bytecode of another version of the source.
const char* PathToOpen(int folder, const char* path, Copy& copy);
// Whether it is bytecode that Python has compiled from an old source, and so must not be saved.
bool IsStaleBytecode(int folder, const char* path);

// Before the job writes, replaces or removes `path`: saves an edit that would be lost. Returns its
// pin, which is null unless it has one that still holds. Returns nothing, with the reason in errno,
// if the edit could not be saved: the change must then fail.
std::optional<Pin*> BeforeChange(int folder, const char* path);
// After the change: from now on the job sees the real file, or the real folder and all below it.
void Release(Pin* pin);

// The next pin from `index` on that belongs directly in `folder` and is gone from it, or null.
const Pin* NextMissingPin(int folder, size_t& index);

}  // namespace trainshed::tracer
