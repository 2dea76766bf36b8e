// Who is at risk at each time of an event, and sums over those sets in O(rows).
#pragma once

#include <stdexcept>

#include "vectors.hpp"

namespace jaxreg {

// Row i lives through the times first ≤ t < last, and may then have its event at the time `last`.
// Rows that are there from the start of their block are summed along a chain of times. Those that
// enter late go through a segment tree, since taking them off again would cancel digits.
class RiskSets {
 public:
  RiskSets(List first, List last, List event, List block)
      : rows(std::ssize(first)),
        times(std::ssize(block)),
        blocks(block.empty() ? 0 : block.back() + 1),
        first_(first.begin(), first.end()),
        last_(last.begin(), last.end()),
        slots_(rows, kKinds * times),
        opens_(times + 1, true) {
    bool is_sound = last.size() == first.size() && event.size() == first.size() &&
                    std::ranges::is_sorted(block) && (block.empty() || block[0] == 0) &&
                    blocks <= times;
    for (Index i = 0; is_sound && i < rows; ++i)
      is_sound = 0 <= first[i] && first[i] <= last[i] && last[i] <= times - Index(event[i] != 0);
    if (!is_sound) throw std::invalid_argument("the risk sets have the wrong shape or values");
    for (Index t = 1; t < times; ++t) opens_[t] = char(block[t] != block[t - 1]);
    block_of.assign(rows, blocks);
    for (Index i = 0; i < rows; ++i) {
      if (!event[i] && first[i] == last[i]) continue;
      const bool is_late = !opens_[first[i]];
      block_of[i] = block[first[i]];
      if (is_late && first[i] < last[i]) late_.push_back(i);
      if (event[i]) {
        events.push_back(i), slots_[i] = kKinds * last[i] + (is_late ? kLateEvent : kEvent);
      } else if (!is_late) {
        slots_[i] = kKinds * (last[i] - 1) + kCensored;
      }
    }
  }

  Index time_of(Index event) const { return last_[event]; }

  // Each time has a pair: a sum over the rows that live through it, and one over its events.
  struct Pair {
    double survivors, events;
  };
  using Pairs = std::vector<Pair, Aligned<Pair>>;

  void gather(const double* values, Pairs& out) const {
    Values table(kKinds * times + 1, 0.0);
    for (Index i = 0; i < rows; ++i) table[slots_[i]] += values[i];
    out.resize(times);
    double running = 0;
    for (Index t = times - 1; t >= 0; --t) {
      const double* const own = &table[kKinds * t];
      if (opens_[t + 1]) running = 0;
      out[t] = {running + own[kCensored], own[kEvent] + own[kLateEvent]};
      running += own[kCensored] + own[kEvent];
    }
    if (late_.empty()) return;
    Values tree(2 * times, 0.0);
    for (const Index i : late_) cover(i, [&](Index node) { tree[node] += values[i]; });
    for (Index node = 2; node < 2 * times; ++node) tree[node] += tree[node / 2];
    for (Index t = 0; t < times; ++t) out[t].survivors += tree[times + t];
  }

  // The transpose of `gather`.
  void spread(const Pairs& values, double* out) const {
    Values table(kKinds * times + 1);
    double running = table.back() = 0;
    for (Index t = 0; t < times; ++t) {
      double* const own = &table[kKinds * t];
      if (opens_[t]) running = 0;
      own[kEvent] = running + values[t].events, own[kLateEvent] = values[t].events;
      own[kCensored] = running += values[t].survivors;
    }
    for (Index i = 0; i < rows; ++i) out[i] = table[slots_[i]];
    if (late_.empty()) return;
    Values tree(2 * times);
    for (Index t = 0; t < times; ++t) tree[times + t] = values[t].survivors;
    for (Index node = times - 1; node > 0; --node) tree[node] = tree[2 * node] + tree[2 * node + 1];
    for (const Index i : late_) cover(i, [&](Index node) { out[i] += tree[node]; });
  }

  // Harrell's C: the weighted share, among pairs of an event and a row that lives through its
  // time, in which the event has the larger z. A tie counts half.
  double concordance(const double* weights, const double* z) const {
    Indices used, rank(rows);
    for (Index i = 0; i < rows; ++i) {
      if (weights[i] > 0 && block_of[i] < blocks) used.push_back(i);
    }
    if (std::ranges::any_of(used, [&](Index i) { return std::isnan(z[i]); })) return std::nan("");
    std::ranges::sort(used, {}, [&](Index i) { return z[i]; });
    Index ranks = 0;
    for (size_t a = 0; a < used.size(); ++a)
      rank[used[a]] = ranks += Index(a == 0 || z[used[a]] != z[used[a - 1]]);
    Values sums(ranks + 1, 0.0);  // a Fenwick tree of the weights of the living, by rank
    auto add = [&](Index i, double weight) {
      for (Index r = rank[i]; r <= ranks; r += r & -r) sums[r] += weight;
    };
    auto up_to = [&](Index r) {
      double total = 0;
      for (; r > 0; r -= r & -r) total += sums[r];
      return total;
    };
    Indices entering = used;
    std::ranges::sort(entering, {}, [&](Index i) { return first_[i]; });
    std::ranges::sort(used, {}, [&](Index i) { return last_[i]; });
    double agreeing = 0, all = 0;
    size_t entered = 0, left = 0;
    for (const Index i : used) {
      for (; entered < used.size() && first_[entering[entered]] <= last_[i]; ++entered)
        add(entering[entered], weights[entering[entered]]);
      for (; left < used.size() && last_[used[left]] <= last_[i]; ++left)
        add(used[left], -weights[used[left]]);
      if (entered == left || slots_[i] % kKinds == kCensored) continue;
      agreeing += weights[i] * (up_to(rank[i] - 1) + up_to(rank[i])) / 2;
      all += weights[i] * up_to(ranks);
    }
    return all > 0 ? agreeing / all : std::nan("");
  }

  const Index rows, times, blocks;
  Indices events;    // the rows that have one
  Indices block_of;  // each row's, or `blocks` if it is never at risk

 private:
  static constexpr Index kCensored = 0, kEvent = 1, kLateEvent = 2, kKinds = 3;

  template <class Visit>
  void cover(Index i, Visit visit) const {
    for (Index left = first_[i] + times, right = last_[i] + times; left < right;
         left /= 2, right /= 2) {
      if (left % 2) visit(left++);
      if (right % 2) visit(--right);
    }
  }

  Indices first_, last_, late_;
  Indices slots_;            // each row's place in the chain; the last is for those that have none
  std::vector<char> opens_;  // whether a time is its block's first
};

}  // namespace jaxreg
