// Sharing between groups of columns: where several lines have the same two terms, in two nearby
// groups, those are added once. It is Paar's greedy common-subexpression search, kept to a sliding
// window so that its time is linear and few values are alive at once.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/graph.hpp"
#include "plan/patterns.hpp"

namespace pcmm {

// A line is one running sum, to which each group gives at most one term.
struct Group {
  struct Member {
    uint32_t line;
    Cell cell;
  };

  PatternTable table;
  std::vector<Member> members;
  size_t weights = 0;  // that it covers
};

class Pairing {
 public:
  static constexpr size_t kWindow = 32;

  Pairing(Graph& graph, Sums& sums, size_t lines);

  // Takes the next group. Once the window is full, the oldest leaves it for the sums.
  void push(Group group);
  void finish();

  // The additions that a group's terms will take, if all the groups are like it. With
  // `mixed_signs`, a plane has digits of both signs.
  static double estimate(const Group& group, size_t groups, size_t lines, bool mixed_signs);

 private:
  // A cell of another group, as it would be if the line's own term were positive.
  struct Partner {
    uint32_t count;
    uint32_t place;  // in the window
    Cell cell;

    bool operator<(const Partner& other) const { return count < other.count; }
  };

  // A line of the group that is leaving.
  struct Leaver {
    uint32_t line;
    Cell cell;
    uint32_t counted;  // a bit for each place whose cell is in the counts
  };

  Cell* cells_of(uint32_t line) { return &cells_[line * kWindow]; }
  uint16_t& count_of(size_t place, Cell cell) { return counts_[cell * kWindow + place]; }

  void retire(size_t place);
  void find_twins(std::span<Leaver> members);
  void pair_up(size_t place, std::span<Leaver> members);
  size_t share(size_t place, Partner partner, std::span<Leaver> members);
  void forget(const Leaver& member);
  void make_room(const PatternTable& table);

  Graph& graph_;
  Sums& sums_;
  std::vector<Group> window_;  // a ring
  size_t pushed_ = 0;
  std::vector<Cell> cells_;       // for each line and place, the term not yet added
  std::vector<uint16_t> counts_;  // zero, except while one term's lines are being paired
  std::vector<Partner> partners_;
};

}  // namespace pcmm
