#include "worker/trainer/engine/packing.h"

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "worker/trainer/engine/layout.h"

namespace trainshed::trainer {
namespace {

// The blocks placed so far. They are listed by periods of time, so that a new one is compared with
// few of them, and by place, for when it is alive with too many to sort.
class PlacedBlocks {
 public:
  explicit PlacedBlocks(int operations) : periods_(operations / kPeriod + 1) {}

  // Puts it in the lowest gap among those that are alive with it, and returns its end.
  Offset Add(Block& block) {
    const int first = block.first_use / kPeriod, last = block.last_use / kPeriod;
    block.place = 0;
    for (const Block& other : Nearby(first, last)) {
      if (other.last_use < block.first_use || block.last_use < other.first_use) continue;
      if (block.place + block.size <= other.place) break;
      block.place = std::max(block.place, other.place + Aligned(other.size));
    }
    all_.push_back(block);
    periods_[first].starting.push_back(block);
    for (int period = first + 1; period <= last; ++period) {
      periods_[period].continuing.push_back(block);
    }
    return block.place + Aligned(block.size);
  }

 private:
  static constexpr int kPeriod = 32;

  struct Period {
    std::vector<Block> starting, continuing;
  };

  // At least those that are alive in these periods, by place.
  const std::vector<Block>& Nearby(int first, int last) {
    size_t count = periods_[first].continuing.size();
    for (int period = first; period <= last; ++period) count += periods_[period].starting.size();
    if (count > all_.size() / 32) {
      const auto unsorted = all_.begin() + std::exchange(sorted_, std::ssize(all_));
      std::ranges::sort(unsorted, all_.end(), {}, &Block::place);
      std::ranges::inplace_merge(all_, unsorted, {}, &Block::place);
      return all_;
    }
    nearby_ = periods_[first].continuing;
    for (const Period& period : std::span(periods_).subspan(first, last - first + 1)) {
      nearby_.insert(nearby_.end(), period.starting.begin(), period.starting.end());
    }
    std::ranges::sort(nearby_, {}, &Block::place);
    return nearby_;
  }

  std::vector<Period> periods_;
  std::vector<Block> all_, nearby_;
  std::ptrdiff_t sorted_ = 0;  // How many at the start of `all_` are in order.
};

Offset PlaceInOrder(std::span<Block* const> order, int operations) {
  PlacedBlocks placed(operations);
  Offset end = 0;
  for (Block* block : order) end = std::max(end, placed.Add(*block));
  return end;
}

// The most that is alive at once, which no packing can beat.
Bytes MostAlive(std::span<Block* const> blocks, int operations) {
  std::vector<Bytes> changes(operations + 1);
  for (const Block* block : blocks) {
    changes[block->first_use] += Aligned(block->size);
    changes[block->last_use + 1] -= Aligned(block->size);
  }
  Bytes alive = 0, most = 0;
  for (const Bytes change : changes) most = std::max(most, alive += change);
  return most;
}

// While blocks end above `goal`, tries again with those earlier in the order. Keeps the best order.
void ImproveOrder(std::span<Block*> order, int operations, Bytes goal) {
  // Counted in placements and not in seconds, since the plan must be the same each time.
  const size_t rounds = std::min<size_t>(64, 60'000 / (order.size() + 1));
  std::vector<Block*> trial(order.begin(), order.end());
  std::vector<std::pair<size_t, Block*>> ranked(order.size());
  Offset best = kStaged;
  for (size_t round = 0; round < rounds && best > goal; ++round) {
    if (const Offset end = PlaceInOrder(trial, operations); end < best) {
      best = end;
      std::ranges::copy(trial, order.begin());
    }
    for (size_t i = 0; i < trial.size(); ++i) {
      ranked[i] = {trial[i]->place + trial[i]->size > goal ? i / 2 : i + 1, trial[i]};
    }
    std::ranges::stable_sort(ranked, {}, &std::pair<size_t, Block*>::first);
    for (size_t i = 0; i < trial.size(); ++i) trial[i] = ranked[i].second;
  }
}

// Places the blocks from 0, and returns their end.
Offset Search(std::vector<Block*> order, int operations) {
  std::ranges::stable_sort(order, std::ranges::greater(), &Block::size);
  const Bytes least = MostAlive(order, operations), goal = least + least / 50;
  const Offset end = PlaceInOrder(order, operations);
  if (end <= goal) return end;
  // The small ones fill the gaps in any order.
  const auto small = std::ranges::partition_point(
      order, [&](const Block* block) { return block->size > least / 512; });
  const std::vector<Block*> by_size = order;
  ImproveOrder({order.begin(), small}, operations, goal);
  const Offset improved = PlaceInOrder(order, operations);
  return improved <= end ? improved : PlaceInOrder(by_size, operations);
}

}  // namespace

Offset Pack(std::span<Block> blocks, Offset start, std::span<const Block> guide) {
  std::vector<Block*> order;
  int operations = 0;
  for (Block& block : blocks) {
    if (block.first_use < 0) continue;
    order.push_back(&block);
    operations = std::max(operations, block.last_use + 1);
  }
  Offset end = 0;
  if (guide.size() != blocks.size()) {
    end = Search(order, operations);
  } else {
    // Taken from the bottom up, each block finds its place in the guide free, or a lower one.
    std::ranges::stable_sort(order, {}, [&](const Block* block) {
      const Block& model = guide[block - blocks.data()];
      return model.first_use < 0 ? kStaged : model.place;
    });
    end = PlaceInOrder(order, operations);
    const auto reaches_end = [&](const Block& model) {
      return model.place + Aligned(model.size) >= start + end;
    };
    if (std::ranges::none_of(guide, reaches_end)) {
      const Offset searched = Search(order, operations);
      end = searched <= end ? searched : PlaceInOrder(order, operations);
    }
  }
  for (Block* block : order) block->place += start;
  return start + end;
}

}  // namespace trainshed::trainer
