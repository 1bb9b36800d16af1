// Trials of the operations in sequence_ops.h.
#include <cmath>
#include <vector>

#include "worker/trainer/gpu/check/recipes.h"

namespace trainshed::trainer::gpu {
namespace {

void Sequences(Trial& t) {
  constexpr CellKind kCells[] = {CellKind::kSimple, CellKind::kGru, CellKind::kLstm};
  const int form = t.Variant(6);
  Recurrent op{.pass_count = t.Between(1, 2), .cell = kCells[form % 3], .all_steps = form >= 3};
  op.activation = {t.Coin() ? ActivationKind::kTanh : ActivationKind::kSoftsign};
  op.gate_activation = {ActivationKind::kSigmoid};
  op.zero_masked_output = op.all_steps && t.Coin();
  const int64_t sequences = op.sequences = t.Length(5), steps = op.steps = t.Length(6);
  const int64_t units = op.units = t.Length(20), gate_units = GatesOf(op.cell) * units;
  op.mask = t.MaybeMask(sequences * steps, sequences * steps);
  const int64_t row = op.pass_count * units, rows = op.all_steps ? steps : 1;
  const Offset output = t.Output(sequences * rows * row), dy = t.Floats(sequences * rows * row);
  const float reach = 1 / sqrtf(static_cast<float>(units));
  const auto state = [&](bool given) {
    RecurrentState made{.row_stride = units};
    for (int array = 0; array < StatesOf(op.cell); ++array) {
      if (t.Coin()) continue;
      made.arrays[array] = given ? t.Floats(sequences * units) : t.Output(sequences * units);
    }
    return made;
  };

  RecurrentBackward backward{op};
  for (int index = 0; index < op.pass_count; ++index) {
    const bool reversed = op.all_steps && t.Coin();
    const auto view = [&](Offset start) {
      return View{start + 4 * (index * units + (reversed ? (rows - 1) * row : 0)),
                  {rows * row, reversed ? -row : row, 1}};
    };
    RecurrentPass& pass = op.passes[index] = {
        .gates = t.Floats(sequences * steps * gate_units),
        .kernel = t.Floats(units * gate_units, -reach, reach),
        .bias = op.cell == CellKind::kGru ? t.Maybe(t.Floats(gate_units)) : kNone,
        .dropout = t.Maybe(t.Floats(sequences * gate_units, 0, 1.5f)),
        .output = view(output),
        .start = state(/*given=*/true),
        .end = state(/*given=*/false),
        .previous = t.Output(sequences * steps * units),
        .backwards = t.Coin()};
    if (op.cell != CellKind::kSimple) {
      pass.saved = t.Output(sequences * steps * units, Trial::Match::kAnything);
    }
    RecurrentPass& back = backward.recurrent.passes[index] = pass;
    back.output = view(dy);
    back.start = state(/*given=*/false);
    back.end = state(/*given=*/true);
    if (op.cell == CellKind::kGru) back.dproduct = t.Output(sequences * steps * gate_units);
  }
  t.Add(op);
  t.Add(backward);
}

void Attentions(Trial& t) {
  Attention op{.blind = static_cast<BlindQuery>(t.Variant(3)), .frames = t.Between(1, 2)};
  op.sequences = op.frames * t.Between(1, 2);
  op.queries = t.Length(12);
  op.keys = t.Length(12);
  op.key_heads = t.Between(1, 2);
  op.heads = op.key_heads * t.Between(1, 2);
  op.key_size = t.Length(8);
  op.value_size = t.Length(8);
  op.scale = 1 / sqrtf(static_cast<float>(op.key_size));
  op.reach_back = t.Coin() ? op.queries : t.Between(0, 1);
  op.reach_ahead = t.Coin() ? op.keys : 0;
  op.dropout = t.Coin() ? 0.25f : 0;
  op.stream = t.Between(0, 9);
  const int64_t queries = op.sequences * op.queries, keys = op.sequences * op.keys;
  op.query_mask = t.MaybeMask(queries, queries);
  for (Offset& mask : op.key_masks) mask = t.MaybeMask(keys, keys);
  const int64_t pairs = op.queries * op.keys;
  op.pair_mask = {t.MaybeMask(op.sequences * op.heads * pairs, pairs),
                  {op.heads * pairs, t.Coin() ? pairs : 0, t.Coin() ? op.keys : 0}};
  const int64_t query_rows = queries * op.heads, key_rows = keys * op.key_heads;
  op.query = t.Floats(query_rows * op.key_size);
  op.key = t.Floats(key_rows * op.key_size);
  op.value = t.Floats(key_rows * op.value_size);
  op.output = t.Output(query_rows * op.value_size);
  op.statistics = t.Output(2 * query_rows, Trial::Match::kAnything);
  t.Add(op);
  t.Add(AttentionBackward{.attention = op,
                          .doutput = t.Floats(query_rows * op.value_size),
                          .dquery = t.Sums(query_rows * op.key_size, op.value_size, false),
                          .dkey = t.Sums(key_rows * op.key_size, op.queries, false),
                          .dvalue = t.Sums(key_rows * op.value_size, op.queries, false)});
}

}  // namespace

std::vector<Recipe> SequenceRecipes() {
  return {
      {"recurrent layers", Sequences},
      {"attention", Attentions},
  };
}

}  // namespace trainshed::trainer::gpu
