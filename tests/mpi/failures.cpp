// When ranks disagree, fail or stay away, every other rank is told, and none hangs.
#include <thread>

#include "mpi/world.hpp"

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

TEST_CASE("a save that fails on one rank fails on all, and leaves the last one", "[mpi]") {
  const Runtime mpi = make_runtime();
  const SharedFolder folder(mpi);
  const Tensor x = dt::distribute(mpi, counting({16}), dt::Layout(world().line(), "x"));
  dt::save(folder.path, {{"x", x}});
  const auto fail = [](const auto&...) {
    if (world().is_last()) throw std::runtime_error("disk full");
  };
  CHECK_THROWS_WITH(dt::save(folder.path, {{"x", x + 1}}, {.progress = fail}), mentions("disk full"));
  CHECK_THROWS_WITH(dt::save(folder.path, {{world().is_last() ? "y" : "x", x}}), mentions("differ"));
  CHECK(dt::Checkpoint(folder.path).read("x") == counting({16}));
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
