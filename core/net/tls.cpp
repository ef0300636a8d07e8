#include "net/tls.h"

#ifdef VICEROY_TLS

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/random.h"

namespace viceroy::net {
namespace {

// Otherwise OpenSSL frees its state when the process starts to exit, while our threads still serve peers.
[[gnu::constructor]] void keep_state_at_exit() { OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr); }

std::string last_error() {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown error";
}

// The error queue says only that a certificate was refused, and not whether a clock is wrong.
std::string failure_of(const SSL* ssl) {
  const long result = SSL_get_verify_result(ssl);
  return "TLS failed: " + last_error() +
         (result == X509_V_OK ? "" : std::string(" (") + X509_verify_cert_error_string(result) + ")");
}

// AES-GCM is safe for about 380 GB under one key, which a job passes in minutes, and OpenSSL does not count.
// So this updates the key now and then, which costs little. The output needs room for the records and one
// update.
bool encrypt(SSL* ssl, const char* plain, std::size_t size) {
  constexpr std::uint64_t kBytesPerKey = 32 << 20;
  const auto key = [ssl] { return BIO_number_written(SSL_get_wbio(ssl)) / kBytesPerKey; };
  const std::uint64_t before = key();
  std::size_t written = 0;
  if (SSL_write_ex(ssl, plain, size, &written) != 1) return false;
  return key() == before ||
         (SSL_key_update(ssl, SSL_KEY_UPDATE_NOT_REQUESTED) == 1 && SSL_do_handshake(ssl) == 1);
}

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string(what) + " (" + last_error() + ")");
}

template <class T, class Free>
std::shared_ptr<T> own(T* pointer, Free free, const char* what = "OpenSSL failed") {
  require(pointer != nullptr, what);
  return {pointer, free};
}

std::shared_ptr<BIO> reader(const std::string& text) {
  return own(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
}

std::string drain(BIO* memory) {
  std::string bytes(BIO_ctrl_pending(memory), '\0');
  if (!bytes.empty()) BIO_read(memory, bytes.data(), static_cast<int>(bytes.size()));
  return bytes;
}

std::shared_ptr<EVP_PKEY> make_key() {
  return own(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
}

// With no issuer, it is an authority that signs itself.
std::shared_ptr<X509> certify(EVP_PKEY* key, X509* issuer, EVP_PKEY* issuer_key) {
  constexpr long kDay = 86400;
  auto certificate = own(X509_new(), X509_free);
  X509* made = certificate.get();
  const std::string name = "viceroy-" + std::to_string(random_id());
  X509_set_version(made, X509_VERSION_3);
  ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), random_id());
  X509_gmtime_adj(X509_getm_notBefore(made), -kDay);  // Hosts' clocks differ.
  X509_gmtime_adj(X509_getm_notAfter(made), 730 * kDay);
  const auto subject = own(X509_NAME_new(), X509_NAME_free);
  X509_NAME_add_entry_by_txt(subject.get(), "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0);
  X509_set_subject_name(made, subject.get());
  X509_set_issuer_name(made, X509_get_subject_name(issuer != nullptr ? issuer : made));
  X509_set_pubkey(made, key);
  const char* role = issuer != nullptr ? "critical,CA:FALSE" : "critical,CA:TRUE";
  X509_add_ext(
      made,
      own(X509V3_EXT_conf_nid(nullptr, nullptr, NID_basic_constraints, role), X509_EXTENSION_free).get(), -1);
  require(X509_sign(made, issuer_key, EVP_sha256()) > 0, "cannot sign a certificate");
  return certificate;
}

int no_password(char*, int, int, void*) { return -1; }

// OpenSSL would make a system call for each record. So it works on a pair of rings, which the socket fills
// and empties in place.
class SecureStream final : public Stream {
 public:
  SecureStream(Fd socket, SSL_CTX* context, bool accepting)
      : Stream(std::move(socket)), ssl_(own(SSL_new(context), SSL_free)) {
    BIO* inner = nullptr;
    BIO* outer = nullptr;
    BIO_new_bio_pair(&inner, kRing, &outer, kRing);
    rings_ = own(outer, BIO_free);
    SSL_set_bio(ssl_.get(), inner, inner);
    // The fastest suite, and as strong as the certificates' keys.
    SSL_set_ciphersuites(ssl_.get(), "TLS_AES_128_GCM_SHA256");
    (accepting ? SSL_set_accept_state : SSL_set_connect_state)(ssl_.get());
  }

  std::size_t send(std::span<const iovec> parts, bool more) override {
    ERR_clear_error();
    established_ = established_ || succeeded(SSL_do_handshake(ssl_.get()));
    if (!established_ || blocked()) flush(false);
    if (!established_ || blocked()) return 0;
    std::size_t total = 0;
    std::vector<iovec> copies(parts.begin(), parts.end());
    std::span<iovec> rest = copies;
    for (net::advance(rest, 0); !rest.empty();) {
      // Make room first. OpenSSL requires a write that did not fit to be repeated with the same bytes, and
      // their owner may change them meanwhile.
      if (BIO_ctrl_get_write_guarantee(SSL_get_wbio(ssl_.get())) < kRecord + kRecordOverhead) flush(true);
      if (blocked()) return total;
      const std::string_view record = next_record(rest);
      if (!encrypt(ssl_.get(), record.data(), record.size())) fail();
      net::advance(rest, record.size());
      total += record.size();
    }
    flush(more);
    return total;
  }

  std::size_t receive(std::span<const iovec> parts) override {
    ERR_clear_error();
    std::size_t total = 0;
    for (const iovec& part : parts) {
      for (std::size_t done = 0, count = 0; done < part.iov_len; done += count, total += count) {
        while (!succeeded(
            SSL_read_ex(ssl_.get(), static_cast<char*>(part.iov_base) + done, part.iov_len - done, &count))) {
          // Return what was read before `fill` can throw at the end of the stream.
          if (total > 0 || !fill()) return total;
        }
      }
    }
    return total;
  }

 private:
  static constexpr std::size_t kRing = 272 << 10;
  static constexpr std::size_t kRecord = 16 << 10;
  static constexpr std::size_t kRecordOverhead = 512;  // With room for a key update.

  [[noreturn]] void fail() const { throw Broken(failure_of(ssl_.get())); }

  bool succeeded(int result) const {
    if (result != 1 && SSL_get_error(ssl_.get(), result) != SSL_ERROR_WANT_READ) fail();
    return result == 1;
  }

  // Headers and other small parts share a record with what follows them.
  std::string_view next_record(std::span<const iovec> parts) {
    const auto text = [](const iovec& part) {
      return std::string_view(static_cast<char*>(part.iov_base), part.iov_len);
    };
    if (parts.size() == 1 || parts[0].iov_len >= gathered_.size()) return text(parts[0]).substr(0, kRecord);
    std::size_t size = 0;
    for (const iovec& part : parts) size += text(part).copy(gathered_.data() + size, gathered_.size() - size);
    return {gathered_.data(), size};
  }

  void flush(bool more) {
    for (char* bytes = nullptr; BIO_ctrl_pending(rings_.get()) > 0;) {
      const auto size = static_cast<std::size_t>(BIO_nread0(rings_.get(), &bytes));
      const iovec part{bytes, size};
      BIO_nread(rings_.get(), &bytes, static_cast<int>(Stream::send({&part, 1}, more)));
      if (blocked()) return;
    }
  }

  bool fill() {
    char* room = nullptr;
    const auto size = static_cast<std::size_t>(BIO_nwrite0(rings_.get(), &room));
    const iovec part{room, size};
    return BIO_nwrite(rings_.get(), &room, static_cast<int>(Stream::receive({&part, 1}))) > 0;
  }

  std::shared_ptr<SSL> ssl_;
  std::shared_ptr<BIO> rings_;
  std::array<char, 4096> gathered_{};
  bool established_ = false;
};

}  // namespace

Credentials make_credentials() {
  const auto authority_key = make_key();
  const auto authority = certify(authority_key.get(), nullptr, authority_key.get());
  const auto key = make_key();
  const auto out = own(BIO_new(BIO_s_mem()), BIO_free);
  PEM_write_bio_X509(out.get(), authority.get());
  std::string ca = drain(out.get());
  PEM_write_bio_PrivateKey(out.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  PEM_write_bio_X509(out.get(), certify(key.get(), authority.get(), authority_key.get()).get());
  return {std::move(ca), drain(out.get())};
}

TlsContext::TlsContext(const Credentials& credentials)
    : context_(own(SSL_CTX_new(TLS_method()), SSL_CTX_free)) {
  ERR_clear_error();  // Python's ssl module may have left errors in this thread's queue.
  const auto certificate = [](const std::string& pem, const char* what) {
    return own(PEM_read_bio_X509(reader(pem).get(), nullptr, no_password, nullptr), X509_free, what);
  };
  const auto authority = certificate(credentials.ca, "`ca` holds no certificate");
  const auto ours = certificate(credentials.private_key, "`private_key` holds no certificate beside the key");
  const auto key =
      own(PEM_read_bio_PrivateKey(reader(credentials.private_key).get(), nullptr, no_password, nullptr),
          EVP_PKEY_free, "`private_key` holds no unencrypted key");
  SSL_CTX* context = context_.get();
  require(X509_verify(ours.get(), X509_get0_pubkey(authority.get())) == 1,
          "`private_key` was not issued by `ca`");
  // Only the last of these calls rejects a key whose type differs from the certificate's.
  require(SSL_CTX_use_certificate(context, ours.get()) == 1 &&
              SSL_CTX_use_PrivateKey(context, key.get()) == 1 && SSL_CTX_check_private_key(context) == 1,
          "the key in `private_key` does not match its certificate");
  require(X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get()) == 1 &&
              SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1,
          "cannot set up TLS 1.3");
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_num_tickets(context, 0);
}

std::unique_ptr<Stream> TlsContext::secure(Fd socket, bool accepting) const {
  return std::make_unique<SecureStream>(std::move(socket), context_.get(), accepting);
}

TlsStream::TlsStream(const TlsContext& context, bool accepting)
    : ssl_(own(SSL_new(context.context_.get()), SSL_free)) {
  SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  (accepting ? SSL_set_accept_state : SSL_set_connect_state)(ssl_.get());
  SSL_do_handshake(ssl_.get());
}

void TlsStream::write(std::string_view plain) {
  if (SSL_is_init_finished(ssl_.get()) == 0) {
    early_ += plain;
  } else if (!plain.empty() && !encrypt(ssl_.get(), plain.data(), plain.size())) {
    ERR_clear_error();  // A write fails only after read() has, and that has reported the cause.
  }
}

std::string TlsStream::read(std::string_view encrypted) {
  ERR_clear_error();
  BIO_write(SSL_get_rbio(ssl_.get()), encrypted.data(), static_cast<int>(encrypted.size()));
  std::string plain;
  std::array<char, 16384> record;
  for (std::size_t count = 0; SSL_read_ex(ssl_.get(), record.data(), record.size(), &count) == 1;) {
    plain.append(record.data(), count);
  }
  if (SSL_get_error(ssl_.get(), 0) != SSL_ERROR_WANT_READ) throw Malformed(failure_of(ssl_.get()));
  if (!early_.empty() && SSL_is_init_finished(ssl_.get()) == 1) write(std::exchange(early_, {}));
  return plain;
}

std::string TlsStream::take_output() { return drain(SSL_get_wbio(ssl_.get())); }

}  // namespace viceroy::net

#else

// One machine needs no TLS, so a user who cannot install OpenSSL's headers can still build the rest.
namespace viceroy::net {

Credentials make_credentials() {
  throw std::invalid_argument(
      "this Viceroy was built without TLS; install OpenSSL 3's headers and build it again");
}
TlsContext::TlsContext(const Credentials&) { make_credentials(); }
std::unique_ptr<Stream> TlsContext::secure(Fd, bool) const { return nullptr; }
TlsStream::TlsStream(const TlsContext&, bool) {}
void TlsStream::write(std::string_view) {}
std::string TlsStream::read(std::string_view) { return {}; }
std::string TlsStream::take_output() { return {}; }

}  // namespace viceroy::net

#endif
