// From Python objects to the structs of kernels.h, checking all that a kernel relies on.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>
#include <vector>

#include "kernels.h"

namespace fosls {

namespace py = pybind11;

// The leading fields of the DLPack 1.x structs through which torch shows a tensor without a copy.
struct TensorView {
  void* data;
  std::int32_t device_type, device_index, rank;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};

struct ExchangeApi {
  std::uint32_t major, minor;
  void* unused[4];
  int (*view)(void* object, TensorView* out);
};

constexpr std::int32_t kCpu = 1, kCuda = 2;
constexpr std::uint8_t kFloatingPoint = 2;

// Bounds every size but the number of points, so that no index computation overflows.
constexpr Index kLargestSize = Index{1} << 20;
constexpr Index kAny = -1;

inline void require(bool condition, const char* name, const char* requirement) {
  if (!condition) throw py::value_error(std::string(name) + " must " + requirement);
}

inline py::handle tensor_type;
inline const ExchangeApi* exchange_api;

inline void import_torch() {
  tensor_type = py::object(py::module_::import("torch").attr("Tensor")).release();
  exchange_api =
      py::capsule(tensor_type.attr("__dlpack_c_exchange_api__")).get_pointer<ExchangeApi>();
  if (exchange_api->major != 1) throw py::import_error("torch's DLPack version is not 1.x");
}

inline TensorView view(py::handle tensor, const char* name) {
  if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()))) {
    throw py::type_error(std::string(name) + " must be a tensor");
  }
  TensorView out;
  if (exchange_api->view(tensor.ptr(), &out) != 0) throw py::error_already_set();
  return out;
}

inline bool is_contiguous(const TensorView& t) {
  std::uint64_t stride = 1;
  for (int i = t.rank - 1; i >= 0 && t.strides; stride *= t.shape[i--]) {
    if (t.shape[i] != 1 && std::uint64_t(t.strides[i]) != stride) return false;
  }
  return true;
}

// Reads the arguments of one call, and holds what the resulting structs point to.
template <class T>
class Arguments {
 public:
  Arguments(std::int32_t device_type, std::int32_t device_index)
      : device_type_(device_type), device_index_(device_index) {
    held_.reserve(32);
    layers_.reserve(8);
  }

  // The data of a tensor of this `shape`, copied if it is strided; `sizes` receives its shape.
  const T* input(py::handle tensor, const char* name, std::initializer_list<Index> shape,
                 Index* sizes = nullptr) {
    if (is_contiguous(view(tensor, name))) return array(tensor, name, shape, sizes);
    return array(tensor.attr("contiguous")(), name, shape, sizes);
  }

  // The same without a copy, as an output needs.
  T* array(py::handle tensor, const char* name, std::initializer_list<Index> shape,
           Index* sizes = nullptr) {
    const TensorView t = view(tensor, name);
    require(t.rank == static_cast<int>(shape.size()), name, "have the documented rank");
    for (int i = 0; i < t.rank; ++i) {
      const Index wanted = shape.begin()[i];
      require(wanted == kAny || wanted == t.shape[i], name, "match the other tensors in shape");
      require(wanted != kAny || i == 0 || t.shape[i] <= kLargestSize, name,
              "have sizes of at most 2^20, the first aside");
      if (sizes) sizes[i] = t.shape[i];
    }
    Index size;
    return flat(tensor, name, size);
  }

  // `tensors` holds each weight, followed by its bias if it has one; `wanted` has a flag for each.
  Network<T> network(const py::sequence& tensors, const std::vector<int>& activations,
                     const std::vector<bool>& wanted) {
    require(wanted.size() == tensors.size(), "wanted", "have a flag for each parameter");
    Index parameters = 0;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const py::object tensor = tensors[i];
      const auto place = [&](Index size) { return wanted[i] ? (parameters += size) - size : -1; };
      if (!layers_.empty() && !layers_.back().bias && view(tensor, "bias").rank == 1) {
        Layer<T>& layer = layers_.back();
        layer.bias = input(tensor, "bias", {layer.outputs});
        layer.bias_at = place(layer.outputs);
        continue;
      }
      Index n[2];
      const T* weight =
          input(tensor, "weight", {kAny, layers_.empty() ? kAny : layers_.back().outputs}, n);
      require(weight && n[0] <= kLargestSize, "weight", "have sizes from 1 to 2^20");
      layers_.push_back(
          {weight, nullptr, int(n[1]), int(n[0]), Activation::none, place(n[0] * n[1]), -1});
    }
    require(!layers_.empty(), "parameters", "hold a weight");
    require(activations.size() + 1 == layers_.size(), "activations",
            "have a code for each hidden layer");
    for (std::size_t i = 0; i < activations.size(); ++i) {
      require(0 <= activations[i] && activations[i] < int(Activation::none), "activations",
              "hold known codes");
      layers_[i].activation = Activation(activations[i]);
    }
    return {layers_.data(), int(layers_.size()), parameters};
  }

  int outputs() const { return layers_.back().outputs; }

  // Call after `network`. Each call consumes one plan: first, terms, then k, a, b for each term.
  Seeds<T> seeds(py::handle streams, py::handle coefficients, const std::vector<int>& plans) {
    Index n[3];
    const T* data = input(streams, "streams", {kAny, kAny, layers_.front().inputs}, n);
    require(plans.size() - read_ >= 2, "plan", "begin with first and the number of products");
    const int count = int(n[1]), first = plans[read_], terms = plans[read_ + 1];
    read_ += 2;
    require(0 <= first && first < count, "plan", "have fewer first-order streams than streams");
    require(0 <= terms && std::size_t(terms) <= (plans.size() - read_) / 3, "plan",
            "hold three streams for each product");
    std::vector<Product>& products = products_.emplace_back();
    for (int t = 0; t < terms; ++t, read_ += 3) {
      const int k = plans[read_], a = plans[read_ + 1], b = plans[read_ + 2];
      require(first < k && k < count && 1 <= a && a <= first && 1 <= b && b <= first, "plan",
              "make second-order streams from first-order ones");
      products.push_back({k, a, b});
    }
    const T* c =
        coefficients.is_none() ? nullptr : input(coefficients, "coefficients", {n[0], terms});
    return {data, c, products.data(), n[0], count, first, terms};
  }

  // From four items of `tensors`: streams, coefficients, a and b.
  Batch<T> batch(const py::sequence& tensors, std::size_t at, const std::vector<int>& plans) {
    require(at + 4 <= tensors.size(), "batches", "hold streams, coefficients, a and b for each");
    const Seeds<T> s = seeds(tensors[at], tensors[at + 1], plans);
    Index n[4];
    const T* a = input(tensors[at + 2], "a", {s.points, kAny, s.count, outputs()}, n);
    return {s, a, input(tensors[at + 3], "b", {s.points, n[1]}), int(n[1])};
  }

  // What a program reads and writes. The first input gives the number of points.
  Operands<T> operands(const Program& program, const py::sequence& uniforms,
                       const py::sequence& inputs, const py::sequence& outputs, py::handle sums,
                       py::handle image) {
    require(uniforms.size() >= program.uniforms.size() && inputs.size() > 0 &&
                inputs.size() >= program.inputs.size() && outputs.size() == program.outputs.size(),
            "the tensors", "fill every slot of the program");
    Operands<T> all{};
    const TensorView first = view(py::object(inputs[0]), "an input");
    require(first.rank == 2, "the first input", "be [points, columns]");
    all.points = first.shape[0];
    for (std::size_t i = 0; i < program.uniforms.size(); ++i) {
      Index size = 0;
      all.uniforms.push_back(program.uniforms[i] ? flat(dense(uniforms[i]), "a uniform", size)
                                                 : nullptr);
      require(size >= program.uniforms[i], "a uniform", "hold all that the program reads");
    }
    for (std::size_t i = 0; i < program.inputs.size(); ++i) {
      const Array<T> array = planes(dense(inputs[i]), all.points, program.inputs[i]);
      all.inputs.push_back({array.data, array.columns});
    }
    for (std::size_t i = 0; i < program.outputs.size(); ++i) {
      all.outputs.push_back(planes(py::object(outputs[i]), all.points, program.outputs[i]));
    }
    Index size = 0;
    if (program.sums) all.sums = flat(sums, "sums", size);
    require(size >= program.sums, "sums", "hold all that the program adds to");
    all.image = copy_of(program, image);
    return all;
  }

  // From a program that is one map of one unit, with no temporaries.
  Formula<T> formula(const Program& program, const Seeds<T>& seeds, py::handle data, py::handle out,
                     py::handle image) {
    const std::vector<Step>& steps = program.steps;
    require(steps.size() == 1 && steps[0].action == Action::map && steps[0].width == 1 &&
                steps[0].count > 0 && program.temporaries == 0,
            "a formula", "be one map of one unit, with no temporaries");
    Index n[2], m[2];
    const T* given = input(data, "data", {seeds.points, kAny}, n);
    T* const extra = array(out, "out", {seeds.points, kAny}, m);
    require(2 * Index{seeds.count} * outputs() + n[1] + 1 + m[1] <= program.rows, "a formula",
            "have rows for the jet, its data and its results");
    const char* const copy = copy_of(program, image);
    const auto* code = copy ? reinterpret_cast<const Instruction*>(copy + program.instructions_at())
                            : program.instructions.data();
    return {code + steps[0].first,
            steps[0].count,
            int(program.rows),
            given,
            extra,
            int(n[1]),
            int(m[1])};
  }

  T* streams_gradient(py::handle tensor, const Network<T>& net, const Seeds<T>& seeds) {
    if (tensor.is_none()) return nullptr;
    return array(tensor, "streams_gradient", {seeds.points, seeds.count, net.layers[0].inputs});
  }

 private:
  // A program's image on the device, which a CPU does without.
  const char* copy_of(const Program& program, py::handle image) {
    require(!image.is_none() || device_type_ == kCpu, "image", "be given on a GPU");
    if (image.is_none()) return nullptr;
    Index size;
    const T* const copy = flat(image, "image", size);
    require(size * Index{sizeof(T)} == program.image_size() && std::uintptr_t(copy) % 16 == 0,
            "image", "be an aligned copy of the program's");
    return reinterpret_cast<const char*>(copy);
  }

  static py::object dense(const py::object& tensor) {
    return is_contiguous(view(tensor, "an argument")) ? tensor : tensor.attr("contiguous")();
  }

  // The data of a contiguous tensor of any shape, with the number of its elements.
  T* flat(py::handle tensor, const char* name, Index& size) {
    const TensorView t = view(tensor, name);
    held_.push_back(py::reinterpret_borrow<py::object>(tensor));
    require(t.type_code == kFloatingPoint && t.bits == 8 * sizeof(T) && t.lanes == 1, name,
            "be float32 or float64, like every tensor of the call");
    require(t.device_type == device_type_ && t.device_index == device_index_, name,
            "be on the back end's device, like every tensor of the call");
    size = 1;
    for (int i = 0; i < t.rank; ++i) size *= t.shape[i];
    if (size == 0) return nullptr;
    require(is_contiguous(t), name, "be contiguous");
    require(t.data != nullptr, name, "have memory behind it");
    return reinterpret_cast<T*>(static_cast<char*>(t.data) + t.byte_offset);
  }

  Array<T> planes(py::handle tensor, Index points, Extents least) {
    const TensorView t = view(tensor, "an array");
    require((t.rank == 2 || t.rank == 3) && t.shape[t.rank - 2] == points &&
                t.shape[t.rank - 1] >= least.columns &&
                (t.rank == 3 ? t.shape[0] : 1) >= least.planes,
            "an array", "be [points, columns] or planes of those, as large as the program takes");
    Index size;
    return {flat(tensor, "an array", size), t.shape[t.rank - 1]};
  }

  std::int32_t device_type_, device_index_;
  std::size_t read_ = 0;
  std::vector<Layer<T>> layers_;
  std::vector<std::vector<Product>> products_;
  std::vector<py::object> held_;  // alive while the GIL is released, whatever becomes of the lists
};

}  // namespace fosls
