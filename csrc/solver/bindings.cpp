// The solver's extension module: tables of a space's functions, and the Cholesky factorisation.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <optional>

#include "boxes.h"
#include "cholesky.h"
#include "table.h"

namespace py = pybind11;

namespace fosls {
namespace {

using Reals = py::array_t<double, py::array::c_style | py::array::forcecast>;
using Integers = py::array_t<Index, py::array::c_style | py::array::forcecast>;
using Output = py::array_t<double, py::array::c_style>;
using Parts = std::pair<Reals, Reals>;  // of a matrix
using Optional = std::optional<Reals>;

void require(bool holds, const char* what) {
  if (!holds) throw py::value_error(what);
}

Output zeros(const py::object& shape) {
  return py::module_::import("numpy").attr("zeros")(shape).cast<Output>();
}

Indices copy(const Integers& a) { return {a.data(), a.data() + a.size()}; }

Matrix view(const Parts& parts) { return {parts.first.data(), parts.second.data()}; }

template <typename Function>
void link(Function& function, const char* module, const char* name) {
  const py::capsule found = py::module_::import(module).attr("__pyx_capi__")[name];
  if (std::strstr(found.name(), "64")) throw py::import_error("SciPy's BLAS has 64-bit integers");
  function = reinterpret_cast<Function>(found.get_pointer());
}

// Keeps arrays alive.
struct Holder {
  std::vector<py::array> held;

  template <typename Array>
  auto hold(const Array& a) {
    held.push_back(a);
    return a.data();
  }
};

struct HeldTable : Table, Holder {
  HeldTable(const Reals& centres_, const Reals& frames_, const Reals& bends_,
            const Integers& degrees_, const Integers& sizes_, const Integers& starts_,
            const Integers& extra_, const Integers& powers_, const Integers& cells_,
            const Integers& firsts_, const Reals& x_, const Optional& normals_,
            const Reals& corner_) {
    d = centres_.shape(1), slots = corner_.shape(0), enriched_points = corner_.shape(2);
    centres = hold(centres_), frames = hold(frames_), bends = hold(bends_),
    degrees = hold(degrees_);
    sizes = hold(sizes_), starts = hold(starts_), extra = hold(extra_), powers = hold(powers_);
    cells = hold(cells_), firsts = hold(firsts_), x = hold(x_), corner = hold(corner_);
    normals = normals_ ? hold(*normals_) : nullptr;
    rows = cells_.size(), points = firsts[rows], widest = 0;
    unknowns = starts[starts_.size() - 1] + sizes[starts_.size() - 1];
    require(d <= 3 && x_.size() == points * d && (!normals_ || normals_->size() == points * d),
            "the points do not fit the rows");
    Index enriched = 0;
    for (Index row = 0; row < rows; ++row) {
      require(cells[row] >= 0 && cells[row] < sizes_.size(), "no such cell");
      require(degrees[cells[row]] <= kMostDegree, "the degree is too high");
      widest = std::max(widest, sizes[cells[row]]);
      corner_at.push_back(enriched), enriched += (extra[cells[row]] >= 0) * count(row);
    }
    require(enriched == enriched_points, "the corner functions do not fit the rows");
    kept_at.assign(rows, -1);
  }

  int components_of(const Reals& weights) const {
    const Index c = weights.shape(weights.ndim() - 2);
    require(weights.shape(weights.ndim() - 1) == points && (c == 1 || c == components()),
            "not an integrand at these points");
    return c;
  }

  Output mixed(Index cell, const Indices& own, const Reals& weights) const {
    const int c = components_of(weights);
    Index total = 0, at = 0;
    for (Index row : own) {
      require(row >= 0 && row < rows && cells[row] == cell, "not a row of this cell");
      total += count(row);
    }
    Output out({sizes[cell], total});
    const Scratch scratch(widest * c);
    for (Index row : own) {
      mix(*this, row, weights.data(), c, out.mutable_data() + at, total, scratch.get());
      at += count(row);
    }
    return out;
  }

  void transform_by(const Integers& which, const Reals& triangles) {
    Indices places(rows, -1);
    Index total = 0;
    for (Index row = 0; row < rows; ++row) {
      if (which.at(cells[row]) < 0) continue;
      places[row] = total;
      total += (count(row) + kLanes - 1) / kLanes * sizes[cells[row]] * components();
    }
    kept = Scratch(total);
    for (Index row = 0; row < rows; ++row) {
      if (places[row] < 0) continue;
      transform(*this, row, triangles.data(which.at(cells[row])), kept.get() + places[row]);
    }
    kept_at = std::move(places);
  }

  Output jets_of(const Reals& functions, bool derivatives) const {
    require(functions.ndim() == 2 && functions.shape(1) == unknowns, "not functions of this space");
    const Index k = functions.shape(0), c = derivatives ? components() : 1;
    Output out({k, c, points});
    jets(*this, functions.data(), k, c, out.mutable_data(), Scratch(widest * c).get());
    return out;
  }

  Output integral(const Reals& integrand, const Reals& w) const {
    const Index k = integrand.shape(0), c = components_of(integrand);
    require(w.size() == points, "not weights of these points");
    Output out = zeros(py::make_tuple(k, unknowns));
    integrate(*this, integrand.data(), w.data(), k, c, out.mutable_data(),
              Scratch(widest * (c + k)).get());
    return out;
  }

  void add_products(const HeldTable& other, Output matrix, const Integers& offsets,
                    const Optional& value, const Optional& left, const Optional& right,
                    const Optional& tensor) const {
    const Index r = components() - 1, n = other.points;
    const auto data = [&](const Optional& a, Index parts) {
      require(!a || a->size() == parts * n, "not an integrand at these points");
      return a ? a->data() : nullptr;
    };
    const bool scalar = tensor && tensor->size() == n;
    const Integrand f{
        data(value, 1), data(left, r), data(right, r), data(tensor, scalar ? 1 : r * r), scalar, n};
    require(other.rows <= rows && offsets.size() == other.rows, "the rows do not match");
    const Scratch scratch(std::max(widest, other.widest) * (2 * kDepth + 8));
    for (Index row = 0; row < other.rows; ++row) {
      const Index at = offsets.data()[row], length = sizes[cells[row]] * sizes[other.cells[row]];
      require(at + length <= matrix.size(), "a block lies beyond the matrix");
      if (at >= 0) product(*this, other, row, f, matrix.mutable_data() + at, scratch.get());
    }
  }
};

struct HeldFaces : BoxFaces, Holder {
  Index unknowns;

  HeldFaces(const Integers& degrees_, const Integers& sizes_, const Integers& starts_,
            const Integers& powers_, const Integers& cells_, const Integers& axes_,
            const Reals& windows_, const Reals& areas_) {
    d = windows_.shape(2), count = axes_.size();
    degrees = hold(degrees_), sizes = hold(sizes_), starts = hold(starts_), powers = hold(powers_);
    cells = hold(cells_), axes = hold(axes_), windows = hold(windows_), areas = hold(areas_);
    unknowns = starts[starts_.size() - 1] + sizes[starts_.size() - 1];
    require(*std::max_element(degrees, degrees + degrees_.size()) <= kMostDegree,
            "the degree is too high");
  }

  template <bool kApply>
  Output of(const Reals& weights, const Reals& u) const {
    require(weights.size() == 3 * count && u.shape(1) == unknowns, "not of these faces");
    Output out = zeros(py::make_tuple(u.shape(0), kApply ? unknowns : count));
    if (kApply) apply(weights.data(), u.data(), u.shape(0), unknowns, out.mutable_data());
    if (!kApply) jumps(weights.data(), u.data(), u.shape(0), unknowns, out.mutable_data());
    return out;
  }
};

}  // namespace
}  // namespace fosls

PYBIND11_MODULE(_blocks, module) {
  using namespace fosls;
  const char* library = "scipy.linalg.cython_blas";
  link(blas.gemm, library, "dgemm"), link(blas.gemv, library, "dgemv");
  link(blas.syrk, library, "dsyrk"), link(blas.trsm, library, "dtrsm");
  link(blas.trsv, library, "dtrsv"), link(blas.potrf, "scipy.linalg.cython_lapack", "dpotrf");

  py::class_<HeldTable>(module, "Table")
      .def(py::init<Reals, Reals, Reals, Integers, Integers, Integers, Integers, Integers, Integers,
                    Integers, Reals, Optional, Reals>())
      .def("mix", &HeldTable::mixed)
      .def("transform", &HeldTable::transform_by)
      .def("jets", &HeldTable::jets_of)
      .def("integrate", &HeldTable::integral)
      .def("add_products", &HeldTable::add_products);

  py::class_<HeldFaces>(module, "BoxFaces")
      .def(py::init<Integers, Integers, Integers, Integers, Integers, Integers, Reals, Reals>())
      .def("apply", &HeldFaces::of<true>)
      .def("jumps", &HeldFaces::of<false>)
      .def("assemble",
           [](const HeldFaces& faces, const Reals& weights, const Integers& places, Output matrix) {
             require(weights.size() == 3 * faces.count && places.size() == weights.size(),
                     "not of these faces");
             faces.assemble(weights.data(), places.data(), matrix.mutable_data());
           });

  module.def("add_boxes", [](const Integers& powers, const Integers& sizes, const Integers& places,
                             const Reals& weights, Output matrix) {
    for (Index i = 0; i < sizes.size(); ++i) {
      add_box(powers.data(), sizes.at(i), weights.data(i), weights.shape(1),
              matrix.mutable_data(places.at(i)));
    }
  });

  py::class_<Blocks>(module, "Blocks")
      .def(py::init([](Integers sizes, Integers starts, Integers a, Integers b, Integers offsets) {
        return Blocks{copy(sizes), copy(starts), copy(a), copy(b), copy(offsets)};
      }))
      .def("multiply",
           [](const Blocks& blocks, const Parts& matrix, const Integers& sizes, const Reals& x) {
             Output y = zeros(x.attr("shape"));
             multiply(blocks, view(matrix), sizes.data(), x.data(), x.shape(0), x.shape(1),
                      y.mutable_data());
             return y;
           });

  py::class_<Rows>(module, "Rows")
      .def(py::init([](const Blocks& blocks, const Parts& matrix, const Integers& rows,
                       const Integers& columns) {
        return Rows(blocks, view(matrix), rows.data(), columns.data());
      }))
      .def("residual", [](const Rows& rows, const Reals& loads, const Reals& x) {
        Output y = loads.attr("copy")().cast<Output>();
        rows.subtract(x.data(), x.shape(0), x.shape(1), y.mutable_data());
        return y;
      });

  py::class_<Supernodes>(module, "Supernodes")
      .def(py::init([](const Blocks& blocks, const Integers& rank) {
        return Supernodes(blocks, rank.data());
      }));

  py::class_<Panels>(module, "Panels")
      .def(py::init([](const Supernodes& nodes, const Integers& sizes) {
             return Panels(nodes, sizes.data());
           }),
           py::keep_alive<1, 2>())
      .def_readonly("length", &Panels::length)
      .def_readonly("flops", &Panels::flops)
      .def("factorise",
           [](const Panels& panels, const Parts& matrix, const py::function& watch) {
             std::optional<Output> factor = zeros(py::int_(panels.length));
             double* into = factor->mutable_data();
             const auto definite = [&] {
               py::gil_scoped_release released;
               return panels.factorise(view(matrix), into, [&] {
                 py::gil_scoped_acquire held;
                 watch();
               });
             };
             return definite() ? factor : std::nullopt;
           })
      .def("solve", [](const Panels& panels, const Reals& factor, const Reals& loads) {
        Output out = zeros(loads.attr("shape"));
        panels.solve(factor.data(), loads.data(), loads.shape(0), loads.shape(1),
                     out.mutable_data());
        return out;
      });
}
