#include <gmock/gmock.h>

#include <future>

#include "base/error.h"
#include "support/labels.h"
#include "support/strings.h"
#include "text/small_tokenizer.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/word_splitter.h"
#include "text/utf8.h"

namespace sluice::text {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Ids = std::vector<TokenId>;

constexpr TokenId kAa = 256;
constexpr TokenId kAaaa = 257;
constexpr TokenId kAb = 258;

TEST(Tokenizer, MergesByRankThenFromTheLeft) {
  EXPECT_THAT(small_tokenizer().encode("aaaaaaa"), ElementsAre(kAaaa, kAa, 'a'));
  EXPECT_THAT(small_tokenizer().encode("aab"), ElementsAre(kAa, 'b'));
}

// Each pair of neighbours outranks the pair before it, so the word's last byte decides how all the others pair up.
TEST(Bpe, ALongWordsEndCanChangeTokensFarBeforeIt) {
  constexpr int kChain = 200;
  std::vector<std::string> tokens;
  tokens.reserve(256 + kChain);
  for (int byte = 0; byte < 256; ++byte) tokens.emplace_back(1, static_cast<char>(byte));
  std::vector<std::pair<std::string, std::string>> merges;
  for (int byte = kChain; byte > 1; --byte) {
    merges.emplace_back(tokens[byte - 1], tokens[byte]);
    tokens.push_back(tokens[byte - 1] + tokens[byte]);
  }
  const Bpe bpe(tokens, merges);
  for (size_t padding = 3890; padding < 4100; ++padding) {  // moves the chain across the end of the first piece
    std::string word(padding, '\0');
    Ids expected(padding, 0);
    for (int byte = 2; byte <= kChain; byte += 2) {
      word += tokens[byte - 1] + tokens[byte];
      expected.push_back(256 + kChain - byte);
    }
    Ids encoded;
    bpe.encode(word, encoded);
    ASSERT_EQ(encoded, expected) << padding;
  }
}

TEST(Tokenizer, NeverTakesAWholeWordThatTheMergesDoNotReach) {
  EXPECT_THAT(small_tokenizer().encode("abc\nabc\nab\nab"),
              ElementsAre(kAb, 'c', '\n', kAb, 'c', '\n', kAb, '\n', kAb));
}

TEST(Tokenizer, TakesTheLongestAddedTokenThatIsAccepted) {
  const Tokenizer& tokenizer = small_tokenizer();
  const TokenId file = tokenizer.find("<file").value();
  const TokenId filename = tokenizer.find("<filename>").value();
  EXPECT_THAT(tokenizer.encode("<<filename><files"), ElementsAre('<', filename, file, 's'));
  EXPECT_THAT(tokenizer.encode("<filename>", [&](TokenId id, size_t) { return id != filename; }),
              ElementsAre(file, 'n', 'a', 'm', 'e', '>'));
}

TEST(Tokenizer, KnowsWhichIdsHaveText) {
  const Tokenizer& tokenizer = small_tokenizer();
  EXPECT_EQ(tokenizer.size(), 269);
  EXPECT_EQ(tokenizer.decode(Ids{-1, kAb, 268, 269}), "ab<filename>");
  EXPECT_EQ(tokenizer.find("ab"), kAb);
  EXPECT_EQ(tokenizer.find(" "), ' ');
  EXPECT_EQ(tokenizer.find("<files"), std::nullopt);
  EXPECT_EQ(tokenizer.find(""), std::nullopt);
}

TEST(Tokenizer, NormalizesAsUnicode9Does) {
  const auto normalized = [](std::string_view text) {
    return small_tokenizer().decode(small_tokenizer().encode(text));
  };
  EXPECT_EQ(normalized("e\u0301"), "\u00E9");
  EXPECT_EQ(normalized("e\u1DF9\u0301"), "e\u1DF9\u0301");  // a mark from Unicode 10
  EXPECT_EQ(normalized("\uAC00\u11A7"), "\uAC00\u11A7");
}

TEST(Tokenizer, TakesAMegabyteOfOneCharacter) {
  SLOW_UNDER_SANITIZERS();
  constexpr size_t kSize = 1 << 20;
  EXPECT_TRUE(small_tokenizer().encode(repeated("a", kSize)) == Ids(kSize / 4, kAaaa));
  for (const std::string_view unit : {"A", " ", "\n", "7", "]", "\u0301", "中", "😀"}) {
    const std::string text = repeated(unit, kSize / unit.size());
    EXPECT_TRUE(small_tokenizer().decode(small_tokenizer().encode(text)) == text) << unit;
  }
  const Ids marks = small_tokenizer().encode(repeated("\u0301\u0323", kSize / 4));
  EXPECT_TRUE(small_tokenizer().decode(marks) == repeated("\u0323", kSize / 4) + repeated("\u0301", kSize / 4));
}

TEST(Tokenizer, GivesThreadsTheSameIds) {
  const Tokenizer fresh(small_tokenizer_json());
  const std::string text = repeated("ab\nabc aaaa e\u0301 <file\n", 2000);
  std::vector<std::future<Ids>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, [&] { return fresh.encode(text); });
  for (auto& result : results) EXPECT_TRUE(result.get() == small_tokenizer().encode(text));
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  for (const char* text : {"ab\xFF", "ab\xC3", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80"}) {
    EXPECT_THAT([&] { small_tokenizer().encode(text); }, ThrowsMessage<InvalidInput>(HasSubstr("not UTF-8 at byte 2")));
  }
}

TEST(TokenizerFile, IsReadHoweverItWasSaved) {
  std::string file = "\xEF\xBB\xBF" + small_tokenizer_json() + "\r\n";
  file = replaced(file, R"("a a")", R"(["a", "a"])");
  file = replaced(file, R"("post_processor": null)",
                  R"("truncation": {"max_length": 2},
                     "post_processor": {"type": "TemplateProcessing", "single": [{"Sequence": {"id": "A"}}]})");
  EXPECT_THAT(Tokenizer(file).encode("aaaaaaa"), ElementsAre(kAaaa, kAa, 'a'));
}

TEST(TokenizerFile, NamesWhatItRefuses) {
  struct Edit {
    const char* from;
    const char* to;
    const char* message;
  };
  for (const Edit& edit : std::initializer_list<Edit>{
           {"NFC", "NFKC", R"(tokenizer.json: normalizer.type is "NFKC", but only "NFC" is supported)"},
           {"BPE", "Unigram", R"(model.type is "Unigram")"},
           {"Removed", "Isolated", R"(pre_tokenizer.pretokenizers[0].behavior is "Isolated")"},
           {R"("use_regex": false)", R"("use_regex": true)", "pretokenizers[1].use_regex is true"},
           {R"("dropout": null)", R"("ignore_merges": true)", "model.ignore_merges is true"},
           {R"("post_processor": null)", R"("post_processor": {"type": "BertProcessing"})", "BertProcessing"},
           {R"("lstrip": false)", R"("lstrip": true)", "added_tokens[0].lstrip is true"},
           {R"("id": 262)", R"("id": 300)", "added_tokens[1] (\"[e~[\") must have id 262"},
           {R"("ab": 258)", R"("ab": 7)", "model.vocab must use each id from 0 to 260 once"},
           {R"("\u0041")", R"("AA")", "no token for the byte 0x41"},
           {R"("b c")", R"("b d")", "model.merges[3] needs a token"},
           {R"("b c")", "7", "model.merges[3] is not a pair"},
           {R"("merges")", R"("other")", "model.merges must be of type array, not null"},
           {"{1,3}", "(", "the split regex does not compile"},
           {"]}", "", "invalid JSON"},
       }) {
    const std::string file = replaced(small_tokenizer_json(), edit.from, edit.to);
    EXPECT_THAT([&] { return Tokenizer(file).size(); }, ThrowsMessage<Error>(HasSubstr(edit.message)));
  }
}

TEST(Normalization, ItsGrowthIsCountedAcrossPieces) {
  std::string text(5000, 'a');
  EXPECT_EQ(nfc_growth(text + "e\u0301"), 0);  // which gets shorter
  for (int count = 0; count < 3000; ++count) text += "\u0958";
  EXPECT_EQ(nfc_growth(text), 9000);
  EXPECT_EQ(to_nfc(text).size(), text.size() + 9000);
}

TEST(Utf8Stream, HoldsBackOnlyAnUnfinishedCharacter) {
  Utf8Stream stream;
  EXPECT_EQ(stream.push("a\xF0\x9F"), "a");
  EXPECT_EQ(stream.push("\x98"), "");
  EXPECT_EQ(stream.push("\x80\xE4\xB8"), "😀");
  EXPECT_EQ(stream.push("z\x80\xED\xA0\xC3"), "\uFFFDz\uFFFD\uFFFD\uFFFD");
  EXPECT_EQ(stream.finish(), "\uFFFD");
  EXPECT_EQ(stream.finish(), "");
}

}  // namespace
}  // namespace sluice::text
