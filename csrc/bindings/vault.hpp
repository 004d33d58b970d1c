// Native secrets that Python holds. Each wipes itself when its last reference goes.
//
// A call takes its own reference before it releases the GIL, so nothing is pulled from under it.
// The GIL guards all else, and there is no lock for a fork to inherit.
#pragma once

#include <memory>
#include <stdexcept>

namespace pcmm::bindings {

struct Wiped : std::runtime_error {
  Wiped() : std::runtime_error("this secret was wiped, or has had its one use") {}
};

// Its address ties a key to all that derives from it.
struct Vault {};

// A public object is in no vault.
template <class T>
class Held {
 public:
  Held(std::shared_ptr<Vault> vault, std::shared_ptr<const T> object)
      : vault_(std::move(vault)), object_(std::move(object)) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  const std::shared_ptr<Vault>& vault() const { return vault_; }
  bool empty() const { return !object_; }

  std::shared_ptr<const T> get() const {
    if (empty()) throw Wiped();
    return object_;
  }

  void put(std::shared_ptr<const T> object) { object_ = std::move(object); }
  void clear() { object_.reset(); }

 private:
  std::shared_ptr<Vault> vault_;
  std::shared_ptr<const T> object_;
};

}  // namespace pcmm::bindings
