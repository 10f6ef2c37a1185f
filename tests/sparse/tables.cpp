#include <cmath>

#include "sparse/fixture.hpp"
#include "support/temporary_folder.hpp"

namespace {

using Table = dt::EmbeddingTable<dt::Cpu>;

/// One element of a table and its slots, by the textbook formulas.
struct Element {
  void update(const dt::UpdateRule& rule, double gradient, double rate, int count) {
    if (const auto* sgd = std::get_if<dt::Sgd>(&rule)) {
      first = sgd->momentum * first + gradient + sgd->weight_decay * weight;
      weight -= rate * first;
    } else if (const auto* adagrad = std::get_if<dt::Adagrad>(&rule)) {
      first += gradient * gradient;
      weight -= rate * gradient / (std::sqrt(first) + adagrad->eps);
    } else {
      const auto& adam = std::get<dt::Adam>(rule);
      first = adam.beta1 * first + (1 - adam.beta1) * gradient;
      second = adam.beta2 * second + (1 - adam.beta2) * gradient * gradient;
      weight -= rate * first / (1 - std::pow(adam.beta1, count)) /
                (std::sqrt(second / (1 - std::pow(adam.beta2, count))) + adam.eps);
    }
  }

  double weight = 0;
  double first = 0;
  double second = 0;
};

/// Descends on the sum of the squares of what is looked up.
void train(const Table& table, const Tensor& ids, const Tensor& rate, const dt::LookupOptions& options = {}) {
  const Tensor gradient = dt::grad([](const Tensor& rows) { return dt::sum(rows * rows); })(table.lookup(ids, options));
  table.update(table.gradient(ids, gradient, options), rate);
}

}  // namespace

TEST_CASE("pitfall 13: the padding id is a global row", "[embedding][pitfalls]") {
  const Cpu cpu({.devices = 2});
  const Tensor table = dt::distribute(cpu, counting({6, 2}), {pair_mesh, "x,-"});
  for (const char* layout : {"-", "x"}) {
    const Tensor ids = dt::distribute(cpu, integers({4}, {1, 4, 4, 5}), {pair_mesh, layout});
    const auto check = [&](std::int64_t padding_id, const dt::HostTensor& rows, const dt::HostTensor& values) {
      const dt::LookupOptions options{.padding_id = padding_id};
      const Tensor ones = dt::ones_like(dt::embedding(table, ids, options));
      const dt::HostSparseTensor want{rows, values, {6, 2}};
      CHECK(dt::to_host(dt::embedding_gradient(table, ids, ones, options)) == want);
      const auto loss = [&](const Tensor& weights) { return dt::sum(dt::embedding(weights, ids, options)); };
      CHECK_CLOSE(dt::to_host(dt::grad(loss)(table)), dense_of(want));
    };
    check(1, integers({2, 1}, {4, 5}), tensor_of({2, 2}, {2, 2, 1, 1}));
    check(4, integers({2, 1}, {1, 5}), tensor_of({2, 2}, {1, 1, 1, 1}));
  }
}

TEST_CASE("bags leave out the padding id, and an empty one gives zeros", "[embedding]") {
  const Cpu cpu({.devices = 2});
  const Tensor ids = dt::distribute(cpu, integers({3, 3}, {0, 5, -1, -1, -1, -1, 2, 2, 5}), {pair_mesh, "x,-"});
  for (const dt::Layout& layout : all_layouts(pair_mesh, 2)) {
    const Table table(dt::distribute(cpu, counting({6, 2}), layout), dt::Sgd{}, 0);
    CHECK_CLOSE(dt::to_host(table.lookup(ids, {dt::Pooling::sum, -1})), tensor_of({3, 2}, {10, 12, 0, 0, 18, 21}));
    CHECK_CLOSE(dt::to_host(table.lookup(ids, {dt::Pooling::mean, -1})), tensor_of({3, 2}, {5, 6, 0, 0, 6, 7}));
    CHECK(dt::to_host(table.lookup(dt::slice(ids, {0, 0}, {0, 3}))).shape() == dt::Shape{0, 3, 2});
  }
}

TEST_CASE("far more ids than rows read what take does, and move no more than the table", "[embedding]") {
  const Cpu cpu({.devices = 2});
  std::vector<std::int64_t> drawn(41);
  for (std::size_t i = 0; i < drawn.size(); ++i) drawn[i] = static_cast<std::int64_t>(i * i % 6) - 1;
  const Tensor ids = dt::distribute(cpu, integers({41}, drawn), {pair_mesh, "x"});
  const dt::HostTensor rows = counting({5, 20});
  for (const dt::Layout& layout : all_layouts(pair_mesh, 2)) {
    const Tensor table = dt::distribute(cpu, rows, layout);
    Tensor found;
    CHECK(cost_of(cpu, [&] { found = dt::embedding(table, ids, {.padding_id = -1}); }).bytes_moved <=
          std::ssize(rows.bytes()));
    CHECK(dt::to_host(found) == dt::to_host(dt::where(dt::expand_dims(ids, 1) < 0, 0, dt::take(table, ids, 0))));
  }
}

TEST_CASE("each rule updates the rows that were looked up, and no others", "[embedding]") {
  constexpr int rows = 11;
  constexpr int width = 3;
  constexpr int batch = 5;
  const Cpu cpu({.devices = 8});
  const dt::UpdateRule rules[] = {dt::Sgd{}, dt::Sgd{.momentum = 0.9, .weight_decay = 0.1}, dt::Adagrad{}, dt::Adam{}};
  for (int seed = 0; seed < 16; ++seed) {
    Random random(seed);
    const dt::UpdateRule& rule = rules[seed % 4];
    const dt::Mesh mesh = random_mesh(random);
    const dt::HostTensor initial = random_tensor(random, {rows, width}, DType::f64);
    const Table table(dt::distribute(cpu, initial, random_layout(random, mesh, 2)), rule, 0);
    const dt::Layout ids_layout = random_layout(random, mesh, 1);
    CAPTURE(seed, fmt::format("{}", table), dt::to_string(ids_layout));
    std::vector<Element> want;
    for (const double weight : initial.values<double>()) want.push_back({weight});
    const auto step =
        dt::compile(cpu, [](const Table& t, const Tensor& ids, const Tensor& rate) { train(t, ids, rate); });

    for (int count = 1; count <= 4; ++count) {
      std::vector<std::int64_t> drawn(batch);
      std::map<std::int64_t, int> times;
      for (std::int64_t& id : drawn) ++times[id = random.between(0, rows - 1)];
      const double rate = 0.125 / count;
      const Tensor ids = dt::distribute(cpu, integers({batch}, drawn), ids_layout);
      if (seed % 8 < 4) {
        CHECK(cost_of(cpu, [&] { step(table, ids, rate); }).plans_built == (count == 1 ? 1 : 0));
      } else {
        train(table, ids, dt::broadcast(cpu, tensor_of({}, {rate}, DType::f64), mesh));
      }
      for (const auto& [id, n] : times) {
        for (Element& each : std::span(want).subspan(id * width, width))
          each.update(rule, 2 * n * each.weight, rate, count);
      }
    }
    std::vector<double> weights;
    weights.reserve(want.size());
    for (const Element& each : want) weights.push_back(each.weight);
    CHECK_CLOSE(dt::to_host(table.weights().read()), tensor_of({rows, width}, weights, DType::f64), {1e-12, 1e-12});
  }
}

TEST_CASE("a step costs the same whatever the size of the table", "[embedding]") {
  constexpr std::int64_t batch = 256;
  constexpr std::int64_t width = 2;
  const Cpu cpu({.devices = 4});
  const dt::Mesh mesh("x=2,y=2");
  const char* layout = GENERATE("(x,y),-", "x,-", "-,y", "x,y");
  const bool compiled = GENERATE(true, false);
  CAPTURE(layout, compiled);
  const auto cost_at = [&](int rows) {
    const Table table(dt::zeros(cpu, {rows, width}, dt::Layout(mesh, layout)), dt::Adagrad{}, 0);
    Random random(1);
    std::vector<std::int64_t> drawn(4 * batch);
    for (std::int64_t& id : drawn) id = random.between(0, rows - 1);
    const Tensor ids = dt::distribute(cpu, integers({batch, 4}, drawn), {mesh, "x,-"});
    const Tensor rate = dt::broadcast(cpu, tensor_of({}, {0.1}), mesh);
    const auto step = [&] { train(table, ids, rate, {.pooling = dt::Pooling::mean}); };
    return compiled ? cost_of(cpu, dt::compile(cpu, step)) : cost_of(cpu, step);
  };
  const Cost small = cost_at(100'000);
  const Cost large = cost_at(10'000'000);
  CHECK(small.bytes_moved > 0);
  CHECK(large.bytes_moved < small.bytes_moved * 11 / 10);
  CHECK(large.temporary_bytes < small.temporary_bytes * 11 / 10);
}

TEST_CASE("a lookup moves ids and the rows that they name", "[embedding]") {
  const Cpu cpu({.devices = 2});
  const Tensor table = dt::zeros(cpu, {1000, 16}, dt::Layout(pair_mesh, "x,-"));
  const auto moved_by = [&](std::vector<std::int64_t> ids) {
    const Tensor split = dt::distribute(cpu, integers({4}, std::move(ids)), {pair_mesh, "x"});
    return cost_of(cpu, [&] { return dt::embedding(table, split); }).bytes_moved;
  };
  constexpr std::int64_t request = 8 + 4;
  constexpr std::int64_t answer = 8 + 16 * 4;
  CHECK(moved_by({1, 2, 600, 999}) == 0);
  CHECK(moved_by({1, 700, 600, 999}) == request + answer);
  const Tensor ids = dt::distribute(cpu, integers({4}, {1, 2, 3, 4}), {pair_mesh, "x"});
  const dt::Report report =
      dt::explain([](const Tensor& t, const Tensor& i) { return dt::embedding(t, i); }, table, ids);
  CHECK(report.is_upper_bound);
  CHECK(report.bytes_moved == 4 * (request + answer));
  CHECK(moved_by({999, 700, 0, 1}) == report.bytes_moved);
}

TEST_CASE("gradients of several lookups add, clip, and suit an Optimizer", "[embedding]") {
  const Cpu cpu({.devices = 2});
  const Tensor initial = dt::zeros(cpu, {6, 1}, dt::Layout(pair_mesh, "x,-"));
  const Table table(dt::astype(initial, DType::bf16), dt::Sgd{}, 0);
  const auto gradient_of = [&](std::vector<std::int64_t> ids, std::vector<double> values) {
    return table.gradient(dt::broadcast(cpu, integers({2}, std::move(ids)), pair_mesh),
                          dt::broadcast(cpu, tensor_of({2, 1}, std::move(values)), pair_mesh));
  };
  const Sparse sum = dt::clip_by_global_norm(gradient_of({0, 4}, {6, 5}) + gradient_of({4, 4}, {1, 2}), 5);
  const Tensor before = table.weights().read();
  table.update(dt::copy_to_mesh(sum, {dt::Mesh("y=1"), "-,-"}), 1);
  CHECK_CLOSE(dt::to_host(table.weights().read()), tensor_of({6, 1}, {-3, 0, 0, 0, -4, 0}, DType::bf16));
  CHECK_FALSE(dt::to_host(dt::any(before)).item<bool>());

  const dt::Optimizer optimizer(cpu, initial + 1, dt::Sgd{.weight_decay = 1});
  optimizer.update(sum, 1);
  CHECK_CLOSE(dt::to_host(optimizer.parameters()), tensor_of({6, 1}, {-3, 1, 1, 1, -4, 1}));
  CHECK(fails_with("to_dense", [&] { return dt::Optimizer(cpu, sum, dt::Sgd{}); }));
}

TEST_CASE("tables train alike in any memory order, and on batches up to a bound", "[embedding]") {
  const auto reversed = [](const dt::Shape& shape, DType /*dtype*/, bool /*fast*/, dt::OrderPreference /*wish*/) {
    return shape.rank() == 2 ? dt::MemoryOrder({1, 0}) : dt::MemoryOrder();
  };
  const dt::Layout split(pair_mesh, "x,-");
  const auto trained = [&](const Cpu& cpu, bool is_bounded) {
    const Table table(dt::distribute(cpu, counting({7, 3}), split), dt::Sgd{.momentum = 0.5}, 0);
    const auto step = dt::compile(
        cpu, [&](const Tensor& ids, const Tensor& rate) { train(table, ids, rate, {.pooling = dt::Pooling::sum}); });
    if (is_bounded) {
      step.compile_for(
          dt::ArgumentSpec{.dtype = DType::i64, .shape = {dt::dynamic_size, 2}, .bounds = {9}, .layout = split}, 0.5);
    }
    Random random(2);
    for (const std::int64_t bags : {5, 0, 9, 1}) {
      std::vector<std::int64_t> drawn(2 * bags);
      for (std::int64_t& id : drawn) id = random.between(0, 6);
      const Tensor ids = dt::distribute(cpu, integers({bags, 2}, drawn), split);
      CHECK(cost_of(cpu, [&] { step(ids, 0.125); }).plans_built == (is_bounded ? 0 : 1));
    }
    return dt::to_host(table.weights().read());
  };
  const dt::HostTensor want = trained(Cpu({.devices = 2}), false);
  CHECK_CLOSE(trained(Cpu({.devices = 2}), true), want);
  CHECK_CLOSE(trained(Cpu({.devices = 2, .memory_order = {.order = reversed}}), false), want);
}

TEST_CASE("a step is planned for a thousand devices and a billion rows, with no copy of the table", "[embedding]") {
  using Planned = dt::TensorWithLayout<dt::DryRun>;
  constexpr std::int64_t rows = std::int64_t{1} << 30U;
  constexpr std::int64_t batch = 65536;
  constexpr std::int64_t row_bytes = 64 * sizeof(float);
  const dt::Runtime<dt::DryRun> cluster({.devices = 1024});
  const dt::Mesh mesh("x=1024");
  const dt::EmbeddingTable table(dt::zeros(cluster, {rows, 64}, dt::Layout(mesh, "x,-")), dt::Adam{}, 0);
  const auto step = [&](const Planned& ids) { table.update(table.gradient(ids, table.lookup(ids)), 0.1); };
  const dt::Report report = dt::explain(step, dt::zeros(cluster, {batch}, DType::i64, dt::Layout(mesh, "x")));
  CHECK(report.is_upper_bound);
  constexpr std::int64_t finiteness_check = 2 * 1023 * sizeof(float);
  CHECK(report.bytes_moved == batch * (12 + 2 * (8 + row_bytes)) + finiteness_check);
  CHECK(report.devices[0].peak_bytes < 3 * (rows / 1024 + 1024) * row_bytes);
}

TEST_CASE("tables that differ only in their rule share no plan", "[embedding]") {
  const Cpu cpu({.devices = 2});
  const Tensor ones = dt::ones(cpu, {2, 1}, dt::Layout(pair_mesh, "x,-"));
  const Tensor id = dt::broadcast(cpu, integers({}, {1}), pair_mesh);
  const auto step = dt::compile(cpu, [&](const Table& table, const Tensor& rate) { train(table, id, rate); });
  for (const double decay : {0.0, 1.0, 0.0}) {
    const Table table(ones, dt::Sgd{.weight_decay = decay}, 0);
    step(table, 1);
    CHECK_CLOSE(dt::to_host(table.weights().read()), tensor_of({2, 1}, {1, -1 - decay}));
  }
}

TEST_CASE("a table's variables have ids and dirty flags, and training resumes from a checkpoint", "[embedding]") {
  const Cpu cpu({.devices = 2});
  const auto make = [&](const char* layout) {
    const Tensor initial = dt::distribute(cpu, counting({5, 2}), {pair_mesh, layout});
    return std::vector{Table(initial, dt::Adam{}, 1), Table(initial, dt::Sgd{}, 0)};
  };
  const std::vector<Table> tables = make("x,-");
  const Tensor ids = dt::broadcast(cpu, integers({2}, {4, 1}), pair_mesh);
  const Tensor rate = dt::broadcast(cpu, tensor_of({}, {0.5}), pair_mesh);
  train(tables[0], ids, rate);
  std::vector<std::string> listed;
  for (const auto& [id, variables] : dt::variables_by_table<dt::Cpu>(std::tuple(tables, tables[0].weights(), rate))) {
    for (const auto& each : variables) listed.push_back(fmt::format("{}", each.embedding_attributes().value()));
  }
  CHECK(listed == std::vector<std::string>{"table 0", "slot 0 of table 0", "table 1 (dirty)",
                                           "slot 0 of table 1 (dirty)", "slot 1 of table 1 (dirty)",
                                           "slot 2 of table 1 (dirty)"});
  CHECK(tables[0].slot("mean_square").embedding_attributes().value().slot_id == 1);
  CHECK((tables[0].is_dirty() && !tables[1].is_dirty()));

  const TemporaryFolder folder;
  dt::CheckpointManager manager(folder / "steps");
  manager.save(1, {{"tables", tables}});
  CHECK_FALSE(tables[0].is_dirty());
  std::vector<Table> resumed = make("-,x");
  manager.latest().restore({{"tables", resumed}});
  train(tables[0], ids, rate);
  train(resumed[0], ids, rate);
  CHECK(dt::to_host(resumed[0].weights().read()) == dt::to_host(tables[0].weights().read()));
  CHECK(fails_with("id of its own", [&] { return dt::variables_by_table<dt::Cpu>(std::pair(tables, resumed)); }));
}

TEST_CASE("bad tables, ids and gradients are refused, and change nothing", "[embedding]") {
  const Cpu cpu({.devices = 2});
  const Tensor initial = dt::distribute(cpu, counting({5, 2}), {pair_mesh, "x,-"});
  CHECK(fails_with("floats [rows, width]", [&] { return Table(dt::sum(initial, {0}), dt::Sgd{}, 0); }));
  CHECK(fails_with("floats [rows, width]", [&] { return Table(initial > 0, dt::Sgd{}, 0); }));
  CHECK(fails_with("no value", [&] { return Table(Tensor(), dt::Sgd{}, 0); }));
  CHECK(fails_with("table_id", [&] { return Table(initial, dt::Sgd{}, -1); }));
  CHECK(fails_with("beta1", [&] { return Table(initial, dt::Adam{.beta1 = 1}, 0); }));
  CHECK(fails_with("traced", dt::compile(cpu, [&] { const Table inside(initial, dt::Sgd{}, 0); })));

  const Table table(initial, dt::Adagrad{}, 0);
  const Tensor ids = dt::distribute(cpu, integers({2}, {0, 4}), {pair_mesh, "x"});
  const Sparse gradient = table.gradient(ids, table.lookup(ids));
  const auto step = dt::compile(cpu, [&](const Tensor& batch, const Tensor& rate) { train(table, batch, rate); });
  CHECK(error_code_of([&] { step(ids + 1, 1); }) == ErrorCode::out_of_range);
  CHECK(fails_with("ids", [&] { return table.lookup(initial); }));
  CHECK(fails_with("hold no bag", [&] { return table.lookup(dt::max(ids), {.pooling = dt::Pooling::sum}); }));
  CHECK(fails_with("the lookup gives [2,2]", [&] { return table.gradient(ids, initial); }));
  CHECK(fails_with("It has sum_of_squares", [&] { return table.slot("mean"); }));
  CHECK(fails_with("learning rate", [&] { table.update(gradient, -1); }));
  CHECK(fails_with("no value", [&] { table.update(Sparse(), 1); }));
  CHECK(fails_with("whole rows", [&] { table.update(Sparse::from_dense(initial), 1); }));
  CHECK(fails_with("of that shape", [&] { table.update(dt::sparse_sum(gradient, {1}), 1); }));
  CHECK_FALSE(table.is_dirty());
  CHECK(dt::to_host(table.weights().read()) == counting({5, 2}));
}
