// Prints the GFLOP/s of fused multiply-adds on registers: peak THREADS BITS.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <thread>
#include <vector>

#include "cpu/vector.h"

constexpr int kChains = 12;  // enough independent ones to hide the latency
constexpr long kSteps = 10'000'000;

template <class T>
void spin() {
  using V = fosls::Vector<T>;
  volatile T opaque = 0.5;
  const V factor = V{} + T(opaque), term = V{} + T(opaque);
  V sums[kChains];
  FOSLS_UNROLL
  for (V& sum : sums) sum = V{} + T(opaque);
  for (long step = 0; step < kSteps; ++step) {
    FOSLS_UNROLL
    for (V& sum : sums) sum = sum * factor + term;
  }
  V total{};
  FOSLS_UNROLL
  for (const V& sum : sums) total += sum;
  for (int lane = 0; lane < fosls::kLanes<T>; ++lane) opaque = total[lane];
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]), bits = std::atoi(arguments[2]);
  double best = 1e9;
  for (int trial = 0; trial < 20; ++trial) {
    const std::clock_t start = std::clock();  // CPU time, which other programs do not lengthen
    std::vector<std::thread> pool;
    for (int i = 0; i < threads; ++i) pool.emplace_back(bits == 32 ? spin<float> : spin<double>);
    for (std::thread& thread : pool) thread.join();
    best = std::min(best, double(std::clock() - start) / CLOCKS_PER_SEC / threads);
  }
  std::printf("%f\n", 2e-9 * threads * kSteps * kChains * (8 * fosls::kVectorBytes / bits) / best);
}
