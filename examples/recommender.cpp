// Learns who likes what, from two embedding tables that are split over the devices. A step touches only the rows of the
// users and items in its batch, so larger tables make it no slower.
#include <chrono>

#include "common/backends.hpp"

namespace dt = dtensor;

namespace {

struct Settings {
  std::int64_t users = 200'000;
  std::int64_t items = 5000;
  std::int64_t width = 16;
  std::int64_t batch = 4096;
  int steps = 500;
  std::string split = "rows";
};

/// The truth to be found: users and items each lie somewhere on a circle, and users like what is near, from -1 to 1.
template <class Tensor>
Tensor true_rating(const Tensor& users, const Tensor& items) {
  return dt::cos(dt::astype(users, dt::DType::f32) * 2.4 - dt::astype(items, dt::DType::f32));
}

/// Ids below `count`. As in real logs, a few of them are far more common than the rest.
template <class Tensor>
Tensor draw_ids(const Tensor& key, std::int64_t count, std::int64_t batch, const dt::Layout& layout) {
  const Tensor uniform = dt::random::uniform(key, {batch}, {.dtype = dt::DType::f64, .layout = layout});
  return dt::astype(dt::pow(count + 1.0, uniform), dt::DType::i64) - 1;
}

template <dt::Backend B>
void train(const dt::Runtime<B>& runtime, const Settings& settings) {
  using Tensor = dt::TensorWithLayout<B>;
  const dt::Mesh mesh(fmt::format("x={}", runtime.device_count()));
  const dt::Layout table_layout(mesh, settings.split == "rows" ? "x,-" : "-,x");
  const dt::Layout batch_layout(mesh, "x");
  const std::vector<Tensor> keys = dt::random::split(dt::random::key(runtime, 0, mesh), 3);
  const auto make_table = [&](std::int64_t rows, int id) {
    const Tensor initial =
        dt::random::normal(keys[id], {rows, settings.width}, {.stddev = 0.02, .layout = table_layout});
    return dt::EmbeddingTable(initial, dt::Adagrad{}, id);
  };
  const dt::EmbeddingTable users = make_table(settings.users, 0);
  const dt::EmbeddingTable items = make_table(settings.items, 1);

  const auto step = dt::compile(runtime, [&](const Tensor& number) {
    const std::vector<Tensor> draws = dt::random::split(dt::random::fold_in(keys[2], number));
    const Tensor who = draw_ids(draws[0], settings.users, settings.batch, batch_layout);
    const Tensor what = draw_ids(draws[1], settings.items, settings.batch, batch_layout);
    const auto error = [&](const std::pair<Tensor, Tensor>& rows) {
      return dt::mean(dt::square(dt::sum(rows.first * rows.second, {1}) - true_rating(who, what)));
    };
    // The gradient is taken for the rows that were looked up, and so is no larger than they are.
    const auto [loss, gradients] = dt::value_and_grad(error)(std::pair(users.lookup(who), items.lookup(what)));
    users.update(users.gradient(who, gradients.first), 0.1);
    items.update(items.gradient(what, gradients.second), 0.1);
    return loss;
  });

  const auto start = std::chrono::steady_clock::now();
  const std::int64_t moved_before = runtime.stats().bytes_moved;
  for (int i = 1; i <= settings.steps; ++i) {
    const auto loss = dt::to_host(step(i)).template item<double>();
    const bool reports = i == 1 || i % 100 == 0 || i == settings.steps;
    if (reports && examples::speaks(runtime)) fmt::print("step {:>4}  squared error {:.4f}\n", i, loss);
  }
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  const std::int64_t moved = runtime.stats().bytes_moved - moved_before;

  const Tensor user = dt::zeros(runtime, {}, dt::DType::i64, dt::Layout::replicated(mesh, 0));
  const auto best =
      dt::top_k(dt::matmul(items.weights().read(), users.lookup(user)), std::min<std::int64_t>(5, settings.items));
  const std::array found{dt::to_host(best.indices), dt::to_host(best.values),
                         dt::to_host(true_rating(user, best.indices))};
  if (!examples::speaks(runtime)) return;
  fmt::print("A step took {:.2f} ms and moved {} bytes; the tables hold {}.\n", time.count() / settings.steps,
             moved / settings.steps, (settings.users + settings.items) * settings.width * 4);
  for (std::int64_t i = 0; i < found[0].shape()[0]; ++i) {
    fmt::print("For user 0: item {:>5}, predicted {:5.2f}, truly {:5.2f}\n", found[0].at(i).template as<std::int64_t>(),
               found[1].at(i).template as<double>(), found[2].at(i).template as<double>());
  }
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  std::string backend;
  int devices = 4;
  examples::CommandLine command_line("Trains a recommender with sharded embedding tables on made-up ratings.");
  command_line.integer("users", settings.users, "Rows of the users' table");
  command_line.integer("items", settings.items, "Rows of the items' table");
  command_line.integer("width", settings.width, "Numbers in each row");
  command_line.integer("batch", settings.batch, "Ratings in each step");
  command_line.integer("steps", settings.steps, "Training steps");
  command_line.choice("split", settings.split, {"rows", "columns"}, "How the tables are split");
  command_line.integer("devices", devices, "How many devices share the tables and the batch");
  examples::add_backend_option(command_line, backend);
  return command_line.run(argc, argv, [&] {
    examples::with_runtime(backend, {.devices = devices}, [&](const auto& runtime) { train(runtime, settings); });
  });
}
