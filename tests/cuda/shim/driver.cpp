// Runs every operation once on the shim, for the sanitizers, which Python is too large to run
// under. Arrays have exactly their size, and outputs start as NaN: any left so is an error.
//
//   driver fma|mma|wgmma[-tf32] 32|64 SHARED_KB POINTS STREAMS WIDTHS...
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <random>
#include <string>

#include "backend.cu"
#include "hopper/kernel.cu"

namespace {

using namespace fosls;

void* allocate(const Context& context, std::size_t bytes) {
  auto& held = *static_cast<std::deque<std::vector<char>>*>(context.owner);
  return held.emplace_back(bytes, char(0xff)).data();
}

// Two layers' worth of every kind of step, on vectors of `width` units.
Program every_step(int width) {
  const int x = 0, mask = 1, bias = 2, z = bias + width, h = z + width, g = h + width,
            sum = g + width;
  Program program{};
  const auto array = [](int row) { return 4 * row + kArray; };
  program.instructions = {{Op::scale_add, kTemporary, array(z), array(bias), 0, 1, 1},
                          {Op::sin, kTemporary, kTemporary, 0, 0, 0, 0},
                          {Op::multiply, array(h), kTemporary, 4 * mask, 0, 2, 2}};
  program.pairs = {{z, x}, {g, h}, {z, h}, {sum, g}};
  const int size = width * width;
  for (const Step& step : std::initializer_list<Step>{
           // action, width, depth, row, slot, plane, offset, first, count, flag, waits, at
           {Action::fill, width, 0, bias, 0, 0, 0, 0, 0, 0, 1, 0},
           {Action::load, 1, 0, x, 0, 0, 0, 0, 0, 0, 0, 0},
           {Action::mask, 1, 0, mask, 0, 0, 0, 0, 0, 0, 1, 0},
           {Action::multiply, width, 1, 0, 0, 0, 0, 0, 1, 0, 1, 0},
           {Action::map, width, 0, 0, 0, 0, 0, 0, 3, 0, 1, 0},
           {Action::multiply, width, width, 0, 0, 0, 0, 1, 2, 1, 1, 0},
           {Action::total, 1, width, 0, 0, 0, 0, 3, 1, 0, 0, 0},
           {Action::outer, width, width, 0, 0, 0, 0, 1, 2, 0, 0, 0},
           {Action::accumulate, width, 0, g, 0, 0, 0, 0, 0, 0, 0, 0},
           {Action::store_outer, width, width, 0, 0, 0, 0, 1, 2, 0, 1, 0},
           {Action::store, 1, 0, sum, 0, 0, size, 0, 0, 0, 0, 0},
           {Action::store, width, 0, g, 0, 0, 0, 0, 0, 1, 1, 0}}) {
    program.append(step);
  }
  program.setup = 1, program.rows = sum + 1, program.temporaries = 1, program.sums = size;
  return program;
}

template <class T>
bool run(const Kernels<T>& kernels, bool tf32, int points, int count, std::vector<int> widths) {
  std::mt19937 generator;
  std::deque<std::vector<T>> inputs, outputs;
  const auto input = [&](Index size, double scale = 1) {
    std::normal_distribution<double> normal(0, scale);
    for (T& value : inputs.emplace_back(size)) value = T(normal(generator));
    return inputs.back().data();
  };
  const auto output = [&](Index size) { return outputs.emplace_back(size, T(NAN)).data(); };

  std::vector<Layer<T>> layers;
  Index parameters = 0;
  for (std::size_t l = 1; l < widths.size(); ++l) {
    const int k = widths[l - 1], m = widths[l];
    const auto activation = l + 1 < widths.size() ? Activation(l % 7) : Activation::none;
    layers.push_back({input(m * k, 1 / std::sqrt(k)), input(m), k, m, activation, parameters,
                      parameters + m * k});
    parameters += m * k + m;
  }
  const Network<T> net{layers.data(), int(layers.size()), parameters};
  const int in = widths.front(), out = widths.back(), rows = 2;
  const Product products[] = {{count - 1, 1, 1}, {count - 1, 1, count - 2}};
  const Seeds<T> seeds{
      input(points * count * in), input(points * 2), products, points, count, count - 2, 2};
  const Seeds<T> values{input(5 * in), nullptr, nullptr, 5, 1, 0, 0};
  const Batch<T> batches[] = {
      {seeds, input(points * rows * count * out), input(points * rows), rows},
      {values, input(5 * out), input(5), 1}};

  std::deque<std::vector<char>> workspaces;
  const Context context{allocate, &workspaces, 1, nullptr, 0, nullptr, tf32};
  kernels.jet_forward(context, net, seeds, output(points * count * out));
  kernels.jet_backward(context, net, seeds, input(points * count * out), output(parameters),
                       output(points * count * in));
  kernels.loss_and_gradient(context, net, batches, 2, output(1), output(parameters));
  // The cotangent is the jet times the datum, and the loss and an extra result are its sine.
  const int size = count * out;
  const auto row = [](int i) { return 4 * i + kArray; };
  std::vector<Instruction> code;
  for (int i = 0; i < size + 2; ++i) {
    const int a = row(std::min(i, size));
    code.push_back({i < size ? Op::multiply : Op::sin, row(size + 1 + i), a, row(size), a, 1, 1});
  }
  const Formula<T> formula{code.data(), size + 2, 2 * size + 3, input(points), output(points),
                           1,           1};
  kernels.formula_and_gradient(context, net, seeds, formula, output(1), output(parameters),
                               output(points * count * in));
  kernels.jacobian(context, net, batches[0], output(points * rows),
                   output(points * rows * parameters));
  const Program program = every_step(widths[1]);
  const std::string image = program.image();
  T* const sums = outputs.emplace_back(program.sums, T(0)).data();
  kernels.run(context, program,
              {{input(program.sums)},
               {{input(points), 1}},
               {{output(points * (program.sums + 1)), program.sums + 1}},
               points,
               sums,
               image.data()});
  for (const std::vector<T>& array : outputs) {
    if (!std::all_of(array.begin(), array.end(), [](T v) { return std::isfinite(v); }))
      return false;
  }
  return true;
}

}  // namespace

int main(int count, char** words) {
  const std::string engine = words[1];
  const Backend& backend = engine[0] == 'f'   ? cuda_fma_backend
                           : engine[0] == 'm' ? cuda_mma_backend
                                              : cuda_wgmma_backend;
  std::vector<int> numbers;
  for (int i = 2; i < count; ++i) numbers.push_back(std::atoi(words[i]));
  shim::shim_card.block_memory = 1024 * numbers[1];
  const auto attempt = [&](const auto& kernels) {
    return run(kernels, engine.find("tf32") != engine.npos, numbers[2], numbers[3],
               {numbers.begin() + 4, numbers.end()});
  };
  if (numbers[0] == 32 ? attempt(backend.float32) : attempt(backend.float64)) return 0;
  std::fputs("an output was left unset, or computed from memory that was\n", stderr);
  return 1;
}
