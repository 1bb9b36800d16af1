#include "server/rpc/certificate.h"

#include <openssl/bn.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>

#include "absl/strings/str_cat.h"
#include "base/rpc/access_code.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

// Clients are given this very certificate, so an expiry would only lock them out.
constexpr int kDaysValid = 365 * 30;
// A client whose clock is behind must still find the certificate valid.
constexpr int kDaysBackdated = 2;
constexpr int kSerialBits = 63;

template <typename Object, auto Free>
using Owned = std::unique_ptr<Object, decltype([](Object* object) { Free(object); })>;
using Buffer = Owned<BIO, BIO_free>;
using Key = Owned<EVP_PKEY, EVP_PKEY_free>;
using X509Certificate = Owned<X509, X509_free>;

Buffer Reading(const std::string& text) {
  return Buffer(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

std::string TextOf(const Buffer& buffer) {
  BUF_MEM* memory = nullptr;
  BIO_get_mem_ptr(buffer.get(), &memory);
  return {memory->data, memory->length};
}

X509Certificate FirstCertificate(const std::string& pem) {
  return X509Certificate(PEM_read_bio_X509(Reading(pem).get(), nullptr, nullptr, nullptr));
}

absl::StatusOr<Certificate> MakeCertificate() {
  const Key key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"));
  const X509Certificate owned(X509_new());
  X509* certificate = owned.get();
  const Owned<BIGNUM, BN_free> serial(BN_new());
  const Owned<X509_EXTENSION, X509_EXTENSION_free> names(X509V3_EXT_conf_nid(
      nullptr, nullptr, NID_subject_alt_name, absl::StrCat("DNS:", kOwnCertificateName).c_str()));
  const Buffer chain(BIO_new(BIO_s_mem()));
  const Buffer secret(BIO_new(BIO_s_mem()));
  const bool made =
      key != nullptr && X509_set_version(certificate, X509_VERSION_3) == 1 &&
      BN_rand(serial.get(), kSerialBits, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) == 1 &&
      BN_to_ASN1_INTEGER(serial.get(), X509_get_serialNumber(certificate)) != nullptr &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(kOwnCertificateName), -1,
                                 -1, 0) == 1 &&
      X509_set_issuer_name(certificate, X509_get_subject_name(certificate)) == 1 &&
      X509_time_adj_ex(X509_getm_notBefore(certificate), -kDaysBackdated, 0, nullptr) != nullptr &&
      X509_time_adj_ex(X509_getm_notAfter(certificate), kDaysValid, 0, nullptr) != nullptr &&
      X509_add_ext(certificate, names.get(), -1) == 1 &&
      X509_set_pubkey(certificate, key.get()) == 1 &&
      X509_sign(certificate, key.get(), EVP_sha256()) > 0 &&
      PEM_write_bio_X509(chain.get(), certificate) == 1 &&
      PEM_write_bio_PrivateKey(secret.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr) == 1;
  if (made) return Certificate{.chain = TextOf(chain), .key = TextOf(secret)};
  const char* reason = ERR_reason_error_string(ERR_get_error());
  return absl::InternalError(
      absl::StrCat("cannot make a certificate: ", reason == nullptr ? "OpenSSL failed" : reason));
}

absl::Status Unusable(const Path& file, std::string_view why) {
  ERR_clear_error();
  return absl::FailedPreconditionError(absl::StrCat(Printable(file.native()), " ", why));
}

// gRPC would only say that it cannot listen.
absl::StatusOr<Certificate> ReadPair(const Path& chain_file, const Path& key_file) {
  Certificate pair;
  ASSIGN_OR_RETURN(pair.chain, ReadFile(chain_file));
  ASSIGN_OR_RETURN(pair.key, ReadFile(key_file));
  const X509Certificate certificate = FirstCertificate(pair.chain);
  if (certificate == nullptr) return Unusable(chain_file, "holds no certificate in PEM form");
  if (X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0) {
    return Unusable(chain_file, "holds a certificate that has expired");
  }
  const auto no_passphrase = [](char*, int, int, void*) { return 0; };
  const Key key(PEM_read_bio_PrivateKey(Reading(pair.key).get(), nullptr, no_passphrase, nullptr));
  if (key == nullptr) return Unusable(key_file, "holds no unencrypted private key in PEM form");
  if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    return Unusable(key_file, "is not the key of " + Printable(chain_file.native()));
  }
  return pair;
}

absl::StatusOr<Certificate> LoadOwn(const Path& folder) {
  const Path chain_file = folder / "certificate.pem";
  const Path key_file = folder / "key.pem";
  if (!Exists(chain_file)) {
    ASSIGN_OR_RETURN(const Certificate made, MakeCertificate());
    RETURN_IF_ERROR(MakeFolders(folder));
    RETURN_IF_ERROR(Sync(folder.parent_path()));
    // The key first, so that a certificate always has its key.
    RETURN_IF_ERROR(ReplaceFile(key_file, made.key));
    RETURN_IF_ERROR(ReplaceFile(chain_file, made.chain));
  }
  ASSIGN_OR_RETURN(Certificate own, ReadPair(chain_file, key_file));
  own.trusted = own.chain;
  own.is_own = true;
  return own;
}

}  // namespace

absl::StatusOr<Certificate> LoadCertificate(const Layout& layout, const NetworkSettings& settings) {
  if (settings.tls_cert.empty()) return LoadOwn(layout.tls());
  ASSIGN_OR_RETURN(Certificate given, ReadPair(settings.tls_cert, settings.tls_key));
  if (settings.tls_ca.empty()) return given;
  ASSIGN_OR_RETURN(given.trusted, ReadFile(settings.tls_ca));
  if (FirstCertificate(given.trusted) != nullptr) return given;
  return Unusable(settings.tls_ca, "holds no certificate in PEM form");
}

}  // namespace trainshed::server
