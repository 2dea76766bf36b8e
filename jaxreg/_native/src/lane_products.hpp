// Xᵀ·diag(h)·(X·d − level) on some columns of a sparse X, in one pass by rows. The moves of the
// common columns then stay in the cache, and nothing as long as the rows is written.
#pragma once

#include "poll.hpp"
#include "sparse_copies.hpp"

namespace jaxreg {

template <class Lane>
class LaneProducts {
 public:
  struct Slot {
    Lane move, image;
  };
  // Over the rows, of h·(X·d − level) and of that times (X·d − level).
  struct Totals {
    Lane sum, energy;
  };

  LaneProducts(const SparseSingles& X, Index rows, Index columns)
      : X_(X), rows_(rows), slot_of_(columns, kPadding) {}

  // Makes sure that the `needed` columns have slots. If one lacks it, all the `likely` ones get
  // theirs, which include them. The rows that are empty or faint are left out, and each slot's
  // image is set to their share of the diagonal.
  template <class Test>
  void cover(List needed, List likely, const Lane* h, Test is_faint) {
    if (!std::ranges::all_of(needed, [&](Index j) { return is_laid(j); })) lay_out(likely);
    slots_.assign(laid_.size() + 1, Slot{});
    kept_.clear();
    left_out_ = Lane{};
    for (const Row& row : order_) {
      if (row.count > 0 && !is_faint(row.row)) {
        kept_.push_back(row);
        continue;
      }
      left_out_ += h[row.row];
      for (const auto [slot, x] : std::span(entries_).subspan(row.start, row.count))
        slots_[slot].image += x * x * h[row.row];
    }
  }
  Slot& slot(Index j) { return slots_[slot_of_[j]]; }

  // Adds to each slot's image.
  Totals multiply(const Lane* h, Lane level) {
    Totals totals{-level * left_out_, level * level * left_out_};
    Slot* const slots = slots_.data();
    for (const auto [start, row, count] : kept_) {
      const Entry* first = entries_.data() + start;
      const Entry* const end = first + count;
      Lane even = -level, odd{};
      for (const Entry* e = first; e < end; e += 2) {
        even += e[0].x * slots[e[0].slot].move;
        odd += e[1].x * slots[e[1].slot].move;
        __asm__("");  // as in `SparseSingles`
      }
      const Lane weighted = h[row] * (even + odd);
      totals.sum += weighted;
      totals.energy += weighted * (even + odd);
      for (; first < end; first += 2) {
        const Entry a = first[0], b = first[1];
        slots[a.slot].image += a.x * weighted;
        slots[b.slot].image += b.x * weighted;
      }
    }
    poll();
    return totals;
  }

 private:
  struct Entry {
    std::int32_t slot;
    float x;
  };
  struct Row {
    Index start;
    std::int32_t row, count;
  };

  // An entry of 0 in this slot fills up each row to an even length.
  static constexpr std::int32_t kPadding = 0;
  static constexpr double kMostIdle = 0.05;  // the share of the entries that are of no more use

  bool is_laid(Index j) const { return slot_of_[j] != kPadding; }

  // Columns keep their slots, since to copy an entry costs far less than to find its row again.
  void lay_out(List columns) {
    Index in_use = 0;
    for (const Index j : columns) in_use += is_laid(j) ? X_.entries(j) : 0;
    if (double(in_use) < (1 - kMostIdle) * double(laid_entries_)) clear();
    const size_t first_new = laid_.size();
    counts_.resize(rows_, 0);
    for (const Index j : columns) {
      if (is_laid(j)) continue;
      laid_.push_back(j);
      slot_of_[j] = std::int32_t(laid_.size());
      laid_entries_ += X_.entries(j);
      X_.each(j, [&](int /*turn*/, Index i, float x) { counts_[i] += x != 0; });
    }
    Indices next = make_room();
    for (const Index j : List(laid_).subspan(first_new)) {
      X_.each(j, [&, slot = slot_of_[j]](int /*turn*/, Index i, float x) {
        if (x != 0) entries_[next[i]++] = {slot, x};
      });
    }
  }
  void clear() {
    for (const Index j : laid_) slot_of_[j] = kPadding;
    laid_.clear();
    laid_entries_ = 0;
    counts_.clear();
    order_.clear();
  }

  // Moves the entries to rows of `counts_`, and returns where each row's new ones go. The rows are
  // in order of length, so that the processor can tell where each one's loops end.
  Indices make_room() {
    Indices places((std::ranges::max(counts_) + 1) / 2 + 2, 0);
    for (const std::int32_t count : counts_) ++places[(count + 1) / 2 + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    const std::vector<Row> old_order = std::exchange(order_, std::vector<Row>(rows_));
    for (std::int32_t i = 0; i < rows_; ++i)
      order_[places[(counts_[i] + 1) / 2]++] = {0, i, counts_[i]};
    Indices next(rows_);
    Index size = 0;
    for (Row& row : order_)
      next[row.row] = row.start = std::exchange(size, size + row.count + row.count % 2);
    std::swap(entries_, old_entries_);
    entries_.reserve(X_.size() + rows_);  // once, since new pages are dear
    entries_.assign(size, {kPadding, 0});
    for (const auto [start, row, count] : old_order) {
      std::copy_n(old_entries_.data() + start, count, entries_.data() + next[row]);
      next[row] += count;
    }
    return next;
  }

  const SparseSingles& X_;
  Index rows_;
  Lane left_out_{};  // the sum of h over the rows that are not kept
  Indices laid_;
  Index laid_entries_ = 0;
  std::vector<std::int32_t> slot_of_, counts_;
  std::vector<Row> order_, kept_;
  std::vector<Entry, Aligned<Entry>> entries_, old_entries_;
  std::vector<Slot, Aligned<Slot>> slots_;
};

}  // namespace jaxreg
