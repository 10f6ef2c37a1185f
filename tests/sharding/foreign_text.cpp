#include <dtensor/sharding/tensorflow_text.hpp>
#include <dtensor/sharding/xla_text.hpp>

#include "support/testing.hpp"

TEST_CASE("XLA's text prints as it was written", "[xla]") {
  const std::string text = GENERATE(
      "{replicated}", "{manual}", "{maximal device=3}", "{}", "{devices=[2,3]<=[6]}", "{devices=[16,1]<=[2,8]T(1,0)}",
      "{devices=[2,2,3]<=[3,2,2]T(2,1,0)}", "{devices=[2]4,7}", "{devices=[4]0,1,3,2}",
      "{devices=[2,1,2]<=[4] last_tile_dim_replicate}", "{devices=[2,2,2]<=[8] last_tile_dims={manual, replicated}}",
      "{{manual}, {manual}, {replicated}, {manual}, {manual}, /*index=5*/{devices=[2]1,0}}");
  CHECK(to_string(dt::XlaSharding::parse(text)) == text);
}

TEST_CASE("XLA's text may have spaces and metadata", "[xla]") {
  const auto parsed = dt::XlaSharding::parse(" { devices=[2, 2] 0, 2, 1, 3 metadata={op_name=\"a\\\"}\"} }\r\n");
  CHECK(to_string(parsed) == "{devices=[2,2]<=[2,2]T(1,0)}");
  CHECK(parsed.to_layout(2, dt::Mesh("x=2,y=2")) == dt::Layout(dt::Mesh("x=2,y=2"), "y,x"));
}

TEST_CASE("malformed XLA text is refused", "[xla]") {
  const std::string text =
      GENERATE("", "{", "replicated", "{replicated} x", "{unknown}", "{maximal}", "{maximal device=-1}",
               "{devices=[2]0,0}", "{devices=[2]0}", "{devices=[0]<=[0]}", "{devices=[4]<=[2,2]T(0,0)}",
               "{devices=[4]<=[5]}", "{devices=[2]<=[2000000000,2000000000]}", "{{{replicated}}}", "{{replicated},}",
               "{devices=[2]<=[2] last_tile_dims={manual,manual}}", "{manual /*}", "{manual metadata={\"}}");
  CAPTURE(text);
  CHECK_THROWS_WITH(dt::XlaSharding::parse(text), mentions("XLA sharding"));
}

TEST_CASE("any layout keeps its boxes through XLA's text", "[xla]") {
  Random random(3);
  for (int round = 0; round < 300; ++round) {
    const dt::Mesh shuffled = random_mesh(random, 12);
    const dt::Mesh mesh = round % 2 == 0 ? shuffled : dt::Mesh(shuffled.axes());
    const dt::Shape shape = random_shape(random, random.between(0, 3));
    const dt::Layout layout = random_layout(random, mesh, shape.rank());
    const std::string text = to_string(dt::XlaSharding::from(layout));
    CAPTURE(mesh, layout, text);
    if (round % 2 == 1) CHECK(text.find(layout.is_replicated() ? "replicated" : "<=") != std::string::npos);
    const auto parsed = dt::XlaSharding::parse(text);
    for (const dt::Layout& back : {parsed.to_layout(shape.rank(), 12), parsed.to_layout(shape.rank(), mesh)}) {
      for (const dt::DeviceId device : mesh.devices())
        CHECK(back.box_of(shape, device) == layout.box_of(shape, device));
    }
  }
}

TEST_CASE("what the other side cannot express is an error", "[xla][tensorflow]") {
  const dt::Mesh mesh("x=2,y=2");
  const auto xla = [](const char* text) { return dt::XlaSharding::parse(text); };
  CHECK_THROWS_WITH(dt::XlaSharding::from(dt::Layout(mesh, "x;partial=y")), mentions("partial"));
  CHECK_THROWS_WITH(xla("{devices=[2,2]<=[4] last_tile_dims={manual}}").to_layout(1, 4), mentions("manual"));
  CHECK_THROWS_WITH(xla("{{replicated}}").to_layout(1, 4), mentions("tuple"));
  CHECK_THROWS_WITH(xla("{devices=[2,2]<=[4]}").to_layout(3, 4), mentions("rank 2"));
  CHECK_THROWS_WITH(xla("{devices=[4]0,1,3,2}").to_layout(1, mesh), mentions("no layout"));
  CHECK_THROWS_WITH(xla("{devices=[2,2]<=[4]}").to_layout(2, dt::Mesh("x=4")), mentions("no layout"));

  const auto tensorflow = [](const char* text) { return dt::TensorFlowLayout::parse(text); };
  CHECK_THROWS_WITH(dt::TensorFlowLayout::from(dt::Layout(mesh, "(x,y)")), mentions("one axis"));
  CHECK_THROWS_WITH(dt::TensorFlowLayout::from(dt::Layout(mesh, "x;partial=y")), mentions("partial"));
  CHECK_THROWS_WITH(dt::TensorFlowMesh::from(dt::Mesh("any=2")), mentions("reserved"));
  CHECK_THROWS_WITH(tensorflow("sharding_specs:any, mesh:|x=2|*CPU").to_layout(), mentions("placeholder"));
  CHECK_THROWS_WITH(tensorflow("sharding_specs:x, mesh:|x=2|0,2||").to_layout(), mentions("one position"));
  CHECK_THROWS_AS(tensorflow("empty_layout").to_layout(), dt::Error);
}

TEST_CASE("TensorFlow's strings convert both ways, without its parser's faults", "[tensorflow]") {
  const dt::Layout layout(dt::Mesh("x=2", {4, 5}), "-,x");
  const std::string device = "/job:localhost/replica:0/task:0/device:CPU:";
  const std::string text = "sharding_specs:unsharded,x, mesh:|x=2|4,5|4,5|" + device + "4," + device + "5";
  CHECK(to_string(dt::TensorFlowLayout::from(layout)) == text);
  CHECK(dt::TensorFlowLayout::parse(text).to_layout() == layout);
  CHECK(to_string(dt::TensorFlowLayout::parse(text + "\r\n")) == text);
  for (const char* bad :
       {"sharding_specs:x, mesh:|x=2|*CPU\t", "sharding_specs:x, mesh:|x=2|*CPU,GPU",
        "sharding_specs:x,y mesh:|x=2,y=2|*CPU", "sharding_specs:x, mesh:|x=2a|*CPU", "sharding_specs:x, mesh:|x|*CPU",
        "sharding_specs:x, mesh:|x=2|1,1||", "sharding_specs:x, mesh:|x=2|-1,0||",
        "sharding_specs:x, mesh:|x=2000000000|*CPU", "sharding_specs: mesh:", ""}) {
    CAPTURE(bad);
    CHECK_THROWS_AS(dt::TensorFlowLayout::parse(bad), dt::Error);
  }
  const dt::ShapeAndSlice slice{{8, 6}, {{2, 6}, {0, 6}}};
  CHECK(dt::parse_shape_and_slice(" 8  6 2,4:-\n") == slice);
  CHECK(to_string(slice) == "8 6 2,4:-");
  CHECK(!dt::parse_shape_and_slice(""));
}
