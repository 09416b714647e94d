// The CUDA back ends, one for each engine. A call queues its kernels on torch's stream and returns.
// It keeps no state and waits for nothing, so a graph can capture it.
#include <vector>

#include "hopper/plan.cuh"
#include "interpreter.cuh"
#include "parameters.cuh"

namespace fosls::cuda {
namespace {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed ") + doing + ": " + cudaGetErrorString(status));
}

// Makes the call's device current while it lives.
class Device {
 public:
  explicit Device(const Context& context) : context_(context) {
    check(cudaGetDevice(&previous_), "to find a device");
    card = {attribute(cudaDevAttrMultiProcessorCount),
            attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
            attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
            attribute(cudaDevAttrReservedSharedMemoryPerBlock)};
    if (previous_ != context.device) check(cudaSetDevice(context.device), "to select the device");
  }
  Device(const Device&) = delete;
  ~Device() {
    if (previous_ != context_.device) cudaSetDevice(previous_);  // a destructor cannot report
  }

  template <class T>
  T* allocate(Index count) const {
    return static_cast<T*>(context_.allocate(context_, count * sizeof(T)));
  }

  template <class Arguments>
  void launch(void (*kernel)(Arguments), const Arguments& arguments, Index blocks, int warps,
              Index shared_bytes) const {
    // Always the card's limit, so that concurrent calls cannot lower it for each other.
    if (shared_bytes > 48 * 1024) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 card.block_memory),
            "to grant shared memory");
    }
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(unsigned(blocks));
    config.blockDim = dim3(32 * warps);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = static_cast<cudaStream_t>(context_.stream);
    check(cudaLaunchKernelEx(&config, kernel, arguments), "to launch a kernel");
  }

  // For a kernel whose threads stride over `count` items.
  template <class Arguments>
  void launch_over(void (*kernel)(Arguments), const Arguments& arguments, Index count) const {
    const Index blocks = std::min<Index>(divide_up(count, 128), 16 * card.multiprocessors);
    if (blocks) launch(kernel, arguments, blocks, 4, 0);
  }

  Card card;

 private:
  int attribute(cudaDeviceAttr name) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, context_.device), "to describe the device");
    return value;
  }

  const Context& context_;
  int previous_ = 0;
};

template <class T>
void copy_terms(const Seeds<T>& seeds, Term* terms) {
  require(seeds.count <= kMostStreams, "256 streams");
  require(seeds.terms <= kMostProducts, "256 products");
  for (int t = 0; t < seeds.terms; ++t) {
    const Product& p = seeds.products[t];
    terms[t] = {std::uint8_t(p.k), std::uint8_t(p.a), std::uint8_t(p.b)};
  }
}

// The most that a back end may use.
enum class Cores { plain, tensor, hopper };

Engine engine_of(Cores cores, const Context& context) {
  return cores == Cores::plain ? Engine::fma : context.tf32 ? Engine::tf32 : Engine::mma;
}

// One call of a fused kernel: set the operation's own fields of `job`, then `run`.
template <class T, Cores kCores>
class Call {
 public:
  Call(const Context& context, const Network<T>& net, Operation operation)
      : device_(context), net_(net) {
    job.operation = operation;
    job.engine = engine_of(kCores, context);
    job.backward = operation == Operation::jet_backward ||
                   (operation != Operation::jet_forward && net.parameters);
    job.parameters = net.parameters;
    job.shape = shape_of(net);
    job.copies = 1;
  }

  // The launches share one workspace: each block goes on with the sums that it finds there.
  void run(const Batch<T>* batches, int count, T* loss = nullptr, T* gradient = nullptr) {
    if constexpr (kHopper) hopper::adopt(device_.card, job, batches, count);
    std::vector<std::pair<Job<T>, Grid<T>>> launches;
    Index overflow = 0;
    for (int next = 0; next < count;) {
      const Grid<T> grid = plan(take(batches, count, next));
      if (grid.blocks) launches.emplace_back(job, grid);
      job.started = std::max(job.started, unsigned(grid.blocks));
      overflow = std::max(overflow, grid.blocks * grid.overflow);
    }
    const int blocks = int(job.started) * job.copies;
    const Index images = blocks ? Index{1 + job.backward} * job.shape.size : 0;
    const Index sums = blocks * job.sums_size();
    T* const workspace = device_.allocate<T>(images + sums + overflow);
    fill_images(workspace, images);
    for (auto& [next, grid] : launches) {
      next.packed = workspace, next.sums = workspace + images, next.overflow = next.sums + sums;
      device_.launch(grid.kernel, next, grid.blocks, grid.warps, grid.shared_bytes);
    }
    if (!loss && !gradient) return;
    const Reduction<T> reduction{workspace + images, job.sums_size(), blocks, gradient, loss,
                                 job.shape};
    const int warps = std::clamp(blocks / 8, 1, 32);
    device_.launch(reduce<T>, reduction, 1 + (gradient ? job.shape.size / 32 : 0), warps,
                   32 * warps * sizeof(double));
  }

  Job<T> job{};

 private:
  static constexpr bool kHopper = kCores == Cores::hopper;

  Grid<T> plan(int parts) {
    if constexpr (kHopper) {
      if (job.shape.hopper) return hopper::plan(device_.card, job, parts);
    }
    return Planner<T>(device_.card, job, parts).plan();
  }

  // Makes parts of as many batches from `next` on as one launch holds.
  int take(const Batch<T>* batches, int count, int& next) {
    int parts = 0;
    for (int terms = 0; next < count && parts < kMostParts; ++next) {
      const auto& [seeds, a, b, rows] = batches[next];
      if (parts && terms + seeds.terms > kMostProducts) break;
      copy_terms(seeds, job.terms + terms);
      const bool by_row = job.operation == Operation::jacobian && job.backward;
      Part<T>& part = job.parts[parts++];
      part.streams = seeds.streams, part.coefficients = seeds.coefficients, part.a = a, part.b = b;
      part.count = seeds.count, part.first = seeds.first;
      part.terms = seeds.terms, part.terms_at = terms;
      part.residuals = by_row ? 1 : rows, part.repeats = by_row ? rows : 1;
      part.points = seeds.points * part.repeats;
      terms += seeds.terms;
    }
    return parts;
  }

  void fill_images(T* packed, Index size) const {
    Packing<T> packing{packed, int(size), {}, {}, job.shape};
    for (int l = 0; l < net_.depth; ++l) {
      packing.weights[l] = net_.layers[l].weight;
      packing.biases[l] = net_.layers[l].bias;
    }
    device_.launch_over(pack<T>, packing, size);
  }

  const Device device_;
  const Network<T>& net_;
};

template <class T, Cores kCores>
void jet_forward(const Context& context, const Network<T>& net, const Seeds<T>& seeds, T* out) {
  Call<T, kCores> call(context, net, Operation::jet_forward);
  call.job.out = out;
  const Batch<T> batch{seeds, nullptr, nullptr, 0};
  call.run(&batch, 1);
}

template <class T, Cores kCores>
void jet_backward(const Context& context, const Network<T>& net, const Seeds<T>& seeds,
                  const T* cotangent, T* gradient, T* streams_gradient) {
  Call<T, kCores> call(context, net, Operation::jet_backward);
  call.job.cotangent = cotangent;
  call.job.streams_gradient = streams_gradient;
  const Batch<T> batch{seeds, nullptr, nullptr, 0};
  call.run(&batch, 1, nullptr, gradient);
}

template <class T, Cores kCores>
void loss_and_gradient(const Context& context, const Network<T>& net, const Batch<T>* batches,
                       int count, T* loss, T* gradient) {
  Call<T, kCores>(context, net, Operation::loss_and_gradient).run(batches, count, loss, gradient);
}

template <class T, Cores kCores>
void formula_and_gradient(const Context& context, const Network<T>& net, const Seeds<T>& seeds,
                          const Formula<T>& formula, T* loss, T* gradient, T* streams_gradient) {
  Call<T, kCores> call(context, net, Operation::loss_and_gradient);
  call.job.formula = formula;
  call.job.streams_gradient = streams_gradient;
  call.job.backward |= streams_gradient != nullptr;
  const Batch<T> batch{seeds, nullptr, nullptr, formula.rows};
  call.run(&batch, 1, loss, gradient);
}

template <class T, Cores kCores>
void jacobian(const Context& context, const Network<T>& net, const Batch<T>& batch, T* r,
              T* matrix) {
  Call<T, kCores> call(context, net, Operation::jacobian);
  call.job.out = r;
  call.job.matrix = matrix;
  call.run(&batch, 1);
}

template <class... Arguments>
void left_to_torch(const Context&, Arguments...) {
  throw std::invalid_argument("there is no CUDA kernel for gram or cholesky: use torch's");
}

// Packs the weights, interprets the program, and adds up the blocks' sums.
template <class T, Cores kCores>
void run(const Context& context, const Program& program, const Operands<T>& operands) {
  require(operands.uniforms.size() <= kMostUniforms, "384 tensors that all points share");
  require(std::max(operands.inputs.size(), operands.outputs.size()) <= kMostArrays, "16 arrays");
  if (operands.points == 0) return;
  const Device device(context);
  const Card& card = device.card;
  Run<T> job{};
  job.image = static_cast<const unsigned char*>(operands.image),
  job.image_size = int(program.image_size());
  job.regions_at = int(program.regions_at()), job.instructions_at = int(program.instructions_at());
  job.pairs_at = int(program.pairs_at()), job.regions = int(program.regions.size());
  job.steps = int(program.steps.size()), job.setup = program.setup;
  job.engine = engine_of(kCores, context);
  job.points = operands.points, job.sums = operands.sums, job.sums_size = program.sums;
  job.packed_size = program.packed, job.partial_size = program.partial, job.rows = program.rows;
  std::copy(operands.uniforms.begin(), operands.uniforms.end(), job.uniforms);
  std::copy(operands.inputs.begin(), operands.inputs.end(), job.inputs);
  std::copy(operands.outputs.begin(), operands.outputs.end(), job.outputs);

  // Small blocks hide each other's waits. Large ones finish a lone tile sooner, and wide layers
  // keep them busy with fewer partial sums.
  const Index tiles = divide_up(operands.points, kPoints);
  const bool wide = std::any_of(program.regions.begin(), program.regions.end(),
                                [](const Step& step) { return step.width > 128; });
  const int each = int(
      std::min<Index>(wide ? 1 : most_warps<T>(true) / 4, divide_up(tiles, card.multiprocessors)));
  const int warps = most_warps<T>(true) / each;
  // Half of a multiprocessor's memory is left to cache the arenas.
  const Index room = std::min(card.multiprocessor_memory / 2 / each, card.block_memory);
  const Index temporaries = program.temporaries * 4 * warps * kPoints;
  job.temporaries_shared = temporaries * Index{sizeof(T)} <= room;
  Index shared = job.temporaries_shared * temporaries * sizeof(T);
  job.image_shared = shared + job.image_size <= room;
  shared += job.image_shared * job.image_size;
  job.arena_size = program.rows * kPoints + !job.temporaries_shared * temporaries;
  const Index bytes = std::max<Index>((job.arena_size + job.partial_size) * sizeof(T), 1);
  const Index afforded = std::max<Index>(card.multiprocessors * kWorkspaceBytes / bytes, 1);
  job.blocks = int(std::min({tiles, Index{card.multiprocessors} * each, afforded}));

  job.packed =
      device.allocate<T>(job.packed_size + job.blocks * (job.arena_size + job.partial_size));
  job.arenas = job.packed + job.packed_size,
  job.partials = job.arenas + job.blocks * job.arena_size;
  device.launch_over(pack_steps<T>, job, job.packed_size);
  device.launch(interpret<T>, job, job.blocks, warps, shared);
  if (program.sums) {
    const int adders = std::clamp(job.blocks / 8, 1, 32);
    device.launch(reduce_steps<T>, job, divide_up(program.sums, 32), adders,
                  32 * adders * sizeof(double));
  }
}

template <class T, Cores kCores>
constexpr Kernels<T> kKernels{jet_forward<T, kCores>,
                              jet_backward<T, kCores>,
                              loss_and_gradient<T, kCores>,
                              formula_and_gradient<T, kCores>,
                              jacobian<T, kCores>,
                              left_to_torch,
                              left_to_torch,
                              run<T, kCores>};

}  // namespace
}  // namespace fosls::cuda

namespace fosls {
using cuda::Cores, cuda::kKernels;
extern const Backend cuda_fma_backend{kKernels<float, Cores::plain>,
                                      kKernels<double, Cores::plain>};
extern const Backend cuda_mma_backend{kKernels<float, Cores::tensor>,
                                      kKernels<double, Cores::tensor>};
#ifdef FOSLS_HOPPER
extern const Backend cuda_wgmma_backend{kKernels<float, Cores::hopper>,
                                        kKernels<double, Cores::tensor>};
#endif
}  // namespace fosls
