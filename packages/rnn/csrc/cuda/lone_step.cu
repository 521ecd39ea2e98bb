// A step of a layer in one kernel, with both of its products: which kernel, if any, and its launches.
#include "cuda/kernels.h"
#include "cuda/lone_staged.cuh"
#include "cuda/lone_thin.cuh"

namespace nearops::rnn {
namespace {

using namespace lone;

bool is_aligned(const LoneStep& p) {
  return are_aligned({p.x, p.input_weight, p.hidden_weight, p.first_h}) &&
         (p.inputs | p.units) * bytes_of(p.dtype) % 16 == 0;
}

// Every tile of rows reads all the weights at every step. The limits below are from times on an H100 and an
// H200. Beyond them, the library's products and the kernels of a whole sequence make better use of the
// weights.
bool reads_at_most(const LoneStep& p, int tile_rows, int64_t megabytes) {
  // Unaligned elements are loaded one by one. That counts for more in half precision, where the library's
  // products are quicker, and for a single row, where it has one that needs no alignment.
  constexpr int kUnalignedBytes = 12;
  const bool is_costly = !is_aligned(p) && (is_half(p.dtype) || p.batch == 1);
  const int element_bytes = is_costly ? kUnalignedBytes : bytes_of(p.dtype);
  return p.ways * p.gates() * p.units * (p.inputs + p.units) <=
         (megabytes << 20) / (element_bytes * ceil_div(p.batch, tile_rows));
}

bool suits_thin(const LoneStep& p) {
  constexpr int kMostRows = 256;
  constexpr int kMostMegabytes[] = {36, 36, 28, 8, 8};  // to a step, by the number of steps
  constexpr int kFewUnits = 64;               // whose sequences start sooner, as do those of half precision
  constexpr int kMostUnalignedInputs = 1400;  // over all steps
  if (!is_aligned(p) && p.steps * p.inputs > kMostUnalignedInputs) return false;
  const int most_steps = std::size(kMostMegabytes) - (p.units <= kFewUnits || is_half(p.dtype));
  if (p.steps > most_steps || p.batch > kMostRows) return false;
  const bool reads_once = p.steps == 1 && p.batch <= thin::kRows && is_aligned(p);
  return reads_once || reads_at_most(p, thin::kRows, kMostMegabytes[p.steps - 1]);
}

bool suits_staged(const Card& card, const LoneStep& p) {
  constexpr int kMostRowBytes = 1280;
  constexpr int kMostMegabytes[] = {18, 10};
  return p.steps <= std::ssize(kMostMegabytes) && is_aligned(p) &&
         card.shared_bytes >= int(sizeof(staged::Shared)) &&
         max(p.inputs, p.units) * bytes_of(p.dtype) <= kMostRowBytes &&
         reads_at_most(p, staged::kRows, kMostMegabytes[p.steps - 1]);
}

}  // namespace

bool takes_lone_step(Cuda& device, const LoneStep& p) {
  const Card& card = card_of(device);
  return persistent::suits_tensor_cores(card, p) && persistent::has_small_steps(p) && p.inputs >> 29 == 0 &&
         !switches.forced_path && (suits_thin(p) || suits_staged(card, p));
}

void lone_step(Cuda& device, const LoneStep& all) {
  with_tuned_cell(all, [&]<class T, Kind kKind>() {
    const bool is_staged = !suits_thin(all);
    const Grid grid{.blocks = is_staged
                                  ? ceil_div(all.units, staged::kUnits) * ceil_div(all.batch, staged::kRows)
                                  : ceil_div(all.units, thin::kUnits) * ceil_div(all.batch, thin::kRows),
                    .threads = kThreads,
                    .shared_bytes = is_staged ? int(sizeof(staged::Shared)) : 0,
                    .starts_early = true};
    // With fewer loads in flight, a GRU has room for a third block, which can spare a second wave.
    constexpr int kMostBlocks = kKind == Kind::Gru ? 3 : 2;
    const bool is_crowded = ceil_div(grid.blocks, card_of(device).multiprocessors) == 3;
    const auto kernel = is_staged          ? staged::step_kernel<T, kKind>
                        : !is_aligned(all) ? thin::step_kernel<T, kKind, false>
                        : is_crowded       ? thin::step_kernel<T, kKind, true, kMostBlocks>
                                           : thin::step_kernel<T, kKind, true>;
    // Other blocks are still reading a step's h while one writes the next, so two arrays take turns.
    const int64_t cells = all.batch * all.units;
    void* const h[2] = {all.last_h, all.steps > 1 ? device.scratch<T>(cells) : nullptr};
    float* const wide = all.steps > 1 && sizeof(T) == 2 ? device.scratch<float>(cells) : nullptr;
    // A third of L2, since more would push out what has yet to be read.
    const int prefetched = int(card_of(device).l2_bytes / 3 / (2 * all.gates() * all.units * sizeof(T)));
    LoneStep p = all;
    for (int64_t step = 0; step < all.steps; ++step) {
      const int64_t record = all.time(step) * all.batch;
      p.x = static_cast<const T*>(all.x) + record * all.inputs;
      p.idle = all.idle ? all.idle + record : nullptr;
      p.reset = all.reset ? all.reset + record : nullptr;
      p.out = static_cast<T*>(all.out) + record * all.out_pitch;
      p.last_h = h[(all.steps - 1 - step) % 2];
      launch(device, "layer/lone_step", kernel, grid, p, WideState{step ? wide : nullptr, wide},
             step ? 0 : prefetched);
      p.first_h = p.last_h;
      p.first_c = p.c;
    }
  });
}

}  // namespace nearops::rnn
