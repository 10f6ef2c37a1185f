#include "harness.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <numbers>
#include <numeric>

namespace bench {
namespace {

constexpr double warm_up_seconds = 0.3;
constexpr double measure_seconds = 1;
constexpr double fewest_runs = 3;
constexpr double most_runs = 5000;

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::vector<double> time_runs(const Case& job, const Team& team, std::size_t runs) {
  std::vector<double> seconds(runs);
  for (double& time : seconds) {
    if (job.prepare) {
      job.prepare();
      team.wait();
    }
    const auto start = std::chrono::steady_clock::now();
    job.run();
    team.wait();
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  team.slowest(seconds);
  return seconds;
}

double seconds_per_operation(const Case& job, const Team& team) {
  time_runs(job, team, 1);
  job.check();
  std::vector<double> warm_up = time_runs(job, team, 1);
  while (std::accumulate(warm_up.begin(), warm_up.end(), 0.0) < warm_up_seconds) {
    const std::vector<double> more = time_runs(job, team, warm_up.size());
    warm_up.insert(warm_up.end(), more.begin(), more.end());
  }
  const double runs = std::clamp(std::round(measure_seconds / median(warm_up)), fewest_runs, most_runs);
  return median(time_runs(job, team, static_cast<std::size_t>(runs))) / job.count;
}

void report(const Workload& workload, const Options& options, const Team& team) try {
  const double seconds = seconds_per_operation(workload.make(), team);
  if (!team.prints) return;
  fmt::print("{{\"peer\": \"dtensor\", \"workload\": \"{}\", \"devices\": {}, \"seconds\": {:.6g}}}\n", workload.name,
             options.devices, seconds);
  std::fflush(stdout);
} catch (const dt::Error& error) {
  throw dt::Error(error.code(), "{}: {}", workload.name, error.what());
}

}  // namespace

void run_workloads(const Workloads& workloads, const Options& options, const Team& team) {
  bool found = false;
  for (const Workload& workload : workloads) {
    if ((workload.is_extra && !options.extras) || !std::regex_search(workload.name, options.filter)) continue;
    found = true;
    if (!options.list) {
      report(workload, options, team);
    } else if (team.prints) {
      fmt::print("{}\n", workload.name);
    }
  }
  if (!found) throw dt::Error("--filter matches no workload. --list shows their names, and --extras adds more.");
}

void require_close(std::string_view what, double actual, double expected, double tolerance) {
  if (std::abs(actual - expected) <= tolerance) return;
  throw dt::Error("{} is {}, but should be within {} of {}.", what, actual, tolerance, expected);
}

void require_close(std::string_view what, const dt::HostTensor& actual, const dt::HostTensor& expected,
                   double tolerance) {
  if (actual.shape() != expected.shape()) {
    throw dt::Error("{} has shape {}, but should have {}.", what, actual.shape(), expected.shape());
  }
  if (actual.dtype() == expected.dtype() && std::ranges::equal(actual.bytes(), expected.bytes())) return;
  const auto have = actual.astype(dt::DType::f64).values<double>();
  const auto want = expected.astype(dt::DType::f64).values<double>();
  for (std::size_t i = 0; i < have.size(); ++i) require_close(what, have[i], want[i], tolerance);
}

std::vector<double> times(const std::vector<double>& row, const dt::HostTensor& matrix) {
  std::vector<double> sums(matrix.shape()[1]);
  const float* element = matrix.values<float>().data();
  for (const double factor : row) {
    for (double& sum : sums) sum += factor * *element++;
  }
  return sums;
}

std::vector<double> row_of(const dt::HostTensor& matrix, std::int64_t row) {
  const std::int64_t columns = matrix.shape()[1];
  const float* first = matrix.values<float>().data() + row * columns;
  return {first, first + columns};
}

double gelu(double x) { return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))); }

}  // namespace bench
