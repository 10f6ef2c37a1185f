#include "sparse/fixture.hpp"

namespace {

/// The matrix of the pitfall: (0,0)=1, (0,3)=2, (2,1)=3, (2,2)=4.
Sparse example(const Cpu& cpu, const char* layout) {
  return Sparse::from_coo(cpu, integers({4, 2}, {0, 0, 0, 3, 2, 1, 2, 2}), tensor_of({4}, {1, 2, 3, 4}), {3, 4},
                          dt::Layout(pair_mesh, layout));
}

dt::HostSparseTensor scattered(Random& random, std::int64_t count, int side) {
  std::vector<std::int64_t> indices(2 * count);
  for (std::int64_t& index : indices) index = random.between(0, side - 1);
  return {integers({count, 2}, indices), small_numbers(random, {count}), {side, side}};
}

}  // namespace

TEST_CASE("pitfall 30: sparse times dense sums every term", "[sparse][pitfalls]") {
  const Cpu cpu({.devices = 2});
  const dt::HostTensor want = tensor_of({3, 2}, {15, 18, 0, 0, 29, 36});
  for (const char* layout : {"-,x", "x,-"}) {
    for (const dt::Layout& b_layout : all_layouts(pair_mesh, 2)) {
      CAPTURE(layout, dt::to_string(b_layout));
      const Tensor b = dt::distribute(cpu, tensor_of({4, 2}, {1, 2, 3, 4, 5, 6, 7, 8}), b_layout);
      const Tensor product = dt::matmul(example(cpu, layout), b);
      CHECK_CLOSE(dt::to_host(product), want);
      CHECK_CLOSE(dense_of(dt::to_host(Sparse::from_dense(product))), want);
      CHECK_CLOSE(dt::to_host(dt::matmul(dt::to_dense(example(cpu, layout)), b)), want);
    }
  }
}

TEST_CASE("COO is sorted and its repeats add up; CSR and dense give the same", "[sparse]") {
  const Cpu cpu({.devices = 2});
  const dt::Layout columns(pair_mesh, "-,x");
  const dt::HostSparseTensor want = dt::to_host(example(cpu, "x,-"));
  CHECK(want == dt::HostSparseTensor{integers({4, 2}, {0, 0, 0, 3, 2, 1, 2, 2}), tensor_of({4}, {1, 2, 3, 4}), {3, 4}});
  const dt::HostTensor shuffled = tensor_of({5, 2}, {2, 2, 0, 3, 2, 1, 0, 0, 2, 2}, DType::i32);
  CHECK(dt::to_host(Sparse::from_coo(cpu, shuffled, tensor_of({5}, {5, 2, 3, 1, -1}), {3, 4}, columns)) == want);
  CHECK(dt::to_host(Sparse::from_csr(cpu, integers({4}, {0, 2, 2, 4}), integers({4}, {3, 0, 1, 2}),
                                     tensor_of({4}, {2, 1, 3, 4}), {3, 4}, columns)) == want);
  const Sparse from_dense = Sparse::from_dense(dt::distribute(cpu, dense_of(want), columns));
  CHECK(dt::to_host(from_dense) == want);
  CHECK(from_dense.layout() == columns);
  CHECK(dt::to_host(dt::entry_count(from_dense)).item<int>() == 4);
  CHECK(fmt::format("{}", from_dense) == "sparse f32[3,4] with layout [-,x] on mesh {x=2}");
  CHECK(fmt::format("{:?}", from_dense).find("device 1 [0:3,2:4]: sparse [3,2]") != std::string::npos);
  STATIC_REQUIRE(dt::ShardedTensor<Sparse>);
  STATIC_REQUIRE(!std::is_convertible_v<Sparse, dt::detail::Operand>);
}

TEST_CASE("repeats of 16-bit floats round once", "[sparse]") {
  const Cpu cpu({.devices = 2});
  const Sparse x = Sparse::from_coo(cpu, integers({8, 1}, std::vector<std::int64_t>(8, 1)),
                                    tensor_of({8}, {256, 1, 1, 1, 1, 1, 1, 2}, DType::bf16), {2}, {pair_mesh, "x"});
  CHECK(dt::to_host(x).values.item<double>() == 264);
}

TEST_CASE("shards have local indices, their own shapes and their own counts", "[sparse]") {
  const Cpu cpu({.devices = 2});
  const std::vector<dt::HostSparseTensor> parts{
      {integers({3, 2}, {0, 0, 0, 3, 1, 1}), tensor_of({3}, {1, 2, 7}), {2, 4}},
      {integers({1, 2}, {0, 2}), tensor_of({1}, {4}), {1, 4}}};
  const Sparse x = dt::pack(cpu, parts, {pair_mesh, "x,-"});
  CHECK_CLOSE(dt::to_host(dt::to_dense(x)), tensor_of({3, 4}, {1, 0, 0, 2, 0, 7, 0, 0, 0, 0, 4, 0}));
  CHECK(dt::unpack(x) == parts);

  const std::vector<dt::HostSparseTensor> addends{parts[0],
                                                  {integers({2, 2}, {1, 1, 0, 2}), tensor_of({2}, {1, 5}), {2, 4}}};
  const Sparse pending = dt::pack(cpu, addends, dt::Layout(pair_mesh, "-,-").partial({"x"}));
  CHECK_CLOSE(dense_of(dt::to_host(pending * pending)), tensor_of({2, 4}, {1, 0, 25, 4, 0, 64, 0, 0}));
  CHECK_CLOSE(dense_of(dt::to_host(-pending + pending * 3)), tensor_of({2, 4}, {2, 0, 10, 4, 0, 16, 0, 0}));

  CHECK(fails_with("replicas", [&] { return dt::pack(cpu, addends, {pair_mesh, "-,-"}); }));
  CHECK(fails_with("part", [&] { return dt::pack(cpu, std::vector{parts[1], parts[0]}, {pair_mesh, "x,-"}); }));
  CHECK(fails_with("1 parts", [&] { return dt::pack(cpu, std::vector{parts[0]}, {pair_mesh, "x,-"}); }));
}

TEST_CASE("bad sparse input is refused", "[sparse]") {
  const Cpu cpu({.devices = 2});
  const dt::Layout rows(pair_mesh, "x,-");
  const dt::HostTensor one = tensor_of({1}, {1});
  const auto coo = [&](const dt::HostTensor& indices, const dt::HostTensor& values, const dt::Shape& shape) {
    return [=] { return Sparse::from_coo(cpu, indices, values, shape, rows); };
  };
  CHECK(error_code_of(coo(integers({1, 2}, {3, 0}), one, {3, 4})) == ErrorCode::out_of_range);
  CHECK(fails_with("from_coo: entry 0 has index [0,-1]", coo(integers({1, 2}, {0, -1}), one, {3, 4})));
  CHECK(fails_with("must be integers", coo(tensor_of({1, 2}, {0, 0}), one, {3, 4})));
  CHECK(fails_with("rank 2", coo(integers({2}, {0, 0}), one, {3, 4})));
  CHECK(fails_with("[entries, 2]", coo(integers({1, 3}, {0, 0, 0}), one, {3, 4})));
  CHECK(fails_with("values have shape", coo(integers({2, 2}, {0, 0, 1, 1}), one, {3, 4})));
  CHECK(fails_with("rank", coo(integers({1, 1}, {0}), one, {3})));
  CHECK(fails_with("overflows", coo(integers({1, 2}, {0, 0}), one, {std::int64_t{1} << 40, std::int64_t{1} << 40})));
  for (const dt::HostTensor& offsets :
       {integers({3}, {0, 2, 1}), integers({3}, {1, 1, 1}), integers({2}, {0, 1}), integers({0}, {})}) {
    CHECK(fails_with("from_csr: ", [&] {
      return Sparse::from_csr(cpu, offsets, integers({1}, {0}), one, {2, 2}, rows);
    }));
  }

  const Sparse a = example(cpu, "x,-");
  const Tensor tall = dt::distribute(cpu, counting({5, 4}), rows);
  CHECK(fails_with("4 is not 5", [&] { return dt::matmul(a, tall); }));
  CHECK(fails_with("broadcast", [&] { return a * tall; }));
  CHECK(fails_with("do not broadcast", [&] { return a + dt::transpose(a); }));
  CHECK(fails_with("copy_to_mesh", [&] { return a * dt::copy_to_mesh(a, {dt::Mesh("y=2"), "y,-"}); }));
  CHECK(fails_with("perm", [&] { return dt::transpose(a, {0}); }));
  CHECK(fails_with("Use sum", [&] { return dt::sparse_sum(a, {0, 1}); }));
  CHECK(fails_with("rank 1 or more", [&] { return Sparse::from_dense(dt::sum(tall)); }));
  CHECK(fails_with("to_dense", [&] { return dt::tree_map<dt::Cpu>([](const Tensor& x) { return x; }, a); }));
  CHECK(fails_with("no value", [&] { return dt::to_dense(Sparse()); }));
  CHECK(fails_with("traced", [&] { dt::compile(cpu, [](const Sparse& x) { dt::to_host(x); })(a); }));
}

TEST_CASE("a product is the same under every pair of layouts", "[sparse]") {
  const Cpu cpu({.devices = 6});
  const dt::Mesh mesh("x=2,y=3");
  Random random(3);
  const dt::HostSparseTensor a = random_entries(random, {5, 7});
  const dt::HostTensor b = small_numbers(random, {7, 2});
  const dt::HostTensor want =
      dt::to_host(dt::matmul(dt::broadcast(cpu, dense_of(a), mesh), dt::broadcast(cpu, b, mesh)));
  for (const dt::Layout& first : all_layouts(mesh, 2)) {
    const Sparse x = sparse_of(cpu, a, first);
    for (const dt::Layout& second : all_layouts(mesh, 2)) {
      CAPTURE(dt::to_string(first), dt::to_string(second));
      CHECK_CLOSE(dt::to_host(dt::matmul(x, dt::distribute(cpu, b, second))), want);
      CHECK(dt::unpack(dt::relayout(x, second)) == dt::unpack(sparse_of(cpu, a, second)));
    }
  }
}

TEST_CASE("products of every width cross the kernel's blocks and threads", "[sparse]") {
  const Cpu cpu({.devices = 2, .threads = 3});
  Random random(5);
  const dt::Layout whole(pair_mesh, "-,-");
  for (const std::int64_t width : {1, 3, 8, 17, 47, 64, 123, 200}) {
    CAPTURE(width);
    const DType dtype = width % 3 == 0 || width == 17 ? DType::f64 : DType::f32;
    const dt::HostSparseTensor host = scattered(random, width == 200 ? 40'000 : 3000, 300);
    const Sparse a = sparse_of(cpu, host, {pair_mesh, "x,-"});
    const Tensor dense = dt::distribute(cpu, dense_of(host), whole);
    const Tensor b = dt::distribute(cpu, small_numbers(random, {300, width}, dtype), whole);
    CHECK(dt::to_host(dt::matmul(a, b)) == dt::to_host(dt::matmul(dense, b)));
    CHECK(dt::to_host(dt::matmul(dt::transpose(b), a)) == dt::to_host(dt::matmul(dt::transpose(b), dense)));
  }
}

TEST_CASE("a missing entry is an exact zero, and views are read in place", "[sparse]") {
  const Cpu cpu({.devices = 2});
  const Sparse a = example(cpu, "x,-");
  const double inf = std::numeric_limits<double>::infinity();
  CHECK_CLOSE(dt::to_host(dt::to_dense(a * inf)), tensor_of({3, 4}, {inf, 0, 0, inf, 0, 0, 0, 0, 0, inf, inf, 0}));
  const Tensor b = dt::broadcast(cpu, counting({4, 3}), pair_mesh);
  const auto masked = dt::compile(cpu, [](const Sparse& pattern, const Tensor& x) {
    return dt::sparse_mask(dt::flip(dt::transpose(x), {0, 1}), pattern) / 2;
  });
  CHECK_CLOSE(dt::to_host(masked(a, b)).values, tensor_of({4}, {5.5, 1, 3, 1.5}));
  CHECK_CLOSE(dt::to_host(a + 1), tensor_of({3, 4}, {2, 1, 1, 3, 1, 1, 1, 1, 1, 4, 5, 1}));
}

TEST_CASE("sparse tensors of the highest rank work", "[sparse]") {
  const Cpu cpu({.devices = 2});
  const dt::Shape shape = dt::Shape::filled(dt::max_rank, 2);
  Random random(7);
  std::vector<std::int64_t> indices(std::size_t{5} * dt::max_rank);
  for (std::int64_t& index : indices) index = random.between(0, 1);
  std::vector<dt::AxisNames> dims(dt::max_rank);
  dims.back() = {"x"};
  const Sparse x = Sparse::from_coo(cpu, integers({5, dt::max_rank}, indices), counting({5}), shape,
                                    dt::Layout::replicated(pair_mesh, dt::max_rank));
  CHECK(dt::to_host(dt::transpose(dt::transpose(dt::relayout(x, {pair_mesh, dims})))) == dt::to_host(x));
}

TEST_CASE("a new entry count builds no plan, and trees hold sparse tensors", "[sparse]") {
  struct Graph {
    Sparse edges;
    Tensor ranks;
  };
  const Cpu cpu({.devices = 2});
  const auto step = dt::compile(cpu, [](const Graph& graph, const Tensor& scale) {
    return Graph{dt::transpose(graph.edges) * scale, dt::matmul(graph.edges, graph.ranks)};
  });
  Random random(9);
  const Tensor ranks = dt::distribute(cpu, counting({20}), {pair_mesh, "x"});
  std::int64_t plans = 0;
  for (const int count : {30, 0, 200, 1}) {
    const Sparse edges = sparse_of(cpu, scattered(random, count, 20), {pair_mesh, "x,-"});
    Graph next;
    plans += cost_of(cpu, [&] { next = step(Graph{edges, ranks}, count); }).plans_built;
    CHECK_CLOSE(dt::to_host(next.ranks), dt::to_host(dt::matmul(dt::to_dense(edges), ranks)));
    CHECK_CLOSE(dt::to_host(dt::to_dense(next.edges)), dt::to_host(dt::transpose(dt::to_dense(edges)) * count));
    CHECK(edges.cache_key() != dt::to_dense(edges).cache_key());
    plans += count == 30 ? 0 : cost_of(cpu, [&] { return dt::to_dense(edges); }).plans_built;
  }
  CHECK(plans == 1);
}

TEST_CASE("every sparse op has the gradient of its dense twin, at the entries", "[sparse]") {
  const Cpu cpu({.devices = 4});
  const dt::Mesh mesh("x=2,y=2");
  const auto loss = [](const auto& operands) {
    const auto& [a, b, column] = operands;
    const auto mixed = dt::tanh(a * 0.25) * column + dt::sin(a * b) - dt::transpose(b) / (dt::square(column) + 1);
    return dt::sum(dt::square(dt::sum(mixed, {0}))) + dt::sum(dt::square(a + column)) +
           dt::sum(dt::square(mixed * dt::sum(column)));
  };
  for (int seed = 0; seed < 4; ++seed) {
    Random random(seed);
    const dt::HostSparseTensor a = random_entries(random, {5, 5}, DType::f64);
    const dt::HostSparseTensor b = random_entries(random, {5, 5}, DType::f64);
    const auto whole = [&](const dt::HostTensor& host) { return dt::broadcast(cpu, host, mesh); };
    const Tensor column =
        dt::distribute(cpu, random_tensor(random, {5, 1}, DType::f64), random_layout(random, mesh, 2));
    const auto got = dt::grad(loss)(std::tuple(sparse_of(cpu, a, random_layout(random, mesh, 2)),
                                               sparse_of(cpu, b, random_layout(random, mesh, 2)), column));
    const auto want = dt::grad(loss)(std::tuple(whole(dense_of(a)), whole(dense_of(b)), column));
    CHECK_CLOSE(dense_of(dt::to_host(std::get<0>(got))), dt::to_host(std::get<0>(want) * whole(dense_of(a, true))));
    CHECK_CLOSE(dense_of(dt::to_host(std::get<1>(got))), dt::to_host(std::get<1>(want) * whole(dense_of(b, true))));
    CHECK_CLOSE(dense_of(dt::to_host(std::get<1>(got)), true), dense_of(b, true));
    CHECK_CLOSE(dt::to_host(std::get<2>(got)), dt::to_host(std::get<2>(want)));
  }
}

TEST_CASE("sparse gradients can be unused, given, and taken twice", "[sparse]") {
  const Cpu cpu({.devices = 2});
  const Sparse a = example(cpu, "-,x");
  const Tensor b = dt::distribute(cpu, counting({4, 2}), {pair_mesh, "-,x"});
  CHECK_CLOSE(dt::to_host(dt::grad([&](const Sparse& /*unused*/) { return dt::sum(b); })(a)).values,
              tensor_of({4}, {0, 0, 0, 0}));

  const Sparse other =
      Sparse::from_coo(cpu, integers({2, 2}, {0, 3, 1, 1}), tensor_of({2}, {5, 6}), {3, 4}, {pair_mesh, "x,-"});
  const auto [result, pullback] = dt::vjp([](const Sparse& x) { return x * x; }, a);
  CHECK_CLOSE(dt::to_host(pullback(other)).values, tensor_of({4}, {0, 20, 0, 0}));

  const auto first = [&](const auto& x) { return dt::sum(dt::pow(dt::matmul(x, b), 3)); };
  const auto second = [&](const auto& x) { return dt::sum(dt::grad(first)(x) * x); };
  const Tensor mask = dt::sign(dt::to_dense(a));
  CHECK_CLOSE(dense_of(dt::to_host(dt::grad(second)(a))), dt::to_host(dt::grad(second)(dt::to_dense(a)) * mask));
  const auto through = [](const Tensor& x) { return dt::sum(dt::square(dt::sparse_sum(Sparse::from_dense(x), {0}))); };
  CHECK_CLOSE(dt::to_host(dt::grad(through)(dt::to_dense(a))), dt::to_host(dt::to_dense(a) * 2));
}

TEST_CASE("a sparse sum over no axes is not taken for a transpose", "[sparse]") {
  const Cpu cpu({.devices = 2});
  const Sparse a = example(cpu, "-,x");
  const Tensor b = dt::distribute(cpu, counting({4, 2}), {pair_mesh, "-,x"});
  const auto product = dt::compile(cpu, [&](const Sparse& x) { return dt::matmul(dt::sparse_sum(x, {}), b); });
  CHECK_CLOSE(dt::to_host(product(a)), dt::to_host(dt::matmul(a, b)));
}

TEST_CASE("seeded compiled chains of sparse ops match dense ones, as do their gradients", "[sparse]") {
  const Cpu cpu({.devices = 8});
  for (int seed = 0; seed < 12; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const dt::Mesh mesh = random_mesh(random);
    const dt::Mesh other = random_mesh(random);
    const auto layout = [&] { return random_layout(random, mesh, 2); };
    const dt::HostSparseTensor first = random_entries(random, {5, 5}, DType::f64);
    const Sparse a = sparse_of(cpu, first, layout());
    const Sparse b = sparse_of(cpu, random_entries(random, {5, 5}, DType::f64), layout());
    const Tensor d = dt::distribute(cpu, random_tensor(random, {5, 5}, DType::f64), layout());
    const auto chain = [&](const auto& operands) {
      const auto& [start, second, dense] = operands;
      Random draws(seed);
      auto x = start;
      for (int i = 0; i < 6; ++i) {
        const dt::Layout here = random_layout(draws, mesh, 2);
        switch (draws.between(0, 7)) {
          case 0:
            x = dt::tanh(x - second);
            break;
          case 1:
            x = x * dt::transpose(x) + start;
            break;
          case 2:
            x = dt::relayout(x, here) * dense;
            break;
          case 3:
            x = dt::copy_to_mesh(dt::sin(dt::copy_to_mesh(x, random_layout(draws, other, 2))), here);
            break;
          case 4:
            x = x * dt::tanh(dt::matmul(x, dense));
            break;
          case 5:
            x = second * dt::tanh(dt::matmul(dense, x)) + x;
            break;
          case 6:
            x = x / (dt::sum(x * x, {draws.between(0, 1)}, {.keepdims = true}) + 1);
            break;
          default:
            x = dt::remat([](const auto& y) { return dt::sin(y * dt::sum(y)); })(x);
        }
      }
      return dt::sum(x * dense);
    };
    const auto [loss, got] = dt::compile(cpu, dt::value_and_grad(chain))(std::tuple(a, b, d));
    const auto whole = [&](const auto& x) { return dt::relayout(dt::to_dense(x), {mesh, "-,-"}); };
    const auto [want_loss, want] = dt::value_and_grad(chain)(std::tuple(whole(a), whole(b), d));
    const Tensor mask = dt::broadcast(cpu, dense_of(first, true), mesh);
    REQUIRE(std::isfinite(dt::to_host(want_loss).item<double>()));
    CHECK_CLOSE(dt::to_host(loss), dt::to_host(want_loss));
    CHECK_CLOSE(dense_of(dt::to_host(std::get<0>(got))), dt::to_host(std::get<0>(want) * mask));
    CHECK_CLOSE(dt::to_host(std::get<2>(got)), dt::to_host(std::get<2>(want)));
  }
}

TEST_CASE("only entries move, and explain bounds that", "[sparse]") {
  const Cpu cpu({.devices = 2});
  const Sparse a = example(cpu, "x,-");
  const dt::Layout columns(pair_mesh, "-,x");
  constexpr std::int64_t entry = 12;
  CHECK(cost_of(cpu, [&] { return dt::relayout(a, columns); }).bytes_moved == 2 * entry);
  CHECK(cost_of(cpu, [&] { return dt::relayout(a, {pair_mesh, "-,-"}); }).bytes_moved == 4 * entry);
  CHECK(cost_of(cpu, [&] { return dt::transpose(a * a + a); }).bytes_moved == 0);
  const dt::Report report = dt::explain(dt::compile(cpu, [&](const Sparse& x) { return dt::relayout(x, columns); }), a);
  REQUIRE(report.transfers.size() == 1);
  CHECK(report.transfers[0].is_upper_bound);
  CHECK(report.bytes_moved == 4 * entry);
  CHECK(dt::to_string(report).starts_with("1 transfer moves at most 48 B."));
  const dt::Runtime<dt::DryRun> dry({.devices = 2});
  const auto planned =
      dt::compile(dry, [&](const dt::SparseTensorWithLayout<dt::DryRun>& x) { return dt::relayout(x, columns); });
  CHECK(dt::explain(planned, sparse_of(dry, dt::to_host(a), a.layout())).bytes_moved == 12 * entry);
  const Sparse b = example(cpu, "-,x");
  const dt::StrictScope strict;
  CHECK(fails_with("strict", [&] { return a + b; }));
}

TEST_CASE("a relayout's temporary memory does not grow with the number of devices", "[sparse]") {
  constexpr std::int64_t count = 32'000;
  const Cpu cpu({.devices = 32});
  const dt::Mesh mesh("x=32");
  Random random(13);
  const Sparse a = sparse_of(cpu, scattered(random, count, 1'000'000), {mesh, "x,-"});
  Sparse moved;
  CHECK(cost_of(cpu, [&] { moved = dt::relayout(a, {mesh, "-,x"}); }).temporary_bytes < 100 * count / 32);
  CHECK(dt::to_host(moved) == dt::to_host(a));
}

TEST_CASE("no run moves more than explain allows", "[sparse]") {
  const Cpu cpu({.devices = 8});
  for (int seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const dt::Mesh mesh = random_mesh(random);
    const auto layout = [&] { return random_layout(random, mesh, 2); };
    const Sparse a = sparse_of(cpu, random_entries(random, {6, 6}), layout());
    const Sparse b = sparse_of(cpu, random_entries(random, {6, 6}), layout());
    const Sparse rows = sparse_of(cpu, random_entries(random, {6, 6}, DType::bf16, 1), layout());
    const Tensor x = dt::distribute(cpu, small_numbers(random, {6, 6}), layout());
    const Tensor ids = dt::distribute(cpu, integers({3, 2}, {5, 0, 2, 2, 4, 1}), layout());
    const auto f = dt::compile(cpu, [&, target = layout()] {
      const auto loss = [&](const Sparse& s) { return dt::sum(dt::square(dt::matmul(s * b + dt::transpose(s), x))); };
      const Tensor found = dt::embedding(x, ids);
      return std::tuple(dt::grad(loss)(a), dt::relayout(rows, target), found, dt::embedding_gradient(x, ids, found));
    });
    const dt::Report report = dt::explain(f);
    const std::int64_t moved = cost_of(cpu, f).bytes_moved;
    CHECK((report.is_upper_bound ? moved <= report.bytes_moved : moved == report.bytes_moved));
  }
}

TEST_CASE("a sparse matrix multiplies a batch, and meets numbers", "[sparse]") {
  const Cpu cpu({.devices = 2});
  const Sparse a = example(cpu, "-,x");
  const Tensor dense = dt::to_dense(a);
  for (const dt::Layout& layout : all_layouts(pair_mesh, 3)) {
    const Tensor right = dt::distribute(cpu, counting({5, 4, 2}), layout);
    const Tensor left = dt::distribute(cpu, counting({5, 2, 3}), layout);
    CHECK_CLOSE(dt::to_host(dt::matmul(a, right)), dt::to_host(dt::matmul(dense, right)));
    CHECK_CLOSE(dt::to_host(dt::matmul(left, a)), dt::to_host(dt::matmul(left, dense)));
  }
  CHECK_CLOSE(dt::to_host(dt::pow(a, 3)).values, tensor_of({4}, {1, 8, 27, 64}));
  CHECK_CLOSE(dt::to_host(dt::maximum(a, 2.5)), dt::to_host(dt::maximum(dense, 2.5)));
  CHECK_CLOSE(dt::to_host(dt::minimum(1 - dense, a)), dt::to_host(dt::minimum(1 - dense, dense)));
  CHECK(fails_with("would change the zeros", [&] { return dt::pow(a, 0); }));
}

TEST_CASE("a matrix of ten million squared never becomes dense", "[sparse]") {
  constexpr int side = 10'000'000;
  constexpr std::int64_t count = 20'000;
  const Cpu cpu({.devices = 4});
  const dt::Mesh mesh("x=2,y=2");
  Random random(11);
  const dt::HostSparseTensor host = scattered(random, count, side);
  double squares = 0;
  for (const float value : host.values.values<float>()) squares += value * value;
  Sparse a;
  const Cost cost = cost_of(cpu, [&] {
    a = sparse_of(cpu, host, {mesh, "x,y"});
    const Sparse symmetric = a + dt::relayout(dt::transpose(a), {mesh, "(x,y),-"});
    CHECK(dt::to_host(dt::sum(symmetric * symmetric)).item<double>() == 2 * squares);
    CHECK(dt::to_host(dt::grad([](const Sparse& x) { return dt::sum(x * x); })(a)) == dt::to_host(a * 2));
    CHECK(dt::to_host(dt::sum(dt::sparse_sum(a, {1}))) == dt::to_host(dt::sum(a)));
  });
  CHECK(cost.temporary_bytes < 200 * count);
  CHECK(cost.bytes_moved < 50 * count);
  const Tensor ones = dt::ones(cpu, {side}, dt::Layout(mesh, "y"));
  CHECK(dt::to_host(dt::all(dt::matmul(a, ones) == dt::sum(a, {1}))).item<bool>());
}
