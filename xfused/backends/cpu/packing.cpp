// get_padding_offset. It moves a few bytes per token, so one thread does it.
#include "native/packing.h"

namespace xfused {
namespace {

int64_t length_of(const PackingArgs& args, int64_t batch) {
  if (args.lengths) {
    check_length(args.lengths[batch], args.padded()).raise();
    return args.lengths[batch];
  }
  return args.with_mask_type([&](auto type) {
    int64_t length = 0;
    for (int64_t column = 0; column < args.padded(); ++column) {
      length += *args.mask.at<decltype(type)>(batch, column) != 0;
    }
    return length;
  });
}

// By value, so that the compiler knows that the stores leave the arguments alone.
template <class W, class IsToken>
void place_tokens(const PackingArgs args, IsToken is_token) {
  int64_t token = 0;
  for (int64_t batch = 0; batch < args.batches(); ++batch) {
    const int64_t start = token, end = *args.starts.at<int32_t>(batch + 1);
    for (int64_t column = 0; token < end; ++column) {
      if (is_token(batch, column)) args.place<W>(token++, batch, column, start);
    }
  }
  for (; token < args.tokens(); ++token) args.set_token(token, W{}, 0, 0);
}

template <class W>
void pack_words(Arguments& in) {
  const PackingArgs args(in);
  int64_t total = *args.starts.at<int32_t>() = 0;
  for (int64_t batch = 0; batch < args.batches(); ++batch) {
    const int64_t start = total;
    args.set_sequence(batch, start, total += length_of(args, batch));
  }
  args.check_total(total).raise();
  if (args.lengths) return place_tokens<W>(args, [](int64_t, int64_t) { return true; });
  args.with_mask_type([&](auto type) {
    place_tokens<W>(args, [mask = args.mask](int64_t batch, int64_t column) {
      return *mask.at<decltype(type)>(batch, column) != 0;
    });
  });
}

template <class T>
void padding_offsets(Arguments& in) {
  pack_words<Word<T>>(in);
}

XFUSED_REGISTER_KERNEL(padding_offsets, XFUSED_ALL_TYPES);

}  // namespace
}  // namespace xfused
