// When ranks disagree, fail or stay away, every other rank is told, and none hangs.
#include <thread>

#include "mpi/world.hpp"
#include "support/sparse.hpp"

namespace {

using namespace std::chrono_literals;

Tensor addends(const Runtime& mpi, int size, dt::DType dtype = dt::DType::f32) {
  return dt::distribute(mpi, counting({size}, dtype), dt::Layout(world().line(), "-;partial=x"));
}

Tensor all_reduce(const Tensor& x) { return dt::relayout(x, dt::Layout(x.mesh(), "-")); }
std::string last_rank() { return fmt::format("rank {}", world().size - 1); }
void check_usable(const Runtime& mpi) { CHECK(dt::to_host(all_reduce(addends(mpi, 8))) == counting({8})); }

TEST_CASE("pitfall 22: mismatched collectives are reported with both sides", "[mpi][pitfall]") {
  const Runtime mpi = make_runtime();
  const bool odd = world().is_last();
  const auto first = mentions("Rank 0 is in");
  const auto last = mentions(last_rank() + " is in");
  CHECK_THROWS_WITH(all_reduce(addends(mpi, odd ? 12 : 8)),
                    first && mentions("all-reduce of f32[8]") && last && mentions("all-reduce of f32[12]"));
  CHECK_THROWS_WITH(all_reduce(addends(mpi, 8, odd ? dt::DType::f64 : dt::DType::f32)),
                    first && mentions("f32[8]") && last && mentions("f64[8]"));
  CHECK_THROWS_WITH(dt::relayout(addends(mpi, 8), dt::Layout(world().line(), odd ? "x" : "-")),
                    first && mentions("all-reduce") && last && mentions("reduce-scatter"));

  const Tensor rows = dt::distribute(mpi, counting({8}), dt::Layout(world().line(), "x"));
  CHECK_THROWS_WITH(odd ? dt::max(rows) : dt::sum(rows), mentions("sum:") && mentions("max:"));
  CHECK_THROWS_WITH(odd ? mpi.synchronize() : static_cast<void>(dt::to_host(rows)),
                    mentions("to_host") && mentions("synchronize"));
  CHECK(error_code_of([&] { all_reduce(addends(mpi, odd ? 12 : 8)); }) == dt::ErrorCode::communication);
  check_usable(mpi);
}

TEST_CASE("pitfall 22: a rank that never arrives is named", "[mpi][pitfall]") {
  const Runtime mpi = make_runtime({.timeout = 2s});
  const Tensor x = addends(mpi, 8);
  const auto names_it = mentions(last_rank() + " did not arrive within 2 s");
  if (!world().is_last()) CHECK_THROWS_WITH(all_reduce(x), names_it && mentions("all-reduce of f32[8]"));
  wait_for_all_ranks();
  if (world().is_last()) CHECK_THROWS_WITH(all_reduce(x), names_it);
  CHECK_THROWS_WITH(x + 1, names_it && mentions("cannot be used"));
  CHECK_THROWS_WITH(mpi.synchronize(), names_it);
}

TEST_CASE("functions that differ further on show where", "[mpi]") {
  const Runtime mpi = make_runtime();
  const Tensor x = addends(mpi, 8);
  const auto twice = dt::compile(mpi, [](const Tensor& a, const Tensor& b) {
    return Tensors{all_reduce(a), all_reduce(b)};
  });
  CHECK_THROWS_WITH(twice(x, addends(mpi, world().is_last() ? 5 : 6)), mentions("f32[5]") && mentions("f32[6]"));
  const auto bent = dt::compile(mpi, [](const Tensor& a) { return world().is_last() ? dt::sin(a) : dt::cos(a); });
  CHECK_THROWS_WITH(bent(x), mentions("the ranks disagree") && mentions("sin") && mentions("cos"));
  check_usable(mpi);
}

TEST_CASE("sparse calls are compared too", "[mpi]") {
  const Runtime mpi = make_runtime();
  Random random(1);
  const auto x = sparse_of(mpi, random_entries(random, {8, world().is_last() ? 5 : 6}), {world().line(), "x,-"});
  CHECK_THROWS_WITH(dt::relayout(x, dt::Layout(world().line(), "-,x")), mentions("[8,5]") && mentions("[8,6]"));
  CHECK_THROWS_WITH(dt::sum(x), mentions("[8,5]") && mentions("[8,6]"));
  CHECK_THROWS_WITH(dt::to_host(x), mentions("[8,5]") && mentions("[8,6]"));
  check_usable(mpi);
}

TEST_CASE("a fault amid sparse steps leaves the ranks in step", "[mpi]") {
  const Runtime mpi = make_runtime();
  const dt::Layout line(world().line(), "x");
  const auto ids_with = [&](std::int64_t last) {
    std::vector<std::int64_t> ids(world().size);
    ids.back() = last;
    return dt::distribute(mpi, dt::HostTensor({world().size}, ids), line);
  };
  const Tensor values = dt::broadcast(mpi, counting({5}), world().line());
  const auto picked = [&](const Tensor& ids) {
    return dt::SparseTensorWithLayout<Backend>::from_dense(dt::take(values, ids, 0));
  };
  const auto gathered = [&](const Tensor& ids) { return dt::relayout(picked(ids) * 2, {world().line(), "-"}); };
  const auto compiled = dt::compile(mpi, gathered);
  const auto names_it = mentions(last_rank() + " failed: take on device");
  CHECK_THROWS_WITH(gathered(ids_with(5)), names_it);
  CHECK_THROWS_WITH(compiled(ids_with(5)), names_it);
  CHECK_THROWS_WITH(dt::to_host(picked(ids_with(5))), names_it);
  CHECK(dt::to_host(compiled(ids_with(4))).values == tensor_of({1}, {8}));
}

TEST_CASE("what a kernel throws on one rank reaches them all", "[mpi]") {
  const Runtime mpi = make_runtime();
  const Tensor x = dt::distribute(mpi, counting({world().size}), dt::Layout(world().line(), "x"));
  const auto kernel = [](const dt::KernelShard& shard) {
    if (shard.device == 1) throw std::runtime_error("no such file");
  };
  CHECK_THROWS_WITH(dt::to_host(dt::map_shards(kernel, x, x.layout())),
                    mentions("rank 1 failed: map_shards on device 1: no such file"));
  check_usable(mpi);
}

TEST_CASE("ranks that disagree on who takes part are all told", "[mpi]") {
  if (world().size < 3) return;
  const Runtime mpi = make_runtime({.timeout = 20s});
  const dt::Mesh mesh = world().rank == 1 ? dt::Mesh("x=2") : world().line();
  const Tensor x = dt::distribute(mpi, counting({8}), dt::Layout(mesh, "-;partial=x"));
  CHECK_THROWS_WITH(all_reduce(x), mentions("disagree") && mentions("{x=2}") && mentions(to_string(world().line())));
}

TEST_CASE("ranks that ask for different devices are all told", "[mpi]") {
  CHECK_THROWS_WITH(Runtime({.devices = world().is_last() ? 5 : 4}), mentions("4 devices") && mentions("5 devices"));
}

TEST_CASE("a rank that throws, or just finishes, is named at once", "[mpi]") {
  const bool throws = GENERATE(true, false);
  const auto program = [&] {
    const Runtime mpi = make_runtime({.timeout = 1h});
    if (world().is_last() && throws) throw std::runtime_error("bad data");
    if (!world().is_last()) all_reduce(addends(mpi, 8));
  };
  if (!world().is_last()) {
    CHECK_THROWS_WITH(program(), mentions(last_rank() + (throws ? " threw an exception" : " has finished")));
  } else if (throws) {
    CHECK_THROWS_WITH(program(), "bad data");
  } else {
    CHECK_NOTHROW(program());
  }
}

TEST_CASE("a fault in one rank's data is thrown on all, and the runtime stays usable", "[mpi]") {
  const Runtime mpi = make_runtime();
  std::vector<std::int64_t> ids(world().size);
  ids.back() = 77;
  const Tensor table = dt::broadcast(mpi, counting({5, 2}), world().line());
  const Tensor bad = dt::distribute(mpi, dt::HostTensor({world().size}, ids), dt::Layout(world().line(), "x"));
  const auto names_it = mentions(fmt::format("rank {0} failed: take on device {0}", world().size - 1));

  CHECK_THROWS_WITH(dt::to_host(dt::take(table, bad, 0)), names_it && mentions("77"));
  check_usable(mpi);
  const auto total = dt::compile(mpi, [](const Tensor& a, const Tensor& b) { return dt::sum(dt::take(a, b, 0)); });
  CHECK_THROWS_WITH(total(table, bad), names_it);
  check_usable(mpi);
  const Tensor everywhere = dt::relayout(bad, dt::Layout(world().line(), "-"));
  CHECK(error_code_of([&] { dt::to_host(dt::take(table, everywhere, 0)); }) == dt::ErrorCode::out_of_range);
  check_usable(mpi);

  // A rank that received from the faulty one must not hand out what it got.
  const dt::Layout first(dt::Mesh("x=1"), "-,-");
  const dt::Mesh last("x=1", {world().size - 1});
  const Tensor spoilt = dt::take(dt::broadcast(mpi, counting({5, 2}), last),
                                 dt::broadcast(mpi, dt::HostTensor({world().size}, ids), last), 0);
  const auto read_on_first = [&] {
    const Tensor arrived = dt::copy_to_mesh(spoilt, first);
    if (world().rank == 0) dt::local_shards(arrived);
  };
  if (world().rank == 0 || world().size == 2) {
    CHECK_THROWS_WITH(read_on_first(), names_it);
  } else {
    read_on_first();
  }
}

TEST_CASE("bad options are refused", "[mpi]") {
  CHECK_THROWS_WITH(make_runtime({.communicator = MPI_COMM_NULL}), mentions("communicator"));
  CHECK_THROWS_WITH(make_runtime({.timeout = 0s}), mentions("timeout is 0"));
  for (const char* text : {"soon", "-1", "0", "5 min", "nan"}) {
    setenv("DTENSOR_MPI_TIMEOUT", text, 1);
    CHECK_THROWS_WITH(make_runtime(), mentions("DTENSOR_MPI_TIMEOUT") && mentions(text));
  }
  setenv("DTENSOR_MPI_TIMEOUT", " 90.5 ", 1);
  check_usable(make_runtime());
  unsetenv("DTENSOR_MPI_TIMEOUT");
}

TEST_CASE("a thread that may not call MPI can still compute, and drop the last tensor", "[mpi]") {
  Tensor x = dt::distribute(make_runtime(), counting({8}), dt::Layout(world().line(), "x"));
  std::thread([last = std::move(x)] {
    CHECK(dt::local_shards(last + 1).size() == 1);
    CHECK_THROWS_WITH(dt::sum(last), mentions("MPI_THREAD_SERIALIZED"));
  }).join();
  check_usable(make_runtime());
}

}  // namespace
