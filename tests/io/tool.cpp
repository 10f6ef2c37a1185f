// The dtensor command.
#include <nlohmann/json.hpp>

#include "io/foreign_files.hpp"

namespace {

using Json = nlohmann::json;

struct ToolRun {
  int status;
  std::string output;

  [[nodiscard]] Json json() const { return Json::parse(output); }
};

/// Runs the tool in `folder`. Standard error goes to the file "errors" there.
ToolRun tool(const Scratch& folder, const std::string& arguments) {
  const int status = std::system(
      fmt::format("cd '{}' && '{}' {} >output 2>errors", folder.path().native(), DTENSOR_TOOL, arguments).c_str());
  REQUIRE(WIFEXITED(status));
  return {WEXITSTATUS(status), read_file(folder / "output")};
}

}  // namespace

TEST_CASE("the tool inspects, converts, compares and verifies", "[tool]") {
  const Cpu cpu({.devices = 2});
  const Scratch scratch;
  const Tensor weight = dt::distribute(cpu, counting({5, 4}), dt::Layout(dt::Mesh("x=2"), "x,-"));
  dt::save(scratch / "my run", {{"net/weight", weight}, {"ids", counting({3}, dt::DType::i64)}},
           {.metadata = {{"step", "\033[7"}}});

  const Json listed = tool(scratch, "inspect 'my run' --json --only 'net/*'").json();
  CHECK(listed["tensors"] == Json::parse(R"([{"name": "net/weight", "dtype": "f32", "shape": [5, 4], "bytes": 80,
                                              "parts": 2, "loadable": true, "mesh": "x=2", "layout": "x,-"}])"));
  CHECK_THAT(tool(scratch, "inspect 'my run/'").output,
             mentions("[5,4]") && mentions("step: \\x1b[7") && mentions("2 tensors"));

  std::string from = "'my run'";
  for (const auto& [to, options] :
       std::vector<std::pair<std::string, std::string>>{{"a.safetensors", ""},
                                                        {"hf/model.safetensors.index.json", "--max-file-size 50B"},
                                                        {"tf/ckpt", "--format TensorFlow --mesh x=2,y=2 --layout y,x"},
                                                        {"arrays", "--format npy"},
                                                        {"again", "--mesh x=3 --layout '*weight=-,x' --layout x"}}) {
    CAPTURE(to);
    CHECK(tool(scratch, fmt::format("convert {} {} {} --no-sync", from, to, options)).status == 0);
    CHECK(tool(scratch, fmt::format("diff 'my run' {}", from = to)).status == 0);
  }
  CHECK(dt::Checkpoint(scratch / "again").info("net/weight").layout == "-,x");
  CHECK(tool(scratch, "convert again again --dtype bf16").status == 0);
  CHECK(dt::Checkpoint(scratch / "again").read("net/weight") == counting({5, 4}, dt::DType::bf16));
  CHECK(tool(scratch, "diff 'my run' again --json").json()["differences"][0]["kind"] == "dtype");
  CHECK(tool(scratch, "diff 'my run' again --ignore-dtype").status == 0);

  dt::save(scratch / "near", {{"net/weight", weight * 1.001}, {"extra", weight}});
  const ToolRun different = tool(scratch, "diff near 'my run' --json");
  CHECK(different.status == 1);
  CHECK(different.json()["differences"].size() == 3);
  CHECK(different.json()["differences"][2]["count"] == 19);
  CHECK(different.json()["differences"][2]["first"] == Json{0, 1});
  CHECK(tool(scratch, "diff near 'my run' --only net/weight --rtol 2e-3").status == 0);

  CHECK(tool(scratch, "verify 'my run'").status == 0);
  const fs::path data = scratch / "my run" / names_in(scratch / "my run", "-0.safetensors").at(0);
  flip_bit(data, fs::file_size(data) - 1);
  const ToolRun damaged = tool(scratch, "verify 'my run' --json");
  CHECK(damaged.status == 1);
  CHECK(damaged.json()["damaged"][0]["name"] == "net/weight");
  CHECK(tool(scratch, "convert 'my run' copy").status == 2);
  CHECK(!fs::exists(scratch / "copy"));
  fs::resize_file(scratch / "a.safetensors", 100);
  CHECK(tool(scratch, "verify a.safetensors").status == 1);
}

TEST_CASE("the tool reshards and compares sparse tensors", "[tool]") {
  const Scratch scratch;
  const fs::path kept = fs::path(DTENSOR_KEPT_CHECKPOINTS) / "version-1";
  fs::copy(kept, scratch / "kept");
  CHECK(tool(scratch, "convert kept out --mesh x=3 --layout=-,x").status == 0);
  CHECK(dt::Checkpoint(scratch / "out").info("sparse").layout == "-,x");
  CHECK(dt::Checkpoint(scratch / "out").read_sparse("sparse") == dt::Checkpoint(kept).read_sparse("sparse"));
  CHECK(tool(scratch, "diff kept out").status == 0);
  CHECK(tool(scratch, "convert kept out.safetensors").status == 2);
  CHECK(tool(scratch, "convert kept out.safetensors --exclude sparse").status == 0);
}

TEST_CASE("the tool prices a relayout as the runtime counts it", "[tool]") {
  const Cpu cpu({.devices = 8});
  const Scratch scratch;
  const dt::Mesh mesh("x=2,y=3");
  const auto [from, to, to_mesh] =
      GENERATE(table<std::string, std::string, std::string>({{"x,y", "-,-", "x=2,y=3"},
                                                             {"x,-", "-,(y,x)", "x=2,y=3"},
                                                             {"x,-;partial=y", "x,y", "x=2,y=3"},
                                                             {"x,y", "z,-", "z=2;devices=5,7"}}));
  const Tensor x = dt::distribute(cpu, counting({7, 6}), dt::Layout(mesh, from));
  std::ignore = dt::copy_to_mesh(x, dt::Layout(dt::Mesh(to_mesh), to));
  const Json json =
      tool(scratch, fmt::format("layout --shape 7x6 --mesh x=2,y=3 --layout '{}' --to '{}' --to-mesh '{}' --json", from,
                                to, to_mesh))
          .json();
  CHECK(json["bytes_moved"] == cpu.stats().bytes_moved);
  CHECK(json["shards"][3]["box"][0] == Json{4, 7});
}

TEST_CASE("the tool explains itself, and refuses bad usage with status 2", "[tool]") {
  const Scratch scratch;
  dt::save(scratch / "ckpt", {{"x", counting({2})}});
  CHECK_THAT(tool(scratch, "--help").output, mentions("convert"));
  CHECK_THAT(tool(scratch, "convert --help").output, mentions("--mesh"));
  CHECK_THAT(tool(scratch, "layout --shape '(8, 6)' --layout '{devices=[2,1]<=[2]}' --to '{replicated}'").output,
             mentions("192 bytes") && mentions("all-gather"));
  CHECK(tool(scratch, "inspect absent --json").json()["code"] == "not_found");
  for (const char* arguments :
       {"", "frobnicate", "inspect", "inspect ckpt --bogus", "inspect ckpt --only", "inspect ckpt --only y",
        "diff ckpt ckpt --atol -1", "convert ckpt out --layout x", "convert ckpt out --mesh x=2 --layout x,-",
        "convert ckpt out --max-file-size big", "convert ckpt out --dtype i8", "convert ckpt .", "convert ckpt out.h5",
        "layout --shape 8xa --mesh x=2 --layout x,-", "layout --shape 8 --mesh x=2 --layout x,-"}) {
    CAPTURE(arguments);
    CHECK(tool(scratch, arguments).status == 2);
    CHECK(read_file(scratch / "errors").starts_with("dtensor: "));
  }
}

TEST_CASE("convert onto its source is refused if something would be lost, however the two are spelled", "[tool]") {
  const Scratch scratch;
  const dt::NamedTrees trees{{"a", counting({2})}, {"b", counting({2})}};
  dt::save(scratch / "ckpt", trees);
  dt::save(scratch / "one.safetensors", trees);
  dt::save(scratch / "hf/model.safetensors.index.json", trees, {.max_file_bytes = 8});
  dt::save(scratch / "arrays", trees, {.format = dt::FileFormat::npy});
  dt::save(scratch / "tf", trees, {.format = dt::FileFormat::tensorflow});
  write_file(scratch / "f6.safetensors",
             safetensors("{" + entry("a", "U8", "1", "0,1") + "," + entry("b", "F6_E2M3", "1", "1,2") + "}", "ab"));
  fs::create_symlink("ckpt", scratch / "link");
  fs::create_symlink("one.safetensors", scratch / "link.safetensors");
  for (const char* arguments :
       {"ckpt ./ckpt/ --exclude b", "ckpt/dtensor.index.json link --only a",
        "link.safetensors one.safetensors --only a", "hf hf/model.safetensors --only a",
        "hf hf/model.safetensors.index.json --only a", "hf/model-00001-of-00002.safetensors hf/model.safetensors",
        "hf hf/model-00001-of-00002.safetensors", "arrays arrays --format npy --only a",
        "arrays/a.npy arrays --format npy", "tf.index tf --format tensorflow --only a",
        "f6.safetensors f6.safetensors --skip-unsupported"}) {
    CAPTURE(arguments);
    CHECK(tool(scratch, fmt::format("convert {}", arguments)).status == 2);
    CHECK_THAT(read_file(scratch / "errors"), mentions("would replace the source"));
  }
  for (const char* arguments : {"hf hf/model.safetensors", "arrays arrays --format npy", "tf tf --format tensorflow",
                                "link ckpt --mesh x=2 --layout x", "ckpt ckpt/model.safetensors --only a"}) {
    CAPTURE(arguments);
    CHECK(tool(scratch, fmt::format("convert {} --no-sync", arguments)).status == 0);
  }
  for (const char* source : {"ckpt", "one.safetensors", "hf", "arrays", "tf", "f6.safetensors"})
    CHECK(dt::Checkpoint(scratch / source).names() == Names{"a", "b"});
}

TEST_CASE("convert refuses to make a finite value infinite, and leaves its target", "[tool]") {
  const Scratch scratch;
  dt::save(scratch / "ckpt", {{"a", counting({2})}, {"big", tensor_of({2}, {1, 1e5})}});
  CHECK(tool(scratch, "convert ckpt ckpt --dtype f16").status == 2);
  CHECK_THAT(read_file(scratch / "errors"), mentions("'big'") && mentions("100000"));
  CHECK(dt::Checkpoint(scratch / "ckpt").read("big") == tensor_of({2}, {1, 1e5}));
}

TEST_CASE("convert takes sizes as people write them", "[tool]") {
  const Scratch scratch;
  dt::save(scratch / "ckpt", {{"a", counting({128})}, {"b", counting({128})}});
  for (const auto& [size, files] : std::map<std::string, std::size_t>{
           {"2G", 1}, {"1k", 2}, {"1 KB", 2}, {"1Ki", 1}, {" 1kib ", 1}, {"0.001m", 2}, {"1023B", 2}}) {
    CAPTURE(size);
    CHECK(tool(scratch, fmt::format("convert ckpt hf/m.safetensors.index.json --max-file-size '{}'", size)).status ==
          0);
    CHECK(names_in(scratch / "hf", ".safetensors").size() == files);
  }
}

TEST_CASE("diff compares both parts of complex numbers", "[tool]") {
  const Scratch scratch;
  const auto save = [&](const char* name, std::complex<float> value) {
    dt::save(scratch / name, {{"z", dt::HostTensor({2}, std::vector{value, {NAN, 1}})}}, {.sync = false});
  };
  save("a", {1.25F, 2});
  save("b", {1.5F, 2});
  save("c", {1.25F, -2});
  CHECK(tool(scratch, "diff a b").status == 1);
  CHECK(tool(scratch, "diff a b --atol 0.3").status == 0);
  CHECK(tool(scratch, "diff a c --json").json()["differences"][0]["largest"] == 4);
}

TEST_CASE("diff and verify read a dtype that dtensor lacks as bytes, and report no success on what they cannot read",
          "[tool]") {
  const Scratch scratch;
  for (const char* data : {"ab", "ac"}) {
    write_file(scratch / fmt::format("{}.safetensors", data),
               safetensors("{" + entry("w", "F6_E2M3", "2", "0,2") + "}", data));
  }
  CHECK(tool(scratch, "diff ab.safetensors ab.safetensors").status == 0);
  CHECK(tool(scratch, "diff ab.safetensors ac.safetensors --atol 9").status == 1);
  CHECK(tool(scratch, "verify ab.safetensors --json").json()["bytes"] == 2);
  CHECK(tool(scratch, "verify ab.safetensors --exclude w").status == 2);
  CHECK(tool(scratch, "diff ab.safetensors ac.safetensors --exclude w").status == 2);

  const auto array = [](const char* descr, const char* data) {
    return npy(fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': (2,)}}", descr), data);
  };
  write_file(scratch / "short.npy", array("<u2", "abc"));
  CHECK(tool(scratch, "verify short.npy").status == 1);
  write_file(scratch / "objects.npy", array("|O", "pickle"));
  for (const auto& [command, verdict] : {std::pair("verify", "ok"), std::pair("diff objects.npy", "equal")}) {
    const ToolRun run = tool(scratch, fmt::format("{} objects.npy --json", command));
    CHECK(run.status == 2);
    CHECK(run.json()[verdict] == false);
    CHECK(run.json()["unread"] == Json{"objects"});
  }
  CHECK_THROWS_WITH(dt::Checkpoint(scratch / "objects.npy").verify(), mentions("'objects'") && mentions("|O"));
}
