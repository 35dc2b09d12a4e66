#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <queue>

#include "base/fail.h"

namespace sluice::text {

Bpe::Bpe(std::span<const std::string> tokens, std::span<const std::pair<std::string, std::string>> merges)
    : tokens_(tokens), merges_(std::bit_ceil(2 * merges.size() + 1)), reachable_(tokens.size()) {
  ids_.reserve(tokens.size());
  for (TokenId id = 0; id < std::ssize(tokens); ++id) ids_.emplace(tokens[id], id);

  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    const auto id = find(std::string(1, static_cast<char>(byte)));
    if (!id) fail("model.vocab has no token for the byte 0x{:02X}", byte);
    byte_ids_[byte] = *id;
  }

  for (uint32_t rank = 0; rank < merges.size(); ++rank) {
    const auto left = find(merges[rank].first);
    const auto right = find(merges[rank].second);
    const auto result = find(merges[rank].first + merges[rank].second);
    if (!left || !right || !result) fail("model.merges[{}] needs a token that is not in model.vocab", rank);
    merges_[slot(*left, *right)] = {*left, *right, *result, rank};
  }

  std::vector<TokenId> merged;
  for (TokenId id = 0; id < std::ssize(tokens); ++id) {
    merged.clear();
    merge(tokens[id], merged);
    reachable_[id] = merged.size() == 1 && merged.front() == id;
  }
}

std::optional<TokenId> Bpe::find(std::string_view bytes) const {
  const auto found = ids_.find(bytes);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

// The pair's slot, or the empty one where it would go.
size_t Bpe::slot(TokenId left, TokenId right) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const size_t mask = merges_.size() - 1;
  const uint64_t pair = static_cast<uint64_t>(left) << 32 | static_cast<uint64_t>(right);
  size_t index = (pair * kGoldenRatio >> 32) & mask;
  while (merges_[index].left != kNone && (merges_[index].left != left || merges_[index].right != right)) {
    index = (index + 1) & mask;
  }
  return index;
}

void Bpe::encode(std::string_view word, std::vector<TokenId>& out) const {
  const auto whole = find(word);
  if (whole && reachable_[*whole]) {
    out.push_back(*whole);
    return;
  }
  merge_in_pieces(word, out);
}

// A list of tokens is a word's encoding exactly if each two neighbours are the encoding of their own bytes. So each
// piece is merged with the last few tokens before it, and the result stands if the first of those comes out unchanged.
void Bpe::merge_in_pieces(std::string_view word, std::vector<TokenId>& out) const {
  constexpr size_t kPieceBytes = 4096;
  constexpr size_t kOverlapTokens = 8;
  const size_t first = out.size();
  for (size_t done = 0; done < word.size(); done += kPieceBytes) {
    size_t start = done;
    for (size_t overlap = kOverlapTokens;; overlap *= 2) {
      const size_t kept = out.size() - std::min(overlap, out.size() - first);
      const TokenId expected = kept == first ? kNone : out[kept];
      for (; out.size() > kept; out.pop_back()) start -= tokens_[out.back()].size();
      merge(word.substr(start, done + kPieceBytes - start), out);
      if (expected == kNone || out[kept] == expected) break;
      out.resize(kept);
    }
  }
}

void Bpe::merge(std::string_view word, std::vector<TokenId>& out) const {
  // A linked list, indexed by the byte at which each token starts.
  struct Symbol {
    TokenId id;  // kNone once joined to the one before
    int previous;
    int next;
  };
  const int size = static_cast<int>(word.size());
  std::vector<Symbol> symbols(size);
  for (int i = 0; i < size; ++i) symbols[i] = {byte_ids_[static_cast<uint8_t>(word[i])], i - 1, i + 1};

  const auto merge_at = [&](int position) -> const Merge* {
    if (position < 0 || symbols[position].id == kNone || symbols[position].next == size) return nullptr;
    const Merge& found = merges_[slot(symbols[position].id, symbols[symbols[position].next].id)];
    return found.left == kNone ? nullptr : &found;
  };

  // Rank, then position. An entry whose pair has since changed stays in the queue, and is skipped when it comes up.
  std::vector<uint64_t> storage;
  storage.reserve(size);
  std::priority_queue queue(std::greater<>(), std::move(storage));
  const auto enqueue = [&](int position) {
    if (const Merge* found = merge_at(position)) queue.push(static_cast<uint64_t>(found->rank) << 32 | position);
  };
  for (int i = 0; i < size; ++i) enqueue(i);

  while (!queue.empty()) {
    const uint64_t rank = queue.top() >> 32;
    const int position = static_cast<int>(queue.top() & 0xFFFFFFFF);
    queue.pop();
    const Merge* found = merge_at(position);
    if (found == nullptr || found->rank != rank) continue;

    Symbol& left = symbols[position];
    Symbol& right = symbols[left.next];
    left.id = found->result;
    left.next = right.next;
    right.id = kNone;
    if (left.next != size) symbols[left.next].previous = position;
    enqueue(left.previous);
    enqueue(position);
  }
  for (int i = 0; i != size; i = symbols[i].next) out.push_back(symbols[i].id);
}

}  // namespace sluice::text
