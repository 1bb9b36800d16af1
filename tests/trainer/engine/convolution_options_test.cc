// Options of convolutions that Keras would never have saved.
#include <fstream>
#include <iterator>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "worker/trainer/model/keras_config.h"

namespace trainshed::trainer {
namespace {

TEST(ConvolutionOptionsTest, EachBadOneIsNamed) {
  std::ifstream file(MODELS_FOLDER "/picture_layers.json");
  const std::string config(std::istreambuf_iterator<char>(file), {});
  ASSERT_EQ(ReadKerasConfig(config).status(), absl::OkStatus());
  const struct {
    const char *from, *to, *words;
  } cases[] = {
      {R"("groups":4)", R"("groups":5)", "64 channels and 64 filters into 5 groups"},
      {R"("groups":4)", R"("groups":0)", "groups"},
      {R"("depth_multiplier":1)", R"("depth_multiplier":-1)", "depth_multiplier"},
      {R"("depth_multiplier":1)", R"("depth_multiplier":2147483647)", "an array as large as"},
      {R"("padding":"same")", R"("padding":"causal")", "padding=causal"},
      {R"("output_padding":null)", R"("output_padding":2)", "output_padding"},
      {R"("output_padding":null)", R"("output_padding":[0,-1])", "output_padding"},
      {R"("output_padding":null)", R"("output_padding":[0])", "output_padding"},
      {R"([2,2],"padding":"same","output_padding")",
       R"([2147483647,2],"padding":"same","output_padding")", "so large a window"},
  };
  for (const auto& [from, to, words] : cases) {
    const absl::Status status = ReadKerasConfig(absl::StrReplaceAll(config, {{from, to}})).status();
    EXPECT_THAT(status.message(), ::testing::HasSubstr(words)) << to;
  }
}

}  // namespace
}  // namespace trainshed::trainer
