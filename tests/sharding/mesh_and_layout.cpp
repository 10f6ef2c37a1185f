#include <dtensor/sharding/memory_order.hpp>
#include <set>

#include "support/testing.hpp"

using dt::Layout;
using dt::Mesh;

TEST_CASE("a mesh numbers its positions row-major", "[mesh]") {
  const Mesh mesh("x=2,y=3", {5, 4, 3, 9, 1, 0});
  CHECK(mesh.coordinates(9) == dt::Shape{1, 0});
  CHECK(mesh.device_at({0, 2}) == 3);
  CHECK_FALSE(mesh.contains(2));
  CHECK(mesh.submesh("x", 1) == Mesh("y=3", {9, 1, 0}));
  CHECK(mesh.submesh("y", 1, 3) == Mesh("x=2,y=2", {4, 3, 1, 0}));
  CHECK(Mesh("").size() == 1);
  CHECK(Mesh("x=2") != Mesh("x=2", {1, 0}));
  CHECK(Mesh("x=2,y=2") != Mesh("y=2,x=2"));
}

TEST_CASE("meshes and layouts parse text as people type it", "[mesh][layout]") {
  const Mesh mesh({{"data", 2}, {"model", 3}});
  CHECK(Mesh(" { data = 2 , model=3 }\r\n") == mesh);
  CHECK(Mesh("\uFEFFdata=2,\u00A0model=3") == mesh);
  CHECK(fmt::format("{}", mesh.axes()[1]) == "model=3");
  CHECK(Mesh("x=2; Devices = 4, 5") == Mesh("x=2", {4, 5}));
  CHECK(Layout(mesh, " [ (model, data) , - ] ") == Layout(mesh, {{"model", "data"}, {}}));
  CHECK(Layout(mesh, "data,-; PARTIAL=model") == Layout(mesh, "data,-").partial({"model"}));
  CHECK(Layout(mesh, "").partial({"model", "data"}) == Layout(mesh, ";partial=data,model"));
}

TEST_CASE("a layout's entries may be a braced list", "[layout]") {
  const Mesh mesh("x=2,y=2,z=2");
  const std::string name = "y";
  CHECK(Layout(mesh, {}) == Layout(mesh, ""));
  CHECK(Layout(mesh, {"x"}) == Layout(mesh, "x"));
  CHECK(Layout(mesh, {"x", "y"}) == Layout(mesh, "x,y"));
  CHECK(Layout(mesh, {{"x", "y"}}) == Layout(mesh, "(x,y)"));
  CHECK(Layout(mesh, {"-", {"z", name}, {}, {"x"}}) == Layout(mesh, "-,(z,y),-,x"));
  CHECK(Layout(mesh, {name, "-"}, {"x", "z"}) == Layout(mesh, "y,-;partial=x,z"));
  CHECK_THROWS_AS(Layout(mesh, {{"x", "-"}}), dt::Error);
}

TEST_CASE("a bad mesh is refused with the value at fault", "[mesh]") {
  const auto [text, fault] = GENERATE(table<std::string, std::string>({{"x", "no size"},
                                                                       {"x=2,", "no size"},
                                                                       {"x=two", "'two'"},
                                                                       {"x=0", "size 0"},
                                                                       {"x=2,x=3", "'x' appears twice"},
                                                                       {"a b=2", "'a b'"},
                                                                       {"x=99999999999", "99999999999"},
                                                                       {"x=65536,y=65536", "limit"},
                                                                       {"x=2;devices=1", "1 devices"},
                                                                       {"x=2;devices=1,1", "device 1 appears twice"},
                                                                       {"x=2;devices=0,-1", "-1"},
                                                                       {"x=2;colour=red", "device list"}}));
  CHECK_THROWS_WITH(Mesh(text), mentions(fault));
}

TEST_CASE("a bad layout is refused with the value at fault", "[layout]") {
  const auto [text, fault] = GENERATE(table<std::string, std::string>({{"q,-", "no axis 'q'"},
                                                                       {"x,x", "twice"},
                                                                       {"(x,y,x)", "twice"},
                                                                       {"x;partial=x", "twice"},
                                                                       {"x,,y", "empty entry"},
                                                                       {"(x,y", "(x,y"},
                                                                       {"x;sum=y", "partial"}}));
  CHECK_THROWS_WITH(Layout(Mesh("x=2,y=2"), text), mentions(fault));
}

TEST_CASE("questions about what a mesh or layout lacks are errors", "[mesh][layout]") {
  const Mesh mesh("x=2");
  CHECK_THROWS_WITH(mesh.coordinates(2), mentions("no device 2"));
  CHECK_THROWS_WITH(mesh.device_at({2}), mentions("[2]"));
  CHECK_THROWS_WITH(mesh.submesh("x", 2), mentions("submesh"));
  CHECK_THROWS_WITH(Layout(mesh, "x").box_of({2, 2}, 0), mentions("rank 1") && mentions("rank 2"));
  CHECK_THROWS_WITH(Layout::replicated(mesh, dt::max_rank + 1), mentions("limits"));
}

TEST_CASE("a dimension under two axes is cut once, into blocks of the rounded-up size", "[layout]") {
  const Mesh mesh("x=2,y=3");
  const auto starts = [&](const char* text) {
    dt::Shape result;
    for (const int device : mesh.devices()) result.push_back(Layout(mesh, text).box_of({7}, device)[0].start);
    return result;
  };
  CHECK(starts("(x,y)") == dt::Shape{0, 2, 4, 6, 7, 7});
  CHECK(starts("(y,x)") == dt::Shape{0, 4, 7, 2, 6, 7});
}

TEST_CASE("any layout parses what it prints, and its distinct boxes cover each index once", "[layout]") {
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const Mesh mesh = random_mesh(random, 12);
    const dt::Shape shape = random_shape(random, random.between(0, 3));
    const Layout layout = random_layout(random, mesh, shape.rank());
    CAPTURE(mesh, layout, shape);
    REQUIRE(Layout(Mesh(to_string(mesh)), to_string(layout)) == layout);

    std::vector<dt::Box> boxes;
    std::vector<int> covered;
    for (const int device : mesh.devices()) {
      const dt::Box box = layout.box_of(shape, device);
      if (std::find(boxes.begin(), boxes.end(), box) != boxes.end()) continue;
      boxes.push_back(box);
      for (const int index : part_of(counting(shape, dt::DType::i32), box).values<int>()) covered.push_back(index);
    }
    std::sort(covered.begin(), covered.end());
    REQUIRE(dt::HostTensor(shape, covered) == counting(shape, dt::DType::i32));
  }
}

TEST_CASE("different layouts have different fingerprints", "[layout]") {
  std::set<dt::Fingerprint> keys;
  for (const Layout& layout : all_layouts(Mesh("x=2,y=2"), 2)) keys.insert(layout.fingerprint());
  CHECK(keys.size() == 11);  // One that splits nothing, four with one axis, and six with both.
}

TEST_CASE("a memory order gives the strides of a dense array", "[memory order]") {
  CHECK(dt::MemoryOrder().strides({2, 3, 4}) == dt::Shape{12, 4, 1});
  CHECK(dt::MemoryOrder::column_major(3).strides({2, 3, 4}) == dt::Shape{1, 2, 6});
  CHECK(dt::MemoryOrder({1, 2, 0}).strides({2, 3, 4}) == dt::Shape{1, 8, 2});
  CHECK(dt::MemoryOrder({0, 1}).is_row_major());
  CHECK_THROWS_WITH(dt::MemoryOrder({0, 0}), mentions("permutation"));
  CHECK_THROWS_WITH(dt::MemoryOrder({1, 0}).strides({2}), mentions("rank 1"));
}
