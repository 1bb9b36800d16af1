// A source of host names for the C library, as mDNS is one. It knows only gpu-box.test.
#include <netdb.h>
#include <netinet/in.h>
#include <nss.h>

#include <cstring>
#include <new>

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): glibc's name for it.
extern "C" [[gnu::visibility("default")]] nss_status _nss_lab_gethostbyname4_r(
    const char* name, gaih_addrtuple** found, char* buffer, size_t /*size*/, int* /*error*/,
    int* host_error, int32_t* /*time_to_live*/) {
  if (std::strcmp(name, "gpu-box.test") != 0) {
    *host_error = HOST_NOT_FOUND;
    return NSS_STATUS_NOTFOUND;
  }
  if (*found == nullptr) *found = new (buffer) gaih_addrtuple;
  **found = {.family = AF_INET, .addr = {htonl(INADDR_LOOPBACK)}};
  return NSS_STATUS_SUCCESS;
}
