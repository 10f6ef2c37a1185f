// PageRank by power iteration. Each device holds the links that lead to its share of the nodes.
#include <cmath>
#include <random>

#include "common/backends.hpp"
#include "common/matrix_market.hpp"

namespace dt = dtensor;

namespace {

struct Settings {
  std::string file;
  bool unweighted = false;
  std::int64_t nodes = 100'000;
  double damping = 0.85;
  double tolerance = 1e-9;
  int iterations = 1000;
  int top = 10;
};

/// Each node links to eight others, and more often to those with low numbers.
dt::HostSparseTensor random_graph(std::int64_t nodes) {
  const std::int64_t count = 8 * nodes;
  std::mt19937_64 random(nodes);
  std::vector<std::int64_t> indices;
  for (std::int64_t link = 0; link < count; ++link) {
    const double uniform = static_cast<double>(random() >> 11U) * 0x1p-53;
    indices.insert(indices.end(),
                   {link / 8, static_cast<std::int64_t>(uniform * uniform * static_cast<double>(nodes))});
  }
  return {{{count, 2}, std::move(indices)}, {{count}, std::vector<double>(count, 1)}, {nodes, nodes}};
}

dt::HostSparseTensor read_graph(const Settings& settings) {
  dt::HostSparseTensor graph = examples::read_matrix_market(settings.file);
  if (graph.shape[0] != graph.shape[1] || graph.shape[0] == 0) {
    throw dt::Error("'{}' has shape {}, but a graph's matrix is square and not empty.", settings.file, graph.shape);
  }
  if (!settings.unweighted && std::ranges::any_of(graph.values.values<double>(), [](double x) { return x < 0; })) {
    throw dt::Error("'{}' has a negative weight. Pass --unweighted to count every link as 1.", settings.file);
  }
  return graph;
}

/// The entry at (i, j) of `graph` is the weight of the link from i to j.
template <dt::Backend B>
void rank_nodes(const dt::Runtime<B>& runtime, const dt::HostSparseTensor& graph, const Settings& settings) {
  using Tensor = dt::TensorWithLayout<B>;
  using Sparse = dt::SparseTensorWithLayout<B>;
  const std::int64_t nodes = graph.shape[0];
  const dt::Mesh mesh(fmt::format("x={}", runtime.device_count()));
  const dt::Layout split(mesh, "x");

  Sparse incoming = dt::transpose(Sparse::from_coo(runtime, graph.indices, graph.values, graph.shape, {mesh, "-,x"}));
  if (settings.unweighted) incoming = dt::sign(dt::abs(incoming));
  const Tensor outgoing = dt::relayout(dt::sum(incoming, {0}), split);

  const auto step = dt::compile(runtime, [&](const Tensor& ranks) {
    const Tensor followed = dt::matmul(incoming, dt::where(outgoing > 0, ranks / outgoing, 0)) * settings.damping;
    // Whoever follows no link, by choice or for lack of one, jumps to any node.
    const Tensor next = dt::relayout(followed + (1 - dt::sum(followed)) / nodes, split);
    return std::pair(next, dt::sum(dt::abs(next - ranks)));
  });

  Tensor ranks = dt::ones(runtime, {nodes}, dt::DType::f64, split) / nodes;
  const std::int64_t moved_before = runtime.stats().bytes_moved;
  int steps = 0;
  for (double change = INFINITY; !(change <= settings.tolerance); ++steps) {
    if (steps == settings.iterations) {
      throw dt::Error("the ranks still change by {:.1e} after {} steps. Raise --iterations or --tolerance.", change,
                      steps);
    }
    const auto [next, difference] = step(ranks);
    ranks = next;
    change = dt::to_host(difference).template item<double>();
  }
  const std::int64_t moved = (runtime.stats().bytes_moved - moved_before) / steps;

  const auto links = dt::to_host(dt::entry_count(incoming)).template item<std::int64_t>();
  const auto best = dt::top_k(ranks, std::min<std::int64_t>(settings.top, nodes));
  const dt::HostTensor ids = dt::to_host(best.indices + 1);
  const dt::HostTensor scores = dt::to_host(best.values);
  if (!examples::speaks(runtime)) return;
  fmt::print("{} nodes and {} links on mesh {}: {} steps, each moving {} bytes.\n", nodes, links, mesh, steps, moved);
  fmt::print("{:>10}  rank\n", "node");
  for (std::int64_t i = 0; i < ids.shape()[0]; ++i)
    fmt::print("{:>10}  {:.6f}\n", ids.at(i).as<std::int64_t>(), scores.at(i).as<double>());
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  std::string backend;
  int devices = 4;
  examples::CommandLine command_line("Ranks the nodes of a graph, which is a sparse matrix split over devices.");
  command_line.operand("file", "FILE", settings.file, "A Matrix Market file, whose entry (i, j) is a link from i to j");
  command_line.flag("unweighted", settings.unweighted, "Count every link as 1");
  command_line.integer("nodes", settings.nodes, "The size of the random graph that is used without a file", 1,
                       20'000'000);
  command_line.real("damping", settings.damping, "How likely a link is to be followed", 0, 1);
  command_line.real("tolerance", settings.tolerance, "Stop when the ranks change by less in all", 0, 1);
  command_line.integer("iterations", settings.iterations, "The most steps to take");
  command_line.integer("top", settings.top, "How many nodes to list; they count from 1");
  command_line.integer("devices", devices, "How many devices share the graph");
  examples::add_backend_option(command_line, backend);
  return command_line.run(argc, argv, [&] {
    const bool has_file = command_line.given("file");
    if (has_file && command_line.given("nodes")) throw dt::Error("a file has its own size. Leave out --nodes.");
    const dt::HostSparseTensor graph = has_file ? read_graph(settings) : random_graph(settings.nodes);
    examples::with_runtime(backend, {.devices = devices},
                           [&](const auto& runtime) { rank_nodes(runtime, graph, settings); });
  });
}
