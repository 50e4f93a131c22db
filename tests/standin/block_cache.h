// Decides where blocks go as CUDA's caching allocator does. It deals in addresses, not in memory.
//
// Requests of up to 1 MiB and larger ones have separate pools. A request takes the smallest free
// block of its pool that fits, and splits it. Freed blocks merge only within their segment, and the
// device gets memory back only when it has run out.
#pragma once
#include <c10/core/CachingDeviceAllocator.h>

#include <map>
#include <optional>
#include <set>

class BlockCache {
 public:
  struct Range { int64_t address, nbytes; };

  // With a `scale` of 64, a toy model fragments the cache as one 64 times as large would.
  BlockCache(c10::CachingDeviceAllocator::DeviceStats& stats, bool is_expandable, int64_t scale)
      : stats(stats), is_expandable(is_expandable), mib((1 << 20) / scale) {}

  // Returns a block, which may be larger than was asked for, or nothing if the device is full.
  std::optional<Range> take(int64_t nbytes, int64_t capacity) {
    auto found = find_or_reserve(nbytes, capacity);
    if (!found) {
      stats.num_alloc_retries++;
      release_unused();
      if (!(found = find_or_reserve(nbytes, capacity))) return {};
    }
    int64_t rest = blocks[*found].nbytes - nbytes;
    if (is_small(nbytes) || is_expandable ? rest > 0 : rest > mib) split(*found, nbytes);
    set_state(*found, kUsed);
    count_fragments();
    return Range{*found, blocks[*found].nbytes};
  }

  void give_back(int64_t address) {
    set_state(address, kFree);
    merge(address);
    count_fragments();
  }

  // Returns whole segments to the device, or whole pages of an expandable segment.
  void release_unused() {
    for (bool small : {false, true}) {
      for (auto [nbytes, address] : std::set(unused[small])) {
        if (is_expandable) {
          int64_t first = round_up(address, page(small));
          int64_t end = (address + nbytes) / page(small) * page(small);
          if (first >= end) continue;
          split(address, first - address);
          split(first, end - first);
          stats.reserved_bytes[0].decrease(end - first);
          set_state(first, kUnmapped);
          merge(first);
        } else if (nbytes == blocks[address].segment_bytes) {
          stats.reserved_bytes[0].decrease(nbytes);
          set_state(address, kUnmapped);
          blocks.erase(address);
        }
      }
    }
  }

 private:
  enum State { kUnmapped, kFree, kUsed };
  struct Block { int64_t nbytes, segment, segment_bytes; bool small; State state; };

  c10::CachingDeviceAllocator::DeviceStats& stats;
  const bool is_expandable;
  const int64_t mib;
  int64_t next_address = 0, fragments = 0;
  std::map<int64_t, Block> blocks;
  std::set<std::pair<int64_t, int64_t>> unused[2];  // Each pool's free blocks, by size and address

  static int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }
  bool is_small(int64_t nbytes) const { return nbytes <= mib; }
  int64_t page(bool small) const { return (small ? 2 : 20) * mib; }

  std::optional<int64_t> find_or_reserve(int64_t nbytes, int64_t capacity) {
    bool small = is_small(nbytes);
    auto fit = unused[small].lower_bound({nbytes, 0});
    if (fit != unused[small].end()) return fit->second;
    int64_t room = capacity - stats.reserved_bytes[0].current;
    if (is_expandable) return map_pages(nbytes, room);
    int64_t whole = nbytes < 10 * mib ? page(small) : round_up(nbytes, 2 * mib);
    if (whole > room) return {};
    stats.reserved_bytes[0].increase(whole);
    int64_t address = add_segment(whole, small);
    set_state(address, kFree);
    return address;
  }

  int64_t add_segment(int64_t nbytes, bool small) {
    int64_t address = round_up(next_address, page(small));
    blocks[address] = {nbytes, address, nbytes, small, kUnmapped};
    next_address = address + nbytes;
    return address;
  }

  // Maps the missing pages of the first run of addresses that is long enough and not in use.
  std::optional<int64_t> map_pages(int64_t nbytes, int64_t room) {
    bool small = is_small(nbytes);
    int64_t start = -1;
    for (auto& [address, block] : blocks) {
      if (block.small != small) continue;
      start = block.state == kUsed ? -1 : start < 0 ? address : start;
      if (start >= 0 && address + block.nbytes - start >= nbytes) break;
    }
    if (start < 0) start = add_segment(page(small) << 24, small);
    for (int64_t at = start; at < start + nbytes; at = start + blocks[start].nbytes) {
      if (blocks[at].state == kFree) continue;
      int64_t wanted = std::min(round_up(start + nbytes - at, page(small)), blocks[at].nbytes);
      if ((room -= wanted) < 0) return {};
      stats.reserved_bytes[0].increase(wanted);
      split(at, wanted);
      set_state(at, kFree);
      merge(at);
    }
    return start;
  }

  void set_state(int64_t address, State state) {
    Block& block = blocks[address];
    int64_t fragment = block.nbytes < block.segment_bytes && !is_expandable ? block.nbytes : 0;
    if (block.state == kFree) unused[block.small].erase({block.nbytes, address}), fragments -= fragment;
    if (state == kFree) unused[block.small].insert({block.nbytes, address}), fragments += fragment;
    block.state = state;
  }

  void resize(int64_t address, int64_t nbytes) {
    State state = blocks[address].state;
    set_state(address, kUnmapped);
    blocks[address].nbytes = nbytes;
    set_state(address, state);
  }

  void split(int64_t address, int64_t nbytes) {
    Block block = blocks[address];
    if (nbytes == 0 || nbytes == block.nbytes) return;
    resize(address, nbytes);
    blocks[address + nbytes] = {block.nbytes - nbytes, block.segment, block.segment_bytes, block.small};
    set_state(address + nbytes, block.state);
  }

  void merge(int64_t address) {
    auto absorb_next = [&](auto first) {
      auto next = std::next(first);
      if (next == blocks.end() || next->second.segment != first->second.segment) return;
      if (next->second.state != first->second.state) return;
      set_state(next->first, kUnmapped);
      resize(first->first, first->second.nbytes + next->second.nbytes);
      blocks.erase(next);
    };
    auto own = blocks.find(address);
    absorb_next(own);
    if (own != blocks.begin()) absorb_next(std::prev(own));
  }

  // As on CUDA, this statistic leaves expandable segments out.
  void count_fragments() {
    auto& stat = stats.inactive_split_bytes[0];
    int64_t change = fragments - stat.current;
    change > 0 ? stat.increase(change) : stat.decrease(-change);
  }
};
