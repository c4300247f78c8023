// Saves the inputs that the convolution will need in later calls.
#pragma once

#include "conv.cuh"
#include "meeting.cuh"

template <class T> DEVICE void store_entry(T* entry, const HistoryStrides& strides, const Channels& input) {
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c, entry += strides.channel) *entry = from_float<T>(input.at[c]);
}

// Stores the window that ends at token `last` of the tile.
template <class T>
DEVICE void store_window(T* entry, const HistoryStrides& strides, int part, Shared& shared, const TokenTile& tile,
                         int last) {
#pragma unroll
  for (int i = 1 - kWindow; i <= 0; ++i, entry += strides.entry)
    store_entry(entry, strides, input_before(part, shared, tile, last, -i));
}

DEVICE void save_window(const Params& params, Shared& shared, const TokenTile& tile, int part, int t, u32 channel,
                        SnapshotIndex at) {
  const HistoryStrides& strides = params.snapshot_history_strides;
  SavedHistory* window = params.snapshot_history + strides(at.slot, channel, 0) + u64(at.column) * strides.column;
  if constexpr (!kSavesByChannel) return store_window(window, strides, part, shared, tile, t);
  // If each lane stored its own channels, every entry would be a write of its own to L2.
  window -= strides(0, kLaneChannels * lane(), 0);
#pragma unroll 4
  for (int turn = 0; turn < kLaneChannels * kWindow; ++turn) {
    const u32 index = turn * (dim_of(part) / kLaneChannels) + lane(), c = index / kWindow, entry = index % kWindow;
    window[strides(0, c, entry)] =
        from_float<SavedHistory>(channel_before(part, shared, tile, t, kWindow - 1 - entry, c));
  }
}

DEVICE void save_draft(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                       const TokenTile& tile, int part, int t) {
  const u32 channel = first_channel(params, place, part);
  if constexpr (kJournal) {
    History* input = recorded_input(params, seq, tile.step(t), channel);
    *reinterpret_cast<PackedChannels<History>*>(input) = PackedChannels<History>::of(input_at(part, shared, t));
  } else if constexpr (kRolling) {
    const HistoryStrides& strides = params.history_strides;
    History* entry = params.history + strides(seq.home, channel, tile.first + t + kWindow - 1);
    store_entry(entry, strides, input_at(part, shared, t));
  } else if (kRecords && params.snapshot_history) {
    save_window(params, shared, tile, part, t, channel, {seq.ring, tile.step(t)});
  } else if (kSnapshots && shared.tokens[t].snapshot.slot >= 0) {
    save_window(params, shared, tile, part, t, channel, shared.tokens[t].snapshot);
  }
}

// In a cluster, a head saves its v, and a group's first head its q and its last its k. The last warps have the least
// else to do, and a CTA that receives outputs for the norm is spared. After a meeting, the CTA that came last saves.
DEVICE void save_inputs(const Params& params, const Place& place, const Sequence& seq, Shared& shared,
                        const TokenTile& tile, bool is_last) {
  constexpr int kSavers = (kMeets ? 1 : kCtasPerHead - kSendsOutputs) * kWarps;
  const int saver = kMeets ? kWarps - 1 - place.warp : kCtasPerHead * kWarps - 1 - (place.cta * kWarps + place.warp);
  if (!kConv || !params.history || saver >= kSavers || seq.is_muted()) return;
  const u32 in_group = place.head - place.key_head(params) * params.group;
  const auto is_own = [&](int part) {
    if (!has_channels(dim_of(part))) return false;
    if (kMeets) return part == 2 ? is_head_s_last_reader(shared) : shared.is_last[kGroupHasRead];
    return part == 2 || in_group == part * (params.group - 1);
  };

  if (const int part = 3 - saver; u32(part) < 3 && is_own(part) && seq.new_history >= 0) {
    History* window = params.history + params.history_strides(seq.new_history, first_channel(params, place, part), 0);
    if (kVerify ? tile.first == 0 : is_last)
      store_window(window, params.history_strides, part, shared, tile, kVerify ? -1 : tile.count - 1);
  }
  const int first = kRolling && tile.first == 0 && tile.count > 0 ? 1 - kWindow : 0;
#pragma unroll 1
  for (int t = first + saver; kVerify && t < tile.count; t += kSavers) {
#pragma unroll
    for (int part = 0; part < 3; ++part)
      if (is_own(part)) save_draft(params, place, seq, shared, tile, part, t);
  }
}
