// RTNeural's compile-time models: one cell, and one output a frame. CELLS lists them.
#include <RTNeural/RTNeural.h>

using Table = std::vector<std::vector<float>>;

static Table table(const float *&numbers, int rows, int columns) {
  Table all;
  for (int row = 0; row < rows; row++, numbers += columns) all.emplace_back(numbers, numbers + columns);
  return all;
}

template <int width>
static void fill(RTNeural::LSTMLayerT<float, 1, width> &cell, const float *&numbers) {
  cell.setWVals(table(numbers, 1, 4 * width));
  cell.setUVals(table(numbers, width, 4 * width));
  cell.setBVals(table(numbers, 1, 4 * width)[0]);
}

template <int width>
static void fill(RTNeural::GRULayerT<float, 1, width> &cell, const float *&numbers) {
  cell.setWVals(table(numbers, 1, 3 * width));
  cell.setUVals(table(numbers, width, 3 * width));
  cell.setBVals(table(numbers, 2, 3 * width));
}

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define CELL(kind, width) \
  static RTNeural::ModelT<float, 1, 1, RTNeural::kind##LayerT<float, 1, width>, \
                          RTNeural::DenseT<float, width, 1>> model_##kind##width; \
  EXPORTED void fill_##kind##width(const float *numbers) { \
    auto &model = model_##kind##width; \
    fill(model.get<0>(), numbers); \
    model.get<1>().setWeights(table(numbers, 1, width)); \
    model.get<1>().setBias(numbers); \
    model.reset(); \
  } \
  EXPORTED __attribute__((flatten)) void repeat_##kind##width( \
      const float *x, int frames, float *y, int times) { \
    while (times--) \
      for (int t = 0; t < frames; t++) { \
        alignas(RTNEURAL_DEFAULT_ALIGNMENT) float frame[16] = {x[t]}; \
        y[t] = model_##kind##width.forward(frame); \
      } \
  }

CELLS
