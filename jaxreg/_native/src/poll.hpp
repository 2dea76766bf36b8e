// Long loops call poll(), which lets Python report progress, or stop the work by an exception.
#pragma once

#include <chrono>
#include <functional>
#include <utility>

namespace jaxreg {

class Polling {
 public:
  using Clock = std::chrono::steady_clock;
  explicit Polling(std::function<void()> hook)
      : hook_(std::move(hook)), outer_(std::exchange(current_, this)) {}
  Polling(const Polling&) = delete;
  Polling& operator=(const Polling&) = delete;
  ~Polling() { current_ = outer_; }

  static void poll() {
    if (!current_ || Clock::now() - current_->last_ < std::chrono::milliseconds(50)) return;
    current_->hook_();
    current_->last_ = Clock::now();
  }

 private:
  static inline thread_local Polling* current_ = nullptr;
  std::function<void()> hook_;
  Polling* outer_;
  Clock::time_point last_ = Clock::now();
};

inline void poll() { Polling::poll(); }

}  // namespace jaxreg
