// Native objects that Python holds, and that can be wiped while it still refers to them.
//
// A call takes its own reference before it releases the GIL. So a wipe never pulls memory from
// under a running call: the last reference to go does the wiping. The GIL guards all else, and
// there is no lock for a fork to inherit.
#pragma once

#include <memory>
#include <set>
#include <stdexcept>

namespace pcmm::bindings {

struct Wiped : std::runtime_error {
  Wiped() : std::runtime_error("this secret was wiped, or has had its one use") {}
};

// A key and all that derives from it, which are wiped together.
class Vault {
 public:
  void wipe() {
    wiped_ = true;
    for (std::shared_ptr<const void>* object : objects_) object->reset();
  }

 private:
  template <class T>
  friend class Held;

  bool wiped_ = false;
  std::set<std::shared_ptr<const void>*> objects_;
};

// An object that wipes itself when it is destroyed. A public one is in no vault.
template <class T>
class Held {
 public:
  Held(std::shared_ptr<Vault> vault, std::shared_ptr<const T> object) : vault_(std::move(vault)) {
    put(std::move(object));
    if (vault_) vault_->objects_.insert(&object_);
  }
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    if (vault_) vault_->objects_.erase(&object_);
  }

  const std::shared_ptr<Vault>& vault() const { return vault_; }
  bool empty() const { return !object_; }

  std::shared_ptr<const T> get() const {
    if (empty()) throw Wiped();
    return std::static_pointer_cast<const T>(object_);
  }

  void put(std::shared_ptr<const T> object) {
    if (vault_ && vault_->wiped_) throw Wiped();
    object_ = std::move(object);
  }

  void clear() { object_.reset(); }

 private:
  std::shared_ptr<Vault> vault_;
  std::shared_ptr<const void> object_;
};

}  // namespace pcmm::bindings
