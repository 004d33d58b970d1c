#include "plan/pairing.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

namespace pcmm {
namespace {

using Member = Group::Member;

// Terms added to the sums between fences: enough for wide levels, few enough for the cache.
constexpr size_t kStageTerms = 6144;
// The lines of one term are searched in runs of this many, which bounds the time for each.
constexpr size_t kMostLines = 512;
// Up to this many lines are compared with one another before any is counted.
constexpr size_t kFewLines = 48;
// A sum shared this widely may well be shared again, so it stays in the window as a term.
constexpr size_t kPromising = 4;

}  // namespace

Pairing::Pairing(Graph& graph, Sums& sums, size_t lines)
    : graph_(graph), sums_(sums), window_(kWindow), cells_(lines * kWindow) {}

void Pairing::push(Group group) {
  const size_t place = pushed_++ % kWindow;
  retire(place);
  for (const auto [line, cell] : group.members) cells_of(line)[place] = cell;
  make_room(group.table);
  window_[place] = std::move(group);
}

void Pairing::finish() {
  for (size_t i = 0; i < kWindow; ++i) retire((pushed_ + i) % kWindow);
  sums_.settle();
}

double Pairing::estimate(const Group& group, size_t groups, size_t lines, bool mixed_signs) {
  std::vector<uint32_t> seen(group.table.cell_limit());
  double twins = 0;  // ordered pairs of lines with the same cell
  for (const Member& member : group.members) twins += 2.0 * seen[member.cell]++;
  const auto terms = static_cast<double>(group.members.size());
  const auto reach = static_cast<double>(std::min(groups, kWindow));
  const double partners = reach * (1 - reach / (2.0 * static_cast<double>(groups)));
  // How often a term's line has a twin both here and in a partner group, and the share of
  // additions that this saves: curves fitted to uniform and normal matrices of 128 to 1536 rows.
  const double matches = twins / terms * partners * twins / static_cast<double>(lines * lines);
  const double saved =
      mixed_signs ? 0.042 * std::log2(1 + 3.7 * matches) : 0.031 * std::log2(1 + 30 * matches);
  return terms * (1 - std::min(saved, 0.45));
}

void Pairing::make_room(const PatternTable& table) {
  counts_.resize(std::max(counts_.size(), table.cell_limit() * kWindow));
}

// Sorts the group's remaining lines by their term, and pairs up the lines of each term.
void Pairing::retire(size_t place) {
  Group& group = window_[place];
  if (group.members.empty()) return;
  std::vector<size_t> ends(group.table.cell_limit() / 2);
  for (Member& member : group.members) {
    member.cell = std::exchange(cells_of(member.line)[place], 0);
    ++ends[member.cell / 2];
  }
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), size_t{0});
  std::vector<Leaver> sorted(group.members.size());
  for (const Member& member : group.members)
    sorted[ends[member.cell / 2]++] = {member.line, member.cell, UINT32_MAX};

  for (size_t term = 1; term < ends.size(); ++term) {
    for (size_t begin = ends[term - 1]; begin < ends[term]; begin += kMostLines) {
      pair_up(place, std::span(sorted).subspan(begin, std::min(kMostLines, ends[term] - begin)));
    }
  }
  group = {};
  if (sums_.waiting() >= kStageTerms) sums_.settle();
}

// Most cells have no twin among a few lines, and counting them would miss the cache for nothing.
// This rules out nearly all of those, comparing one byte of each cell for all places at once.
void Pairing::find_twins(std::span<Leaver> members) {
  using Bytes = std::array<uint8_t, kWindow>;
  std::array<Bytes, kFewLines> tags;
  for (size_t i = 0; i < members.size(); ++i) {
    const Cell* cells = cells_of(members[i].line);
    const Cell sign = members[i].cell & 1;
    for (size_t other = 0; other < kWindow; ++other) {
      tags[i][other] = cells[other] == 0 ? 0 : static_cast<uint8_t>((cells[other] ^ sign) << 1 | 1);
    }
  }
  for (size_t i = 0; i < members.size(); ++i) {
    Bytes same{};
    for (size_t j = 0; j < members.size(); ++j) {
      for (size_t other = 0; other < kWindow; ++other)
        same[other] += tags[i][other] == tags[j][other] ? 1 : 0;
    }
    for (size_t other = 0; other < kWindow; ++other)
      same[other] = (same[other] > 1 ? 1 : 0) & tags[i][other];
    members[i].counted = 0;
    // The product gathers the low bits of eight bytes into the top byte.
    for (size_t word = 0;
         const uint64_t bytes : std::bit_cast<std::array<uint64_t, kWindow / 8>>(same)) {
      members[i].counted |= static_cast<uint32_t>(bytes * 0x0102040810204080 >> 56) << 8 * word++;
    }
  }
}

// All members have the same term, up to sign. The commonest partner goes first.
void Pairing::pair_up(size_t place, std::span<Leaver> members) {
  if (members.size() <= kFewLines) find_twins(members);
  partners_.clear();
  for (const Leaver& member : members) {
    const Cell* cells = cells_of(member.line);
    for (uint32_t rest = member.counted; rest != 0; rest &= rest - 1) {
      const auto other = static_cast<uint32_t>(std::countr_zero(rest));
      const Cell cell = cells[other] ^ (member.cell & 1);
      if ((++count_of(other, cell) == 2) & (cell > 1)) partners_.push_back({0, other, cell});
    }
  }
  for (Partner& partner : partners_) partner.count = count_of(partner.place, partner.cell);
  std::make_heap(partners_.begin(), partners_.end());
  while (!partners_.empty() && members.size() > 1) {
    std::pop_heap(partners_.begin(), partners_.end());
    Partner partner = partners_.back();
    partners_.pop_back();
    const uint32_t count = count_of(partner.place, partner.cell);
    if (count == partner.count) {
      members = members.subspan(share(place, partner, members));
    } else if (count > 1) {  // some of its lines have gone to other partners
      partner.count = count;
      partners_.push_back(partner);
      std::push_heap(partners_.begin(), partners_.end());
    }
  }
  for (const Leaver& member : members) {
    forget(member);
    sums_.add(member.line, window_[place].table.value_of(member.cell, graph_));
  }
}

// Adds a term to its partner, for the members that have both. Moves those to the front, and
// returns how many they are.
size_t Pairing::share(size_t place, Partner partner, std::span<Leaver> members) {
  PatternTable& other = window_[partner.place].table;
  const Value own = window_[place].table.value_of(members[0].cell & ~Cell{1}, graph_);
  const Value sum = graph_.add(own, other.value_of(partner.cell, graph_));
  const Cell kept = partner.count >= kPromising ? other.adopt(sum) : 0;
  make_room(other);
  size_t taken = 0;
  for (size_t i = 0; taken < partner.count; ++i) {
    const Leaver member = members[i];
    const Cell sign = member.cell & 1;
    Cell& cell = cells_of(member.line)[partner.place];
    if ((cell ^ sign) != partner.cell) continue;
    forget(member);
    cell = kept != 0 ? kept ^ sign : 0;
    if (kept == 0) sums_.add(member.line, sum.negated_if(sign != 0));
    std::swap(members[i], members[taken++]);
  }
  return taken;
}

void Pairing::forget(const Leaver& member) {
  const Cell* cells = cells_of(member.line);
  for (uint32_t rest = member.counted; rest != 0; rest &= rest - 1) {
    const size_t other = std::countr_zero(rest);
    --count_of(other, cells[other] ^ (member.cell & 1));
  }
}

}  // namespace pcmm
