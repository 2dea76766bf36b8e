// Spare cores, for the loops that are long enough to repay handing out a part.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "vectors.hpp"

namespace jaxreg {

// The helpers of the thread that made it, which start when they are first needed. That thread takes
// whatever they have not begun, so one that lacks a core holds nothing up.
class Team {
 public:
  using Visit = std::function<void(Index)>;

  Team() : outer_(std::exchange(current_, this)) {}
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() {
    announce(kDismissed);
    for (std::thread& helper : helpers_) helper.join();
    current_ = outer_;
  }

  // Calls visit(0) to visit(count − 1), on about so many `threads`. The caller's takes the first,
  // and it alone hears poll(). Within a visit, there are no more threads to be had.
  static void side_by_side(Index count, Index threads, const Visit& visit) {
    if (std::min(count, threads) > 1 && current_ && !current_->visit_)
      return current_->lead(count, std::min(count, threads), visit);
    for (Index k = 0; k < count; ++k) visit(k);
  }

 private:
  static constexpr Index kDismissed = -1;
  // A solver's loops follow each other so closely that to sleep between them would halve the gain.
  static constexpr std::chrono::microseconds kAwake{500};

  void lead(Index count, Index threads, const Visit& visit) {
    while (std::ssize(helpers_) + 1 < threads) helpers_.emplace_back([this] { help(); });
    visit_ = &visit;
    unfinished_ = count;
    announce(count - 1);
    attempt(0);
    claim_all();
    while (unfinished_ > 0) std::this_thread::yield();
    visit_ = nullptr;
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }
  void announce(Index unclaimed) {
    const std::scoped_lock turn(lock_);
    unclaimed_ = unclaimed;
    news_.notify_all();
  }
  void help() {
    while (unclaimed_ != kDismissed) {
      claim_all();
      const auto bedtime = std::chrono::steady_clock::now() + kAwake;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < bedtime)
        std::this_thread::yield();
      if (unclaimed_ != 0) continue;
      std::unique_lock turn(lock_);
      news_.wait(turn, [this] { return unclaimed_ != 0; });
    }
  }
  void claim_all() {
    for (Index k = unclaimed_; k > 0; k = unclaimed_) {
      if (unclaimed_.compare_exchange_strong(k, k - 1)) attempt(k);
    }
  }
  void attempt(Index k) {
    try {
      (*visit_)(k);
    } catch (...) {
      const std::scoped_lock turn(lock_);
      error_ = std::current_exception();
    }
    --unfinished_;
  }

  static inline thread_local Team* current_ = nullptr;
  Team* outer_;
  std::vector<std::thread> helpers_;
  const Visit* visit_ = nullptr;
  std::atomic<Index> unclaimed_ = 0, unfinished_ = 0;
  std::exception_ptr error_;
  std::mutex lock_;
  std::condition_variable news_;
};

// How many of the `threads` a job of this many multiply-adds can use.
inline Index shares_of(double work, Index threads) {
  constexpr double kLeastWork = 1e6;  // several times what it costs to hand one out
  return Index(std::clamp(work / kLeastWork, 1.0, double(threads)));
}

// Calls visit(begin, end) on `shares` stretches of 0 to `count`, side by side.
inline void share_out(Index count, Index shares, const std::function<void(Index, Index)>& visit) {
  Team::side_by_side(shares, shares, [&](Index share) {
    visit(count * share / shares, count * (share + 1) / shares);
  });
}

}  // namespace jaxreg
