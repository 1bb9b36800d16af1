// The parity tests check Map's functions against Keras. Here its tiles meet sizes that they do not
// divide, and computed indices leave their table.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "tests/trainer/cpu/rig.h"

namespace trainshed::trainer {
namespace {

TEST(MapTest, FoldsProductsAlongAnyAxesOfAnySize) {
  constexpr int kSizes[][3] = {{5, 1500, 3}, {9, 7, 2500}, {70, 45, 40}};
  for (const auto& [outer, rows, columns] : kSizes) {
    for (int kept = 0; kept < 8; ++kept) {
      SCOPED_TRACE(testing::Message() << columns << " columns, axes kept " << kept);
      Rig rig;
      const int out_columns = (kept & 1) != 0 ? columns : 1, out_rows = (kept & 2) != 0 ? rows : 1;
      const int count = ((kept & 4) != 0 ? outer : 1) * out_rows * out_columns;
      const Map op{
          .function = MapFunction::kMultiply,
          .scale = 0.5f,
          .accumulate = kept % 3 == 0,
          .rank = 3,
          .extents = {outer, rows, columns},
          .out = {rig.Random(count),
                  {kept / 4 * out_rows * out_columns, kept / 2 % 2 * out_columns, kept % 2}},
          .a = {rig.Random(outer * rows * columns), {rows * columns, columns, 1}},
          .b = {rig.Random(outer * columns), {columns, 0, 1}}};
      const Values a = rig.Read(op.a.at), b = rig.Read(op.b.at);
      Values sums = op.accumulate ? rig.Read(op.out.at) : Values(count);
      for (int at = 0; at < outer * rows * columns; ++at) {
        const int i = at / columns / rows, j = at / columns % rows, k = at % columns;
        sums[i * op.out.strides[0] + j * op.out.strides[1] + k * op.out.strides[2]] +=
            0.5 * a[at] * b[i * columns + k];
      }
      rig.Run({Op(op)});
      rig.ExpectNear(op.out.at, sums);
    }
  }
}

TEST(ToIndicesTest, CountsBackFromTheEndAndFlagsWhatNamesNoRow) {
  Rig rig;
  const ToIndices op{rig.Floats({0, 4.9, -1, -5, 5, -6, 1e20, NAN}), rig.Output(8), rig.Output(8),
                     /*count=*/8, /*rows=*/5};
  rig.Run({Op(op)});
  EXPECT_EQ(rig.ReadIntegers(op.indices), (std::vector<int32_t>{0, 4, 4, 0, 0, 0, 0, 0}));
  const Values faults = rig.Read(op.faults);
  EXPECT_EQ(Values(faults.begin(), faults.begin() + 4), Values(4));
  EXPECT_TRUE(
      std::all_of(faults.begin() + 4, faults.end(), [](double x) { return std::isnan(x); }));
}

}  // namespace
}  // namespace trainshed::trainer
