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
      : X_(X), rows_(rows), slot_of_(columns, -1) {}

  // Makes sure that the `needed` columns have slots. If X must be laid out anew, then that is for
  // the `likely` ones, which include them. The rows that are empty or faint are left out, and each
  // slot's image is set to their share of the diagonal.
  template <class Test>
  void cover(List needed, List likely, const Lane* h, Test is_faint) {
    if (std::ranges::any_of(needed, [&](Index j) { return slot_of_[j] < 0; })) lay_out(likely);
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

  // The rows go by length, so that the processor can tell where each one's loops end.
  void lay_out(List columns) {
    for (const Index j : laid_) slot_of_[j] = -1;
    laid_.assign(columns.begin(), columns.end());
    std::vector<std::int32_t> counts(rows_, 0);
    for (std::int32_t slot = 0; const Index j : columns) {
      slot_of_[j] = slot++;
      X_.each(j, [&](int /*turn*/, Index i, float x) { counts[i] += x != 0; });
    }
    Indices places((std::ranges::max(counts) + 1) / 2 + 2, 0);
    for (std::int32_t& count : counts) ++places[(count += count % 2) / 2 + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    order_.resize(rows_);
    for (std::int32_t i = 0; i < rows_; ++i) order_[places[counts[i] / 2]++] = {0, i, counts[i]};
    Indices next(rows_);
    Index size = 0;
    for (Row& row : order_) next[row.row] = row.start = std::exchange(size, size + row.count);
    entries_.reserve(X_.size() + rows_);                       // once, since new pages are dear
    entries_.assign(size, {std::int32_t(columns.size()), 0});  // the padding has a slot of its own
    for (const Index j : columns) {
      X_.each(j, [&, slot = slot_of_[j]](int /*turn*/, Index i, float x) {
        if (x != 0) entries_[next[i]++] = {slot, x};
      });
    }
  }

  const SparseSingles& X_;
  Index rows_;
  Lane left_out_{};  // the sum of h over the rows that are not kept
  Indices laid_;
  std::vector<std::int32_t> slot_of_;
  std::vector<Row> order_, kept_;
  std::vector<Entry, Aligned<Entry>> entries_;
  std::vector<Slot, Aligned<Slot>> slots_;
};

}  // namespace jaxreg
