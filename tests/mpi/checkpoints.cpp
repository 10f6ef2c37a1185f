// Ranks write and read checkpoints together, each its own shards.
#include <filesystem>
#include <latch>
#include <thread>

#include "mpi/world.hpp"

namespace {

using namespace std::chrono_literals;
using Variable = dt::ResourceWithLayout<Backend>;

Tensor rows_of(const Runtime& mpi, const dt::HostTensor& host) {
  return dt::distribute(mpi, host, dt::Layout(world().line(), "x,-"));
}

std::vector<std::filesystem::path> files_in(const std::string& folder) {
  return {std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator()};
}

TEST_CASE("ranks save together in every format, and any number of processes can load", "[mpi]") {
  const Runtime mpi = make_runtime();
  const dt::FileFormat format =
      GENERATE(dt::FileFormat::dtensor, dt::FileFormat::safetensors, dt::FileFormat::npy, dt::FileFormat::tensorflow);
  CAPTURE(to_string(format));
  const SharedFolder folder(mpi);
  const std::string path = folder.path + (format == dt::FileFormat::safetensors ? "/one.safetensors" : "/saved");
  const dt::HostTensor host = counting({11, 5});
  const Tensor x = rows_of(mpi, host);
  const Tensor columns = dt::relayout(x, dt::Layout(world().line(), "-,x"));
  const Tensor staged = dt::copy_to_mesh(x, dt::Layout(dt::Mesh("x=1", {1}), "-,-"));
  const Tensor addends = dt::distribute(mpi, host, dt::Layout(world().line(), "-,-;partial=x"));

  dt::save(path, {{"x", x * 2}}, {.sync = false, .format = format});
  dt::save_async(path, {{"x", x}, {"columns", columns}, {"staged", staged}, {"addends", addends}, {"host", host}},
                 {.sync = false, .format = format})
      .wait();

  const dt::Checkpoint file(path);
  for (const char* tensor : {"x", "columns", "staged", "addends", "host"}) {
    CHECK(file.read(tensor) == host);
    CHECK(dt::to_host(file.load(mpi, tensor, dt::Layout(world().line(), "-,x"))) == host);
  }
}

TEST_CASE("each rank writes and reads only its own shard, and none is sent", "[mpi]") {
  const Runtime mpi = make_runtime();
  const SharedFolder folder(mpi);
  const dt::HostTensor host = counting({world().size, 4096});
  const Tensor x = rows_of(mpi, host);
  std::int64_t written = 0;
  traffic() = {};
  dt::save(folder.path, {{"x", x}}, {.progress = [&](std::int64_t done, std::int64_t) { written = done; }});
  CHECK(written == 4096 * 4);
  const Tensor back = dt::Checkpoint(folder.path).load(mpi, "x", x.layout());
  CHECK(dt::local_shards(back).at(0).data == dt::local_shards(x).at(0).data);
  CHECK(traffic().bytes_received < 1000 * world().size);
}

TEST_CASE("training goes on while a save is held up, and the save completes without a wait", "[mpi]") {
  const Runtime mpi = make_runtime();
  const SharedFolder folder(mpi);
  const dt::HostTensor start = counting({9, 4});
  const Variable w(rows_of(mpi, start));
  const auto step = dt::compile(mpi, [&] {
    w.assign_add(1);
    return dt::sum(w.read());
  });
  dt::CheckpointManager steps(folder.path, {.keep = 1});
  steps.save(0, {{"w", w}});

  std::latch disk(1);
  const auto hold_up = [&](const auto&...) {
    if (world().rank == 1) disk.wait();
  };
  steps.save_async(1, {{"w", w}}, {.progress = hold_up});
  for (int done = 1; done <= 5; ++done) CHECK(dt::to_host(step()).item<int>() == 35 * 36 / 2 + 36 * done);
  CHECK(steps.latest_step() == 0);
  wait_for_all_ranks();
  disk.count_down();
  for (int looks = 0; looks < 6000 && steps.latest_step() != 1; ++looks) std::this_thread::sleep_for(10ms);
  CHECK(steps.latest_step() == 1);

  steps.wait();
  mpi.synchronize();
  CHECK(steps.steps() == std::vector<std::int64_t>{1});
  CHECK(std::ranges::count(files_in(steps.path_of(1)), ".partial", &std::filesystem::path::extension) == 0);
  steps.latest().restore({{"w", w}});
  CHECK(dt::to_host(w.read()) == start);
}

TEST_CASE("a table that no rank has changed is linked from the step before", "[mpi]") {
  const Runtime mpi = make_runtime();
  const SharedFolder folder(mpi);
  const Variable table(rows_of(mpi, counting({16, 2})));
  table.set_embedding_attributes({.table_id = 1});
  dt::CheckpointManager steps(folder.path);
  const auto linked_files = [&](int step) {
    steps.save(step, {{"table", table}}, {.sync = false});
    CHECK(steps.open(step).read("table") == dt::to_host(table.read()));
    return std::ranges::count_if(files_in(steps.path_of(step)), [](auto& file) { return hard_link_count(file) > 1; });
  };
  CHECK(linked_files(0) == 0);
  CHECK(linked_files(1) > 1);
  table.assign_add(1);
  CHECK(linked_files(2) == 0);
}

TEST_CASE("a save that fails on one rank fails on all, and leaves the last one", "[mpi]") {
  const Runtime mpi = make_runtime();
  const SharedFolder folder(mpi);
  const Tensor x = dt::distribute(mpi, counting({16}), dt::Layout(world().line(), "x"));
  dt::save(folder.path, {{"x", x}});
  const auto files = files_in(folder.path).size();
  const int failing = GENERATE(0, 1);
  const auto fail = [&](const auto&...) {
    if (world().rank == failing) throw std::runtime_error("disk full");
  };
  CHECK_THROWS_WITH(dt::save(folder.path, {{"x", x + 1}}, {.progress = fail}), mentions("disk full"));
  CHECK_THROWS_WITH(dt::save_async(folder.path, {{"x", x + 1}}, {.progress = fail}).wait(), mentions("disk full"));
  CHECK_THROWS_WITH(dt::save(folder.path, {{world().is_last() ? "y" : "x", x}}), mentions("differ"));
  CHECK(dt::Checkpoint(folder.path).read("x") == counting({16}));
  CHECK(files_in(folder.path).size() == files);
}

}  // namespace
