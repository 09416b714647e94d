// The extension module. It uses no torch headers, so one build serves every version of torch.
#include <dlfcn.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <tuple>

#include "verify.h"

namespace fosls {

extern const Backend baseline_backend, avx2_backend, avx512_backend;
extern const Backend cuda_wgmma_backend, cuda_mma_backend, cuda_fma_backend;

namespace {

struct Entry {
  std::string name;
  std::int32_t device_type;
  const Backend* backend;
};

// Those that were compiled and that this machine can run, the fastest of each device first.
const std::vector<Entry>& backends() {
  static const std::vector<Entry> entries = [] {
    std::vector<Entry> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
        found.push_back({"avx512", kCpu, &avx512_backend});
      }
      found.push_back({"avx2", kCpu, &avx2_backend});
    }
#endif
    found.push_back({"baseline", kCpu, &baseline_backend});
#ifdef FOSLS_CUDA  // the kind of device they run on: kCuda, or kCpu under the tests' shim
#ifdef FOSLS_HOPPER
    found.push_back({"cuda_wgmma", FOSLS_CUDA, &cuda_wgmma_backend});
#endif
    found.push_back({"cuda_mma", FOSLS_CUDA, &cuda_mma_backend});
    found.push_back({"cuda_fma", FOSLS_CUDA, &cuda_fma_backend});
#endif
    return found;
  }();
  return entries;
}

decltype(Context::parallel_for) parallel_for;

// Borrowing torch's threads obeys its settings, and keeps a second OpenMP runtime out.
void find_threads() {
  const auto path = py::module_::import("torch._C").attr("__file__").cast<std::string>();
  if (void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
    parallel_for = reinterpret_cast<decltype(parallel_for)>(dlsym(library, "torch_parallel_for"));
  }
  if (!parallel_for) throw py::import_error("this torch does not export torch_parallel_for");
}

// The back end's name; allocate(bytes) -> uint8 tensor; threads; stream handle; TF32 allowed.
using Target = std::tuple<std::string, py::function, int, std::uintptr_t, bool>;
using Codes = std::vector<int>;
using Flags = std::vector<bool>;

struct Workspaces {
  const py::function& allocate;
  std::int32_t device_type;
  py::list tensors;
};

void* allocate(const Context& context, std::size_t bytes) {
  py::gil_scoped_acquire gil;
  Workspaces& owner = *static_cast<Workspaces*>(context.owner);
  const py::object tensor = owner.allocate(bytes += 64);
  owner.tensors.append(tensor);
  const TensorView t = view(tensor, "workspace");
  require(t.data && t.rank == 1 && t.bits == 8 && std::size_t(t.shape[0]) >= bytes &&
              (!t.strides || t.strides[0] == 1) && t.device_type == owner.device_type &&
              t.device_index == context.device,
          "workspace", "be contiguous bytes on the back end's device, as many as asked for");
  return reinterpret_cast<void*>((std::uintptr_t(t.data) + t.byte_offset + 63) / 64 * 64);
}

// Calls body(arguments, kernels, launch) in the precision and on the device of the tensor `like`.
// launch(kernel, ...) runs a kernel without the GIL.
template <class Body>
void call(const Target& target, py::handle like, Body&& body) {
  const auto entry = std::find_if(backends().begin(), backends().end(),
                                  [&](const Entry& e) { return e.name == std::get<0>(target); });
  require(entry != backends().end(), "the back end", "be one of backends()");
  const TensorView t = view(like, "the output");
  Workspaces workspaces{std::get<1>(target), entry->device_type, py::list()};
  const Context context{
      allocate,           &workspaces,    std::clamp(std::get<2>(target), 1, 1024),
      parallel_for,       t.device_index, reinterpret_cast<void*>(std::get<3>(target)),
      std::get<4>(target)};
  const auto launch = [&](auto kernel, auto&&... values) {
    py::gil_scoped_release released;
    kernel(context, values...);
  };
  if (t.bits == 32) {
    body(Arguments<float>(entry->device_type, t.device_index), entry->backend->float32, launch);
  } else {
    body(Arguments<double>(entry->device_type, t.device_index), entry->backend->float64, launch);
  }
}

void jet_forward(const Target& target, const py::sequence& parameters, const Codes& activations,
                 py::handle streams, py::handle coefficients, const Codes& plan, py::handle out) {
  call(target, out, [&](auto in, auto& kernels, auto launch) {
    const auto net = in.network(parameters, activations, Flags(parameters.size()));
    const auto seeds = in.seeds(streams, coefficients, plan);
    launch(kernels.jet_forward, net, seeds,
           in.array(out, "out", {seeds.points, seeds.count, in.outputs()}));
  });
}

void jet_backward(const Target& target, const py::sequence& parameters, const Codes& activations,
                  const Flags& wanted, py::handle streams, py::handle coefficients,
                  const Codes& plan, py::handle cotangent, py::handle gradient,
                  py::handle streams_gradient) {
  call(target, gradient, [&](auto in, auto& kernels, auto launch) {
    const auto net = in.network(parameters, activations, wanted);
    const auto seeds = in.seeds(streams, coefficients, plan);
    launch(kernels.jet_backward, net, seeds,
           in.input(cotangent, "cotangent", {seeds.points, seeds.count, in.outputs()}),
           in.array(gradient, "gradient", {net.parameters}),
           in.streams_gradient(streams_gradient, net, seeds));
  });
}

void loss_and_gradient(const Target& target, const py::sequence& parameters,
                       const Codes& activations, const Flags& wanted, const py::sequence& tensors,
                       const Codes& plans, py::handle loss, py::handle gradient) {
  call(target, loss, [&](auto in, auto& kernels, auto launch) {
    const auto net = in.network(parameters, activations, wanted);
    std::vector<decltype(in.batch(tensors, 0, plans))> batches;
    for (std::size_t at = 0; at < tensors.size(); at += 4) {
      batches.push_back(in.batch(tensors, at, plans));
    }
    launch(kernels.loss_and_gradient, net, batches.data(), int(batches.size()),
           in.array(loss, "loss", {}), in.array(gradient, "gradient", {net.parameters}));
  });
}

void formula_and_gradient(const Target& target, const py::sequence& parameters,
                          const Codes& activations, const Flags& wanted, py::handle streams,
                          py::handle coefficients, const Codes& plan, const Program& program,
                          py::handle image, py::handle data, py::handle out, py::handle loss,
                          py::handle gradient, py::handle streams_gradient) {
  call(target, loss, [&](auto in, auto& kernels, auto launch) {
    const auto net = in.network(parameters, activations, wanted);
    const auto seeds = in.seeds(streams, coefficients, plan);
    launch(kernels.formula_and_gradient, net, seeds, in.formula(program, seeds, data, out, image),
           in.array(loss, "loss", {}), in.array(gradient, "gradient", {net.parameters}),
           in.streams_gradient(streams_gradient, net, seeds));
  });
}

void jacobian(const Target& target, const py::sequence& parameters, const Codes& activations,
              const Flags& wanted, const py::sequence& tensors, const Codes& plan, py::handle r,
              py::handle matrix) {
  call(target, r, [&](auto in, auto& kernels, auto launch) {
    const auto net = in.network(parameters, activations, wanted);
    const auto batch = in.batch(tensors, 0, plan);
    const Index points = batch.seeds.points;
    launch(kernels.jacobian, net, batch, in.array(r, "r", {points, batch.rows}),
           in.array(matrix, "matrix", {points, batch.rows, net.parameters}));
  });
}

void gram(const Target& target, py::handle matrix, py::handle out) {
  call(target, out, [&](auto in, auto& kernels, auto launch) {
    Index n[2];
    const auto* data = in.input(matrix, "matrix", {kAny, kAny}, n);
    launch(kernels.gram, data, n[0], n[1], in.array(out, "out", {n[1], n[1]}));
  });
}

void cholesky(const Target& target, py::handle matrix, py::handle out) {
  call(target, out, [&](auto in, auto& kernels, auto launch) {
    Index n[2];
    auto* const factor = in.array(out, "out", {kAny, kAny}, n);
    require(n[0] == n[1], "out", "be square");
    launch(kernels.cholesky, in.input(matrix, "matrix", {n[0], n[0]}), n[0], factor);
  });
}

void run(const Target& target, const Program& program, const py::sequence& uniforms,
         const py::sequence& inputs, const py::sequence& outputs, py::handle sums,
         py::handle image) {
  require(inputs.size() > 0, "inputs", "hold the points");
  call(target, py::object(inputs[0]), [&](auto in, auto& kernels, auto launch) {
    launch(kernels.run, program, in.operands(program, uniforms, inputs, outputs, sums, image));
  });
}

}  // namespace
}  // namespace fosls

PYBIND11_MODULE(_native, module) {
  using namespace fosls;
  import_torch();
  find_threads();
  module.def("backends", [] {
    std::vector<std::string> names;
    for (const Entry& entry : backends()) names.push_back(entry.name);
    return names;
  });
  module.def("jet_forward", &jet_forward);
  module.def("jet_backward", &jet_backward);
  module.def("loss_and_gradient", &loss_and_gradient);
  module.def("formula_and_gradient", &formula_and_gradient);
  module.def("jacobian", &jacobian);
  module.def("gram", &gram);
  module.def("cholesky", &cholesky);
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init(&make_program))
      .def("image", [](const Program& program) { return py::bytes(program.image()); });
  module.def("run", &run);
}
