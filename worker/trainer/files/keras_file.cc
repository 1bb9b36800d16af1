#include "worker/trainer/files/keras_file.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/status_macros.h"
#include "base/text.h"
#include "worker/trainer/files/errors.h"

namespace trainshed::trainer {
namespace {

constexpr const char* kMetadata = "metadata.json";
constexpr const char* kConfig = "config.json";
constexpr const char* kWeights = "model.weights.h5";
constexpr const char* kNote = "trainshed.json";
constexpr std::string_view kOptimizerGroup = "optimizer/vars/";
constexpr const char* kIterations = "optimizer/vars/0";
constexpr const char* kLearningRate = "optimizer/vars/1";
constexpr Bytes kLongestText = MiB(16);
constexpr Bytes kLongestNote = GiB(1);
constexpr int64_t kPieceElements = kPieceSize / sizeof(float);

int64_t CountElements(const Hdf5Array& array) {
  return *ArraySize(array.shape, array.type) / array.type.size;
}

// Such as the number of examples that a Normalization layer was adapted to. Training leaves it.
bool IsLayerCount(std::string_view path, const Hdf5Array& array) {
  return path.starts_with("layers/") && array.shape.empty() &&
         array.type.kind != ElementType::Kind::kFloat;
}

template <typename Number>
std::string_view BytesOf(const Number* numbers, size_t count = 1) {
  return {reinterpret_cast<const char*>(numbers), count * sizeof(Number)};
}

}  // namespace

absl::StatusOr<KerasFile> KerasFile::Open(const Path& path, std::string name) {
  ASSIGN_OR_RETURN(Extent extent, Extent::Open(path, name));
  std::string start(std::min<Bytes>(extent.size(), 4), '\0');
  RETURN_IF_ERROR(extent.Read(0, start));
  if (!IsZip(start)) {
    return BadInput(name,
                    start == "\x89HDF" ? " is in the older HDF5 format" : " is not a .keras file",
                    "; save the model with Keras 3, as in model.save(\"model.keras\")");
  }
  ASSIGN_OR_RETURN(ZipArchive archive, ZipArchive::Open(std::move(extent)));
  KerasFile file(std::move(name), std::move(archive));
  for (const char* member : {kConfig, kWeights}) {
    if (file.archive_.Find(member) == nullptr) {
      return BadInput(file.name_, " is not a whole .keras file: it has no ", member);
    }
  }
  file.weights_member_ = *file.archive_.Find(kWeights);
  ASSIGN_OR_RETURN(file.metadata_, file.ReadText(kMetadata, kLongestText));
  ASSIGN_OR_RETURN(file.config_, file.ReadText(kConfig, kLongestText));
  return file;
}

absl::StatusOr<std::string> KerasFile::ReadNote() const { return ReadText(kNote, kLongestNote); }

absl::StatusOr<std::string> KerasFile::ReadText(std::string_view member_name, Bytes limit) const {
  const ZipMember* member = archive_.Find(member_name);
  if (member == nullptr) return "";
  if (member->size <= limit) return archive_.ReadStart(*member, member->size);
  return BadInput(member_name, " in ", name_, " is ", FormatSize(member->size), "; the limit is ",
                  FormatSize(limit));
}

absl::Status KerasFile::OpenWeights(const Path& scratch_folder, bool quick) {
  ASSIGN_OR_RETURN(weights_, quick && !weights_member_.compressed
                                 ? archive_.Locate(weights_member_)
                                 : archive_.Unpack(weights_member_, scratch_folder));
  ASSIGN_OR_RETURN(index_, ReadHdf5Index(weights_));
  return absl::OkStatus();
}

absl::StatusOr<double> KerasFile::ReadScalar(const std::string& path) const {
  RETURN_IF_ERROR(Check(std::array{SavedVariable{path, {}}}));
  const Hdf5Array& array = index_.arrays.at(path);
  std::string stored(array.type.size, '\0');
  RETURN_IF_ERROR(weights_.Read(array.offset, stored));
  double value = 0;
  Convert(array.type, stored, std::span(&value, 1));
  return value;
}

absl::StatusOr<std::optional<OptimizerCounters>> KerasFile::ReadCounters(bool scheduled) const {
  if (!index_.arrays.contains(kIterations)) return std::nullopt;
  ASSIGN_OR_RETURN(const double iterations, ReadScalar(kIterations));
  ASSIGN_OR_RETURN(const double learning_rate, scheduled ? 0 : ReadScalar(kLearningRate));
  if (!(iterations >= 0 && iterations < 0x1p53) ||
      !std::isfinite(static_cast<float>(learning_rate))) {
    return BadInput("the optimizer in ", name_, " is damaged: it has made ", iterations,
                    " steps, at a learning rate of ", learning_rate);
  }
  OptimizerCounters counters{.iterations = static_cast<int64_t>(iterations)};
  if (!scheduled) counters.learning_rate = static_cast<float>(learning_rate);
  return counters;
}

int64_t KerasFile::CountOptimizerSlots(bool scheduled) const {
  return std::ranges::count_if(index_.arrays, [&](const auto& entry) {
    const std::string& path = entry.first;
    return path.starts_with(kOptimizerGroup) && path != kIterations &&
           (scheduled || path != kLearningRate);
  });
}

absl::Status KerasFile::Check(std::span<const SavedVariable> variables) const {
  for (const auto& [path, shape] : variables) {
    const auto found = index_.arrays.find(path);
    if (found != index_.arrays.end() && found->second.shape == shape) continue;
    return BadInput("the weights in ", name_, " do not match its model: ", Printable(path),
                    found == index_.arrays.end()
                        ? " is missing"
                        : absl::StrCat(" has the shape ", FormatTuple(found->second.shape),
                                       " and not ", FormatTuple(shape)));
  }
  return absl::OkStatus();
}

absl::Status KerasFile::CheckNoOthers(std::span<const SavedVariable> variables) const {
  std::set<std::string_view> known;
  for (const SavedVariable& variable : variables) known.insert(variable.path);
  for (const auto& [path, array] : index_.arrays) {
    if (path.starts_with(kOptimizerGroup) || known.contains(path) || IsLayerCount(path, array))
      continue;
    return BadInput("the weights in ", name_, " do not match its model: no layer has ",
                    Printable(path));
  }
  return absl::OkStatus();
}

absl::Status KerasFile::Read(std::span<const SavedVariable> variables, VariableSink sink) const {
  RETURN_IF_ERROR(Check(variables));
  std::string stored;
  std::vector<float> piece;
  for (size_t variable = 0; variable < variables.size(); ++variable) {
    const Hdf5Array& array = index_.arrays.at(variables[variable].path);
    const int64_t elements = CountElements(array);
    for (int64_t first = 0; first < elements; first += kPieceElements) {
      piece.resize(std::min(kPieceElements, elements - first));
      stored.resize(piece.size() * array.type.size);
      RETURN_IF_ERROR(weights_.Read(array.offset + first * array.type.size, stored));
      Convert(array.type, stored, std::span(piece));
      RETURN_IF_ERROR(sink(variable, first, piece));
    }
  }
  return absl::OkStatus();
}

absl::Status KerasFile::Save(const Path& path, OptimizerCounters counters,
                             std::span<const SavedVariable> variables, VariableSource source,
                             const std::string& note) const {
  Hdf5Index index{.groups = index_.groups};
  index.arrays[kIterations] = {kInt64Element};
  if (counters.learning_rate) index.arrays[kLearningRate] = {kFloat32Element};
  for (const auto& [name, array] : index_.arrays) {
    if (IsLayerCount(name, array)) index.arrays[name] = {kInt64Element};
  }
  for (const SavedVariable& variable : variables) {
    index.arrays[variable.path] = {kFloat32Element, variable.shape};
  }
  ASSIGN_OR_RETURN(Extent weights,
                   Extent::Scratch(path.has_parent_path() ? path.parent_path() : ".", 0,
                                   Printable(path.native())));
  RETURN_IF_ERROR(WriteHdf5Index(index, weights));
  RETURN_IF_ERROR(weights.Write(index.arrays[kIterations].offset, BytesOf(&counters.iterations)));
  if (const std::optional<float> rate = counters.learning_rate) {
    RETURN_IF_ERROR(weights.Write(index.arrays[kLearningRate].offset, BytesOf(&*rate)));
  }
  for (const auto& [name, array] : index.arrays) {
    if (!IsLayerCount(name, array)) continue;
    ASSIGN_OR_RETURN(const double value, ReadScalar(name));
    const auto count = static_cast<int64_t>(std::clamp(value, -0x1p62, 0x1p62));
    RETURN_IF_ERROR(weights.Write(array.offset, BytesOf(&count)));
  }
  std::vector<float> piece;
  for (size_t variable = 0; variable < variables.size(); ++variable) {
    const Hdf5Array& array = index.arrays[variables[variable].path];
    const int64_t elements = CountElements(array);
    for (int64_t first = 0; first < elements; first += kPieceElements) {
      piece.resize(std::min(kPieceElements, elements - first));
      RETURN_IF_ERROR(source(variable, first, piece));
      RETURN_IF_ERROR(weights.Write(array.offset + first * array.type.size,
                                    BytesOf(piece.data(), piece.size())));
    }
  }
  std::vector<NewZipMember> members = {
      {kMetadata, metadata_}, {kConfig, config_}, {kWeights, std::move(weights)}};
  if (!note.empty()) members.push_back({kNote, note});
  return ReplaceWith(path, [&](Extent& file) { return WriteZip(members, file); });
}

}  // namespace trainshed::trainer
