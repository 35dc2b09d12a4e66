// Folders as downloads leave them: whole, linked, unfinished or damaged.

#include <gtest/gtest.h>

#include <array>

#include "checkpoint/hollow_checkpoint.h"
#include "checkpoint/io/safetensors.h"
#include "checkpoint/load/open.h"
#include "support/errors.h"
#include "support/files.h"
#include "support/strings.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5368709120\n";

class Folder : public testing::Test {
 protected:
  void SetUp() override { write_hollow_checkpoint(model_, config_, tensors_); }

  testing::AssertionResult is_refused(const std::vector<std::string>& fragments) const {
    return fails_with([&] { open_checkpoint(model_); }, fragments);
  }

  std::vector<TokenId> stop_tokens() const { return open_checkpoint(model_)->generation_defaults().stop_tokens; }

  TempFolder root_;
  const fs::path model_ = root_.path() / "my model";
  const fs::path shard_ = model_ / "part-1.safetensors";
  const fs::path index_ = model_ / "model.safetensors.index.json";
  const std::string config_ = config_of({});
  const std::vector<TensorHeader> tensors_ = tensors_of(config_, CheckpointFormat::kRelease);
};

TEST_F(Folder, IsNamedAfterItselfHoweverItIsSpelled) {
  for (const fs::path& path : {model_, model_ / "", model_ / ".", fs::relative(model_)}) {
    EXPECT_EQ(open_checkpoint(path)->name(), "my model") << path;
  }
}

TEST_F(Folder, OpensThroughTheLinksOfTheHuggingFaceCache) {
  const fs::path entry = root_.path() / "models--MiniMaxAI--MiniMax-M3.1-Flash";
  const fs::path snapshot = entry / "snapshots/54e4e69d";
  fs::create_directories(snapshot);
  fs::rename(model_, entry / "blobs");
  for (const auto& blob : fs::directory_iterator(entry / "blobs")) {
    fs::create_symlink("../../blobs" / blob.path().filename(), snapshot / blob.path().filename());
  }
  EXPECT_EQ(open_checkpoint(snapshot)->name(), "MiniMaxAI/MiniMax-M3.1-Flash");
  EXPECT_TRUE(fails_with([&] { open_checkpoint(entry); }, {"snapshots folder"}));
  fs::remove(entry / "blobs/part-2.safetensors");
  EXPECT_TRUE(fails_with([&] { open_checkpoint(snapshot); }, {"part-2.safetensors is a link", "missing"}));
}

TEST_F(Folder, OpensASingleFileWithNoIndex) {
  fs::remove(index_);
  EXPECT_TRUE(is_refused({"neither model.safetensors.index.json nor model.safetensors"}));
  write_shard(model_ / "model.safetensors", tensors_);
  EXPECT_EQ(open_checkpoint(model_)->weights().layers.size(), 4U);
}

TEST_F(Folder, GivesItsTextFilesWithoutByteOrderMarks) {
  const std::string mark = "\xEF\xBB\xBF";
  write_bytes(model_ / "config.json", mark + config_);
  write_bytes(index_, mark + read_bytes(index_));
  write_bytes(model_ / "chat_template.jinja", mark + "text\r\n");
  const auto checkpoint = open_checkpoint(model_);
  EXPECT_EQ(checkpoint->read_file("chat_template.jinja"), "text\r\n");
  EXPECT_EQ(checkpoint->read_file("tokenizer.json"), std::nullopt);
  write_bytes(model_ / "tokenizer.json", "\xFF\xFE{");
  EXPECT_TRUE(fails_with([&] { checkpoint->read_file("tokenizer.json"); }, {"tokenizer.json", "not UTF-8", "UTF-16"}));
  write_bytes(model_ / "tokenizer.json", kLfsPointer);
  EXPECT_TRUE(fails_with([&] { checkpoint->read_file("tokenizer.json"); }, {"tokenizer.json", "git lfs pull"}));
}

TEST_F(Folder, TakesStopTokensFromTheGenerationConfigAndThenTheConfig) {
  EXPECT_TRUE(stop_tokens().empty());
  write_bytes(model_ / "config.json", replaced(config_, R"("vocab_size")", R"("eos_token_id": 7, "vocab_size")"));
  EXPECT_EQ(stop_tokens(), std::vector{7});
  write_bytes(model_ / "generation_config.json", R"({"top_p": 0.9})");
  EXPECT_EQ(stop_tokens(), std::vector{7});
  write_bytes(model_ / "generation_config.json", R"({"eos_token_id": [3, 200020, 511]})");
  EXPECT_EQ(stop_tokens(), (std::vector{3, 511}));
}

TEST_F(Folder, SaysWhatItWasGivenInPlaceOfACheckpoint) {
  const auto refuses = [](const fs::path& path, const std::string& fragment) {
    return fails_with([&] { open_checkpoint(path); }, {path, fragment});
  };
  EXPECT_TRUE(refuses(root_.path() / "absent", "No such file"));
  EXPECT_TRUE(refuses("", "No such file"));
  EXPECT_TRUE(refuses(shard_, "give the folder"));
  EXPECT_TRUE(refuses(root_.path(), "config.json is missing"));
  write_bytes(root_.path() / "m3.gguf", "GGUF");
  EXPECT_TRUE(fails_with([&] { open_checkpoint(root_.path()); }, {"m3.gguf is truncated"}));
  EXPECT_TRUE(fails_with([&] { open_folder(root_.path()); }, {"m3.gguf is GGUF"}));
  EXPECT_TRUE(refuses("synthetic:huge", "synthetic:slice"));
}

TEST_F(Folder, NamesAMissingShard) {
  fs::remove(shard_);
  EXPECT_TRUE(is_refused({shard_, "is missing", "Of the 3 shards", "2 are present"}));
  fs::create_directory(shard_);
  EXPECT_TRUE(is_refused({shard_, "not a regular file"}));
}

TEST_F(Folder, NamesAShardOfTheWrongLength) {
  const uint64_t size = fs::file_size(shard_);
  fs::resize_file(shard_, size + 1);
  EXPECT_TRUE(is_refused({shard_, "corrupt", std::to_string(size)}));
  fs::resize_file(shard_, size / 2);
  EXPECT_TRUE(is_refused({shard_, "truncated at tensor language_model."}));
  for (const uint64_t cut : {100, 8, 3, 0}) {
    fs::resize_file(shard_, cut);
    EXPECT_TRUE(is_refused({shard_, "truncated"})) << cut;
  }
}

TEST_F(Folder, NamesAShardThatIsSomethingElse) {
  write_bytes(shard_, kLfsPointer);
  EXPECT_TRUE(is_refused({shard_, "Git LFS pointer"}));
  for (const std::string& bytes : {std::string("<!DOCTYPE html><title>403</title>"), std::string(4096, '\0')}) {
    write_bytes(shard_, bytes);
    EXPECT_TRUE(is_refused({shard_, "not a safetensors file"}));
  }
}

TEST_F(Folder, NamesTheFaultInACorruptHeader) {
  const std::string good = R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},)"
                           R"( "b": {"dtype": "U8", "shape": [8], "data_offsets": [8, 16]}})";
  const std::vector<std::array<std::string, 3>> faults{
      {"}}", "}", "not valid JSON"},
      {"[2]", "[3]", "tensor a is F32 [3], but is given 8 bytes"},
      {"[2]", "[-2]", "a.shape[0] is -2"},
      {"[8]", "[4294967296, 4294967296, 8]", "tensor b"},
      {"[8, 16]", "[4, 12]", "tensor b begins at offset 4"},
      {"[8, 16]", "[16, 8]", "b.data_offsets[1]"},
      {"[8, 16]", "[8]", "b.data_offsets"},
      {R"("dtype": "U8",)", "", "b.dtype is missing"},
  };
  for (const auto& [from, to, message] : faults) {
    write_shard(shard_, replaced(good, from, to), 16);
    EXPECT_TRUE(is_refused({shard_, message}));
  }
}

TEST_F(Folder, HoldsTheIndexAndTheShardsToEachOther) {
  const std::string index = read_bytes(index_);
  const auto with_entry = [&](const std::string& entry) {
    write_bytes(index_, replaced(index, R"("weight_map": {)", R"("weight_map": {)" + entry + ","));
  };
  with_entry(R"("lost": "part-1.safetensors")");
  EXPECT_TRUE(is_refused({"tensor lost is not in", shard_}));
  with_entry(R"("far": "../other/model.safetensors")");
  EXPECT_TRUE(is_refused({index_, "weight_map.far", "in this folder"}));

  with_entry(R"("mtp.listed": "extra.safetensors")");
  write_shard(model_ / "extra.safetensors", {{"mtp.listed", "F32", {}}, {"unlisted.weight_scale", "F32", {}}});
  EXPECT_TRUE(is_refused({"unlisted.weight_scale", "extra.safetensors", "unexpected"}));
  write_shard(model_ / "extra.safetensors", {{"mtp.listed", "F32", {}}, tensors_[1]});
  EXPECT_TRUE(is_refused({tensors_[1].name, "extra.safetensors", shard_}));
}

TEST_F(Folder, ReadsBeyondFourGibibytes) {
  const fs::path file = root_.path() / "model.safetensors";
  write_shard(file, {{"first", "U8", {3}}, {"large", "F32", {1 << 16, 1 << 15}}});
  write_tail(file, 1.5F);
  const Shards shards = open_shards(root_.path());
  const Tensor& large = *shards.tensors.find("large");
  ASSERT_EQ(large.bytes(), uint64_t{1} << 33);
  std::array<float, 2> values{9, 9};
  const auto out = std::as_writable_bytes(std::span(values));
  large.read(large.bytes() - 8, out);
  EXPECT_EQ(values, (std::array{0.0F, 1.5F}));
  EXPECT_TRUE(fails_with([&] { shards.tensors.find("first")->read(0, out); }, {"tensor first", "which has 3"}));
}

TEST_F(Folder, ReportsAShardThatShrinksWhileItIsOpen) {
  const auto checkpoint = open_checkpoint(model_);
  fs::resize_file(shard_, 0);
  const Tensor& norm = *checkpoint->weights().layers[0].input_norm;
  EXPECT_TRUE(fails_with([&] { read_floats(norm); }, {shard_, "truncated", norm.name()}));
}

}  // namespace
}  // namespace sluice::checkpoint
