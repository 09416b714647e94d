// Right-looking supernodal Cholesky factorisation of a matrix of dense blocks (Ng and Peyton, SIAM
// J. Sci. Comput. 14, 1993).
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "blocks.h"

namespace fosls {

inline double panel_flops(double pivots, double rest) {
  return pivots * (pivots * (pivots / 3 + rest) + rest * rest);
}

// The structure of the factor. Runs of blocks whose columns have nearly the same structure form a
// supernode, which owns a dense panel.
struct Supernodes {
  static constexpr double kCall = 4e4, kEntry = 24;  // in flops: a supernode, an entry it scatters
  static constexpr Index kWidest = 384;  // wider panels are no faster, and waste their upper half

  Blocks blocks;
  Indices order, position, owner;  // the block at each position; the inverse; a position's node
  Indices firsts{0};               // each node's first position
  Indices rows, row_starts{0};     // the positions in each node's panel, its own first

  // `rank` is each block's place in a fill-reducing order.
  Supernodes(Blocks given, const Index* rank) : blocks(std::move(given)) {
    const Index count = blocks.sizes.size();
    Indices block(count), pivots(count), rest(count), seen(count, -1);
    std::vector<Indices> later(count), members(count), children(count + 1);
    for (Index i = 0; i < count; ++i) block[rank[i]] = i;
    for (size_t k = 0; k < blocks.a.size(); ++k) {
      const auto [i, j] = std::minmax(rank[blocks.a[k]], rank[blocks.b[k]]);
      later[i].push_back(j);
    }
    for (Index j = 0; j < count; ++j) {
      seen[j] = j;
      for (Index i : later[j]) seen[i] = j;
      for (Index child : children[j]) {
        for (Index i : later[child]) {
          if (seen[i] != j) seen[i] = j, later[j].push_back(i);
        }
      }
      for (Index i : later[j]) rest[j] += blocks.sizes[block[i]];
      members[j] = {j}, pivots[j] = blocks.sizes[block[j]];
      Indices kept;
      std::stable_sort(children[j].begin(), children[j].end(),
                       [&](Index p, Index q) { return rest[p] > rest[q]; });
      for (Index child : children[j]) {
        const double apart =
            panel_flops(pivots[child], rest[child]) + panel_flops(pivots[j], rest[j]);
        const double together = panel_flops(pivots[child] + pivots[j], rest[j]);
        if (together - apart > kCall + kEntry * rest[child] * rest[child] / 2) {
          kept.push_back(child);
          continue;
        }
        members[child].insert(members[child].end(), members[j].begin(), members[j].end());
        members[j] = std::move(members[child]), pivots[j] += pivots[child];
        kept.insert(kept.end(), children[child].begin(), children[child].end());
        later[child] = Indices();
      }
      children[j] = std::move(kept);
      const auto parent = std::min_element(later[j].begin(), later[j].end());
      children[parent == later[j].end() ? count : *parent].push_back(j);
    }
    Indices tops, pending = children[count];  // parents first, so that the reverse is a postorder
    while (!pending.empty()) {
      tops.push_back(pending.back()), pending.pop_back();
      pending.insert(pending.end(), children[tops.back()].begin(), children[tops.back()].end());
    }
    std::reverse(tops.begin(), tops.end());
    position.resize(count);
    for (Index top : tops) {
      for (Index j : members[top]) position[block[j]] = order.size(), order.push_back(block[j]);
    }
    for (Index top : tops) {
      for (Index& i : later[top]) i = position[block[i]];
      std::sort(later[top].begin(), later[top].end());
      add_nodes(firsts.back() + members[top].size(), later[top]);
    }
  }

  Index size() const { return firsts.size() - 1; }

 private:
  void add_nodes(Index end, const Indices& below) {
    for (Index next = firsts.back(); next < end; firsts.push_back(next)) {
      for (Index i = next; i < end; ++i) rows.push_back(i);
      rows.insert(rows.end(), below.begin(), below.end());
      row_starts.push_back(rows.size());
      for (Index width = 0; next < end && width < kWidest; ++next) {
        width += blocks.sizes[order[next]], owner.push_back(size());
      }
    }
  }
};

// The panels of a factor, for the leading `sizes` rows and columns of each block.
class Panels {
 public:
  Index length = 0;
  double flops = 0;

  Panels(const Supernodes& nodes, const Index* sizes) : nodes_(nodes), at_(nodes.rows.size()) {
    for (Index block : nodes.order) columns_.push_back(columns_.back() + sizes[block]);
    for (Index s = 0; s < nodes.size(); ++s) {
      int height = 0;
      for (Index k = nodes.row_starts[s]; k < nodes.row_starts[s + 1]; ++k) {
        at_[k] = height, height += size(nodes.rows[k]);
      }
      const int width = columns_[nodes.firsts[s + 1]] - columns_[nodes.firsts[s]];
      panels_.push_back({length, height, width});
      length += Index{height} * width, flops += panel_flops(width, height - width);
      tallest_ = std::max(tallest_, height);
    }
  }

  // Fills `factor`, which must be zero. False if the matrix is not positive definite.
  bool factorise(Matrix matrix, double* factor, const std::function<void()>& watch) const {
    nodes_.blocks.each(matrix,
                       [&](Index a, Index b, const double* at) { place(a, b, at, factor); });
    std::vector<double> update;
    double unwatched = 0;
    for (Index s = 0; s < nodes_.size(); ++s) {
      const auto [start, height, width] = panels_[s];
      const int rest = height - width;
      const double one = 1;
      double* panel = factor + start;
      int failed = 0;
      blas.potrf("L", &width, panel, &height, &failed);
      if (failed) return false;
      if (rest) {
        blas.trsm("R", "L", "T", "N", &rest, &width, &one, panel, &height, panel + width, &height);
      }
      for (Index k = first_below(s); k < nodes_.row_starts[s + 1];) k = push(s, k, factor, update);
      if ((unwatched += panel_flops(width, rest)) > 1e9) watch(), unwatched = 0;
    }
    return true;
  }

  // Solves for k rows of `loads`, in the matrix's whole numbering. `out` must be zero.
  void solve(const double* factor, const double* loads, int k, Index n, double* out) const {
    const int ld = columns_.back();
    std::vector<double> x(Index{ld} * k), part(Index{tallest_} * k);
    const auto each_block = [&](auto act) {
      for (Index c = 0; c < k; ++c) {
        for (size_t i = 0; i < nodes_.order.size(); ++i) {
          act(c * n + nodes_.blocks.starts[nodes_.order[i]], &x[c * ld + columns_[i]], size(i));
        }
      }
    };
    const auto each_below = [&](Index s, auto act) {
      for (Index c = 0; c < k; ++c) {
        for (Index j = first_below(s); j < nodes_.row_starts[s + 1]; ++j) {
          const Index i = nodes_.rows[j];
          double *own = &x[c * ld + columns_[i]], *packed = &part[c * tallest_ + at_[j]];
          for (int m = 0, end = size(i); m < end; ++m) act(own[m], packed[m]);
        }
      }
    };
    each_block([&](Index at, double* own, int size) { std::copy_n(loads + at, size, own); });
    for (Index s = 0; s < nodes_.size(); ++s) {
      const auto [start, height, width] = panels_[s];
      double* own = &x[columns_[nodes_.firsts[s]]];
      substitute("N", width, k, factor + start, height, own, ld);
      if (height == width) continue;
      gemm("NN", height - width, k, width, 1, factor + start + width, height, own, ld, 0,
           &part[width], tallest_);
      each_below(s, [](double& value, double packed) { value -= packed; });
    }
    for (Index s = nodes_.size() - 1; s >= 0; --s) {
      const auto [start, height, width] = panels_[s];
      double* own = &x[columns_[nodes_.firsts[s]]];
      if (height > width) {
        each_below(s, [](double value, double& packed) { packed = value; });
        gemm("TN", width, k, height - width, -1, factor + start + width, height, &part[width],
             tallest_, 1, own, ld);
      }
      substitute("T", width, k, factor + start, height, own, ld);
    }
    each_block([&](Index at, double* own, int size) { std::copy_n(own, size, out + at); });
  }

 private:
  struct Panel {
    Index start;
    int height, width;
  };
  struct Run {
    int from, to, length;
  };

  const Supernodes& nodes_;
  Indices columns_{0};   // the first unknown at each position
  std::vector<int> at_;  // the row of its panel at which each of `nodes_.rows` starts
  std::vector<Panel> panels_;
  int tallest_ = 0;

  int size(Index position) const { return columns_[position + 1] - columns_[position]; }

  Index first_below(Index s) const {
    return nodes_.row_starts[s] + nodes_.firsts[s + 1] - nodes_.firsts[s];
  }

  // Copies the block (a, b) of the matrix, or its transpose, below the factor's diagonal.
  void place(Index a, Index b, const double* block, double* factor) const {
    const auto [j, i] = std::minmax(nodes_.position[a], nodes_.position[b]);
    const Index s = nodes_.owner[j], stride = nodes_.blocks.sizes[b], height = panels_[s].height;
    const Index* rows = nodes_.rows.data();
    const Index k =
        std::lower_bound(rows + nodes_.row_starts[s], rows + nodes_.row_starts[s + 1], i) - rows;
    double* target =
        factor + panels_[s].start + (columns_[j] - columns_[nodes_.firsts[s]]) * height + at_[k];
    const bool swapped = j == nodes_.position[a];
    const Index down = swapped ? 1 : stride, across = swapped ? stride : 1;
    for (int n = 0, m_end = size(i); n < size(j); ++n) {
      for (int m = 0; m < m_end; ++m) target[n * height + m] = block[m * down + n * across];
    }
  }

  // Subtracts node s's share from the node that owns its row k. Returns the next row to do so for.
  Index push(Index s, Index k, double* factor, std::vector<double>& update) const {
    const auto [start, height, width] = panels_[s];
    const Index t = nodes_.owner[nodes_.rows[k]], end = nodes_.row_starts[s + 1];
    std::vector<Run> runs;
    Index stop = k, there = nodes_.row_starts[t];
    int n = 0;
    for (Index j = k; j < end; ++j) {
      const Index i = nodes_.rows[j];
      while (nodes_.rows[there] != i) ++there;
      if (nodes_.owner[i] == t) stop = j + 1, n += size(i);
      if (runs.empty() || runs.back().to + runs.back().length != at_[there]) {
        runs.push_back({at_[j] - at_[k], at_[there], 0});
      }
      runs.back().length += size(i);
    }
    const int m = height - at_[k], tall = panels_[t].height;
    const double* rows = factor + start + at_[k];
    double* target = factor + panels_[t].start;
    const auto product = [&](double alpha, double beta, double* c, int ld) {
      const int skipped = n < 96 ? 0 : n;  // a small triangle does not repay a second call
      if (skipped) blas.syrk("L", "N", &n, &width, &alpha, rows, &height, &beta, c, &ld);
      if (m == skipped) return;
      gemm("NT", m - skipped, n, width, alpha, rows + skipped, height, rows, height, beta,
           c + skipped, ld);
    };
    if (runs.size() == 1) {
      product(-1, 1, target + Index{runs[0].to} * (tall + 1), tall);
      return stop;
    }
    update.resize(std::max(update.size(), size_t(m) * n));
    product(1, 0, update.data(), m);
    for (size_t r = 0, column = 0; column < size_t(n); ++column) {
      if (int(column) == runs[r].from + runs[r].length) ++r;
      const double* source = &update[column * m];
      double* into = target + Index(runs[r].to + column - runs[r].from) * tall;
      for (size_t q = r; q < runs.size(); ++q) {
        const auto [from, to, length] = runs[q];
        for (int i = 0; i < length; ++i) into[to + i] -= source[from + i];
      }
    }
    return stop;
  }
};

}  // namespace fosls
