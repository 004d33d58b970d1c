// A key pair and its tables, on one backend.
#pragma once

#include "base/secret.hpp"
#include "elgamal/elgamal.hpp"

namespace pcmm {

class Party {
 public:
  Party(const Backend& backend, size_t threads, const Scalar& secret, unsigned log_bits)
      : job_{threads, nullptr},
        secret_(secret),
        generator_(backend.base_table(backend.curve().generator)),
        logs_(job_, backend, *generator_, log_bits),
        scheme_{job_, backend, *generator_} {
    Affine point;
    generator_->multiply({&secret_, 1}, kFullScalar, &point);
    mark_public(&point, sizeof point);
    key_ = backend.base_table(point);
  }

  const ElGamal& scheme() const { return scheme_; }
  const LogTable& logs() const { return logs_; }
  const BaseTable& key() const { return *key_; }

  std::vector<Ciphertext> encrypt(const std::vector<int64_t>& values, uint64_t bound) const {
    std::vector<Ciphertext> cipher(values.size());
    scheme_.encrypt(*key_, values.data(), bound, cipher);
    return cipher;
  }

  std::vector<int64_t> decrypt(const std::vector<Ciphertext>& cipher, uint64_t bound) const {
    std::vector<int64_t> values(cipher.size());
    scheme_.decrypt(secret_, logs_, cipher, bound, values.data());
    return values;
  }

 private:
  Job job_;
  Scalar secret_;
  std::unique_ptr<BaseTable> generator_;
  std::unique_ptr<BaseTable> key_;
  LogTable logs_;
  ElGamal scheme_;
};

}  // namespace pcmm
