// Builds a Program from Python's lists, and finds all that it reaches, so that no list of numbers
// can take a back end outside its arrays.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>

#include "arguments.h"

namespace fosls {

template <class Item>
Item& grown(std::vector<Item>& items, int slot) {
  if (std::size_t(slot) >= items.size()) items.resize(slot + 1);
  return items[slot];
}

inline void raise_to(Index& limit, Index value) { limit = std::max(limit, value); }

inline void verify_map(Program& program, const Step& step) {
  require(std::size_t(step.first) + step.count <= program.instructions.size(), "a map",
          "lie within the instructions");
  for (int i = step.first; i < step.first + step.count; ++i) {
    const Instruction& instruction = program.instructions[i];
    require((instruction.to & 3) != kBroadcast, "an instruction", "write a row for each unit");
    for (const int operand : {instruction.to, instruction.a, instruction.b, instruction.c}) {
      const int mode = operand & 3;
      require(operand >= 0 && mode <= kTemporary, "an operand", "be a row or a temporary");
      raise_to(mode == kTemporary ? program.temporaries : program.rows,
               Index{operand >> 2} + (mode == kArray ? step.width : 1));
    }
  }
}

inline void verify_step(Program& program, const Step& step, bool setup) {
  const Action action = step.action;
  require(action <= Action::store_outer && step.width >= 1 && step.width <= kLargestSize &&
              step.depth <= kLargestSize && step.slot <= kLargestSize && step.count <= kLargestSize,
          "a step", "have a known action, and sizes of at most 2^20");
  require(!setup || action == Action::fill || action == Action::map || action == Action::total,
          "the setup", "not depend on the points");
  if (action == Action::map) return verify_map(program, step);
  const bool paired = action > Action::map || action == Action::total;
  if (paired) {
    require(step.depth >= 1 && std::size_t(step.first) + step.count <= program.pairs.size(),
            "a product", "have a depth, and lie within the pairs");
    for (int i = step.first; i < step.first + step.count; ++i) {
      const auto [p, q] = program.pairs[i];
      require(p >= 0 && q >= 0, "a pair", "be two rows");
      raise_to(program.rows, std::max(Index{p} + step.width, Index{q} + step.depth));
    }
  } else {
    require(step.first == 0 && step.count == 0, "a step with no pairs", "name none");
    raise_to(program.rows, Index{step.row} + step.width);
  }
  const Index end = step.offset + Index{step.width} * (paired ? step.depth : 1);
  if (action == Action::fill || action == Action::multiply) {
    raise_to(grown(program.uniforms, step.slot), end);
  } else if (action == Action::accumulate || action == Action::outer) {
    raise_to(program.sums, end);
  } else if (action != Action::mask && action != Action::total) {
    Extents& extents = grown(action == Action::load ? program.inputs : program.outputs, step.slot);
    raise_to(extents.planes, step.plane + Index{1}), raise_to(extents.columns, end);
  }
}

inline Program make_program(const std::vector<std::array<int, 11>>& steps, int setup,
                            const std::vector<std::tuple<int, int, int, int, int, double>>& code,
                            const std::vector<std::array<int, 2>>& pairs) {
  Program program{};
  require(0 <= setup && std::size_t(setup) <= steps.size(), "setup", "count some of the steps");
  program.setup = setup;
  for (const auto& [op, to, a, b, c, k] : code) {
    require(0 <= op && op < int(Op::end), "an instruction", "have a known operation");
    program.instructions.push_back({Op(op), to, a, b, c, float(k), k});
  }
  for (const auto& [p, q] : pairs) program.pairs.push_back({p, q});
  for (const auto& s : steps) {
    require(*std::min_element(s.begin(), s.end()) >= 0, "a step", "hold no negative number");
    // The last step waits, as the next tile overwrites the arena.
    const int waits = s[10] || &s == &steps.back();
    const Step step{Action(s[0]), s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9], waits, 0};
    verify_step(program, step, program.steps.size() < std::size_t(setup));
    program.append(step);
  }
  require(std::max(program.rows, program.temporaries) <= 16 * kLargestSize &&
              std::max(program.packed, program.partial) <= 1 << 30,
          "a program", "take at most 2^24 rows and 2^30 weights");
  return program;
}

}  // namespace fosls
