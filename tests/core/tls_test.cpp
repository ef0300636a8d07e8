#include "net/tls.h"

#include <gtest/gtest.h>

#include <cstdlib>

namespace viceroy::net {
namespace {

void shake_hands(TlsStream& dialler, TlsStream& acceptor) {
  for (int round = 0; round < 2; ++round) {
    acceptor.read(dialler.take_output());
    dialler.read(acceptor.take_output());
  }
}

class Tls : public testing::Test {
 protected:
  void SetUp() override try { job = make_credentials(); } catch (const std::invalid_argument&) {
    GTEST_SKIP() << "built without TLS";
  }

  Credentials job;
};

TEST_F(Tls, ALinkChangesItsKeyAsItGoes) {
  const TlsContext context(job);
  TlsStream dialler(context, false), acceptor(context, true);
  shake_hands(dialler, acceptor);
  const std::string message(1 << 20, 'x');
  std::size_t usual = 0;
  int updates = 0;  // Each is one more record.
  for (int sent = 0; sent < 70; ++sent) {
    dialler.write(message);
    const std::string encrypted = dialler.take_output();
    if (sent == 0) usual = encrypted.size();
    updates += encrypted.size() > usual;
    ASSERT_TRUE(acceptor.read(encrypted) == message);
  }
  EXPECT_EQ(updates, 2);
  acceptor.write("heard");
  EXPECT_EQ(dialler.read(acceptor.take_output()), "heard");
}

TEST_F(Tls, SaysWhyACertificateWasRefused) {
  TlsStream dialler(TlsContext(job), false), acceptor(TlsContext(make_credentials()), true);
  try {
    shake_hands(dialler, acceptor);
    FAIL() << "another job's certificate was accepted";
  } catch (const Malformed& error) {
    EXPECT_NE(std::string(error.what()).find("certificate verify failed ("), std::string::npos)
        << error.what();
  }
}

TEST_F(Tls, RefusesAKeyOfAnotherTypeThanItsCertificates) {
  const std::string ed25519_of_zeros = "MC4CAQAwBQYDK2VwBCIEI" + std::string(43, 'A');
  const std::size_t body = job.private_key.find('\n') + 1;
  job.private_key.replace(body, job.private_key.find("\n-----END") - body, ed25519_of_zeros);
  try {
    const TlsContext context(job);
    FAIL() << "it was accepted";
  } catch (const std::invalid_argument& error) {
    EXPECT_NE(std::string(error.what()).find("does not match"), std::string::npos) << error.what();
  }
}

TEST(TlsDeathTest, WorksWhileTheProcessExits) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, in which OpenSSL has not been used.
  const auto leave = [] {
    std::atexit([] { make_credentials(); });  // It runs after any handler that OpenSSL adds from here on.
    try {
      make_credentials();
    } catch (const std::invalid_argument&) {
      std::_Exit(0);  // Built without TLS.
    }
    std::exit(0);
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace viceroy::net
