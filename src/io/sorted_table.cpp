#include "sorted_table.hpp"

#include <algorithm>

#include "checksum.hpp"
#include "wire.hpp"

namespace dtensor::detail::io {
namespace {

constexpr std::uint64_t table_magic = 0xdb4775248b80fb57;
constexpr std::size_t handles_bytes = 40;
constexpr std::size_t footer_bytes = 48;
constexpr std::size_t restart_interval = 16;
enum BlockType : char { raw_block = 0, snappy_block = 1 };

std::uint32_t checksum_of(std::string_view block, char type) {
  return masked_crc(crc32c(std::as_bytes(std::span(&type, 1)), crc32c(std::as_bytes(std::span(block)))));
}

class TableReader {
 public:
  TableReader(const fs::path& file, std::string_view bytes) : file_(file), bytes_(bytes) {}

  SortedTable read() {
    if (bytes_.size() < footer_bytes || !bytes_.ends_with(fixed_bytes(table_magic, sizeof table_magic))) {
      throw_corrupt(file_, "it does not end as a TensorFlow index does");
    }
    WireReader footer(file_, bytes_.substr(bytes_.size() - footer_bytes));
    read_block(footer);  // The meta-index, which is empty.
    SortedTable handles;
    add_entries(read_block(footer), handles);
    SortedTable table;
    for (const auto& [last_key, handle] : handles) {
      WireReader reader(file_, handle);
      add_entries(read_block(reader), table);
    }
    return table;
  }

 private:
  /// Shared key prefixes and compression could make a small file expand without bound.
  void spend(std::uint64_t bytes) {
    if (bytes > budget_)
      throw Error(ErrorCode::out_of_range, "'{}' expands past the limit of {} bytes.", file_.native(),
                  max_header_bytes);
    budget_ -= bytes;
  }

  std::string read_block(WireReader& handle) {
    WireReader reader(file_, bytes_);
    const std::uint64_t offset = reader.take(handle.varint()).size();
    const std::string_view block = reader.take(handle.varint());
    const char type = reader.take(1)[0];
    if (reader.fixed(4) != checksum_of(block, type))
      throw_corrupt(file_, "the block at byte {} fails its checksum", offset);
    if (type == snappy_block) return decompress(block);
    if (type != raw_block)
      throw_corrupt(file_, "the block at byte {} has the unknown type {}", offset, static_cast<int>(type));
    spend(block.size());
    return std::string(block);
  }

  /// Snappy: the length, then literals and copies of earlier output, told apart by the low bits of a tag.
  std::string decompress(std::string_view block) {
    constexpr std::uint64_t longest_inline_literal = 60;
    WireReader reader(file_, block);
    const std::uint64_t size = reader.varint();
    spend(size);
    std::string out;
    while (!reader.done() && out.size() <= size) {
      const std::uint64_t tag = reader.fixed(1);
      const std::uint64_t kind = tag % 4;
      std::uint64_t length = tag / 4 + 1;
      if (kind == 0) {
        out +=
            reader.take(length <= longest_inline_literal ? length : reader.fixed(length - longest_inline_literal) + 1);
        continue;
      }
      if (kind == 1) length = tag / 4 % 8 + 4;
      const std::uint64_t back = kind == 1 ? tag / 32 * 256 + reader.fixed(1) : reader.fixed(kind == 2 ? 2 : 4);
      if (back == 0 || back > out.size()) throw_corrupt(file_, "a compressed block copies from outside itself");
      for (; length > 0; --length) out += out[out.size() - back];
    }
    if (out.size() != size) throw_corrupt(file_, "a compressed block does not give the {} bytes that it claims", size);
    return out;
  }

  void add_entries(std::string_view block, SortedTable& table) {
    constexpr std::size_t entry_overhead = 64;
    const std::uint64_t restarts = WireReader(file_, block.substr(std::max<std::size_t>(block.size(), 4) - 4)).fixed(4);
    if (restarts >= block.size() / 4)
      throw_corrupt(file_, "a block of {} bytes claims {} restart points", block.size(), restarts);
    std::string key;
    for (WireReader reader(file_, block.substr(0, block.size() - 4 * (restarts + 1))); !reader.done();) {
      const std::uint64_t shared = reader.varint();
      const std::uint64_t fresh = reader.varint();
      const std::uint64_t value_size = reader.varint();
      if (shared > key.size()) throw_corrupt(file_, "a key shares {} bytes with one of {}", shared, key.size());
      spend(shared + entry_overhead);
      key.resize(shared);
      key += reader.take(fresh);
      if (!table.empty() && key <= table.rbegin()->first) throw_corrupt(file_, "its keys are repeated or out of order");
      table.emplace_hint(table.end(), key, reader.take(value_size));
    }
  }

  const fs::path& file_;
  std::string_view bytes_;
  std::uint64_t budget_ = max_header_bytes;
};

class BlockBuilder {
 public:
  [[nodiscard]] std::size_t size() const { return entries_.size(); }

  void add(const std::string& key, const std::string& value) {
    if (count_ > 0 && count_ % restart_interval == 0) {
      restarts_ += fixed_bytes(entries_.size(), 4);
      last_key_.clear();
    }
    const std::size_t shared =
        std::mismatch(key.begin(), key.end(), last_key_.begin(), last_key_.end()).first - key.begin();
    entries_ += varint_bytes(shared) + varint_bytes(key.size() - shared) + varint_bytes(value.size()) +
                key.substr(shared) + value;
    last_key_ = key;
    ++count_;
  }

  /// Appends the block to `file` and starts another. Returns its handle.
  std::string flush(std::string& file) {
    const std::string block = entries_ + restarts_ + fixed_bytes(restarts_.size() / 4, 4);
    std::string handle = varint_bytes(file.size()) + varint_bytes(block.size());
    file += block + static_cast<char>(raw_block) + fixed_bytes(checksum_of(block, raw_block), 4);
    *this = {};
    return handle;
  }

 private:
  std::string entries_;
  std::string restarts_ = fixed_bytes(0, 4);
  std::string last_key_;
  std::size_t count_ = 0;
};

}  // namespace

SortedTable parse_sorted_table(const fs::path& file, std::string_view bytes) { return TableReader(file, bytes).read(); }

std::string sorted_table_bytes(const SortedTable& table, std::size_t block_size) {
  std::string file;
  BlockBuilder data;
  BlockBuilder index;
  for (const auto& [key, value] : table) {
    data.add(key, value);
    if (data.size() >= block_size || key == table.rbegin()->first) index.add(key, data.flush(file));
  }
  std::string handles = BlockBuilder().flush(file);
  handles += index.flush(file);
  handles.resize(handles_bytes, '\0');
  return file + handles + fixed_bytes(table_magic, sizeof table_magic);
}

}  // namespace dtensor::detail::io
